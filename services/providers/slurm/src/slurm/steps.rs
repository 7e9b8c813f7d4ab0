//! Connects to a supervisor's socket on its compute node, through a job step.

use std::{io, path::Path, process::Stdio, sync::Arc, time::Duration};

use farnode_pod_runner::files;
use farnode_provider_kit::Status;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy, sink},
    net::UnixStream,
    process::{Child, ChildStdout},
    sync::Semaphore,
    time::timeout,
};

use super::commands::SlurmCommands;
use crate::{
    core::listing::JobId,
    subprocess::{SUBCOMMAND, output_tail, read_all},
};

/// Each is a process on the login node.
const MAX_STEPS: usize = 64;

/// The line that a step prints once it is connected. A site's prolog may print others first.
const CONNECTED: &str = "farnode: connected";

/// How long `srun` gets to exit after its input has ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The steps that are open.
pub struct JobSteps {
    commands: Arc<SlurmCommands>,
    room: Arc<Semaphore>,
}

impl JobSteps {
    pub fn new(commands: Arc<SlurmCommands>) -> Self {
        Self {
            commands,
            room: Arc::new(Semaphore::new(MAX_STEPS)),
        }
    }

    /// A connection that leads to a socket of the job's machine. The step ends with it.
    pub async fn dial(&self, job: JobId, socket: &str) -> Result<UnixStream, Status> {
        let permit = self.room.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!(
                "{MAX_STEPS} execs, attaches and forwarded connections are open, which is the limit"
            ))
        })?;
        let mut srun = self.commands.step_in(job);
        srun.arg(&self.commands.farnode)
            .args([SUBCOMMAND, "bridge", socket]);
        let mut child = srun
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let output = until_connected(&mut child, self.commands.timeout()).await;
        let output = output
            .map_err(|why| Status::unavailable(format!("cannot reach Slurm job {job}: {why}")))?;

        let (ours, theirs) = UnixStream::pair()?;
        tokio::spawn(async move {
            let _permit = permit;
            if let Some((input, mut errors)) = child.stdin.take().zip(child.stderr.take()) {
                let discard_errors = async {
                    let _ = copy(&mut errors, &mut sink()).await;
                    std::future::pending().await
                };
                tokio::select! {
                    () = splice(theirs, output, input) => {}
                    never = discard_errors => never,
                }
            }
            let _ = timeout(EXIT_TIMEOUT, child.wait()).await;
        });
        Ok(ours)
    }
}

/// The step's output after its line [`CONNECTED`], or else what `srun` has said.
async fn until_connected(
    child: &mut Child,
    deadline: Duration,
) -> Result<BufReader<ChildStdout>, String> {
    let output = child.stdout.take().ok_or("srun has no output")?;
    let mut output = BufReader::new(output);
    let find_mark = async {
        let mut line = Vec::new();
        while let Ok(1..) = output.read_until(b'\n', &mut line).await {
            if line.trim_ascii_end().ends_with(CONNECTED.as_bytes()) {
                return true;
            }
            line.clear();
        }
        false
    };
    if timeout(deadline, find_mark).await == Ok(true) {
        return Ok(output);
    }
    let mut errors = Vec::new();
    let _ = timeout(
        Duration::from_secs(1),
        read_all(child.stderr.take(), &mut errors),
    )
    .await;
    if errors.is_empty() {
        return Err("srun did not start a step in time".to_owned());
    }
    Err(output_tail(&errors))
}

/// The step's own work: joins its standard streams to the socket, until either ends.
pub async fn bridge(socket: &Path) -> io::Result<()> {
    let socket =
        files::connect(socket)?.ok_or_else(|| io::Error::other("the pod is not running"))?;
    let mut output = tokio::io::stdout();
    output
        .write_all(format!("{CONNECTED}\n").as_bytes())
        .await?;
    output.flush().await?;
    splice(socket, tokio::io::stdin(), output).await;
    // A read of the standard input cannot be cancelled, and would hold up the exit.
    std::process::exit(0)
}

/// Copies both ways, until one way ends.
async fn splice(
    mut socket: UnixStream,
    mut source: impl AsyncRead + Unpin,
    mut target: impl AsyncWrite + Unpin,
) {
    let (mut from_socket, mut to_socket) = socket.split();
    tokio::select! {
        _ = copy(&mut source, &mut to_socket) => {}
        _ = copy(&mut from_socket, &mut target) => {}
    }
}
