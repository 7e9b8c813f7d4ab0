//! What each provider adds to the runner.

use std::{collections::HashMap, io, path::Path};

use farnode_pod::fields::ShippedProvider;
use farnode_proto::{
    object::Key,
    provider::{
        ApplyObjectRequest, Capability, Container, Pod, PodStatus, UpdateServicesRequest,
        UpdateServicesResponse, Usage,
    },
};
use farnode_provider_kit::{
    Status, async_trait,
    streams::{Incoming, Outgoing},
};
use tokio::process::Command;

use crate::{files, ownership::User, state::PodDir};

/// What containers use, by their pod's UID and their name.
pub type Usages = HashMap<(String, String), Usage>;

/// What differs between the providers whose supervisors run on their own machine.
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

    /// The command that becomes the pod's supervisor. It is given an empty environment, and a
    /// standard input that must reach [`Sockets::from_launcher`](crate::supervisor::Sockets).
    fn supervisor(&self, dir: &PodDir) -> io::Result<Command>;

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
    ) -> Result<Outgoing<Vec<u8>>, Status>;

    /// Measures the running containers of these pods, as far as it can.
    async fn usages(&self, pods: Vec<(PodDir, PodStatus)>) -> Usages;
}
