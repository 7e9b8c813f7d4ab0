//! The init of this provider's containers, which `farnode_pod_runner::init` describes.

use std::io;

use rustix::process::{getpid, getppid};

/// The hidden subcommand of the farnode binary that runs [`run`].
pub const SUBCOMMAND: &str = "container-init";

/// Starts the processes that the supervisor asks for on standard input. Once that hangs up, it
/// kills all that are left, and returns. It must run on one thread.
pub async fn run() -> io::Result<()> {
    // Among another sandbox's processes the init is not PID 1, which would be spared the signals
    // that a pod sends to all that it sees.
    let is_in_sandbox = getppid().is_none();
    farnode_pod_runner::init::run(is_in_sandbox && !getpid().is_init()).await
}
