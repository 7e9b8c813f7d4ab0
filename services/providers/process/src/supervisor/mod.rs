//! A pod's supervisor: the parent of its containers, and the only writer of its status.

mod container;
mod logs;
mod process;

use std::{io, os::fd::AsFd, path::PathBuf, sync::Arc, time::Duration};

use farnode_proto::provider::{ContainerStatus, Pod, PodStatus};
use futures::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
pub use process::kill_leftover;
use serde::{Deserialize, Serialize};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    sync::watch,
    time::{Instant, sleep},
};

use crate::state::PodDir;

/// The hidden subcommand of the farnode binary that runs [`run`].
pub const SUBCOMMAND: &str = "pod-supervisor";

const HALT_GRACE: Duration = Duration::from_secs(2);

/// How often the supervisor checks that its pod is still on record, and retries a failed write.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The provider's settings, as JSON
    settings: String,
    /// The pod's directory
    dir: PathBuf,
}

/// What the provider's flags say about pods.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub restart_backoff: Duration,
}

/// The bytes that a supervisor takes on its socket. Supervisors outlive upgrades, so their values are fixed.
#[repr(u8)]
pub enum Order {
    Reread = b'r',
    /// End the processes but not the pod.
    Halt = b'h',
}

/// What a pod's containers share.
struct Context {
    dir: PodDir,
    settings: Settings,
    pod: watch::Sender<Arc<Pod>>,
    status: watch::Sender<PodStatus>,
    /// Once set, containers are asked to end and none starts; at this time they are killed.
    kill_at: watch::Sender<Option<Instant>>,
    /// Signalled when a new status is on disk.
    saved: watch::Sender<()>,
}

pub async fn run(args: Args) -> io::Result<()> {
    // Out of the provider's session, so that neither its Ctrl-C nor its terminal's hang-up reaches the pod.
    let _ = rustix::process::setsid();
    let listener = std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let shutdown = farnode_server::shutdown_signal()?;

    let dir = PodDir(args.dir);
    let (pod, _) = dir.read_pod()?;
    let status = resume(&pod, dir.read_status()?.unwrap_or_default());
    let context = Context {
        dir,
        settings: serde_json::from_str(&args.settings)?,
        pod: watch::Sender::new(pod.into()),
        status: watch::Sender::new(status),
        kill_at: watch::Sender::new(None),
        saved: watch::Sender::new(()),
    };
    context.reread()?;

    let halt_on_signal = async {
        shutdown.await;
        context.kill_in(HALT_GRACE);
        std::future::pending().await
    };
    tokio::select! {
        () = context.live() => Ok(()),
        result = context.take_orders(listener) => result,
        result = halt_on_signal => result,
    }
}

/// The status to go on from. A container that the last supervisor left running has lost its parent and its
/// output, so it is killed, and counts as having ended.
fn resume(pod: &Pod, mut status: PodStatus) -> PodStatus {
    for container in status.containers.iter_mut().filter(|container| container.running().is_some()) {
        kill_leftover(container);
        container.terminate(137, "ContainerStatusUnknown", "the pod's supervisor died while this ran".to_owned());
    }
    if status.containers.is_empty() {
        status.containers = pod.containers.iter().map(|container| ContainerStatus::new(&container.name)).collect();
    }
    status
}

impl Context {
    /// Runs the containers until none is due to run again.
    async fn live(&self) {
        let pod = self.pod.borrow().clone();
        let mut done = true;
        if !self.status.borrow().stopped {
            let runs = pod.containers.iter().map(|spec| container::run(self, &spec.name));
            done = futures::future::join_all(runs).await.into_iter().all(|done| done);
        }
        // After a mere halt, the pod goes on under its next supervisor.
        let stopped = done || self.dir.read_stop().is_ok_and(|ordered| ordered.is_some());
        self.status.send_modify(|status| status.stopped = stopped);
        self.save().await;
    }

    async fn take_orders(&self, listener: UnixListener) -> io::Result<()> {
        let mut providers = FuturesUnordered::new();
        let mut checks = tokio::time::interval(CHECK_INTERVAL);
        loop {
            tokio::select! {
                accepted = listener.accept() => providers.extend(accepted.map(|(socket, _)| self.talk(socket))),
                Some(()) = providers.next() => {}
                // No provider could ever find these processes again, and the cluster would start others.
                _ = checks.tick() => if !self.dir.exists() {
                    self.kill_in(Duration::ZERO);
                },
            }
        }
    }

    async fn talk(&self, mut socket: UnixStream) {
        let mut saved = self.saved.subscribe();
        saved.mark_changed();
        loop {
            tokio::select! {
                // A full socket already holds a ring.
                _ = saved.changed() => drop(socket.writable().await.and_then(|()| socket.try_write(b"!"))),
                order = socket.read_u8() => match order {
                    Err(_) => return,
                    Ok(order) if order == Order::Halt as u8 => self.kill_in(HALT_GRACE),
                    Ok(_) => self.reread().unwrap_or_else(|error| eprintln!("cannot read the pod's files: {error}")),
                },
            }
        }
    }

    fn reread(&self) -> io::Result<()> {
        if let Some(kill_at) = self.dir.read_stop()? {
            self.kill_in(Timestamp::now().duration_until(kill_at).try_into().unwrap_or_default());
        }
        self.pod.send_replace(self.dir.read_pod()?.0.into());
        Ok(())
    }

    fn kill_in(&self, grace: Duration) {
        let at = Instant::now() + grace;
        self.kill_at.send_modify(|kill_at| *kill_at = Some(kill_at.map_or(at, |sooner| sooner.min(at))));
    }

    /// Resolves once the pod is stopping.
    async fn stopping(&self) {
        let _ = self.kill_at.subscribe().wait_for(Option::is_some).await;
    }

    fn container(&self, name: &str) -> ContainerStatus {
        self.status.borrow().containers.iter().find(|container| container.name == name).cloned().unwrap_or_default()
    }

    /// Changes a container's status in memory. [`Context::save`] makes it known.
    fn change(&self, name: &str, change: impl FnOnce(&mut ContainerStatus)) {
        self.status.send_modify(|status| {
            status.containers.iter_mut().find(|container| container.name == name).map_or((), change)
        });
    }

    /// Writes the status, however long that takes: an exit code is not to be lost to a full disk.
    async fn write(&self) {
        while let Err(error) = { self.dir.write_status(&self.status.borrow()) } {
            if !self.dir.exists() {
                return self.kill_in(Duration::ZERO);
            }
            eprintln!("cannot write the pod's status: {error}");
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Writes the status and tells the provider.
    async fn save(&self) {
        self.write().await;
        self.saved.send_replace(());
    }
}
