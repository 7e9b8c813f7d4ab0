//! A pod's supervisor: it runs the containers, and is the only writer of the pod's status.

mod actions;
mod bubblewrap;
mod container;
mod context;
mod health;
pub(crate) mod leftovers;
mod mounts;
mod run;
mod sandbox;
mod sessions;
mod volumes;

use std::{
    fs, io,
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::PathBuf,
    pin::pin,
    time::Duration,
};

use farnode_proto::provider::{ContainerStatus, Pod, PodStatus};
use farnode_provider_kit::streams;
use futures::{FutureExt, StreamExt, future, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    sync::oneshot,
};
use tokio_stream::wrappers::UnixListenerStream;

pub(crate) use self::sessions::beside;
use self::{container::Outcome, context::Context};
use crate::{
    isolation::Isolation,
    state::{PodDir, optional},
};

/// The hidden subcommand of the farnode binary that runs [`run`].
pub const SUBCOMMAND: &str = "pod-supervisor";

/// Where it serves exec and attach, in its pod's directory.
pub(crate) const STREAMS_SOCKET: &str = "streams.sock";

/// How long those get to send their last output once the pod has ended.
const FLUSH: Duration = Duration::from_secs(3);

const HALT_GRACE: Duration = Duration::from_secs(2);

/// How often the supervisor checks that its pod is still on record, and retries an order that failed.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The provider's settings, as JSON
    settings: String,
    /// The pod's directory
    dir: PathBuf,
}

/// What the provider's flags say about pods. A provider can be older than the supervisor that it starts, so
/// fields may only be added.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    /// The farnode binary.
    pub program: PathBuf,
    pub restart_backoff: Duration,
    pub isolation: Isolation,
    pub ips: Vec<String>,
}

/// The bytes that a supervisor takes on its socket. Supervisors outlive upgrades, so their values are fixed.
#[repr(u8)]
pub(crate) enum Order {
    Reread = b'r',
    /// End the processes but not the pod.
    Halt = b'h',
}

pub async fn run(args: Args) -> io::Result<()> {
    // Out of the provider's session, so that neither its Ctrl-C nor its terminal's hang-up reaches the pod.
    let _ = rustix::process::setsid();
    let listener =
        std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let shutdown = farnode_server::shutdown_signal()?;

    let (dir, settings): (_, Settings) = (PodDir(args.dir), serde_json::from_str(&args.settings)?);
    if settings.isolation.bubblewrap.is_none() && settings.isolation.user.is_some() {
        fs::set_permissions(&dir.0, fs::Permissions::from_mode(0o711))?;
    }
    let (pod, _) = dir.read_pod()?;
    let status = PodStatus {
        ips: settings.ips.clone(),
        ..resume(&pod, dir.read_status()?.unwrap_or_default())
    };
    let context = Context::new(dir, settings, pod, status);
    // A stop that cannot be read must not be taken for none. Volumes are tried again as each container starts.
    context.dir.read_stop()?;
    let _ = context.reread();

    let halt_on_signal = async {
        shutdown.await;
        context.kill_in(HALT_GRACE);
        future::pending().await
    };
    let (ended, on_end) = oneshot::channel::<()>();
    let sessions = tonic::transport::Server::builder().serve_with_incoming_shutdown(
        streams::service(context.sessions.clone()),
        listen(&context.dir)?,
        on_end.map(drop),
    );
    let life = async {
        live(&context).await;
        drop(ended);
    };
    tokio::select! {
        () = with_output(life, sessions.map(drop), FLUSH) => Ok(()),
        result = take_orders(&context, listener) => result,
        result = halt_on_signal => result,
    }
}

fn listen(dir: &PodDir) -> io::Result<UnixListenerStream> {
    optional(fs::remove_file(dir.0.join(STREAMS_SOCKET)))?;
    let listener = dir.with_socket(STREAMS_SOCKET, |path| UnixListener::bind(path))?;
    fs::set_permissions(
        dir.0.join(STREAMS_SOCKET),
        fs::Permissions::from_mode(0o600),
    )?;
    Ok(UnixListenerStream::new(listener))
}

/// The status to go on from. A container that the last supervisor left running was killed when that died.
fn resume(pod: &Pod, mut status: PodStatus) -> PodStatus {
    for container in status
        .containers
        .iter_mut()
        .filter(|container| container.running().is_some())
    {
        leftovers::kill(container);
        container.terminate(
            137,
            "ContainerStatusUnknown",
            "the pod's supervisor died while this ran".to_owned(),
        );
    }
    if status.containers.is_empty() {
        status.containers = pod
            .all_containers()
            .map(|container| ContainerStatus::new(&container.name))
            .collect();
    }
    status
}

/// Runs the containers until none is due to run again.
async fn live(context: &Context) {
    let (inits, all) = (
        context.pod.borrow().init_containers.len(),
        context.ended.borrow().len(),
    );
    let runnable = if context.status.borrow().stopped {
        0..0
    } else {
        0..all
    };
    let mut containers: FuturesUnordered<_> = runnable
        .map(async |index| (index, container::live(context, index).await))
        .collect();
    let (mut unfinished, mut done) = (all - inits, containers.is_empty());
    // Saved alongside, since a full disk must not keep the other containers from being stopped.
    let mut saves = FuturesUnordered::new();
    while !containers.is_empty() {
        tokio::select! {
            Some((index, outcome)) = containers.next() => {
                context.ended.send_modify(|ended| ended[index] = true);
                unfinished -= usize::from(index >= inits && outcome == Outcome::Done);
                if !done && (unfinished == 0 || outcome == Outcome::Fatal) {
                    done = true;
                    context.kill_in(context.grace_period());
                }
                saves.push(context.save());
            }
            Some(()) = saves.next() => {}
        }
    }
    // After a mere halt, the pod goes on under its next supervisor.
    let stopped = done
        || context
            .dir
            .read_stop()
            .is_ok_and(|ordered| ordered.is_some());
    context
        .status
        .send_modify(|status| status.stopped = stopped);
    context.save().await;
}

async fn take_orders(context: &Context, listener: UnixListener) -> io::Result<()> {
    let behind = std::cell::Cell::new(false);
    let reread = async || match context.reread() {
        Err(error) if !behind.replace(true) => {
            context.event(true, "FailedMount", error.to_string()).await
        }
        result => behind.set(result.is_err()),
    };
    let (mut providers, mut checks) = (
        FuturesUnordered::new(),
        tokio::time::interval(CHECK_INTERVAL),
    );
    loop {
        tokio::select! {
            accepted = listener.accept() => providers.extend(accepted.map(|(socket, _)| talk(context, socket, &reread))),
            Some(()) = providers.next() => {}
            _ = checks.tick() => match context.dir.exists() {
                // No provider could ever find these processes again, and the cluster would start others.
                false => context.kill_in(Duration::ZERO),
                true if behind.get() => behind.set(context.reread().is_err()),
                true => {}
            },
        }
    }
}

async fn talk(context: &Context, mut socket: UnixStream, reread: &impl AsyncFn()) {
    let mut saved = context.saved.subscribe();
    saved.mark_changed();
    loop {
        tokio::select! {
            // A full socket already holds a ring.
            _ = saved.changed() => drop(socket.writable().await.and_then(|()| socket.try_write(b"!"))),
            order = socket.read_u8() => match order {
                Err(_) => return,
                Ok(order) if order == Order::Halt as u8 => context.kill_in(HALT_GRACE),
                Ok(_) => reread().await,
            },
        }
    }
}

/// Waits for `work` while `output` is read, and then gives that a little longer to end.
async fn with_output<T>(
    work: impl Future<Output = T>,
    output: impl Future<Output = ()>,
    drain: Duration,
) -> T {
    match future::select(pin!(work), pin!(output)).await {
        future::Either::Right(((), work)) => work.await,
        future::Either::Left((result, output)) => {
            let _ = tokio::time::timeout(drain, output).await;
            result
        }
    }
}
