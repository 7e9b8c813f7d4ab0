//! Sends a provider the cluster's Services, if it serves them and the operator has granted that.

use std::{convert::Infallible, future::pending, sync::Arc};

use farnode_clients::{provider::ProviderSession, reflector::ObjectName};
use farnode_core::{Backoff, names::ProviderName};
use farnode_kube::events::Recorder;
use farnode_proto::provider::{
    Capability, ClusterService, ServiceInventory, UpdateServicesRequest,
};
use farnode_server::text;
use k8s_openapi::api::core::v1::ObjectReference;
use tokio::time::sleep;
use tonic::Status;

use crate::{
    calls::FencedCalls,
    core::cluster_services::AssembledService,
    index::{Index, cluster_services::ServicePage},
};

const RETRY: Backoff = Backoff::from_millis(200, 10_000);

const CLIPPED: &str = "its EndpointSlices take more than 4 MiB, and the rest are left out";

pub struct ClusterServiceSender {
    pub provider: ProviderName,
    pub is_granted: bool,
    pub cluster_domain: String,
    pub index: Arc<Index>,
    pub calls: FencedCalls,
    pub events: Recorder,
}

impl ClusterServiceSender {
    /// Keeps the provider's Services current, for as long as it is polled.
    pub async fn follow(&self, session: &ProviderSession) -> Infallible {
        let provider = &self.provider;
        if !session.info.can(Capability::ClusterServices) {
            if self.is_granted {
                tracing::warn!(%provider, "--grant-services names a provider that serves none");
            }
            return pending().await;
        }
        if !self.is_granted {
            tracing::info!(%provider, "its pods get no Services and DNS without --grant-services");
        }

        let mut failures = 0u32;
        loop {
            let Err(status) = self.send_all_and_changes(session, &mut failures).await;
            let error = text::status(&status);
            tracing::warn!(%provider, error, "cannot send the cluster's Services; retrying");
            failures = failures.saturating_add(1);
            sleep(RETRY.after(failures)).await;
        }
    }

    /// Resets `failures` once the provider has all Services.
    async fn send_all_and_changes(
        &self,
        session: &ProviderSession,
        failures: &mut u32,
    ) -> Result<Infallible, Status> {
        if !self.is_granted {
            // It may still serve those of an earlier grant.
            let nothing = ServicePage {
                inventory: Some(Vec::new()),
                ..Default::default()
            };
            self.send(session, nothing).await?;
            return pending().await;
        }

        let mut subscription = self.index.cluster_services.subscribe(&self.provider);
        loop {
            let page = subscription.next_page().await;
            let completes = page.inventory.is_some();
            self.send(session, page).await?;
            if completes {
                *failures = 0;
            }
        }
    }

    async fn send(&self, session: &ProviderSession, page: ServicePage) -> Result<(), Status> {
        let mut request = UpdateServicesRequest {
            removed: keys(&page.removed),
            inventory: page.inventory.map(|names| ServiceInventory {
                keys: keys(&names),
                cluster_domain: self.cluster_domain.clone(),
            }),
            ..Default::default()
        };
        let mut sent = Vec::new();
        for assembled in page.services {
            if assembled.is_clipped {
                self.warn(reference(&assembled), CLIPPED);
            }
            sent.push((assembled.service.key(), reference(&assembled)));
            request.services.push(assembled.service);
        }

        let problems = self.calls.update_services(session, request).await?.problems;
        for (key, about) in sent {
            if let Some(problem) = problems.get(&key) {
                self.warn(about, problem);
            }
        }
        Ok(())
    }

    fn warn(&self, about: ObjectReference, problem: &str) {
        let message = format!("provider {}: {}", self.provider, text::one_line(problem));
        self.events.warning(about, "NotFullyServed", &message);
    }
}

fn keys(names: &[ObjectName]) -> Vec<String> {
    let key = |(namespace, name): &ObjectName| ClusterService::key_of(namespace, name);
    names.iter().map(key).collect()
}

/// The Service, as the subject of an Event.
fn reference(assembled: &AssembledService) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".to_owned()),
        kind: Some("Service".to_owned()),
        namespace: Some(assembled.service.namespace.clone()),
        name: Some(assembled.service.name.clone()),
        uid: Some(assembled.uid.clone()),
        ..Default::default()
    }
}
