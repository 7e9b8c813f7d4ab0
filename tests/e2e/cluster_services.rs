//! What a provider that serves Services is sent, with the operator's grant and without.

use farnode_proto::provider::{Capability, ClusterService, UpdateServicesRequest};
use farnode_provider_kit::Status;

use crate::harness::*;

fn updates(mock: &Mock) -> Vec<UpdateServicesRequest> {
    mock.script().service_updates.clone()
}

/// The versions of this test's Services that the provider has been sent, in order.
fn sent(mock: &Mock) -> Vec<ClusterService> {
    let all = updates(mock).into_iter().flat_map(|update| update.services);
    all.filter(|service| service.namespace == "granted-other")
        .collect()
}

#[tokio::test]
async fn only_a_granted_provider_learns_of_services_and_each_change_costs_it_one() {
    let rig = Rig::new("granted").await;
    rig.namespace("granted-other").await;
    let services = "/api/v1/namespaces/granted-other/services";
    for name in ["changed", "steady"] {
        let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
        rig.create(services, service).await;
    }
    let granted = rig.mock("granted").await;
    let refused = rig.mock("not-granted").await;
    for mock in [&granted, &refused] {
        mock.declare(&[Capability::ClusterServices, Capability::Dns]);
    }
    granted.script().service_error = Some(Status::unavailable("not yet"));
    let flags = "--grant-services granted --cluster-domain c.test --cluster-dns 10.96.0.10";
    rig.services(&["granted", "not-granted"], "", flags);

    let inventory = eventually(async || {
        let found = updates(&granted)
            .into_iter()
            .find_map(|update| update.inventory);
        found.ok_or("no inventory".to_owned())
    })
    .await;
    assert_eq!(inventory.cluster_domain, "c.test");
    assert!(inventory.keys.contains(&"default/kubernetes".to_owned()));
    assert_eq!(sent(&granted).len(), 2);

    // Unlike the copies of objects, a slice keeps the endpoints on the provider's own nodes.
    let slice = json!({
        "metadata": {"name": "s", "labels": {"kubernetes.io/service-name": "changed"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": ["10.0.0.1"], "nodeName": "granted"}],
    });
    rig.create(
        "/apis/discovery.k8s.io/v1/namespaces/granted-other/endpointslices",
        slice,
    )
    .await;
    until("the slice", async || sent(&granted).len() > 2).await;
    rig.delete(services, "changed", None).await;
    let is_removal = |update: &UpdateServicesRequest| {
        update.removed.contains(&"granted-other/changed".to_owned())
    };
    until("the removal", async || {
        updates(&granted).iter().any(is_removal)
    })
    .await;
    let [_, _, changed] = &sent(&granted)[..] else {
        panic!("{:?}", sent(&granted));
    };
    assert_eq!(changed.slices[0].endpoints[0].node_name, "granted");

    for (node, mock, has_own) in [
        ("granted", &granted, true),
        ("not-granted", &refused, false),
    ] {
        rig.wait("nodes", node, is_ready).await;
        let uid = rig.pod(node, json!({"spec": {"nodeName": node}})).await;
        let dns = mock.received(&uid, |_| true).await.dns.unwrap();
        assert_eq!(
            (dns.own_nameserver, dns.nameservers.is_empty()),
            (has_own, has_own)
        );
    }
    let [only] = &updates(&refused)[..] else {
        panic!("{:?}", updates(&refused));
    };
    assert!(only.services.is_empty() && only.inventory.as_ref().unwrap().keys.is_empty());
}
