//! The provider contract's bookkeeping: revisions, tombstones, fencing and watches.
//!
//! A provider implements [`Backend`], says what it offers and what it found after a restart through a [`Ledger`],
//! and calls [`mount`].

mod grpc;
mod ledger;
pub mod logs;
mod mutations;
mod restarts;
pub mod streams;

use std::{sync::Arc, time::Duration};

use farnode_proto::{
    MAX_REQUEST_BYTES,
    object::Key,
    provider::{
        ApplyObjectRequest, GetInfoResponse, Pod, Revision,
        node_provider_server::NodeProviderServer, object_provider_server::ObjectProviderServer,
        pod_provider_server::PodProviderServer,
    },
};
use farnode_server::Server;
pub use ledger::{Ledger, Reporter};
pub use restarts::CrashLoop;
pub use tonic::{Status, async_trait};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Nodes,
    Pods,
    Objects,
}

/// What runs pods.
///
/// Calls for one UID never overlap, and each runs to its end even if the caller leaves. Repeated, outdated and
/// fenced-off applies never arrive. Errors carry the status codes that the contract lists.
#[async_trait]
pub trait Backend: streams::Streams {
    fn info(&self) -> GetInfoResponse;

    async fn ping(&self) -> Result<(), Status> {
        Ok(())
    }

    /// Hears which cluster a caller speaks for.
    fn greet(&self, _cluster_id: &str) -> Result<(), Status> {
        Ok(())
    }

    /// Succeeds once that part of the ledger is whole. Watches and mutations wait for it.
    async fn loaded(&self, _part: Part) -> Result<(), Status> {
        Ok(())
    }

    /// Comes before a pod that is not listed is stopped or removed. A back end in which a failed start may have
    /// taken effect after all finds out, and adopts the pod.
    async fn settle(&self, _uid: &str) -> Result<(), Status> {
        Ok(())
    }

    /// Makes a copy of an object, and shows it in the ledger. Only declared kinds arrive.
    async fn apply_object(&self, _key: Key, _object: ApplyObjectRequest) -> Result<(), Status> {
        Err(Status::unimplemented("this provider takes no objects"))
    }

    async fn delete_object(&self, _key: Key) -> Result<(), Status> {
        Err(Status::unimplemented("this provider takes no objects"))
    }

    /// Takes on a new pod, and reports on it from now on. After an error, nothing of it may be left.
    async fn start(&self, pod: Pod, revision: &Revision, reporter: Reporter) -> Result<(), Status>;

    /// Brings a pod up to a newer revision.
    async fn update(&self, pod: Pod, revision: &Revision) -> Result<(), Status>;

    /// Begins to stop a pod, to be reported as stopped when done. May be repeated with another grace period.
    async fn stop(&self, uid: &str, grace: Duration) -> Result<(), Status>;

    /// Kills what is left of a pod and deletes its data.
    async fn remove(&self, uid: &str) -> Result<(), Status>;
}

/// Adds the provider's services to a server. Snapshots are served from the ledger, so it must be whole by now,
/// or else when [`Backend::loaded`] says so.
pub fn mount(server: Server, ledger: Ledger, backend: Arc<dyn Backend>) -> Server {
    let service = grpc::Service(Arc::new(mutations::Provider::new(ledger, backend.clone())));
    server.health().set(true);
    server
        .with(streams::service(backend))
        .with(NodeProviderServer::new(service.clone()))
        .with(
            ObjectProviderServer::new(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .with(PodProviderServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES))
}
