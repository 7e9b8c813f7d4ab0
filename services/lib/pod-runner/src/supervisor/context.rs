//! What a pod's containers share.

use std::{
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use farnode_core::text::one_line;
use farnode_pod::Lifecycle;
use farnode_proto::{
    provider::{Container, ContainerStatus, Pod, PodStatus},
    time::to_duration,
};
use farnode_provider_kit::async_trait;
use jiff::Timestamp;
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep},
};

use super::sessions::Sessions;
use crate::{
    runtime::{Events, Runtime},
    state::PodDir,
    volumes,
};

const WRITE_RETRY: Duration = Duration::from_secs(2);
/// The grace period of containers when their supervisor is halted.
const HALT_GRACE: Duration = Duration::from_secs(2);

/// The supervisor's state. Each part is a watch channel, so that the containers' futures can both
/// change it and wait for it to change. Containers go by their names.
pub struct Context {
    pub dir: PodDir,
    pub runtime: Arc<dyn Runtime>,
    /// The newest revision.
    pub pod: Sender<Arc<Pod>>,
    pub status: Sender<PodStatus>,
    pub lifecycle: Sender<Lifecycle>,
    /// Once set, containers are asked to end and none starts; at this time they are killed.
    pub kill_at: Sender<Option<Instant>>,
    /// Signalled when a new status is on disk.
    pub saved: Sender<()>,
    pub sessions: Arc<Sessions>,
}

/// The container of that name.
pub fn spec_of<'a>(pod: &'a Pod, name: &str) -> Option<&'a Container> {
    pod.containers_with_ephemeral()
        .find(|spec| spec.name == name)
}

impl Context {
    pub fn new(
        dir: PodDir,
        runtime: Arc<dyn Runtime>,
        pod: Pod,
        status: PodStatus,
        backoff_base: Duration,
    ) -> Self {
        Self {
            dir,
            sessions: Arc::new(Sessions::new(runtime.clone())),
            runtime,
            lifecycle: Sender::new(Lifecycle::new(&pod, backoff_base)),
            pod: Sender::new(pod.into()),
            status: Sender::new(status),
            kill_at: Sender::new(None),
            saved: Sender::new(()),
        }
    }

    /// Takes in the provider's orders: a stop, and the newest revision.
    pub fn reread(&self) -> io::Result<()> {
        self.reread_stop()?;
        let (pod, _revision) = self.dir.read_pod()?;
        let pod = Arc::new(pod);
        self.pod.send_replace(pod.clone());
        volumes::write_all(&self.dir.volumes(), &pod.volumes, &self.runtime.ownership())
    }

    fn reread_stop(&self) -> io::Result<()> {
        if let Some(kill_at) = self.dir.read_stop()? {
            let left = Timestamp::now().duration_until(kill_at);
            // A time that has passed leaves no grace.
            self.kill_in(left.try_into().unwrap_or_default());
        }
        Ok(())
    }

    pub fn grace_period(&self) -> Duration {
        to_duration(self.pod.borrow().termination_grace_period)
    }

    /// Stops the containers, and kills them after this time unless that is already due sooner.
    pub fn kill_in(&self, grace: Duration) {
        let at = Instant::now() + grace;
        self.kill_at.send_modify(|kill_at| {
            if kill_at.is_none_or(|due| at < due) {
                *kill_at = Some(at);
            }
        });
    }

    /// Stops the containers as a shutdown of the machine would.
    pub fn halt(&self) {
        self.kill_in(HALT_GRACE);
    }

    pub fn is_stopping(&self) -> bool {
        self.kill_at.borrow().is_some()
    }

    /// Resolves once the pod is stopping.
    pub async fn stopping(&self) {
        let _ = self.kill_at.subscribe().wait_for(Option::is_some).await;
    }

    /// Resolves once the newest revision satisfies `is_wanted`.
    pub async fn revised(&self, is_wanted: impl Fn(&Pod) -> bool) {
        let _ = self.pod.subscribe().wait_for(|pod| is_wanted(pod)).await;
    }

    /// Resolves once a revision gives the container another image.
    pub async fn new_image(&self, spec: &Container) {
        self.revised(|pod| spec_of(pod, &spec.name).is_some_and(|new| new.image != spec.image))
            .await;
    }

    /// A copy of the container's status.
    pub fn container(&self, name: &str) -> ContainerStatus {
        let status = self.status.borrow();
        let found = status
            .containers
            .iter()
            .find(|container| container.name == name);
        found.cloned().unwrap_or_else(|| ContainerStatus::new(name))
    }

    /// Changes a container's status in memory. [`Context::save`] makes it known.
    pub fn change(&self, name: &str, change: impl FnOnce(&mut ContainerStatus)) {
        self.status.send_modify(|status| {
            let mut containers = status.containers.iter_mut();
            if let Some(container) = containers.find(|container| container.name == name) {
                change(container);
            }
        });
    }

    /// Adds an event of the type Normal, and saves it.
    pub async fn inform(&self, reason: &str, message: &str) {
        self.record(false, reason, message);
        self.save().await;
    }

    /// Adds an event of the type Warning, and saves it.
    pub async fn warn(&self, reason: &str, message: &str) {
        self.record(true, reason, message);
        self.save().await;
    }

    /// Writes the status, unless the disk is full. It does not tell the provider.
    pub fn write_if_there_is_room(&self) -> io::Result<()> {
        self.write(PodDir::write_status)
    }

    /// Writes the status and tells the provider. If even the room that was set aside does not serve,
    /// it tries again until the pod is stopping.
    pub async fn save(&self) {
        while self.write(PodDir::write_status_even_if_full).is_err() && !self.is_stopping() {
            self.wait_for_room().await;
        }
        self.saved.send_replace(());
    }

    /// Saves the supervisor's last status, however long that takes: an exit code is not to be lost
    /// to a full disk.
    pub async fn save_last(&self) {
        while self.write(PodDir::write_status_even_if_full).is_err() && self.dir.exists() {
            // With no status on record nothing has run, so a halt has nothing to save.
            if !self.status.borrow().stopped && matches!(self.dir.read_status(), Ok(None)) {
                return;
            }
            self.wait_for_room().await;
        }
        self.saved.send_replace(());
    }

    pub async fn wait_for_room(&self) {
        sleep(WRITE_RETRY).await;
        // It may be the reader of orders that waits here.
        let _ = self.reread_stop();
    }

    fn write(&self, write: fn(&PodDir, &PodStatus) -> io::Result<()>) -> io::Result<()> {
        let ips = self.runtime.ips();
        if !ips.is_empty() {
            self.status.send_modify(|status| status.ips = ips);
        }
        let result = write(&self.dir, &self.status.borrow());
        if let Err(error) = &result {
            if !self.dir.exists() {
                self.kill_in(Duration::ZERO);
            }
            // `eprintln!` would panic if the supervisor's log is on the same full disk.
            let line = format!("cannot write the pod's status: {error}\n");
            let _ = io::stderr().write_all(line.as_bytes());
        }
        result
    }
}

#[async_trait]
impl Events for Context {
    fn record(&self, warning: bool, reason: &str, message: &str) {
        self.status
            .send_modify(|status| status.add_event(warning, reason, one_line(message)));
    }

    async fn publish(&self) {
        self.save().await;
    }
}
