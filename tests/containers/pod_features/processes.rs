//! `shareProcessNamespace` and stop signals.

use super::*;

pub async fn containers_share_them_and_still_end_alone(rig: &Rig) {
    let script = "(setsid sleep 602 &); (true &); until [ -e /data/go ]; do sleep 0.1; done";
    let pod = Pod::idle("shared")
        .data_volume(json!({"emptyDir": {}}))
        .beside(Pod::companion("other", script))
        .spec(json!({"shareProcessNamespace": true}));
    rig.launch_ready(pod).await;

    let orphans = "cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -c '^60[2]$'";
    rig.prints("shared", orphans, "1").await;
    rig.prints(
        "shared",
        "grep -ls '^State:.Z' /proc/[0-9]*/status | wc -l",
        "0",
    )
    .await;

    rig.exec("shared", "touch /data/go").await.ok();
    let has_ended = |pod: &Value| status_of(pod, "other")["state"]["terminated"].is_object();
    let pod = rig.wait("pods", "shared", has_ended).await;
    assert!(main_status(&pod)["state"]["running"].is_object());
    assert_eq!(rig.exec("shared", orphans).await.stdout, "0\n");
    rig.remove("shared").await;
}

pub async fn a_container_is_stopped_with_its_own_signal(rig: &Rig) {
    let script = "trap 'exit 7' USR1; echo up; while :; do sleep 0.1; done";
    let pod = Pod::shell("signalled", script)
        .container(json!({"lifecycle": {"stopSignal": "SIGUSR1"}}))
        .spec(json!({"os": {"name": "linux"}, "terminationGracePeriodSeconds": 100}));
    let pod = rig.launch_ready(pod).await;
    assert_eq!(main_status(&pod)["stopSignal"], "SIGUSR1");
    rig.printed("signalled", "up").await;

    let history = rig.history("pods", "metadata.name=signalled").await;
    rig.delete("pods", "signalled", None).await;
    let ended = history.wait(|pod| phase(pod) == "Failed").await;
    assert_eq!(main_status(&ended)["state"]["terminated"]["exitCode"], 7);
}
