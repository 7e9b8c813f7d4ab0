mod column;

use farnode_proto::provider::{Container, File, Volume};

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
        name: "web.0".into(),
        hostname: "web.0".into(),
        volumes: vec![Volume {
            name: "api".into(),
            files: vec![token],
            ..Default::default()
        }],
        ephemeral_containers: vec![Container {
            name: "debug".into(),
            ..Default::default()
        }],
        node_labels: vec!["zone".into(), "kubernetes.io/hostname".into()],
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
        json!([
            {"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute"},
            {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute"},
            {"key": "gpu"},
            {"key": "own", "operator": "Exists"},
        ])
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
        env[7],
        field("N", "metadata.annotations['farnode.dev/origin-name']")
    );
    assert_eq!(env[8]["value"], "g");

    let text = copy.manifest.to_string();
    for absent in ["serviceAccountToken\"", "unsent", "gang"] {
        assert!(!text.contains(absent), "{text}");
    }
    assert_eq!(copy.secrets[0]["data"], json!({"api.0": "aG9tZQ=="}));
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

#[test]
fn a_tokens_file_keeps_its_owner() {
    let token = json!({"serviceAccountToken": {"path": "token", "user": 7}});
    let volumes = json!([{"name": "api", "projected": {"sources": [token]}}]);
    let spec = spec_of(&[], json!({}), json!({"volumes": volumes}));
    let source = &spec["volumes"][0]["projected"]["sources"][0];
    assert_eq!(source["secret"]["items"][0]["user"], 7);
}

fn spec_of(flags: &[&str], labels: Value, mut spec: Value) -> Value {
    spec["containers"] = json!([]);
    translated(flags, labels, spec).unwrap().manifest["spec"].take()
}

#[test]
fn label_keys_are_merged_once_whether_or_not_home_has_merged_them() {
    let rule = |key, operator| json!({"key": key, "operator": operator, "values": ["1"]});
    for merged_at_home in [
        json!([rule("hash", "In"), rule("tenant", "NotIn")]),
        json!([]),
    ] {
        let term = json!({
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchExpressions": merged_at_home},
            "matchLabelKeys": ["hash", "absent"],
            "mismatchLabelKeys": ["tenant"],
        });
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
        let spec = json!({"affinity": {"podAntiAffinity": required}});
        let spec = spec_of(&[], json!({"hash": "1", "tenant": "1"}), spec);

        let mut ours = example("c").labels();
        ours.insert(origin::NAMESPACE_LABEL.into(), "ns".into());
        let rules = json!([rule("hash", "In"), rule("tenant", "NotIn")]);
        let expected = json!([{
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchLabels": ours, "matchExpressions": rules},
        }]);
        let terms = &spec["affinity"]["podAntiAffinity"];
        assert_eq!(
            terms["requiredDuringSchedulingIgnoredDuringExecution"],
            expected
        );
    }
}

#[test]
fn a_hard_spread_becomes_the_only_soft_one_for_its_key() {
    let constraints = json!([
        {"topologyKey": "rack", "maxSkew": 5, "whenUnsatisfiable": "ScheduleAnyway"},
        {
            "topologyKey": "rack",
            "maxSkew": 1,
            "whenUnsatisfiable": "DoNotSchedule",
            "minDomains": 3,
        },
    ]);
    let spec = spec_of(
        &[],
        json!({}),
        json!({"topologySpreadConstraints": constraints}),
    );
    let soft = json!({"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"});
    assert_eq!(spec["topologySpreadConstraints"], json!([soft]));
}

#[test]
fn only_an_exact_term_that_home_has_not_decided_stays_required() {
    let host = "kubernetes.io/hostname";
    let with = |key: &str| json!({"matchLabels": {key: "a"}});
    for (key, selector, field, namespaces, stays) in [
        (host, with("app"), "namespaces", json!(["shop"]), true),
        (
            host,
            with("app"),
            "namespaceSelector",
            with("kubernetes.io/metadata.name"),
            true,
        ),
        (host, with("app"), "namespaceSelector", with("team"), false),
        (host, with("gang"), "namespaces", json!([]), false),
        ("rack", with("app"), "namespaces", json!([]), true),
        ("zone", with("app"), "namespaces", json!([]), false),
    ] {
        let term = json!({"topologyKey": key, "labelSelector": selector, field: namespaces});
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
        let spec = json!({"affinity": {"podAffinity": required}});
        let spec = spec_of(&["--ignore-labels=gang"], json!({}), spec);

        let terms = &spec["affinity"]["podAffinity"];
        let required = &terms["requiredDuringSchedulingIgnoredDuringExecution"][0];
        let preferred = &terms["preferredDuringSchedulingIgnoredDuringExecution"][0];
        assert_eq!(
            (required.is_object(), preferred.is_object()),
            (stays, !stays),
            "{term}"
        );
        let text = terms.to_string();
        assert!(text.contains(keys::ORIGIN_CLUSTER), "{text}");
        assert!(!text.contains("team") && !text.contains("gang"), "{text}");
    }
}

#[test]
fn the_pool_does_not_override_the_platform_that_the_pod_asks_for() {
    let flags = ["--remote-node-selector=kubernetes.io/arch=amd64"];
    let spec = json!({"nodeSelector": {"kubernetes.io/arch": "arm64"}});
    let spec = serde_json::from_value(spec_of(&flags, json!({}), spec)).unwrap();
    for arch in ["amd64", "arm64"] {
        let labels = [("kubernetes.io/arch".to_owned(), arch.to_owned())].into();
        assert!(
            !farnode_rules::placement::selects(&spec, "n", &labels),
            "{arch}"
        );
    }
}

#[test]
fn our_variables_yield_to_the_containers_own_by_either_route() {
    let own = json!({"name": "KUBERNETES_SERVICE_HOST", "value": "own"});
    let spec = json!({"containers": [
        {"name": "listed", "env": [own]},
        {"name": "sourced", "envFrom": [{"configMapRef": {"name": "settings"}}]},
    ]});
    let copy = translated(&[], json!({}), spec).unwrap();
    let containers = &copy.manifest["spec"]["containers"];

    let hosts = items(&containers[0]["env"]).filter(|one| one["name"] == own["name"]);
    assert_eq!(Vec::from_iter(hosts), [&own]);
    assert_eq!(containers[1]["env"], Value::Null);
    let sources = &containers[1]["envFrom"];
    assert_eq!(
        sources[0]["secretRef"]["name"],
        copy.secrets[0]["metadata"]["name"]
    );
    assert!(text(&sources[1]["configMapRef"]["name"]).starts_with("settings-"));
}

#[test]
fn a_label_of_the_authors_that_is_one_of_our_marks_is_named() {
    let labels = json!({origin::UID_LABEL: "another"});
    let copy = translated(&[], labels, json!({"containers": []})).unwrap();
    assert_eq!(copy.manifest["metadata"]["labels"][origin::UID_LABEL], "u");
    assert_eq!(copy.overridden_keys, [origin::UID_LABEL]);
}

#[test]
fn a_name_with_dots_stays_the_host_name_where_kubernetes_allows_that() {
    let plain = spec_of(&[], json!({}), json!({}));
    assert_eq!(plain["hostnameOverride"], "web.0");
    for field in ["hostNetwork", "setHostnameAsFQDN"] {
        let spec = spec_of(&[], json!({}), json!({field: true}));
        assert_eq!(
            (text(&spec["hostname"]), spec.get("hostnameOverride")),
            ("web-0", None)
        );
    }
}

#[test]
fn an_ephemeral_container_is_translated_as_any_other_and_kept_apart() {
    let container = |name| json!({"name": name, "envFrom": [{"secretRef": {"name": "login"}}]});
    let ephemeral = [container("unsent"), container("debug")];
    let spec = json!({"containers": [container("c")], "ephemeralContainers": ephemeral});
    let copy = translated(&[], json!({}), spec).unwrap();

    let spec = &copy.manifest["spec"];
    assert_eq!(spec.get("ephemeralContainers"), None);
    let mut expected = spec["containers"].clone();
    expected[0]["name"] = "debug".into();
    assert_eq!(json!(copy.ephemeral_containers), expected);
}

#[test]
fn only_a_used_volumes_source_must_be_there_before_the_pod() {
    for (mounts, is_unused) in [(json!([{"name": "api"}]), false), (json!([]), true)] {
        let login = json!([{"secretRef": {"name": "login"}}]);
        let spec = json!({
            "containers": [{"name": "c", "envFrom": login, "volumeMounts": mounts}],
            "volumes": [{"name": "api", "configMap": {"name": "files"}}],
        });
        let needs = translated(&[], json!({}), spec).unwrap().needs;
        let needs = needs.iter().map(|need| (&need.name[..5], need.optional));
        assert_eq!(
            Vec::from_iter(needs),
            [("files", is_unused), ("login", true)]
        );
    }
}
