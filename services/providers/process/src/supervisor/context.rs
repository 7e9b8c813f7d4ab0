//! What a pod's containers share.

use std::{io, sync::Arc, time::Duration};

use farnode_proto::{
    provider::{ContainerStatus, Pod, PodStatus},
    time::to_duration,
};
use farnode_server::text::one_line;
use jiff::Timestamp;
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep},
};

use super::{Settings, sessions::Sessions, volumes};
use crate::state::PodDir;

const WRITE_RETRY: Duration = Duration::from_secs(2);

/// Containers go by their index among the pod's, init containers first.
pub struct Context {
    pub dir: PodDir,
    pub settings: Settings,
    pub pod: Sender<Arc<Pod>>,
    pub status: Sender<PodStatus>,
    /// Once set, containers are asked to end and none starts; at this time they are killed.
    pub kill_at: Sender<Option<Instant>>,
    /// Signalled when a new status is on disk.
    pub saved: Sender<()>,
    /// How many containers have let the next one start.
    passed: Sender<usize>,
    /// Which containers will not run again under this supervisor.
    pub ended: Sender<Vec<bool>>,
    pub sessions: Arc<Sessions>,
}

impl Context {
    pub fn new(dir: PodDir, settings: Settings, pod: Pod, status: PodStatus) -> Self {
        let (ended, (kill_at, saved, passed, sessions)) = (
            Sender::new(vec![false; status.containers.len()]),
            Default::default(),
        );
        Self {
            dir,
            settings,
            pod: Sender::new(pod.into()),
            status: Sender::new(status),
            kill_at,
            saved,
            passed,
            ended,
            sessions,
        }
    }

    /// Takes in the provider's orders: a stop, and the newest revision.
    pub fn reread(&self) -> io::Result<()> {
        if let Some(kill_at) = self.dir.read_stop()? {
            self.kill_in(
                Timestamp::now()
                    .duration_until(kill_at)
                    .try_into()
                    .unwrap_or_default(),
            );
        }
        let pod = Arc::new(self.dir.read_pod()?.0);
        self.pod.send_replace(pod.clone());
        volumes::write_all(
            &self.dir.volumes(),
            &pod.volumes,
            self.settings.isolation.user,
        )
    }

    pub fn grace_period(&self) -> Duration {
        to_duration(self.pod.borrow().termination_grace_period)
    }

    pub fn kill_in(&self, grace: Duration) {
        let at = Instant::now() + grace;
        self.kill_at
            .send_modify(|kill_at| *kill_at = Some(kill_at.map_or(at, |sooner| sooner.min(at))));
    }

    pub fn is_stopping(&self) -> bool {
        self.kill_at.borrow().is_some()
    }

    /// Resolves once the pod is stopping.
    pub async fn stopping(&self) {
        let _ = self.kill_at.subscribe().wait_for(Option::is_some).await;
    }

    /// Resolves once the container may start.
    pub async fn turn(&self, index: usize) {
        let _ = self
            .passed
            .subscribe()
            .wait_for(|passed| *passed >= index)
            .await;
    }

    /// Lets the container after this one start.
    pub fn pass(&self, index: usize) {
        self.passed
            .send_modify(|passed| *passed = (index + 1).max(*passed));
    }

    /// Resolves once a revision names another image than the container last ran with.
    pub async fn new_image(&self, index: usize) {
        let ran = self.container(index).image;
        let _ = self
            .pod
            .subscribe()
            .wait_for(|pod| {
                pod.all_containers()
                    .nth(index)
                    .is_some_and(|new| new.image != ran)
            })
            .await;
    }

    pub async fn later_ones_ended(&self, index: usize) {
        let _ = self
            .ended
            .subscribe()
            .wait_for(|ended| ended.iter().skip(index + 1).all(|ended| *ended))
            .await;
    }

    pub fn container(&self, index: usize) -> ContainerStatus {
        self.status
            .borrow()
            .containers
            .get(index)
            .cloned()
            .unwrap_or_default()
    }

    /// Changes a container's status in memory. [`Context::save`] makes it known.
    pub fn change(&self, index: usize, change: impl FnOnce(&mut ContainerStatus)) {
        self.status
            .send_modify(|status| status.containers.get_mut(index).map_or((), change));
    }

    pub async fn event(&self, warning: bool, reason: &str, message: String) {
        self.status
            .send_modify(|status| status.add_event(warning, reason, one_line(&message)));
        self.save().await;
    }

    /// Writes the status, however long that takes: an exit code is not to be lost to a full disk.
    pub async fn write(&self) {
        while let Err(error) = { self.dir.write_status(&self.status.borrow()) } {
            if !self.dir.exists() {
                return self.kill_in(Duration::ZERO);
            }
            eprintln!("cannot write the pod's status: {error}");
            sleep(WRITE_RETRY).await;
        }
    }

    /// Writes the status and tells the provider.
    pub async fn save(&self) {
        self.write().await;
        self.saved.send_replace(());
    }
}
