//! The changes to a copy that go through subresources: resizes, and ephemeral containers.
//!
//! The remote may refuse either, as it does if the provider's role is an earlier release's. That
//! must hold up no other change to the pod, such as its new tokens.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use farnode_core::text::one_line;
use farnode_kube::ApiError;
use farnode_proto::provider::{ContainerStatus, ResizeProblem};
use farnode_provider_kit::{Reporter, Status};
use farnode_rules::raw::RawObject;
use serde_json::{Value, json};
use tonic::Code;

use super::writer::RemoteObjectWriter;
use crate::{
    remote::{
        api::RemoteApi,
        errors::{is_refusal, mutation_status, resize_problem},
    },
    translate::{
        alterations,
        json::{items, parse_manifest, text},
        neighbours::check_host_access,
        pod::PodCopy,
        resize,
        seal::SealedObject,
        unapplied::UnappliedChanges,
    },
};

const NAME_IS_TAKEN: &str = "the remote cluster has added a container of this name to the pod";

pub struct RemotePodAmender {
    pub api: Arc<RemoteApi>,
    pub writer: RemoteObjectWriter,
}

/// One pod's copy as it is, and as it is to be.
pub struct PodAmendment<'a> {
    pub existing: &'a RawObject,
    pub wanted: &'a PodCopy,
    pub reporter: &'a Reporter,
}

/// What the remote has not taken of an amendment.
pub struct AmendmentOutcome {
    /// This is tried again.
    pub unapplied: UnappliedChanges,
    /// The ephemeral containers that are never tried again, earlier ones included, and why.
    pub refused_containers: BTreeMap<String, String>,
}

impl RemotePodAmender {
    /// Fails only if it is not known what took effect, and is then safe to repeat.
    pub async fn amend(&self, pod: PodAmendment<'_>) -> Result<AmendmentOutcome, Status> {
        let current = SealedObject::of(pod.existing);
        let mut unapplied = UnappliedChanges {
            resize: self.resize(&pod, &current).await?,
            ..Default::default()
        };
        let recorded = current.record.pod.unwrap_or_default();
        let mut refused_containers = recorded.refused_containers;

        list_ephemeral_containers(pod.reporter, pod.wanted);
        let added = items(&current.object["spec"]["ephemeralContainers"]);
        let added: HashMap<_, _> = added.map(|one| (text(&one["name"]), one)).collect();
        // They go one at a time, so that one that is refused keeps out no later one.
        for container in &pod.wanted.ephemeral_containers {
            let name = text(&container["name"]);
            if refused_containers.contains_key(name) {
                continue;
            }
            if let Some(present) = added.get(name) {
                // One of ours is not on record if the update that added it was cut short.
                let is_ours = recorded.images.contains_key(name)
                    || alterations::describe_patch(container, present).is_none();
                if !is_ours {
                    refused_containers.insert(name.to_owned(), NAME_IS_TAKEN.to_owned());
                }
                continue;
            }
            let Err(error) = self.add_container(&pod, container).await else {
                continue;
            };
            let left_out = match error.code() {
                Code::Unavailable => return Err(error),
                Code::InvalidArgument => &mut refused_containers,
                _ => &mut unapplied.containers,
            };
            left_out.insert(name.to_owned(), one_line(error.message()));
        }
        Ok(AmendmentOutcome {
            unapplied,
            refused_containers,
        })
    }

    async fn resize(
        &self,
        pod: &PodAmendment<'_>,
        current: &SealedObject,
    ) -> Result<Option<ResizeProblem>, Status> {
        // Nothing has changed at home. This matters for a record that lacks the resources, since
        // what the remote has altered would then look like a resize.
        if current.record.digest == pod.wanted.record.digest {
            return Ok(None);
        }
        let recorded = current.record.pod.clone().unwrap_or_default().resources;
        let wanted_spec = &pod.wanted.manifest["spec"];
        let Some(patch) = resize::patch(wanted_spec, &recorded, &current.object) else {
            return Ok(None);
        };
        match self.send(pod, "resize", patch).await {
            Ok(()) => Ok(None),
            Err(error) if is_refusal(&error) => Ok(Some(resize_problem(&error))),
            Err(error) => Err(mutation_status(error)),
        }
    }

    /// The container is held to the same rules as those of a new pod.
    async fn add_container(&self, pod: &PodAmendment<'_>, container: &Value) -> Result<(), Status> {
        let namespace = self
            .writer
            .ensure_namespace(&pod.existing.namespace)
            .await?;
        check_host_access(&mut json!({"containers": [container]}), &namespace)
            .map_err(|refusal| Status::invalid_argument(refusal.message()))?;
        self.writer.check_needs(pod.wanted).await?;

        let patch = json!({"spec": {"ephemeralContainers": [container]}});
        let sent = self.send(pod, "ephemeralcontainers", patch).await;
        sent.map_err(mutation_status)
    }

    /// Sends the patch, and tells the pod's owner if the remote has stored something else.
    async fn send(
        &self,
        pod: &PodAmendment<'_>,
        subresource: &str,
        patch: Value,
    ) -> Result<(), ApiError> {
        let sent = patch["spec"].clone();
        let stored = self
            .api
            .patch_pod_subresource(pod.existing, subresource, patch)
            .await?;
        let stored = parse_manifest(&stored.json).unwrap_or_default();
        if let Some(message) = alterations::describe_patch(&sent, &stored["spec"]) {
            pod.reporter
                .report(|status| status.add_event(true, alterations::REASON, message));
        }
        Ok(())
    }
}

/// Gives each ephemeral container an entry in the pod's status, which the copy's states then fill.
pub fn list_ephemeral_containers(reporter: &Reporter, copy: &PodCopy) {
    reporter.report(|status| {
        for container in &copy.ephemeral_containers {
            let name = text(&container["name"]);
            if status.containers.iter().all(|listed| listed.name != name) {
                status.containers.push(ContainerStatus::new(name));
            }
        }
    });
}
