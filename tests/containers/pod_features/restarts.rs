//! Restart policies and rules of single containers.

use super::*;

pub async fn a_container_follows_its_own_policy_and_rules(rig: &Rig) {
    let on_42 = json!([{"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}}]);
    let script = "[ -e /data/ran ] && exit 5; touch /data/ran; exit 42";
    let retried = Pod::shell("retried", script)
        .data_volume(json!({"emptyDir": {}}))
        .container(json!({"restartPolicy": "Never", "restartPolicyRules": on_42}));
    rig.launch(retried).await;

    let once = merged(
        Pod::companion("once", "exit 1"),
        json!({"restartPolicy": "Never"}),
    );
    let mixed = Pod::shell(
        "mixed",
        "[ -e /data/ran ] && exec sleep 600; touch /data/ran",
    )
    .data_volume(json!({"emptyDir": {}}))
    .beside(once)
    .restart("Always");
    rig.launch(mixed).await;

    assert_eq!(rig.ending("retried").await["exitCode"], 5);
    let pod = rig.get("pods", "retried").await;
    assert_eq!(main_status(&pod)["restartCount"], 1);

    let has_settled = |pod: &Value| {
        main_status(pod)["restartCount"] == 1
            && status_of(pod, "once")["state"]["terminated"].is_object()
    };
    let pod = rig.wait("pods", "mixed", has_settled).await;
    assert_eq!(phase(&pod), "Running");
    assert_eq!(status_of(&pod, "once")["restartCount"], 0);
}
