//! Makes the plan's requests to the API server. Each answer goes into the index, so that the next
//! step need not wait for the cache.

use std::{
    sync::{Arc, LazyLock},
    time::Instant,
};

use farnode_core::names::{PodUid, ProviderName};
use farnode_kube::{ApiError, answers, patch, paths};
use farnode_proto::cache::Object;
use farnode_rules::raw::RawObject;
use farnode_telemetry::metrics;
use k8s_openapi::api::core::v1::{Node, Pod, PodStatus};
use kube::{
    Api, Client,
    api::{DeleteParams, GetParams, Preconditions},
    core::Request,
};

use super::{events::PodEvents, record::PodRecord};
use crate::{
    core::{
        events,
        node::NodeFacts,
        state::{FutileWrite, Presence},
    },
    index::pods::PodIndex,
};

static START_TIMES: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "pod_start_seconds",
        "The time from the first sight of a pod until its status says that it has started",
    )
});

pub struct PodApi {
    pub provider: ProviderName,
    pub pods: Arc<PodIndex>,
    pub client: Client,
    pub events: PodEvents,
}

/// A pod of the index, in both of its forms.
#[derive(Clone, Copy)]
pub struct IndexedPod<'a> {
    pub object: &'a Object,
    pub typed: &'a Pod,
}

pub enum StatusWrite {
    /// The pod has the status, at this version.
    Stored { resource_version: String },
    /// The pod had changed or gone, and has been read again.
    Conflict,
}

impl PodApi {
    /// Asks the API server whether the pod exists, and as what. `cached` is the index's copy.
    pub async fn confirm(
        &self,
        uid: &PodUid,
        cached: Option<&Object>,
        record: &mut PodRecord,
    ) -> Result<(), ApiError> {
        let Some(location) = &record.location else {
            return Ok(());
        };
        let asked_at = Instant::now();
        let request = pods_in(&location.namespace).get(&location.name, &GetParams::default())?;
        match self.send(request).await {
            Ok(live) if live.uid == **uid => {
                record.state.presence.note_confirmed(asked_at);
                if let Some(cached) = cached {
                    self.pods.refresh_pod(cached, live);
                }
            }
            // Another pod has taken the name.
            Ok(_) => record.state.presence = Presence::Gone,
            Err(error) if error.is(404) => record.state.presence = Presence::Gone,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Asks the API server which provider the Node belongs to.
    pub async fn provider_of(&self, node: &str) -> Result<Option<ProviderName>, ApiError> {
        let node = answers::get(&Api::<Node>::all(self.client.clone()), node).await?;
        Ok(NodeFacts::of(node).map(|node| node.provider))
    }

    /// Writes the status, unless the pod has changed since it was read, and records its Events.
    pub async fn write_status(
        &self,
        uid: &PodUid,
        pod: IndexedPod<'_>,
        status: PodStatus,
        record: &mut PodRecord,
    ) -> Result<StatusWrite, ApiError> {
        let Some(request) = put_status(pod, &status)? else {
            let resource_version = pod.object.resource_version.clone();
            return Ok(StatusWrite::Stored { resource_version });
        };
        let written = match self.send(request).await {
            Ok(written) => written,
            Err(error) if error.is(404) || error.is(409) || error.is(422) => {
                self.confirm(uid, Some(pod.object), record).await?;
                // A 422 is for a wrong UID if the pod is gone, and otherwise for an invalid status.
                if error.is(422) && record.state.presence != Presence::Gone {
                    return Err(error);
                }
                return Ok(StatusWrite::Conflict);
            }
            Err(error) => return Err(error),
        };
        tracing::debug!(
            phase = status.phase,
            reason = status.reason,
            "wrote the status"
        );

        let state = &mut record.state;
        let has_left_pending = is_pending(pod.typed.status.as_ref()) && !is_pending(Some(&status));
        if has_left_pending && state.delivery.was_taken() {
            START_TIMES.observe(&[("provider", &self.provider)], record.first_seen.elapsed());
        }
        let events = events::for_status(pod.typed, &status, state);
        self.events.record(pod.typed, events);

        let resource_version = written.resource_version.clone();
        state.futile_write = None;
        if resource_version == pod.object.resource_version {
            state.futile_write = Some(Box::new(FutileWrite {
                status,
                resource_version: resource_version.clone(),
            }));
        }
        self.pods.refresh_pod(pod.object, written);
        Ok(StatusWrite::Stored { resource_version })
    }

    /// Deletes this very pod, and no other of its name. With no grace given, it gets its own.
    pub async fn delete(
        &self,
        pod: &Object,
        grace_period_seconds: Option<u32>,
        record: &mut PodRecord,
    ) -> Result<(), ApiError> {
        tracing::debug!("deleting");
        let params = DeleteParams {
            grace_period_seconds,
            preconditions: Some(Preconditions {
                uid: Some(pod.uid.clone()),
                resource_version: None,
            }),
            ..Default::default()
        };
        let request = pods_in(&pod.namespace).delete(&pod.name, &params)?;
        match self.send(request).await {
            // The answer is the pod as marked for deletion, whether or not finalizers keep it.
            Ok(marked) => self.pods.refresh_pod(pod, marked),
            Err(error) if error.is(404) || error.is(409) => record.state.presence = Presence::Gone,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Sends a request whose answer is a pod, and returns that in the cache's form.
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<Object, ApiError> {
        let body = answers::text(&self.client, request).await?;
        let raw = RawObject::parse(&body, "v1", "Pod")?;
        Ok(Object {
            namespace: raw.namespace,
            name: raw.name,
            uid: raw.uid,
            resource_version: raw.resource_version,
            node_name: raw.node_name,
            json: raw.json,
            traceparent: String::new(),
        })
    }
}

fn pods_in(namespace: &str) -> Request {
    Request::new(paths::collection_of::<Pod>(Some(namespace)))
}

/// `None` if the status would not change. A PUT costs the API server much less than a patch, and
/// the UID and the resourceVersion in its body guard it just as well.
fn put_status(
    pod: IndexedPod,
    status: &PodStatus,
) -> Result<Option<http::Request<Vec<u8>>>, ApiError> {
    let object = pod.object;
    let old = pod.typed.status.as_ref();
    let Some(body) = patch::replace_part(&object.json, "status", &old, &Some(status))? else {
        return Ok(None);
    };
    // With validation, the API server would decode the body twice, only to warn of unknown fields
    // that it has sent itself.
    let pods = paths::collection_of::<Pod>(Some(&object.namespace));
    let path = format!("{pods}/{}/status?fieldValidation=Ignore", object.name);
    let request = http::Request::put(path)
        .header(http::header::CONTENT_TYPE, "application/json")
        .body(body)
        .map_err(|error| ApiError::other(&error))?;
    Ok(Some(request))
}

fn is_pending(status: Option<&PodStatus>) -> bool {
    let phase = status.and_then(|status| status.phase.as_deref());
    matches!(phase, None | Some("Pending"))
}
