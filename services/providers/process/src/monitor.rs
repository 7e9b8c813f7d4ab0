//! The provider's end of one pod: keeps its supervisor alive, and passes on what that records.
//!
//! All facts travel through the pod's files. The socket only says "look again", and shows that the other side lives.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::{fs::PermissionsExt, net},
    },
    path::Path,
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use farnode_proto::provider::{PodStatus, container_status::State};
use farnode_provider_kit::Reporter;
use farnode_server::Backoff;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    process::Command,
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    state::{self, PodDir},
    supervisor::{self, Order, Settings},
};

const SOCKET: &str = "supervisor.sock";
const RESPAWN: Backoff = Backoff::from_millis(20, 5000);
const HALT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Monitor {
    pub dir: PodDir,
    reread: Notify,
    ended: watch::Sender<bool>,
}

/// Copies what the supervisor owns into a pod's status.
pub fn merge(mut recorded: PodStatus, status: &mut PodStatus) {
    // A run is on record before its process exists, and has an ID once it does.
    for container in recorded
        .containers
        .iter_mut()
        .filter(|container| container.container_id.is_empty())
    {
        container
            .state
            .take_if(|state| matches!(state, State::Running(_)));
    }
    (status.containers, status.stopped) = (recorded.containers, recorded.stopped);
    (status.reason, status.message, status.ips, status.events) = (
        recorded.reason,
        recorded.message,
        recorded.ips,
        recorded.events,
    );
}

impl Monitor {
    pub fn start(dir: PodDir, reporter: Reporter, settings: Arc<Settings>) -> Arc<Self> {
        let monitor = Arc::new(Self {
            dir,
            reread: Notify::new(),
            ended: watch::Sender::new(false),
        });
        tokio::spawn(monitor.clone().run(reporter, settings));
        monitor
    }

    /// Has the supervisor read the pod's files again.
    pub fn ring(&self) {
        self.reread.notify_one();
    }

    /// Resolves once nothing of the pod runs.
    pub async fn ended(&self) {
        let _ = self.ended.subscribe().wait_for(|ended| *ended).await;
    }

    async fn run(self: Arc<Self>, reporter: Reporter, settings: Arc<Settings>) {
        let mut failures = 0u32;
        while !reporter.status().stopped {
            let began = Instant::now();
            match self.attend(&reporter, &settings).await {
                Ok(()) if reporter.status().stopped => break,
                _ if !self.dir.exists() => reporter.report(|status| {
                    (status.stopped, status.reason) = (true, "StateLost".to_owned());
                    status.message = "the pod's state directory was deleted".to_owned();
                }),
                Ok(()) => {
                    tracing::warn!(dir = %self.dir.0.display(), "a pod's supervisor died; starting another")
                }
                Err(error) => {
                    tracing::error!(dir = %self.dir.0.display(), %error, "cannot supervise a pod; retrying");
                    reporter.report(|status| {
                        (status.reason, status.message) =
                            ("SupervisorFailed".to_owned(), error.to_string())
                    });
                }
            }
            failures = if began.elapsed() > RESPAWN.longest {
                1
            } else {
                failures.saturating_add(1)
            };
            sleep(RESPAWN.after(failures)).await;
        }
        self.ended.send_replace(true);
    }

    /// Follows one supervisor, started here if there is none, until it exits.
    async fn attend(&self, reporter: &Reporter, settings: &Settings) -> io::Result<()> {
        let mut socket = match connect(&self.dir)? {
            Some(socket) => socket,
            None => launch(settings, &self.dir)?,
        };
        // An order may have been written just before the last provider died.
        self.ring();
        let mut alive = true;
        loop {
            if let Some(recorded) = self.dir.read_status()? {
                reporter.report(|status| merge(recorded, status));
            }
            if !alive {
                return Ok(());
            }
            let mut rings = [0; 64];
            tokio::select! {
                read = socket.read(&mut rings) => alive = matches!(read, Ok(1..)),
                () = self.reread.notified() => drop(socket.write_u8(Order::Reread as u8).await),
            }
        }
    }
}

/// The supervisor inherits the listening socket, so "it accepts" means "it lives" from the first instant. With
/// the lock on the state directory, that keeps a pod from ever having two.
fn launch(settings: &Settings, dir: &PodDir) -> io::Result<UnixStream> {
    state::optional(std::fs::remove_file(dir.0.join(SOCKET)))?;
    let listener = dir.with_socket(SOCKET, |path| net::UnixListener::bind(path))?;
    std::fs::set_permissions(dir.0.join(SOCKET), PermissionsExt::from_mode(0o600))?;
    let socket = connect(dir)?.ok_or(ErrorKind::ConnectionRefused)?;
    Command::new(&settings.program)
        .args([supervisor::SUBCOMMAND, &serde_json::to_string(settings)?])
        .arg(&dir.0)
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(
            File::options()
                .create(true)
                .append(true)
                .open(dir.0.join("supervisor.log"))?,
        )
        .spawn()?;
    Ok(socket)
}

/// `None` only if it is certain that no supervisor lives.
fn connect(dir: &PodDir) -> io::Result<Option<UnixStream>> {
    match dir.with_socket(SOCKET, |path| net::UnixStream::connect(path)) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            ) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
        Ok(socket) => socket
            .set_nonblocking(true)
            .and_then(|()| UnixStream::from_std(socket))
            .map(Some),
    }
}

/// Ends every process of a state directory. The next provider to open it restarts what may restart.
pub async fn halt(root: &Path) -> io::Result<()> {
    state::pod_dirs(root)?;
    // A running provider would start them all again.
    let state = state::StateDir::open(root)?;
    let mut halting = Vec::new();
    for dir in state::pod_dirs(state.path())? {
        match connect(&dir)? {
            Some(mut socket) => halting.extend(
                socket
                    .write_u8(Order::Halt as u8)
                    .await
                    .is_ok()
                    .then_some(socket),
            ),
            None => dir
                .read_status()?
                .iter()
                .flat_map(|status| &status.containers)
                .for_each(supervisor::leftovers::kill),
        }
    }
    let exits = async {
        for mut socket in halting {
            let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
        }
    };
    timeout(HALT_TIMEOUT, exits)
        .await
        .map_err(|_| io::Error::other("some of its pods did not stop"))
}
