//! What each provider adds to the runner.

use std::{io, path::Path, time::Duration};

use farnode_pod::fields::ShippedProvider;
use farnode_proto::{
    object::Key,
    provider::{
        ApplyObjectRequest, Capability, Container, Pod, PodStatus, ProbeCount,
        UpdateServicesRequest, UpdateServicesResponse, Usage,
    },
};
use farnode_provider_kit::{
    Reporter, Status, async_trait,
    streams::{Incoming, Outgoing},
};
use tokio::net::UnixStream;

use super::{
    monitor::Monitor,
    relay::{self, Usages},
};
use crate::{files, machine, ownership::User, state::PodDir};

/// What differs between the providers whose pods have supervisors.
#[async_trait]
pub trait Launcher: Send + Sync + 'static {
    /// The kind of provider, such as `process`.
    fn name(&self) -> &'static str;

    /// Its column in the table of fields, by which it ignores and refuses them.
    fn field_decisions(&self) -> ShippedProvider;

    /// What it can do besides what the runner does.
    fn further_capabilities(&self) -> &'static [Capability] {
        &[]
    }

    /// What the runner does, and it cannot.
    fn missing_capabilities(&self) -> &'static [Capability] {
        &[]
    }

    /// Succeeds while it can reach what runs its pods.
    async fn ping(&self) -> Result<(), Status> {
        Ok(())
    }

    /// The volume types that its runtime attaches, as a manifest spells them.
    fn further_volume_types(&self) -> &'static [&'static str] {
        &[]
    }

    /// Makes or updates the copy of an object whose kind it has declared. It may block.
    fn apply_object(&self, _key: &Key, _object: &ApplyObjectRequest) -> Result<(), Status> {
        Err(Status::unimplemented("this provider takes no objects"))
    }

    /// Deletes such a copy. It may block.
    fn delete_object(&self, _key: &Key) -> Result<(), Status> {
        Err(Status::unimplemented("this provider takes no objects"))
    }

    /// Changes the Services that pods reach, if it has declared that.
    async fn update_services(
        &self,
        _update: UpdateServicesRequest,
    ) -> Result<UpdateServicesResponse, Status> {
        Err(Status::unimplemented("this provider serves no Services"))
    }

    /// Says why a pod is refused, if it is. Its names and paths are already checked.
    fn check(&self, _pod: &Pod) -> Result<(), String> {
        Ok(())
    }

    /// The same for what is known of a container only once it is resolved, such as its command.
    fn check_resolved(&self, _spec: &Container) -> Result<(), String> {
        Ok(())
    }

    /// Says why a new pod is refused besides that, by the provider's flags. A pod that runs is not
    /// judged by them again, since it must go on getting its tokens.
    fn admit(&self, _pod: &Pod) -> Result<(), String> {
        Ok(())
    }

    /// The status to list a pod with when the provider starts. An error keeps it from starting.
    fn recorded_status(&self, dir: &PodDir) -> io::Result<Option<PodStatus>> {
        dir.read_status()
    }

    /// Gives the pod a supervisor, and reports on it until nothing of it runs. For a supervisor on
    /// this machine, that is [`Monitor::keep_supervisor`].
    async fn keep(&self, monitor: &Monitor, reporter: &Reporter);

    /// How long a supervisor may take to learn of a stop. It is added to the grace period.
    fn order_delay(&self) -> Duration {
        Duration::ZERO
    }

    /// Connects to the socket on which the pod's supervisor serves exec, attach and port-forward.
    async fn dial(&self, dir: &PodDir) -> Result<UnixStream, Status> {
        relay::dial(dir)
    }

    /// Whom supervisors run as, if not the provider's user.
    fn supervisor_user(&self) -> Option<User> {
        None
    }

    /// Deletes what was a pod's directory. It may block.
    fn remove_tree(&self, path: &Path) -> io::Result<()> {
        files::remove_tree(path)
    }

    /// Opens a connection to a port of a pod that has not stopped.
    async fn port_forward(
        &self,
        dir: &PodDir,
        port: u16,
        input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        relay::port_forward(self.dial(dir).await?, port, input).await
    }

    /// Measures the running containers of these pods, as far as it can.
    async fn usages(&self, pods: Vec<(PodDir, PodStatus)>) -> Usages;

    /// What a node uses as a whole. `None` stands for the sum of its containers.
    fn node_usage(&self) -> Option<Usage> {
        machine::own_usage()
    }

    /// The counts of a pod's probes, without its UID. There are none if they cannot be had.
    async fn probe_counts(&self, dir: &PodDir) -> Vec<ProbeCount> {
        relay::probe_counts(&dir.streams_socket()).await
    }
}
