//! What each capability of a later kubelet changes in what a provider is sent.

use super::*;

fn sent(capabilities: &[Capability], spec: Value, status: Value) -> PodInputs {
    let change = |pod: &mut Value| {
        pod["spec"] = spec;
        pod["status"] = status;
    };
    build_for(&provider(capabilities), change).unwrap().0
}

fn gap_reasons(inputs: &PodInputs) -> Vec<&str> {
    inputs.gaps.iter().map(|gap| &*gap.reason).collect()
}

#[test]
fn a_missing_source_holds_its_container_behind_a_variable_and_the_pod_behind_a_volume() {
    use Capability::*;
    let needy = json!({"name": "needy", "envFrom": [{"secretRef": {"name": "absent"}}]});
    let by_variable = json!({"containers": [needy, {"name": "other"}]});
    let mut unused = by_variable.clone();
    unused["volumes"] = json!([{"name": "v", "secret": {"secretName": "absent"}}]);
    let mut by_volume = unused.clone();
    by_volume["containers"][1]["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);

    for resolver in [[Environment, VolumeFiles], [OwnEnvironment, Secrets]] {
        let build = |more: &[Capability], spec: &Value| {
            let info = GetInfoResponse {
                volume_types: vec!["*".into()],
                ..provider(&[&resolver, more].concat())
            };
            build_for(&info, |pod| pod["spec"] = spec.clone())
                .unwrap()
                .0
        };
        let without = build(&[], &by_variable);
        assert_eq!(gap_reasons(&without), ["CreateContainerConfigError"]);
        assert_eq!(
            gap_reasons(&build(&[HeldContainers], &by_variable)),
            [""; 0]
        );
        assert_eq!(gap_reasons(&build(&[HeldContainers], &unused)), [""; 0]);
        assert_eq!(
            gap_reasons(&build(&[HeldContainers], &by_volume)),
            ["FailedMount"]
        );
    }

    let pod = sent(&[Environment, HeldContainers], by_variable, Value::Null).pod;
    assert!(pod.containers[0].unresolved && !pod.containers[1].unresolved);
    assert_eq!(
        pod.containers[0].unresolved_message,
        r#"secret "absent" not found"#
    );
}

#[test]
fn an_ephemeral_container_that_has_had_its_turn_is_not_sent_with_a_new_start() {
    let spec = json!({
        "containers": [{"name": "c"}],
        "ephemeralContainers": [{"name": "old"}, {"name": "new", "targetContainerName": "c"}],
    });
    let status = json!({"ephemeralContainerStatuses": [{"name": "old", "state": {"running": {}}}]});
    let pod = sent(&[Capability::EphemeralContainers], spec.clone(), status).pod;
    let [debug] = &pod.ephemeral_containers[..] else {
        panic!("{:?}", pod.ephemeral_containers)
    };
    assert_eq!([&debug.name, &debug.target], ["new", "c"]);
    assert!(!pod.manifest_json.contains("old"));
    assert!(
        sent(&[], spec, Value::Null)
            .pod
            .ephemeral_containers
            .is_empty()
    );
}

#[test]
fn the_new_capabilities_leave_the_digest_of_an_ordinary_pod_as_it_is() {
    use Capability::*;
    let policy = json!([{"resourceName": "cpu", "restartPolicy": "NotRequired"}]);
    let spec = json!({"containers": [{"name": "c", "resizePolicy": policy}], "hostname": "h"});
    let all = [
        Environment,
        EphemeralContainers,
        Resize,
        ContainerRestartRules,
        HeldContainers,
        FileVariables,
        SharedProcesses,
        StopSignals,
        PodResources,
        HostNames,
    ];
    let digest = |capabilities| sent(capabilities, spec.clone(), Value::Null).digest;
    assert_eq!(digest(&all), digest(&all[..1]));
}

#[test]
fn one_notice_lists_what_is_ignored_and_what_is_not_declared() {
    let info = GetInfoResponse {
        ignored_fields: vec!["containers.tty".into(), "hostPID".into(), "hostIPC".into()],
        ..provider(&[])
    };
    let spec = json!({
        "containers": [{"name": "c", "tty": true, "resources": {"limits": {"a.test/gpu": "1"}}}],
        "hostIPC": true,
        "shareProcessNamespace": true,
    });
    let (inputs, _) = build_for(&info, |pod| pod["spec"] = spec).unwrap();
    assert_eq!(
        inputs.ignored.unwrap().message,
        "provider p ignores containers.tty, hostIPC, and has not declared that it honours \
         shareProcessNamespace, and offers no a.test/gpu on this node"
    );
    assert_eq!(build_for(&info, |_| ()).unwrap().0.ignored, None);
}
