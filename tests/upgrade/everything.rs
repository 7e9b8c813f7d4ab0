//! An upgrade of every process, under running pods, a drain in progress and a pinned DaemonSet.

use farnode_proto::provider::Capability;

use crate::{
    harness::*,
    installation::{Installation, Provider, Service},
    pods, released,
    rollout::{Capabilities, Rollout},
};

const PROVIDERS: [Provider; 3] = [Provider::Process, Provider::Cluster, Provider::Drainable];

const NODE_LABEL: &str = "servicelb.flomesh.io/enablelb";
const MARKER_LABEL: &str = "servicelb.flomesh.io/nodeselector";

enum First {
    Services,
    Providers,
}

#[tokio::test]
async fn an_upgrade_that_begins_with_the_services_disturbs_nothing() {
    upgrade_everything("services-first", First::Services).await;
}

#[tokio::test]
async fn an_upgrade_that_begins_with_the_providers_disturbs_nothing() {
    upgrade_everything("providers-first", First::Providers).await;
}

/// No capability since the release changes what a running pod is sent, so the released provider is
/// made to seem to lack tokens. That changes what a pod with a token is sent, and nothing for a pod
/// without.
#[tokio::test]
async fn a_new_capability_sends_the_pods_that_use_it_again_once() {
    let site = Installation::new("capability", &[Provider::Process]).await;
    let mut rollout = Rollout::start(site, Some(Capability::Tokens)).await;
    let specs = [
        ("affected", json!({})),
        ("affected-once", json!({"restartPolicy": "Never"})),
        ("unaffected", json!({"automountServiceAccountToken": false})),
    ];
    let mut watched = Vec::new();
    for (name, spec) in specs {
        pods::create(&rollout.site, Provider::Process, name, spec).await;
        watched.push((name.to_owned(), Provider::Process));
    }
    rollout.watch(watched).await;
    let sent_again = |rollout: &Rollout| {
        ["affected", "affected-once", "unaffected"].map(|pod| rollout.later_applies(pod).len())
    };

    replace_services(&mut rollout).await;
    assert_eq!(sent_again(&rollout), [0, 0, 0]);

    rollout.replace_provider(Provider::Process).await;
    assert_eq!(sent_again(&rollout), [1, 1, 0]);
    let apply = rollout.later_applies("affected").remove(0);
    assert!(apply.revision.unwrap().tokens_renew_at.is_some());

    // Neither side forgets across a restart that the pods have been sent.
    rollout.replace_provider(Provider::Process).await;
    rollout.replace_service(Service::Sync).await;
    assert_eq!(sent_again(&rollout), [1, 1, 0]);
}

async fn upgrade_everything(name: &str, first: First) {
    let _exclusive = DAEMON_SETS.lock().await;
    let mut site = Installation::new(name, &PROVIDERS).await;
    site.pins_daemon_sets = true;
    let mut rollout = Rollout::start(site, None).await;

    let (mut watched, daemon_set, drain) = tokio::join!(
        create_pods(&rollout.site),
        PinnedDaemonSet::create(&rollout.site),
        BlockedDrain::start(&rollout.site),
    );
    watched.push((daemon_set.pod.clone(), Provider::Process));
    watched.push((drain.pod.clone(), Provider::Drainable));
    rollout.watch(watched).await;
    let released_capabilities = rollout.capabilities();

    match first {
        First::Services => {
            replace_services(&mut rollout).await;
            replace_providers(&mut rollout).await;
        }
        First::Providers => {
            replace_providers(&mut rollout).await;
            replace_services(&mut rollout).await;
        }
    }

    assert_sent_again_only_for_capabilities(&rollout, &released_capabilities);
    drain.finish(&rollout.site).await;
    daemon_set.unpin(&rollout.site).await;
}

/// A pod may be sent once more if its provider has gained a capability, and otherwise not at all.
fn assert_sent_again_only_for_capabilities(rollout: &Rollout, released: &Capabilities) {
    let capabilities = rollout.capabilities();
    let mut excess = Vec::new();
    for pod in rollout.survivors() {
        let has_gained = !capabilities[&pod.provider].is_subset(&released[&pod.provider]);
        let allowed = if has_gained { 1 } else { 0 };
        let applies = rollout.later_applies(&pod.name).len();
        if applies > allowed {
            excess.push((&pod.name, applies));
        }
    }
    assert!(excess.is_empty(), "pods were sent again: {excess:?}");
}

async fn replace_services(rollout: &mut Rollout) {
    for service in Service::ALL {
        rollout.replace_service(service).await;
    }
}

async fn replace_providers(rollout: &mut Rollout) {
    for provider in PROVIDERS {
        rollout.replace_provider(provider).await;
    }
}

/// Creates a pod that restarts and one that runs once, at home and in the remote.
async fn create_pods(site: &Installation) -> Vec<(String, Provider)> {
    let mut created = Vec::new();
    for provider in [Provider::Process, Provider::Cluster] {
        for policy in ["Always", "Never"] {
            let name = format!("{}-{}", site.name_of(provider), policy.to_lowercase());
            pods::create(site, provider, &name, json!({"restartPolicy": policy})).await;
            created.push((name, provider));
        }
    }
    created
}

/// A DaemonSet that the released taint service has pinned to the process provider's node.
struct PinnedDaemonSet {
    as_created: Value,
    as_pinned: Value,
    pod: String,
}

impl PinnedDaemonSet {
    const NAME: &str = "balancer";

    async fn create(site: &Installation) -> Self {
        let rig = site.home();
        let template = merged(
            pods::template(site, Provider::Process, Self::NAME, pods::SERVER),
            json!({
                "metadata": {"annotations": {"farnode.dev/allow-daemonset": "true"}},
                "spec": {"tolerations": [{"operator": "Exists"}]},
            }),
        );
        let set = json!({
            "metadata": {"name": Self::NAME, "labels": {MARKER_LABEL: "false"}},
            "spec": {"selector": {"matchLabels": {"app": Self::NAME}}, "template": template},
        });
        let as_created = rig.create("daemonsets", set).await;
        Self::label_node(site, json!("true")).await;

        // Pinning rolls the DaemonSet, so its first pod may be replaced.
        let is_pinned = |pod: &Value| pod["spec"]["nodeSelector"][NODE_LABEL] == "true";
        let selector = format!("labelSelector=app={}", Self::NAME);
        let rolled = |pods: &[Value]| matches!(pods, [pod] if is_pinned(pod));
        let pods = rig.wait_all("pods", &selector, rolled).await;
        Self {
            as_created,
            as_pinned: rig.get("daemonsets", Self::NAME).await,
            pod: name_of(&pods[0]).to_owned(),
        }
    }

    /// Asserts that the new taint service has left the pin as it was, and can take it back.
    async fn unpin(self, site: &Installation) {
        let rig = site.home();

        // Any value of the label pins, but only "true" leaves a node to run on. The warning about
        // that is the proof that the new service has judged the pinned DaemonSet.
        let warnings = "fieldSelector=reason=NoEligibleNode";
        assert_eq!(rig.list("events", warnings).await, [Value::Null; 0]);
        Self::label_node(site, json!("false")).await;
        rig.event(Self::NAME, "NoEligibleNode").await;
        let set = rig.get("daemonsets", Self::NAME).await;
        for field in ["generation", "labels", "annotations"] {
            assert_eq!(set["metadata"][field], self.as_pinned["metadata"][field]);
        }

        Self::label_node(site, Value::Null).await;
        let is_unpinned = |set: &Value| set["metadata"]["labels"][MARKER_LABEL] == "false";
        let set = rig.wait("daemonsets", Self::NAME, is_unpinned).await;
        assert_eq!(set["spec"], self.as_created["spec"]);
        rig.delete("daemonsets", Self::NAME, None).await;
    }

    async fn label_node(site: &Installation, value: Value) {
        let patch = json!({"metadata": {"labels": {NODE_LABEL: value}}});
        let node = site.node_of(Provider::Process);
        site.home().patch("nodes", &node, patch).await;
    }
}

/// A drain that the released taint service has begun, and that a disruption budget holds up.
struct BlockedDrain {
    ordered_at: Value,
    pod: String,
}

impl BlockedDrain {
    /// The name of the Deployment.
    const APP: &str = "guarded";
    const BUDGET: &str = "guarded-budget";

    async fn start(site: &Installation) -> Self {
        let rig = site.home();
        let template = pods::template(site, Provider::Drainable, Self::APP, pods::SERVER);
        rig.workload("deployments", Self::APP, template, json!({"replicas": 1}))
            .await;
        let selector = format!("labelSelector=app={}", Self::APP);
        let one_is_ready = |pods: &[Value]| pods.iter().any(is_ready);
        let pods = rig.wait_all("pods", &selector, one_is_ready).await;

        // It asks for more than there is, so it also holds while the pod is unready.
        let spec = json!({"minAvailable": 2, "selector": {"matchLabels": {"app": Self::APP}}});
        let budget = json!({"metadata": {"name": Self::BUDGET}, "spec": spec});
        rig.create("poddisruptionbudgets", budget).await;

        let node = site.node_of(Provider::Drainable);
        let order = json!({"metadata": {"annotations": {
            "farnode.dev/drain": "an upgrade",
            "farnode.dev/drain-options": "delete-emptydir-data",
        }}});
        rig.patch("nodes", &node, order).await;
        let is_blocked = |node: &Value| drain_status(node).to_string().contains(Self::BUDGET);
        let blocked = rig.wait("nodes", &node, is_blocked).await;

        let ordered_at = drain_status(&blocked)["orderedAt"].take();
        assert!(ordered_at.is_string(), "{blocked}");
        Self {
            ordered_at,
            pod: name_of(&pods[0]).to_owned(),
        }
    }

    /// Lifts the budget, and asserts that the new taint service ends the very same drain.
    async fn finish(self, site: &Installation) {
        let rig = site.home();
        let node = site.node_of(Provider::Drainable);
        let draining = rig.get("nodes", &node).await;
        assert_eq!(drain_status(&draining)["phase"], "Draining");

        rig.delete("poddisruptionbudgets", Self::BUDGET, None).await;
        let is_drained = |node: &Value| drain_status(node)["phase"] == "Drained";
        let drained = rig.wait("nodes", &node, is_drained).await;
        assert_eq!(drain_status(&drained)["orderedAt"], self.ordered_at);
        assert_eq!(drained["spec"]["unschedulable"], true);
        assert_eq!(rig.get("pods", &self.pod).await, Value::Null);

        // Only the released service's record says that the cordon is the drain's own to remove.
        let cancel = format!("drain {node} --cancel");
        site.nodes_command(&released(), &cancel).await.ok();
        rig.wait("nodes", &node, |node| node["spec"]["unschedulable"] != true)
            .await;
    }
}

/// `null` until a taint service has taken the drain up.
fn drain_status(node: &Value) -> Value {
    let annotation = &node["metadata"]["annotations"]["farnode.dev/drain-status"];
    serde_json::from_str(text(annotation)).unwrap_or_default()
}
