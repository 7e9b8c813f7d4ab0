//! Starts helpers and other programs, and turns their failures into errors.

use std::{
    io,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use farnode_core::text::one_line;

/// The hidden subcommand of the farnode binary that runs a helper.
pub const SUBCOMMAND: &str = "container-helper";

/// The command for one of the helper's tasks. It inherits no environment, input or output.
pub(crate) fn helper_command(task: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("farnode")
        .args([SUBCOMMAND, task])
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    command
}

/// Runs a program to its end. If it fails, the error is what it wrote to its standard error.
pub(crate) fn run_to_end(command: &mut Command) -> io::Result<()> {
    let output = command.stderr(Stdio::piped()).output()?;
    if output.status.success() {
        return Ok(());
    }
    Err(error_from_stderr(&output.stderr))
}

/// What a failed program wrote to its standard error, as an error.
pub(crate) fn error_from_stderr(stderr: &[u8]) -> io::Error {
    let said = String::from_utf8_lossy(stderr);
    io::Error::other(one_line(said.trim_start_matches("error: ")))
}
