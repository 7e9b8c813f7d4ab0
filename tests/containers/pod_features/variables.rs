//! `fileKeyRef`, and variables whose source is missing.

use super::*;

fn from_file(name: &str, optional: bool) -> Value {
    let file = json!({"volumeName": "data", "path": "a/vars", "key": name, "optional": optional});
    json!({"name": name, "valueFrom": {"fileKeyRef": file}})
}

pub async fn they_come_from_a_file_that_an_init_container_wrote(rig: &Rig) {
    let writer = Pod::companion(
        "writer",
        r#"mkdir /data/a; echo "WORD='a b'" > /data/a/vars"#,
    );
    let pod = |name: &str, env: Value| {
        Pod::shell(name, r#"echo "$WORD|$(WORD)|$TWICE|${ABSENT-unset}|$KEPT""#)
            .data_volume(json!({"emptyDir": {}}))
            .container(json!({"env": env}))
            .spec(json!({"initContainers": [writer]}))
    };
    let env = json!([
        from_file("WORD", false),
        {"name": "TWICE", "value": "$(WORD) $(WORD)"},
        from_file("ABSENT", true),
        {"name": "KEPT", "value": "default"},
        from_file("KEPT", true),
    ]);
    rig.launch(pod("keyless", json!([from_file("NEEDED", false)])))
        .await;
    assert_eq!(
        rig.run(pod("filed", env)).await,
        "a b|a b|a b a b|unset|default"
    );
    let message = rig.waiting("keyless", "CreateContainerConfigError").await;
    assert_contains(&message, "no value for the key NEEDED");
}

pub async fn a_missing_source_holds_its_container_or_its_pod(rig: &Rig) {
    let by_variable = Pod::shell("by-variable", "echo got $KEY")
        .data_volume(json!({"emptyDir": {}}))
        .container(json!({"envFrom": [{"secretRef": {"name": "late"}}]}))
        .beside(Pod::companion("other", "true"));
    let by_volume = Pod::shell("by-volume", "cat /data/KEY")
        .data_volume(json!({"secret": {"secretName": "late"}}))
        .beside(json!({"name": "other", "image": "busybox:1.37", "command": ["true"]}));
    rig.launch(by_variable).await;
    rig.launch(by_volume).await;

    let has_run = |pod: &Value| status_of(pod, "other")["state"]["terminated"].is_object();
    assert_eq!(
        phase(&rig.wait("pods", "by-variable", has_run).await),
        "Pending"
    );
    let message = rig
        .waiting("by-variable", "CreateContainerConfigError")
        .await;
    assert_contains(&message, r#"secret "late" not found"#);
    let absent = json!([{"name": "tls", "secret": {"secretName": "never"}}]);
    let unmounted = Pod::idle("unmounted").spec(json!({"volumes": absent}));
    rig.launch_ready(unmounted).await;
    let is_held = |pod: &Value| pod["status"]["reason"] == "FailedMount";
    assert!(!has_run(&rig.wait("pods", "by-volume", is_held).await));

    rig.kubectl("create secret generic late --from-literal=KEY=it")
        .await
        .ok();
    assert_eq!(rig.outcome("by-variable").await, "got it");
    assert_eq!(rig.outcome("by-volume").await, "it");
}
