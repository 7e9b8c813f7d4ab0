//! What the Helm chart renders, and what its accounts may do. `tests/containers` runs its pods.

use crate::harness::*;

/// It has a cluster to itself, in which no node could take the chart's pods.
#[tokio::test]
async fn the_chart_checks_its_values_and_asks_for_no_more_than_it_needs() {
    let (cluster, _running) = own_cluster();
    let release = Release::new(Rig::bare(cluster, "chart").await).await;
    bad_values_are_named(&release).await;
    release.helm("install", json!({})).await.ok();
    pods_are_restricted_and_keep_off_our_nodes(&release).await;
    accounts_may_do_no_more_than_they_must(&release).await;
    only_the_named_providers_host_the_pods_or_get_services(&release).await;
}

async fn bad_values_are_named(release: &Release) {
    let sim = json!({"name": "a", "builtin": "sim"});
    for (values, words) in [
        (json!({"replica": 2}), "replica"),
        (
            json!({"kubelet": {"nodePorts": "9000-8000"}}),
            "lower first",
        ),
        (
            json!({"kubelet": {"nodePorts": "7000-8000"}}),
            "own port 7441",
        ),
        (json!({"providers": [{"name": "a"}]}), "providers/0"),
        (
            json!({"providers": [{"name": "A b", "builtin": "sim"}]}),
            "providers/0/name",
        ),
        (
            json!({"providers": [{"name": "a", "builtin": "sim", "address": "h:1"}]}),
            "providers/0",
        ),
        (
            json!({"providers": [{"name": "a", "builtin": "cluster"}]}),
            "needs homeApiServer",
        ),
        (
            json!({"runOnProviders": ["local", "sim"]}),
            "sim, a provider of this release",
        ),
        (
            json!({"providers": [sim, sim]}),
            "two providers are named a",
        ),
    ] {
        release.helm("install", values).await.fails_with(words);
    }
    let managed = release
        .helm(
            "template",
            json!({"tls": {"certManager": {"enabled": true}}}),
        )
        .await
        .ok();
    assert!(
        !managed.contains("kind: Secret")
            && managed.matches("secretName: farnode-sync-tls").count() == 2
    );
    let plain = release
        .helm("template", json!({"tls": {"enabled": false}}))
        .await
        .ok();
    assert!(plain.contains("--insecure=true") && !plain.contains("tls"));
}

async fn pods_are_restricted_and_keep_off_our_nodes(release: &Release) {
    let rig = &release.rig;
    for pod in rig
        .wait_all("/api/v1/namespaces/farnode/pods", "", |pods| {
            pods.len() == 9
        })
        .await
    {
        let spec = serde_json::from_value(pod["spec"].clone()).unwrap();
        let selects = |labels: Value| {
            farnode_rules::placement::selects(&spec, "n", &serde_json::from_value(labels).unwrap())
        };
        assert!(
            selects(json!({}))
                && !selects(json!({"farnode.dev/provider": "sim"}))
                && pod["spec"]["nodeName"].is_null()
        );
        assert!(pod["spec"]["containers"][0]["resources"]["requests"]["memory"].is_string());
    }
    assert_eq!(
        rig.list(
            "/apis/policy/v1/namespaces/farnode/poddisruptionbudgets",
            ""
        )
        .await
        .len(),
        4
    );
    assert_eq!(
        rig.list(
            "/apis/networking.k8s.io/v1/namespaces/farnode/networkpolicies",
            ""
        )
        .await
        .len(),
        5
    );
}

async fn accounts_may_do_no_more_than_they_must(release: &Release) {
    let accounts = [
        "informer-cache",
        "node-controller",
        "sync",
        "taint",
        "provider-sim",
    ];
    for (request, allowed) in [
        ("list secrets", "sync"),
        ("watch secrets", "sync"),
        ("get secrets", ""),
        ("list configmaps", "sync"),
        ("create serviceaccounts/token", "sync"),
        ("update pods/status", "sync"),
        ("create pods", ""),
        ("create pods/exec", ""),
        ("delete pods", "sync taint"),
        ("create pods/eviction", "taint"),
        ("create nodes", "node-controller"),
        ("delete nodes", "node-controller"),
        ("patch nodes", "node-controller taint"),
        ("get nodes/proxy", ""),
        ("create events", "node-controller sync taint"),
    ] {
        let (verb, path) = request.split_once(' ').unwrap();
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        for account in accounts {
            let attributes = json!({"verb": verb, "resource": resource, "subresource": subresource, "namespace": "default"});
            let spec = json!({"user": format!("system:serviceaccount:farnode:farnode-{account}"), "resourceAttributes": attributes});
            let review = release
                .rig
                .create(
                    "/apis/authorization.k8s.io/v1/subjectaccessreviews",
                    json!({"spec": spec}),
                )
                .await;
            assert_eq!(
                review["status"]["allowed"],
                allowed.contains(account),
                "{account}: {request}"
            );
        }
    }
    let rules = release
        .rig
        .kubectl("auth can-i --list --no-headers --as system:serviceaccount:farnode:farnode-informer-cache -n farnode")
        .await
        .ok();
    let writes = rules.lines().filter(|rule| {
        !rule.starts_with("selfsubject")
            && !rule.ends_with("[get]")
            && !rule.ends_with("[list watch]")
    });
    assert_eq!(writes.collect::<Vec<_>>(), [""; 0]);
}

async fn only_the_named_providers_host_the_pods_or_get_services(release: &Release) {
    let providers = json!([
        {"name": "a", "address": "a.test:1", "grantServices": true},
        {"name": "b", "address": "b.test:1"},
    ]);
    let own = json!({"key": "own", "operator": "Exists"});
    let values = json!({"runOnProviders": ["host"], "providers": providers, "tolerations": [own]});
    release.helm("upgrade", values).await.ok();

    let sync = release
        .rig
        .get(&release.path("deployments"), "farnode-sync")
        .await;
    let pod = &sync["spec"]["template"]["spec"];
    let spec = serde_json::from_value(pod.clone()).unwrap();
    let selects = |provider: &str| {
        let labels = [("farnode.dev/provider".to_owned(), provider.to_owned())];
        farnode_rules::placement::selects(&spec, "n", &labels.into())
    };
    assert!(selects("host") && !selects("a"));
    let host =
        json!({"key": "virtual-kubelet.io/provider", "value": "host", "effect": "NoSchedule"});
    assert_eq!(pod["tolerations"], json!([own, host]));
    let args = items(&pod["containers"][0]["args"]).iter().map(text);
    assert!(
        args.filter(|arg| arg.contains("grant"))
            .eq(["--grant-services=a"])
    );
}
