//! Tells the pod runner which pods this provider refuses, how their supervisors are started, and
//! where claims and Services go.

use std::{io, path::Path, sync::Arc};

use farnode_pod::fields::ShippedProvider;
use farnode_pod_runner::{
    provider::{Launcher, Monitor, Usages, relay},
    state::PodDir,
    volumes::{ATTACHED_TYPES, User},
};
use farnode_proto::{
    object::Key,
    provider::{
        ApplyObjectRequest, Capability, Pod, PodStatus, UpdateServicesRequest,
        UpdateServicesResponse,
    },
};
use farnode_provider_kit::{Reporter, Status, async_trait};
use tokio::process::Command;

use crate::{
    claims::ClaimStore,
    node::{Node, services::feed::ServiceFeed},
    runtime::{RuncSettings, support},
};

pub struct ContainerLauncher {
    pub node: Arc<Node>,
    pub settings: RuncSettings,
    pub claims: Arc<ClaimStore>,
    pub services: Arc<ServiceFeed>,
}

impl ContainerLauncher {
    fn supervisor(&self, dir: &PodDir) -> io::Result<Command> {
        let mut command = self.node.helper("launch")?;
        command
            .arg(serde_json::to_string(&self.settings)?)
            .arg(&dir.0);
        Ok(command.into())
    }
}

#[async_trait]
impl Launcher for ContainerLauncher {
    fn name(&self) -> &'static str {
        "container"
    }

    fn field_decisions(&self) -> ShippedProvider {
        ShippedProvider::Container
    }

    fn further_capabilities(&self) -> &'static [Capability] {
        &[
            Capability::ImagePullSecrets,
            Capability::Dns,
            Capability::Claims,
            Capability::ClusterServices,
        ]
    }

    fn further_volume_types(&self) -> &'static [&'static str] {
        ATTACHED_TYPES
    }

    fn apply_object(&self, key: &Key, object: &ApplyObjectRequest) -> Result<(), Status> {
        self.claims.apply(key, object)
    }

    fn delete_object(&self, key: &Key) -> Result<(), Status> {
        self.claims.delete(key)
    }

    async fn update_services(
        &self,
        update: UpdateServicesRequest,
    ) -> Result<UpdateServicesResponse, Status> {
        let answer = self.services.update(update).await;
        answer.map_err(|error| Status::unavailable(format!("cannot serve the Services: {error}")))
    }

    fn check(&self, pod: &Pod) -> Result<(), String> {
        support::check(pod)
    }

    fn admit(&self, pod: &Pod) -> Result<(), String> {
        support::admit(
            pod,
            self.settings.node_addresses(),
            &self.settings.host_paths,
        )
    }

    async fn keep(&self, monitor: &Monitor, reporter: &Reporter) {
        monitor
            .keep_supervisor(reporter, &|dir| self.supervisor(dir))
            .await;
    }

    fn supervisor_user(&self) -> Option<User> {
        self.node.ids.other_user()
    }

    fn remove_tree(&self, path: &Path) -> io::Result<()> {
        self.node.remove_tree(path)
    }

    async fn usages(&self, pods: Vec<(PodDir, PodStatus)>) -> Usages {
        relay::usages(pods).await
    }
}
