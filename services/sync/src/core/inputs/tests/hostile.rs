//! Small pods that stand for a great deal of work.

use std::sync::LazyLock;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::core::limits::MAX_INPUT_BYTES;

/// The size of what each [`Amplifier`] repeats.
const UNIT: usize = 256 << 10;

pub fn large_source() -> Arc<SourceContent> {
    static LARGE: LazyLock<Arc<SourceContent>> = LazyLock::new(|| {
        Arc::new(SourceContent {
            data: [(".dockerconfigjson".into(), vec![b'x'; UNIT])].into(),
            ..Default::default()
        })
    });
    LARGE.clone()
}

pub fn binary_source() -> Arc<SourceContent> {
    Arc::new(SourceContent {
        data: (0..1000).map(|key| (key.to_string(), vec![0])).collect(),
        ..Default::default()
    })
}

/// Its links count for about one [`UNIT`]. It is in the namespace `crowded`.
pub fn service_with_many_ports() -> ((String, String), ServiceAddress) {
    let port = |number| ExposedPort {
        name: None,
        number,
        protocol: "TCP".into(),
    };
    let address = ServiceAddress {
        ip: "10.0.0.3".into(),
        ports: (1000..2200).map(port).collect(),
    };
    (("crowded".into(), "s".into()), address)
}

fn build(change: impl FnOnce(&mut Value)) -> Result<PodInputs, Blocker> {
    let info = provider(&[
        Capability::Environment,
        Capability::VolumeFiles,
        Capability::Tokens,
        Capability::Dns,
        Capability::Probes,
        Capability::ImagePullSecrets,
    ]);
    build_for(&info, change).map(|(inputs, _)| inputs)
}

#[track_caller]
fn assert_too_large(built: Result<PodInputs, Blocker>, part: &str) {
    let Some(Blocker::Refuse(notice)) = built.err() else {
        panic!("not refused with {part}");
    };
    assert_eq!(notice.reason, "PodTooLarge");
    assert!(notice.message.contains(part), "{}", notice.message);
}

fn list(count: usize, entry: impl Fn(usize) -> Value) -> Value {
    (0..count).map(entry).collect()
}

/// The pod's container, with a variable `A` of one [`UNIT`].
fn with_variable(pod: &mut Value) -> &mut Value {
    let container = &mut pod["spec"]["containers"][0];
    container["env"] = json!([{"name": "A", "value": "x".repeat(UNIT)}]);
    container
}

/// Makes a pod stand for so many times a [`UNIT`].
type Amplifier = fn(&mut Value, usize);

/// Each comes with the part that its refusal names.
const AMPLIFIERS: &[(&str, Amplifier)] = &[
    ("the container c", |pod, times| {
        with_variable(pod)["args"] = list(times, |_| json!("$(A)"));
    }),
    ("the container c", |pod, times| {
        let command = ["$(A)".repeat(times)];
        with_variable(pod)["livenessProbe"] = json!({"exec": {"command": command}});
    }),
    ("the container c", |pod, times| {
        pod["spec"]["volumes"] = json!([{"name": "m", "configMap": {"name": "app"}}]);
        let mount = json!({"name": "m", "mountPath": "/m", "subPathExpr": "$(A)"});
        with_variable(pod)["volumeMounts"] = list(times, |_| mount.clone());
    }),
    // Each of these replaces the one before, so the result is small, and only the work is not.
    ("the container c", |pod, times| {
        let source = json!({"configMapRef": {"name": "large"}});
        pod["spec"]["containers"][0]["envFrom"] = list(times, |_| source.clone());
    }),
    ("the container c", |pod, times| {
        let key = json!({"secretKeyRef": {"name": "large", "key": ".dockerconfigjson"}});
        pod["spec"]["containers"][0]["env"] = list(times, |n| from(&format!("V{n}"), key.clone()));
    }),
    ("the container c", |pod, times| {
        pod["metadata"]["annotations"] = json!({"a": "x".repeat(UNIT)});
        let field = json!({"fieldRef": {"fieldPath": "metadata.annotations['a']"}});
        pod["spec"]["containers"][0]["env"] = list(times, |_| from("V", field.clone()));
    }),
    ("the container c", |pod, times| {
        pod["metadata"]["namespace"] = json!("crowded");
        pod["spec"]["containers"] = list(times, |n| json!({"name": format!("c{n}")}));
    }),
    ("the volume v", |pod, times| {
        let volume = |n| json!({"name": format!("v{n}"), "secret": {"secretName": "large"}});
        pod["spec"]["volumes"] = list(times, volume);
    }),
    ("the volume v", |pod, times| {
        let items = list(
            times,
            |n| json!({"key": ".dockerconfigjson", "path": n.to_string()}),
        );
        let sources = json!([{"configMap": {"name": "large", "items": items}}]);
        pod["spec"]["volumes"] = json!([{"name": "v", "projected": {"sources": sources}}]);
    }),
    ("the volume v", |pod, times| {
        let token = |n: usize| json!({"serviceAccountToken": {"path": n.to_string()}});
        let sources = list(times * 32, token);
        pod["spec"]["volumes"] = json!([{"name": "v", "projected": {"sources": sources}}]);
    }),
    ("its image pull secrets", |pod, times| {
        pod["spec"]["imagePullSecrets"] = list(times, |_| json!({"name": "large"}));
    }),
    ("ConfigMaps and Secrets", |pod, times| {
        let source = |n| json!({"secretRef": {"name": format!("s{n}"), "optional": true}});
        pod["spec"]["containers"][0]["envFrom"] = list(times * 32, source);
    }),
];

#[test]
fn every_way_to_repeat_something_is_counted() {
    for (part, amplify) in AMPLIFIERS {
        assert_eq!(build(|pod| amplify(pod, 4)).unwrap().gaps, []);
        assert_too_large(build(|pod| amplify(pod, 80)), part);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(16),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_built_fits_the_budget_and_only_a_large_pod_is_refused(
        amplifiers in prop::collection::vec((0..AMPLIFIERS.len(), 1..100usize), 1..3),
    ) {
        let built = build(|pod| {
            for (index, times) in &amplifiers {
                AMPLIFIERS[*index].1(pod, *times);
            }
        });
        let asked: usize = amplifiers.iter().map(|(_, times)| times * UNIT).sum();
        match built {
            Ok(inputs) => prop_assert!(inputs.pod.encoded_len() <= MAX_INPUT_BYTES),
            refused => {
                prop_assert!(asked > MAX_INPUT_BYTES * 3 / 4);
                assert_too_large(refused, "");
            }
        }
    }
}

fn doubling(pod: &mut Value) {
    pod["spec"]["containers"][0]["env"] = list(41, |n| match n {
        0 => json!({"name": "V0", "value": "x"}),
        _ => json!({"name": format!("V{n}"), "value": format!("$(V{})", n - 1).repeat(2)}),
    });
}

#[test]
fn a_variable_that_doubles_forty_times_is_refused_once_all_before_it_has_loaded() {
    assert_too_large(build(doubling), "the container c");
    let behind_a_slow_volume = build(|pod| {
        doubling(pod);
        pod["spec"]["volumes"] = json!([{"name": "v", "secret": {"secretName": "slow"}}]);
    });
    assert_eq!(behind_a_slow_volume.err(), Some(Blocker::Loading));
}

/// If each entry of one of these lists searched another, this would take billions of steps.
#[test]
fn long_lists_are_not_searched_for_each_entry() {
    const COUNT: usize = 50_000;
    let built = build(|pod| {
        let options = list(COUNT, |n| json!({"name": (n % (COUNT - 1)).to_string()}));
        pod["spec"]["dnsConfig"] = json!({"options": options});
        let container = &mut pod["spec"]["containers"][0];
        container["env"] = list(COUNT, |n| json!({"name": format!("V{n}"), "value": "x"}));
        container["readinessProbe"] = json!({"exec": {"command": ["$(V0)".repeat(COUNT)]}});
    });
    let options = built.unwrap().pod.dns.unwrap().options;
    assert_eq!(options.len(), COUNT);
    assert_eq!(options[..2], ["ndots:5", "1"]);
    assert_eq!(options[COUNT - 1], "0");
}

#[test]
fn a_thousand_binary_keys_do_not_make_a_thousand_events() {
    let inputs = container(json!({"envFrom": [{"secretRef": {"name": "binary"}}]}));
    assert_eq!(inputs.warnings.len(), 64);
}
