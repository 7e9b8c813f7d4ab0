use farnode_proto::provider::{File, Volume};

use super::*;
use crate::{flags::try_parse, translate::origin::example};

fn translated(flags: &[&str], labels: Value, spec: Value) -> Result<PodCopy, Status> {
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
    let args = try_parse(flags).unwrap();
    let translator = PodTranslator {
        origin: example("c").into(),
        pool: args.pool_settings().into(),
        ignored_labels: args.ignore_labels,
    };
    translator.translate(&pod, &Revision::default(), Some("a"))
}

#[test]
fn what_chose_the_node_gives_way_to_the_pool_and_the_rest_is_copied() {
    let spec = json!({
        "containers": [{"name": "c"}],
        "novel": {"field": 1},
        "nodeName": "far",
        "priority": 7,
        "restartPolicy": "Never",
        "nodeSelector": {"type": "virtual-kubelet", "kubernetes.io/arch": "arm64"},
        "tolerations": [
            {"operator": "Exists"},
            {"key": "burst"},
            {"key": "virtual-kubelet.io/provider"},
            {"key": "gpu"},
        ],
    });
    let flags = [
        "--split-by=zone",
        "--remote-node-selector=pool=x, !spot",
        "--remote-toleration=own",
    ];
    let spec = &translated(&flags, json!({}), spec).unwrap().manifest["spec"];

    assert_eq!(spec["novel"]["field"], 1);
    assert_eq!(spec["restartPolicy"], "Never");
    assert_eq!(spec["nodeName"], Value::Null);
    assert_eq!(spec["priority"], Value::Null);
    assert_eq!(
        spec["nodeSelector"],
        json!({"kubernetes.io/arch": "arm64", "pool": "x", "zone": "a"})
    );
    assert_eq!(
        spec["tolerations"],
        json!([{"key": "gpu"}, {"key": "own", "operator": "Exists"}])
    );
    let affinity = spec["affinity"].to_string();
    assert!(affinity.contains("spot"));
    assert!(affinity.contains(keys::CLUSTER_NODE));
}

#[test]
fn identity_and_tokens_are_homes() {
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let spec = json!({
        "containers": [{
            "name": "c",
            "env": [field("N", "metadata.name"), field("G", "metadata.labels['gang']")],
            "volumeMounts": [
                {"name": "api", "mountPath": "/a"},
                {"name": "unsent", "mountPath": "/b"},
            ],
        }],
        "volumes": [
            {"name": "api", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}},
            {"name": "unsent"},
        ],
    });
    let copy = translated(&["--ignore-labels=gang"], json!({"gang": "g"}), spec).unwrap();

    let env = &copy.manifest["spec"]["containers"][0]["env"];
    assert_eq!(env[0]["value"], "fd00::1");
    assert_eq!(
        env[4],
        field("N", "metadata.annotations['farnode.dev/origin-name']")
    );
    assert_eq!(env[5]["value"], "g");

    let text = copy.manifest.to_string();
    for absent in ["serviceAccountToken\"", "unsent", "gang"] {
        assert!(!text.contains(absent), "{text}");
    }
    assert_eq!(
        copy.token_secret.unwrap()["data"],
        json!({"api.0": "aG9tZQ=="})
    );
}

#[test]
fn a_copy_is_not_copied_on() {
    let labels = json!({keys::ORIGIN_CLUSTER: "other"});
    let result = translated(&[], labels, json!({"containers": []}));
    assert!(result.err().unwrap().message().contains("another cluster"));
}

#[test]
fn a_patch_touches_only_what_changed_at_home() {
    let unchanged = json!({"name": "a", "image": "same"});
    let spec = |image| json!({"containers": [unchanged, {"name": "b", "image": image}]});
    let earlier = translated(&[], json!({"old": "1"}), spec("1")).unwrap();
    let later = translated(&[], json!({"new": "2"}), spec("2")).unwrap();
    let patch = update_patch(&later.manifest, &earlier.record);

    assert_eq!(
        patch["spec"],
        json!({"containers": [{"name": "b", "image": "2"}]})
    );
    assert_eq!(patch["metadata"]["labels"].get("old"), Some(&Value::Null));
    assert_eq!(patch["metadata"]["labels"]["new"], "2");
}

#[test]
fn required_affinity_keeps_only_the_platform() {
    let rules = json!([
        {"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]},
        {"key": "type"},
    ]);
    let spec = json!({
        "containers": [],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": rules}],
        }}},
    });
    let copy = translated(&[], json!({}), spec).unwrap();

    let affinity = copy.manifest["spec"]["affinity"].to_string();
    assert!(affinity.contains("amd64"));
    assert!(affinity.contains(keys::CLUSTER_NODE));
    assert!(!affinity.contains("\"type\""));
}
