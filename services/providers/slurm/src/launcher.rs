//! What the Slurm provider adds to the pod runner's provider.

use std::{io, sync::Arc, time::Duration};

use farnode_pod::{fields::ShippedProvider, manifest::PodSpec};
use farnode_pod_runner::{
    provider::{Launcher, Monitor, Usages},
    state::PodDir,
};
use farnode_proto::provider::{Capability, Container, Pod, PodStatus, ProbeCount, Usage};
use farnode_provider_kit::{Reporter, Status, async_trait};
use tokio::net::UnixStream;

use crate::{
    follower::{self, SlurmSite},
    records::{JobReport, READ_INTERVAL, off_thread, read_follower, read_report, refresh},
    slurm::steps::JobSteps,
};

/// Gives each pod a job for its supervisor.
pub struct SlurmLauncher {
    pub site: Arc<SlurmSite>,
    pub steps: JobSteps,
}

/// The last report of a pod's job. It is empty if there is none, or if it cannot be read.
async fn report_of(dir: &PodDir) -> JobReport {
    let dir = dir.clone();
    off_thread(move || read_report(&dir))
        .await
        .unwrap_or_default()
}

#[async_trait]
impl Launcher for SlurmLauncher {
    fn name(&self) -> &'static str {
        "slurm"
    }

    fn field_decisions(&self) -> ShippedProvider {
        self.site.settings.field_decisions()
    }

    fn further_capabilities(&self) -> &'static [Capability] {
        match self.site.images {
            Some(_) => &[Capability::ImagePullSecrets],
            None => &[],
        }
    }

    /// A job has a fixed size, and would be charged while a held container waits.
    fn missing_capabilities(&self) -> &'static [Capability] {
        match self.site.images {
            Some(_) => &[
                Capability::Resize,
                Capability::HeldContainers,
                Capability::SharedProcesses,
            ],
            None => &[Capability::Resize, Capability::HeldContainers],
        }
    }

    fn further_volume_types(&self) -> &'static [&'static str] {
        &["hostPath"]
    }

    /// It does not ask Slurm. A node that is NotReady loses its pods, and their jobs outlast an
    /// outage of the controller.
    async fn ping(&self) -> Result<(), Status> {
        let pods = self.site.state.join("pods");
        let opened = off_thread(move || refresh(&pods)).await;
        opened.map_err(|error| {
            Status::unavailable(format!("cannot open the state directory: {error}"))
        })
    }

    fn check_resolved(&self, spec: &Container) -> Result<(), String> {
        self.site.settings.check_container(spec)
    }

    fn admit(&self, pod: &Pod) -> Result<(), String> {
        self.site.pod_arrived.notify_one();
        self.site
            .settings
            .check_paths(&PodSpec::of(pod)?, pod.all_containers())?;
        self.site.request_of(pod)?;
        Ok(())
    }

    fn recorded_status(&self, dir: &PodDir) -> io::Result<Option<PodStatus>> {
        let shown = read_follower(dir)?.shown;
        Ok(Some(shown).filter(|shown| !shown.containers.is_empty()))
    }

    async fn keep(&self, monitor: &Monitor, reporter: &Reporter) {
        follower::follow(&self.site, monitor, reporter).await;
    }

    fn order_delay(&self) -> Duration {
        READ_INTERVAL
    }

    async fn dial(&self, dir: &PodDir) -> Result<UnixStream, Status> {
        let report = report_of(dir).await;
        let dir = dir.clone();
        let record = off_thread(move || read_follower(&dir)).await?;
        // The ID of a job that has ended may by now be another's.
        if !record.has_started || record.shown.stopped || report.is_done || report.socket.is_empty()
        {
            return Err(Status::failed_precondition("the pod is not running"));
        }
        if record.is_suspended {
            return Err(Status::failed_precondition(format!(
                "Slurm job {} is suspended",
                record.job
            )));
        }
        self.steps.dial(record.job, &report.socket).await
    }

    async fn usages(&self, pods: Vec<(PodDir, PodStatus)>) -> Usages {
        let mut usages = Usages::new();
        for (dir, pod) in pods {
            let runs = pod
                .containers
                .iter()
                .any(|container| container.running().is_some());
            if !runs {
                continue;
            }
            for container in report_of(&dir).await.containers {
                if let Some(usage) = container.usage {
                    usages.insert((pod.uid.clone(), container.name), usage);
                }
            }
        }
        usages
    }

    fn node_usage(&self) -> Option<Usage> {
        None
    }

    async fn probe_counts(&self, dir: &PodDir) -> Vec<ProbeCount> {
        report_of(dir).await.probes
    }
}
