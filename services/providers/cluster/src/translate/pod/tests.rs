use farnode_proto::provider::{File, Volume};

use super::*;
use crate::{flags::try_parse, origin::example};

fn translated(flags: &[&str], labels: Value, spec: Value) -> Result<Translated, Status> {
    let token = File {
        path: "token".into(),
        content: b"home".into(),
        mode: 0,
    };
    let pod = Pod {
        uid: "u".into(),
        namespace: "ns".into(),
        name: "web-0".into(),
        volumes: vec![Volume {
            name: "api".into(),
            files: vec![token],
            ..Default::default()
        }],
        node_taints: vec!["burst".into()],
        api_server: "[fd00::1]:6443".into(),
        manifest_json: json!({"metadata": {"labels": labels}, "spec": spec}).to_string(),
        ..Default::default()
    };
    translate(
        &pod,
        &Revision::default(),
        &example("c"),
        &try_parse(flags).unwrap(),
        Some("a"),
    )
}

#[test]
fn what_chose_the_node_gives_way_to_the_pool_and_the_rest_is_copied() {
    let spec = json!({
        "containers": [{"name": "c"}], "novel": {"field": 1}, "nodeName": "far", "priority": 7, "restartPolicy": "Never",
        "nodeSelector": {"type": "virtual-kubelet", "kubernetes.io/arch": "arm64"},
        "tolerations": [{"operator": "Exists"}, {"key": "burst"}, {"key": "virtual-kubelet.io/provider"}, {"key": "gpu"}],
    });
    let flags = [
        "--split-by=zone",
        "--remote-node-selector=pool=x, !spot",
        "--remote-toleration=own",
    ];
    let spec = &translated(&flags, json!({}), spec).unwrap().pod["spec"];
    assert_eq!(
        [
            &spec["novel"]["field"],
            &spec["restartPolicy"],
            &spec["nodeName"],
            &spec["priority"]
        ],
        [&json!(1), &json!("Never"), &Value::Null, &Value::Null]
    );
    assert_eq!(
        spec["nodeSelector"],
        json!({"kubernetes.io/arch": "arm64", "pool": "x", "zone": "a"})
    );
    assert_eq!(
        spec["tolerations"],
        json!([{"key": "gpu"}, {"key": "own", "operator": "Exists"}])
    );
    assert!(
        ["spot", keys::CLUSTER_NODE]
            .iter()
            .all(|key| spec["affinity"].to_string().contains(key))
    );
}

#[test]
fn identity_and_tokens_are_homes() {
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let env = json!([
        field("N", "metadata.name"),
        field("G", "metadata.labels['gang']")
    ]);
    let spec = json!({
        "containers": [{"name": "c", "env": env, "volumeMounts": [{"name": "api", "mountPath": "/a"}, {"name": "unsent", "mountPath": "/b"}]}],
        "volumes": [{"name": "api", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}, {"name": "unsent"}],
    });
    let copy = translated(&["--ignore-labels=gang"], json!({"gang": "g"}), spec).unwrap();
    let (env, text) = (
        &copy.pod["spec"]["containers"][0]["env"],
        copy.pod.to_string(),
    );
    assert_eq!([&env[0]["value"], &env[5]["value"]], ["fd00::1", "g"]);
    assert_eq!(
        env[4],
        field("N", "metadata.annotations['farnode.dev/origin-name']")
    );
    assert!(
        ["serviceAccountToken\"", "unsent", "gang"]
            .iter()
            .all(|word| !text.contains(word)),
        "{text}"
    );
    assert_eq!(copy.tokens.unwrap()["data"], json!({"api.0": "aG9tZQ=="}));
}

#[test]
fn a_copy_is_not_copied_on() {
    let refusal = translated(
        &[],
        json!({keys::ORIGIN_CLUSTER: "other"}),
        json!({"containers": []}),
    )
    .err()
    .unwrap();
    assert!(refusal.message().contains("another cluster"));
}

#[test]
fn a_patch_touches_only_what_changed_at_home() {
    let spec = |image| json!({"containers": [{"name": "a", "image": "same"}, {"name": "b", "image": image}]});
    let earlier = translated(&[], json!({"old": "1"}), spec("1"))
        .unwrap()
        .record;
    let patch = patch(
        &translated(&[], json!({"new": "2"}), spec("2")).unwrap(),
        &earlier,
    );
    assert_eq!(
        patch["spec"],
        json!({"containers": [{"name": "b", "image": "2"}]})
    );
    assert_eq!(
        (
            patch["metadata"]["labels"].get("old"),
            &patch["metadata"]["labels"]["new"]
        ),
        (Some(&Value::Null), &json!("2"))
    );
}

#[test]
fn required_affinity_keeps_only_the_platform() {
    let rules = json!([{"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]}, {"key": "type"}]);
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": rules}]}});
    let copy = translated(
        &[],
        json!({}),
        json!({"containers": [], "affinity": {"nodeAffinity": required}}),
    )
    .unwrap();
    let affinity = copy.pod["spec"]["affinity"].to_string();
    assert!(
        affinity.contains("amd64")
            && affinity.contains(keys::CLUSTER_NODE)
            && !affinity.contains("\"type\"")
    );
}
