use std::{collections::VecDeque, time::Duration};

use farnode_core::keys;
use farnode_kube::{ApiError, reflector::Via};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::*;
use crate::overflow::{
    claims::ClaimFacts,
    grant::granting_patch,
    index::OverflowNamespace,
    pods::{GrantedPod, ResidentPod},
};

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn merge(base: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) if base.is_object() => {
            for (key, value) in fields {
                merge(&mut base[key], value);
            }
        }
        other => *base = other,
    }
}

/// The provider's one node, with 4 CPUs.
fn node(provider: &str, patch: Value) -> Arc<Node> {
    let taint = json!({"key": keys::PROVIDER_TAINT, "value": provider, "effect": "NoSchedule"});
    let mut node = json!({
        "metadata": {
            "name": provider,
            "labels": {keys::PROVIDER: provider},
            "annotations": {
                keys::CAPABILITIES: "pods,init-containers,volume:persistentVolumeClaim",
                keys::REFUSED_FIELDS: "hostNetwork",
            },
        },
        "spec": {"taints": [taint]},
        "status": {
            "allocatable": {"cpu": "4", "pods": "100"},
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    });
    merge(&mut node, patch);
    Arc::new(serde_json::from_value(node).unwrap())
}

/// It asks for one CPU, and has been unschedulable since second 0.
fn pod(name: &str, patch: Value) -> Value {
    let unschedulable = json!({
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "lastTransitionTime": at(0),
    });
    let mut pod = json!({
        "metadata": {"namespace": "n", "name": name, "uid": name, "resourceVersion": "1"},
        "spec": {"containers": [{"name": "c", "resources": {"requests": {"cpu": "1"}}}]},
        "status": {"conditions": [unschedulable]},
    });
    merge(&mut pod, patch);
    pod
}

/// One namespace, which overflows to a and then b after 10 s.
fn index(limit: &[(&str, &str)]) -> OverflowIndex {
    let providers = vec!["a".to_owned(), "b".to_owned()];
    let mut index = OverflowIndex::new(providers.clone(), Duration::from_secs(30));
    let limit = limit
        .iter()
        .map(|(name, most)| (name.to_string(), most.parse().unwrap()));
    let policy = OverflowPolicy {
        providers,
        wait: Duration::from_secs(10),
        limit: limit.collect(),
        returns: false,
    };
    let namespace = OverflowNamespace {
        about: Default::default(),
        policy: Ok(policy),
        announced_at: None,
    };
    index.namespaces.insert("n".into(), namespace);
    index
}

fn name_of(pod: &Value) -> ObjectName {
    ("n".into(), pod["metadata"]["name"].as_str().unwrap().into())
}

fn see_waiting(index: &mut OverflowIndex, pod: &Value, now: Timestamp) {
    index.put_waiting(
        name_of(pod),
        WaitingPod::read(&pod.to_string(), Via::List, now),
    );
}

fn see_granted(index: &mut OverflowIndex, pod: &Value, now: Timestamp) {
    let typed: Pod = serde_json::from_value(pod.clone()).unwrap();
    index.put_granted(&name_of(pod).1, GrantedPod::read(&typed), now);
}

fn grant(pod: &mut Value, provider: &str, now: Timestamp) {
    let waiting = WaitingPod::read(&pod.to_string(), Via::List, now).unwrap();
    merge(
        pod,
        granting_patch(&waiting.pod, &waiting.verdict, provider, now),
    );
    touch(pod);
}

fn touch(pod: &mut Value) {
    let version = &mut pod["metadata"]["resourceVersion"];
    *version = json!((version.as_str().unwrap().parse::<u32>().unwrap() + 1).to_string());
}

/// Each grant, as POD:PROVIDER.
fn grants(plan: &OverflowPlan) -> Vec<String> {
    let grants = plan.grants.iter();
    grants
        .map(|it| format!("{}:{}", it.pod.1, it.provider))
        .collect()
}

fn both() -> [Arc<Node>; 2] {
    [node("a", json!({})), node("b", json!({}))]
}

#[test]
fn a_wait_never_ends_early_and_survives_a_restart() {
    for (first_seen, end) in [(0, 10), (500, 11)] {
        let mut index = index(&[]);
        see_waiting(&mut index, &pod("p", json!({})), at(first_seen));
        see_waiting(&mut index, &pod("p", json!({})), at(first_seen + 5));
        let early = plan(&index, &both(), at(end - 1));
        assert!(early.grants.is_empty() && early.next == Some(at(end)));
        assert_eq!(grants(&plan(&index, &both(), at(end))), ["p:a"]);
    }
}

#[test]
fn the_time_behind_a_scheduling_gate_is_no_part_of_the_wait() {
    let ungated = WaitingPod::read(&pod("p", json!({})).to_string(), Via::Watch, at(600));
    assert_eq!(ungated.unwrap().history.since, at(600));
}

#[test]
fn a_cache_that_is_behind_causes_no_second_write() {
    let mut index = index(&[]);
    let mut pod = pod("p", json!({}));
    see_waiting(&mut index, &pod, at(0));
    grant(&mut pod, "a", at(10));
    pod["spec"]["nodeName"] = json!("a");
    see_granted(&mut index, &pod, at(10));
    assert!(plan(&index, &both(), at(20)).grants.is_empty());
}

#[test]
fn a_grant_that_fails_is_sent_ever_more_rarely_and_to_a_provider_that_still_fits() {
    let mut index = index(&[("pods", "1")]);
    let pod = pod("p", json!({}));
    see_waiting(&mut index, &pod, at(0));
    let failure = Err(ApiError {
        code: Some(500),
        message: String::new(),
    });
    for (sent, next) in [(10, 11), (11, 13), (13, 17)] {
        index.reserve(&name_of(&pod), "a", "a");
        index.note_answer("p", "1", &failure, at(sent));
        assert_eq!(plan(&index, &both(), at(sent)).next, Some(at(next)));
    }
    assert!(index.taken().is_empty());
    assert_eq!(grants(&plan(&index, &both()[1..], at(17))), ["p:b"]);
}

#[test]
fn affinities_to_the_pods_of_a_node_are_judged() {
    let plan_for = |sort: &str, app: &str| {
        let selector = json!({"matchLabels": {"app": app}});
        let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": selector});
        let affinity = json!({sort: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        let patch = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"affinity": affinity}});
        let mut index = index(&[]);
        for name in ["p", "q", "r"] {
            see_waiting(&mut index, &pod(name, patch.clone()), at(0));
        }
        plan(&index, &both(), at(10))
    };
    let apart = plan_for("podAntiAffinity", "web");
    assert_eq!(grants(&apart), ["p:a", "q:b"]);
    assert!(apart.staying[0].1.contains("podAntiAffinity"));
    assert!(
        plan_for("podAffinity", "db").staying[2]
            .1
            .contains("podAffinity")
    );
    assert_eq!(
        grants(&plan_for("podAffinity", "web")),
        ["p:a", "q:a", "r:a"]
    );
}

#[test]
fn a_provider_is_passed_over_while_it_is_too_full_for_a_granted_pod() {
    let mut index = index(&[]);
    see_waiting(&mut index, &pod("p", json!({})), at(0));
    let mut earlier = pod("earlier", json!({}));
    grant(&mut earlier, "a", at(0));
    earlier["spec"]["nodeName"] = json!("a");
    for (reason, expected) in [("ProviderFull", "p:b"), ("ContainerCreating", "p:a")] {
        let waiting = json!({"name": "c", "state": {"waiting": {"reason": reason}}});
        earlier["status"]["containerStatuses"] = json!([waiting]);
        see_granted(&mut index, &earlier, at(1));
        assert_eq!(grants(&plan(&index, &both(), at(10))), [expected]);
    }
}

#[test]
fn some_pods_are_left_alone() {
    let daemon_set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d", "controller": true});
    let gated = json!({"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"});
    for patch in [
        json!({"status": {"nominatedNodeName": "home"}}),
        json!({"status": {"conditions": [gated]}}),
        json!({"status": {"conditions": []}}),
        json!({"metadata": {"deletionTimestamp": at(1)}}),
        json!({"metadata": {"ownerReferences": [daemon_set]}}),
        json!({"metadata": {"annotations": {keys::OVERFLOW: "Disabled"}}}),
        json!({"metadata": {"annotations": {keys::OVERFLOW: "false"}}}),
    ] {
        let json = pod("p", patch).to_string();
        assert!(
            WaitingPod::read(&json, Via::List, at(0)).is_none(),
            "{json}"
        );
    }
}

#[test]
fn the_first_provider_is_filled_first_and_priority_gets_the_last_of_a_limit() {
    let mut index = index(&[("cpu", "3")]);
    let resident = ResidentPod {
        uid: "other".into(),
        node: "a".into(),
        labels: Default::default(),
        requests: [("cpu".into(), "2".parse().unwrap())].into(),
    };
    index
        .residents
        .insert(("other".into(), "other".into()), resident);
    for name in ["p", "q", "r"] {
        see_waiting(&mut index, &pod(name, json!({})), at(0));
    }
    see_waiting(
        &mut index,
        &pod("z", json!({"spec": {"priority": 5}})),
        at(0),
    );

    let plan = plan(&index, &both(), at(10));
    assert_eq!(grants(&plan), ["z:a", "p:a", "q:b"]);
    assert_eq!(
        plan.staying[0].1,
        "it would pass its namespace's limit of cpu=3"
    );
}

#[test]
fn a_pod_that_its_provider_does_not_take_gets_the_next_and_counts_once() {
    let mut index = index(&[("pods", "1")]);
    let mut pod = pod("p", json!({}));
    grant(&mut pod, "a", at(10));
    see_waiting(&mut index, &pod, at(10));
    see_granted(&mut index, &pod, at(10));
    // A scheduler that is merely slow is waited for.
    assert!(plan(&index, &both(), at(200)).grants.is_empty());

    // So is one whose attempt began before the grant.
    pod["metadata"]["generation"] = json!(2);
    pod["status"]["conditions"][0]["message"] = json!("tried again");
    pod["status"]["conditions"][0]["observedGeneration"] = json!(1);
    see_waiting(&mut index, &pod, at(11));
    assert!(plan(&index, &both(), at(200)).grants.is_empty());

    pod["status"]["conditions"][0]["observedGeneration"] = json!(2);
    see_waiting(&mut index, &pod, at(11));
    assert!(plan(&index, &both(), at(24)).grants.is_empty());
    assert_eq!(grants(&plan(&index, &both(), at(25))), ["p:b"]);
}

#[test]
fn a_pod_that_stays_is_told_why() {
    let volume = |volume: Value| json!({"volumes": [volume]});
    let claim = |name| volume(json!({"name": "v", "persistentVolumeClaim": {"claimName": name}}));
    let spread = json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"});
    let gpu = json!({"name": "c", "resources": {"requests": {"example.test/gpu": "1"}}});
    let sidecar = json!({"name": "s", "restartPolicy": "Always"});
    let of_pods = [
        (
            json!({"nodeSelector": {"disk": "ssd"}}),
            "matches its selectors",
        ),
        (json!({"os": {"name": "windows"}}), "matches its selectors"),
        (
            json!({"topologySpreadConstraints": [spread]}),
            "the label zone",
        ),
        (json!({"overhead": {"cpu": "4"}}), "large enough in cpu"),
        (
            json!({"containers": [gpu]}),
            "large enough in example.test/gpu",
        ),
        (
            json!({"initContainers": [sidecar]}),
            "does not support sidecars",
        ),
        (json!({"hostNetwork": true}), "does not support hostNetwork"),
        (
            volume(json!({"name": "v", "newer": {}})),
            "newer volumes (v)",
        ),
        (claim("missing"), "its claim missing does not exist"),
        (claim("home"), "its claim home is storage at home"),
        (claim("elsewhere"), "does not have the storage"),
        (json!({"resourceClaims": [{"name": "g"}]}), "resourceClaims"),
        (
            json!({"tolerations": [{"operator": "Exists"}]}),
            "open to it already",
        ),
    ];
    let own = crate::overflow::grant::provider_taint("a");
    let other = json!({"key": "gpu", "effect": "NoSchedule"});
    let of_nodes = [
        (json!({"status": {"conditions": []}}), "NotReady"),
        (json!({"spec": {"unschedulable": true}}), "cordoned"),
        (json!({"spec": {"taints": [other]}}), "lacks the taint"),
        (
            json!({"spec": {"taints": [own, other]}}),
            "has the taint gpu",
        ),
        (
            json!({"metadata": {"labels": {keys::PROVIDER: "c"}}}),
            "a has no node",
        ),
    ];

    let why = |spec: Value, node_patch: Value| {
        let mut index = index(&[]);
        index.own_classes.insert("far".into());
        for (name, class, selected) in [
            ("home", "near", None),
            ("elsewhere", "far", Some("x")),
            ("new", "far", None),
        ] {
            let annotations = selected.map(|it| json!({"volume.kubernetes.io/selected-node": it}));
            let claim = json!({"metadata": {"annotations": annotations}, "spec": {"storageClassName": class}});
            let facts = ClaimFacts::of(&serde_json::from_value(claim).unwrap());
            index.claims.insert(("n".into(), name.into()), facts);
        }
        see_waiting(&mut index, &pod("p", json!({"spec": spec})), at(0));
        let mut plan = plan(&index, &[node("a", node_patch)], at(10));
        plan.staying.pop().map(|(_, why)| why).unwrap_or_default()
    };
    for (spec, words) in of_pods {
        let why = why(spec, json!({}));
        assert!(why.contains(words), "no {words:?} in {why:?}");
    }
    for (node_patch, words) in of_nodes {
        let why = why(json!({}), node_patch);
        assert!(why.contains(words), "no {words:?} in {why:?}");
    }
    assert_eq!(why(claim("new"), json!({})), "");
    assert_eq!(
        why(json!({"initContainers": [{"name": "i"}]}), json!({})),
        ""
    );
}

/// The API server, a leader, and the two watches and the requests between them.
struct OverflowModel {
    random: fastrand::Rng,
    pods: Vec<Value>,
    index: OverflowIndex,
    waiting_watch: VecDeque<Value>,
    granted_watch: VecDeque<Value>,
    /// Each grant that is on its way, with the version that it is for.
    requests: Vec<(PlannedGrant, String)>,
    now: Timestamp,
}

impl OverflowModel {
    const LIMIT: usize = 5;

    fn new(seed: u64) -> Self {
        let pods: Vec<_> = (0..12).map(|n| pod(&n.to_string(), json!({}))).collect();
        Self {
            random: fastrand::Rng::with_seed(seed),
            waiting_watch: pods.iter().rev().cloned().collect(),
            pods,
            index: index(&[("pods", "5")]),
            granted_watch: VecDeque::new(),
            requests: Vec::new(),
            now: at(100),
        }
    }

    fn granted(&self) -> impl Iterator<Item = &Value> {
        let pods = self.pods.iter();
        pods.filter(|pod| pod["metadata"]["labels"].is_object())
    }

    fn publish(&mut self, number: usize) {
        let pod = &self.pods[number];
        self.waiting_watch.push_back(pod.clone());
        if pod["metadata"]["labels"].is_object() {
            self.granted_watch.push_back(pod.clone());
        }
    }

    fn plan(&mut self) {
        self.index.expire_reservations(self.now);
        for grant in plan(&self.index, &both(), self.now).grants {
            self.index.reserve(&grant.pod, &grant.provider, &grant.node);
            let version = self.index.waiting[&grant.pod].version().to_owned();
            self.requests.push((grant, version));
        }
    }

    fn answer(&mut self, has_faults: bool) {
        let Some((planned, version)) = self.requests.pop() else {
            return;
        };
        let failure = |code| ApiError {
            code: Some(code),
            message: String::new(),
        };
        let number: usize = planned.pod.1.parse().unwrap();
        let fault = if has_faults { self.random.u8(..4) } else { 9 };
        let mut answer = Err(failure(409));
        if fault != 0 && self.pods[number]["metadata"]["resourceVersion"] == version {
            grant(&mut self.pods[number], &planned.provider, self.now);
            self.publish(number);
            answer = Ok(());
        }
        if fault <= 1 {
            answer = Err(failure(500));
        }
        self.index
            .note_answer(&planned.pod.1, &version, &answer, self.now);
    }

    /// The new leader lists the granted pods, but may get its waiting ones from an old cache.
    fn fail_over(&mut self) {
        let stale = std::mem::replace(&mut self.index, index(&[("pods", "5")]));
        self.index.waiting = stale.waiting;
        self.requests.clear();
        self.granted_watch.clear();
        for pod in self.granted().cloned().collect::<Vec<_>>() {
            see_granted(&mut self.index, &pod, self.now);
        }
    }

    fn step(&mut self, has_faults: bool) {
        match self.random.u8(..20) {
            0..4 => self.plan(),
            4..8 => self.answer(has_faults),
            8..13 => {
                if let Some(pod) = self.waiting_watch.pop_front() {
                    see_waiting(&mut self.index, &pod, self.now);
                }
            }
            13..15 => {
                if let Some(pod) = self.granted_watch.pop_front() {
                    see_granted(&mut self.index, &pod, self.now);
                }
            }
            15..17 => self.now = later(self.now, Duration::from_secs(1)),
            17 if has_faults => self.fail_over(),
            18 if has_faults => {
                let number = self.random.usize(..self.pods.len());
                self.pods[number]["spec"]["priority"] = json!(self.random.i32(0..9));
                touch(&mut self.pods[number]);
                self.publish(number);
            }
            _ => {}
        }
    }
}

#[test]
fn a_limit_holds_and_is_reached_through_late_watches_lost_answers_and_failovers() {
    for seed in 0..100 {
        let mut model = OverflowModel::new(seed);
        for step in 0..600 {
            model.step(step < 150);
            assert!(
                model.granted().count() <= OverflowModel::LIMIT,
                "seed {seed}"
            );
        }
        assert_eq!(model.granted().count(), OverflowModel::LIMIT, "seed {seed}");
    }
}
