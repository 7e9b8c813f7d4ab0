//! NetworkPolicies and disruption budgets. The remote's node has no network plug-in, so a
//! NetworkPolicy is judged by its copy, and a budget by real evictions.

use super::BothSides;
use crate::fixtures::*;

const REFUSAL: &str = "violate the pod's disruption budget";

/// The remote has one etcd, whose revisions order the writes of all kinds.
fn version_of(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"])
        .parse()
        .unwrap()
}

/// The names of the remote's pods that a selector with only `matchLabels` selects.
async fn selected_by(remote: &Rig, selector: &Value) -> Vec<String> {
    let labels = selector["matchLabels"].as_object().unwrap().iter();
    let labels: Vec<_> = labels
        .map(|(key, value)| format!("{key}={}", text(value)))
        .collect();
    let pods = remote
        .list("pods", &format!("labelSelector={}", labels.join(",")))
        .await;
    pods.iter().map(|pod| name_of(pod).to_owned()).collect()
}

pub async fn a_network_policy_is_there_before_its_pod(sides: BothSides) {
    let BothSides { home, remote } = &sides;
    let policy = |name, spec| json!({"metadata": {"name": name}, "spec": spec});
    let deny = home
        .create(
            "networkpolicies",
            policy("deny", json!({"podSelector": {}})),
        )
        .await;

    // A node that enforces no policy says so. By then sync knows of this one.
    home.create("pods", Pod::idle("near").manifest("local"))
        .await;
    assert_contains(
        &home.event("near", "NetworkPolicyNotEnforced").await,
        "NetworkPolicy deny",
    );

    let history = remote.history("pods", "").await;
    let (_, pod_copy) = sides.run(Pod::idle("web").app("web")).await;
    let copy = remote
        .copy("networkpolicies", uid_of(&deny), Value::is_object)
        .await;
    assert!(version_of(&copy) < version_of(&history.wait(Value::is_object).await));
    assert_eq!(copy["spec"]["policyTypes"], json!(["Ingress"]));
    remote
        .create("pods", Pod::idle("theirs").app("web").manifest("worker"))
        .await;
    assert_eq!(
        selected_by(remote, &copy["spec"]["podSelector"]).await,
        [name_of(&pod_copy)]
    );

    let opened = json!({"spec": {"ingress": [{}]}});
    remote
        .patch("networkpolicies", name_of(&copy), opened)
        .await;
    let is_restored = |now: &Value| now["spec"] == copy["spec"];
    remote
        .copy("networkpolicies", uid_of(&deny), is_restored)
        .await;

    let rules = json!([
        {"from": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
        {"from": [{"podSelector": {"matchLabels": {"app": "web"}}}]},
    ]);
    let later = policy("later", json!({"podSelector": {}, "ingress": rules}));
    let later = home.create("networkpolicies", later).await;
    let copy = remote
        .copy("networkpolicies", uid_of(&later), Value::is_object)
        .await;
    let [rule] = items(&copy["spec"]["ingress"]) else {
        panic!("{copy}");
    };
    assert_eq!(
        selected_by(remote, &rule["from"][0]["podSelector"]).await,
        [name_of(&pod_copy)]
    );
    for about in ["web", "later"] {
        assert_contains(&home.event(about, "PolicyTightened").await, "label team");
    }

    home.delete("networkpolicies", "later", None).await;
    remote
        .copy("networkpolicies", uid_of(&later), Value::is_null)
        .await;
    home.delete("pods", "web", None).await;
    remote
        .copy("networkpolicies", uid_of(&deny), Value::is_null)
        .await;
}

pub async fn a_budget_holds_against_a_drain(sides: BothSides) {
    let BothSides { home, remote } = &sides;
    let spec = json!({"selector": {"matchLabels": {"app": "db"}}, "maxUnavailable": 0});
    let budget = json!({"metadata": {"name": "db"}, "spec": spec});
    let budget = home.create("poddisruptionbudgets", budget).await;
    let pods = sides.deploy("db", 2, json!({})).await;

    // One of its pods is at home, so the remote answers for only two of the three.
    let near = Pod::idle("near").app("db").restart("Always");
    home.create("pods", near.manifest("local")).await;
    let set_minimum = async |minimum: u32, there: u32| {
        let spec = json!({"spec": {"maxUnavailable": null, "minAvailable": minimum}});
        home.patch("poddisruptionbudgets", "db", spec).await;
        home.wait("poddisruptionbudgets", "db", |budget| {
            budget["status"]["currentHealthy"] == 3 && budget["status"]["desiredHealthy"] == minimum
        })
        .await;
        let is_settled = |copy: &Value| {
            copy["spec"]["minAvailable"] == there
                && copy["status"]["desiredHealthy"] == there
                && copy["status"]["currentHealthy"] == 2
        };
        remote
            .copy("poddisruptionbudgets", uid_of(&budget), is_settled)
            .await;
    };

    // A real drain would cordon the only node, which the other scenarios use.
    set_minimum(3, 2).await;
    let drain = "drain worker --pod-selector app=db --force --dry-run=server --timeout=2s";
    remote.kubectl(drain).await.fails_with(REFUSAL);
    let evict = async |pod: &Value| {
        let copy = remote.copy("pods", uid_of(pod), Value::is_object).await;
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name_of(&copy)},
        });
        let path = format!("{}/{}/eviction", remote.path("pods"), name_of(&copy));
        // The harness's own client would repeat a request that is refused with 429.
        let file = remote.dir.join("eviction.json");
        std::fs::write(&file, eviction.to_string()).unwrap();
        let create = format!("create --raw {path} -f {}", file.display());
        remote.kubectl(&create).await
    };
    evict(&pods[0]).await.fails_with(REFUSAL);

    // With no replacement, the one disruption that home allows stays used.
    let closed = json!({"metadata": {"name": "closed"}, "spec": {"hard": {"pods": "0"}}});
    home.create("resourcequotas", closed).await;
    let is_counted = |quota: &Value| quota["status"]["used"].is_object();
    home.wait("resourcequotas", "closed", is_counted).await;
    set_minimum(2, 1).await;
    evict(&pods[0]).await.ok();
    evict(&pods[1]).await.fails_with(REFUSAL);

    let is_evicted = |pod: &Value| pod["status"]["reason"] == "RemoteEvicted";
    home.wait("pods", name_of(&pods[0]), is_evicted).await;
    let is_used = |budget: &Value| budget["status"]["currentHealthy"] == 2;
    home.wait("poddisruptionbudgets", "db", is_used).await;
    let has_one_left =
        |copy: &Value| copy["spec"]["minAvailable"] == 1 && copy["status"]["currentHealthy"] == 1;
    remote
        .copy("poddisruptionbudgets", uid_of(&budget), has_one_left)
        .await;
    evict(&pods[1]).await.fails_with(REFUSAL);
}
