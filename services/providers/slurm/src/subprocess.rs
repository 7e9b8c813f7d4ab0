//! Runs other programs, each with a deadline.

use std::{path::Path, process::Stdio, time::Duration};

use farnode_core::{duration, text::one_line};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};

/// The hidden subcommand of the farnode binary that runs a [`SlurmHelper`](crate::SlurmHelper).
pub const SUBCOMMAND: &str = "slurm-helper";

/// How much of the end of a program's errors is quoted.
const QUOTED_BYTES: usize = 700;

/// Kills a process group when it is dropped.
struct GroupKiller(Option<Pid>);

impl Drop for GroupKiller {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// A command's standard output, if it exits with 0 in time. What it writes to its standard error is
/// then of no interest. Otherwise the error quotes that. Dropping the future kills the program,
/// and what it has started.
pub async fn output_of(mut command: Command, deadline: Duration) -> Result<String, String> {
    let program = Path::new(command.as_std().get_program());
    let name = program
        .file_name()
        .unwrap_or_default()
        .display()
        .to_string();
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(|error| format!("cannot run {name}: {error}"))?;

    let mut group = GroupKiller(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
    let mut output = Vec::new();
    let mut errors = Vec::new();
    let run = async {
        tokio::join!(
            read_all(child.stdout.take(), &mut output),
            read_all(child.stderr.take(), &mut errors)
        );
        let status = child.wait().await;
        // From now on, another process can get that ID.
        group.0 = None;
        status
    };
    let failure = match tokio::time::timeout(deadline, run).await {
        Ok(Ok(status)) if status.success() => {
            return Ok(String::from_utf8_lossy(&output).into_owned());
        }
        Ok(Ok(_)) if !errors.is_empty() => return Err(output_tail(&errors)),
        Ok(Ok(status)) => format!("{name} failed with {status}"),
        Ok(Err(error)) => format!("cannot wait for {name}: {error}"),
        Err(_) => format!("{name} did not finish in {}", duration::show(deadline)),
    };
    Err(one_line(&format!("{failure} {}", output_tail(&errors))))
}

/// Keeps what it has read, also if it is dropped.
pub async fn read_all(source: Option<impl AsyncRead + Unpin>, bytes: &mut Vec<u8>) {
    if let Some(mut source) = source {
        while let Ok(1..) = source.read_buf(bytes).await {}
    }
}

/// The end of a program's output, on one line.
pub fn output_tail(output: &[u8]) -> String {
    let end = &output[output.len().saturating_sub(QUOTED_BYTES)..];
    one_line(&String::from_utf8_lossy(end))
}
