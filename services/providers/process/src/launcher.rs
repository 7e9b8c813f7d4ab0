//! What the process provider adds to the pod runner's provider.

use std::{io, net::SocketAddr, process::Stdio};

use farnode_pod::{command, fields::ShippedProvider};
use farnode_pod_runner::{
    port_forward,
    provider::{Launcher, Monitor, Usages},
    state::PodDir,
};
use farnode_proto::provider::{Container, PodStatus};
use farnode_provider_kit::{
    Reporter, Status, async_trait,
    streams::{Incoming, Outgoing},
};
use tokio::{net::TcpStream, process::Command};

use crate::{settings::ProcessSettings, stats, supervisor};

/// Starts supervisors as children of the provider. Port-forward and stats do not go through them,
/// since a supervisor of the first release, which may still be running, serves neither.
pub struct ProcessLauncher {
    pub settings: ProcessSettings,
}

impl ProcessLauncher {
    fn supervisor(&self, dir: &PodDir) -> io::Result<Command> {
        let mut command = Command::new(&self.settings.program);
        command
            .arg(supervisor::SUBCOMMAND)
            .arg(serde_json::to_string(&self.settings)?)
            .arg(&dir.0)
            .stdout(Stdio::null());
        Ok(command)
    }
}

#[async_trait]
impl Launcher for ProcessLauncher {
    fn name(&self) -> &'static str {
        "process"
    }

    fn field_decisions(&self) -> ShippedProvider {
        self.settings.isolation.field_decisions()
    }

    fn check_resolved(&self, spec: &Container) -> Result<(), String> {
        command::require_program(spec, "the process provider")
    }

    async fn keep(&self, monitor: &Monitor, reporter: &Reporter) {
        monitor
            .keep_supervisor(reporter, &|dir| self.supervisor(dir))
            .await;
    }

    async fn port_forward(
        &self,
        _dir: &PodDir,
        port: u16,
        input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        let loopback = port_forward::LOOPBACK.map(|ip| SocketAddr::new(ip, port));
        port_forward::relay(port, TcpStream::connect(&loopback[..]).await, input)
    }

    async fn usages(&self, pods: Vec<(PodDir, PodStatus)>) -> Usages {
        let read = move || stats::read(pods.iter().map(|(_, pod)| pod));
        tokio::task::spawn_blocking(read).await.unwrap_or_default()
    }
}
