//! What the cluster provider and sync do while a controller is off, or a role lacks a right.

use farnode_proto::provider::Capability;

use crate::harness::*;

const NAME: &str = "far-roles";
const ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles";

/// Gives the test's own account in the remote a ClusterRole.
async fn grant(remote: &Rig, role: &str) {
    let account = format!("--serviceaccount farnode-remote:{NAME}");
    let bind = format!("create clusterrolebinding {NAME}-{role} --clusterrole {role} {account}");
    remote.kubectl(&bind).await.ok();
}

/// Has the provider use the role of the release, which has neither subresource.
async fn use_released_role(pair: &mut Pair) {
    let remote = &pair.remote;
    let role = remote.get(ROLES, "farnode-provider").await;
    let mut rules = items(&role["rules"]).to_vec();
    rules.retain(|rule| !rule.to_string().contains("pods/resize"));
    remote
        .create(ROLES, json!({"metadata": {"name": NAME}, "rules": rules}))
        .await;

    let accounts = "/api/v1/namespaces/farnode-remote/serviceaccounts";
    remote
        .create(accounts, json!({"metadata": {"name": NAME}}))
        .await;
    grant(remote, NAME).await;
    pair.credentials = remote.kubeconfig_of("farnode-remote", NAME).await;
}

#[tokio::test]
async fn what_does_not_hold_is_said_and_follows_once_it_is_allowed() {
    let mut pair = Pair::new(NAME).await;
    use_released_role(&mut pair).await;
    let mock = pair.mock().await;
    mock.declare(&[Capability::Resize]);
    pair.remote.restart("sync");
    let at_home = Proxy::before(&mut pair.home).await;
    at_home.set_rule(|line| {
        if line.contains("/networkpolicies") {
            Verdict::Fail(403)
        } else {
            Verdict::Pass
        }
    });
    pair.join("", "", "").await;
    let Pair { home, remote, .. } = &pair;

    // With the release's roles on both sides, pods run.
    let policy = json!({"metadata": {"name": "deny"}, "spec": {"podSelector": {}}});
    let policy = home.create("networkpolicies", policy).await;
    let spec = json!({"selector": {}, "minAvailable": "100%"});
    let budget = json!({"metadata": {"name": "all"}, "spec": spec});
    let budget = home.create("poddisruptionbudgets", budget).await;
    let asking = |cpu| json!({"name": "main", "resources": {"requests": {"cpu": cpu}}});
    let first = home.script("first", "", asking("100m"), json!({})).await;
    home.wait("pods", "first", is_ready).await;
    let unenforced = home.event("first", "DisruptionBudgetNotEnforced").await;
    assert!(unenforced.contains("lacks PDBControllers"), "{unenforced}");
    at_home.set_rule(|_| Verdict::Pass);
    let unenforced = home.event("first", "NetworkPolicyNotEnforced").await;
    assert!(
        unenforced.contains("lacks NetworkPolicyControllers"),
        "{unenforced}"
    );

    // What needs a subresource says so, and holds up no other change.
    let resize = json!({"spec": {"containers": [asking("200m")]}});
    home.patch("pods", "first/resize", resize).await;
    let debug = json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": "none"}]}});
    home.patch("pods", "first/ephemeralcontainers", debug).await;
    home.patch(
        "pods",
        "first",
        json!({"metadata": {"labels": {"later": "1"}}}),
    )
    .await;
    let names_role = |message: &Value| text(message).contains("deploy/remote/rbac.yaml");
    home.wait("pods", "first", |pod| {
        let debug = &pod["status"]["ephemeralContainerStatuses"][0]["state"];
        names_role(&condition(pod, "PodResizeInProgress")["message"])
            && names_role(&debug["waiting"]["message"])
    })
    .await;
    pair.copy("pods", &first, |copy| {
        copy["metadata"]["labels"]["later"] == "1"
    })
    .await;

    // With the controllers on, a new pod waits for its NetworkPolicy.
    home.restart(NAME);
    home.sync(
        &[NAME],
        "--enable-controllers NetworkPolicyControllers,PDBControllers",
    );
    let second = home.pod("second", json!({})).await;
    let lacks_role =
        |pod: &Value| text(&pod["status"]["message"]).contains("deploy/remote/policies.yaml");
    home.wait("pods", "second", lacks_role).await;
    assert_eq!(pair.copy("pods", &second, |_| true).await, Value::Null);

    let apply = format!(
        "apply --namespace= -f {}",
        source("deploy/remote/policies.yaml")
    );
    remote.kubectl(&apply).await.ok();
    grant(remote, "farnode-provider-policies").await;
    grant(remote, "farnode-provider").await;
    home.wait("pods", "second", is_ready).await;
    pair.copy("poddisruptionbudgets", uid_of(&budget), Value::is_object)
        .await;
    pair.copy("pods", &first, |copy| {
        copy["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "200m"
            && copy["spec"]["ephemeralContainers"][0]["name"] == "debug"
    })
    .await;

    // The provider has begun to watch the kind, and so sees its copy go.
    let copy = pair
        .copy("networkpolicies", uid_of(&policy), Value::is_object)
        .await;
    remote.delete("networkpolicies", name_of(&copy), None).await;
    let is_new = |now: &Value| now.is_object() && uid_of(now) != uid_of(&copy);
    pair.copy("networkpolicies", uid_of(&policy), is_new).await;

    home.sync(&[NAME], "");
    pair.copy("networkpolicies", uid_of(&policy), Value::is_null)
        .await;
    pair.copy("poddisruptionbudgets", uid_of(&budget), Value::is_null)
        .await;
}
