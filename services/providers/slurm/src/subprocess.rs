//! Runs other programs, each with a deadline.

use std::{path::Path, process::Stdio, time::Duration};

use farnode_core::{duration, text::one_line};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};

/// The hidden subcommand of the farnode binary that runs a [`SlurmHelper`](crate::SlurmHelper).
pub const SUBCOMMAND: &str = "slurm-helper";

/// How much of the end of a program's errors is quoted.
const QUOTED_BYTES: usize = 700;

/// A command's standard output, if it exits with 0 in time. What it writes to its standard error is
/// then of no interest. Otherwise the error quotes that. Dropping the future kills the program.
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
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| format!("cannot run {name}: {error}"))?;

    let mut output = Vec::new();
    let mut errors = Vec::new();
    let run = async {
        tokio::join!(
            read_all(child.stdout.take(), &mut output),
            read_all(child.stderr.take(), &mut errors)
        );
        child.wait().await
    };
    let failure = match tokio::time::timeout(deadline, run).await {
        Ok(Ok(status)) if status.success() => {
            return Ok(String::from_utf8_lossy(&output).into_owned());
        }
        Ok(Ok(_)) if !errors.is_empty() => return Err(last_words(&errors)),
        Ok(Ok(status)) => format!("{name} failed with {status}"),
        Ok(Err(error)) => format!("cannot wait for {name}: {error}"),
        Err(_) => format!("{name} did not finish in {}", duration::show(deadline)),
    };
    Err(one_line(&format!("{failure} {}", last_words(&errors))))
}

/// Keeps what it has read, also if it is dropped.
pub async fn read_all(source: Option<impl AsyncRead + Unpin>, bytes: &mut Vec<u8>) {
    if let Some(mut source) = source {
        while let Ok(1..) = source.read_buf(bytes).await {}
    }
}

/// The end of a program's output, on one line.
pub fn last_words(output: &[u8]) -> String {
    let end = &output[output.len().saturating_sub(QUOTED_BYTES)..];
    one_line(&String::from_utf8_lossy(end))
}
