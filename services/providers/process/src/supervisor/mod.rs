//! A pod's supervisor: the pod runner, on a runtime whose containers are processes of this machine.

mod bubblewrap;
mod pid_namespace;
mod ports;
mod runtime;

use std::{fs, io, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc};

use farnode_pod_runner::{
    state::PodDir,
    supervisor::{Sockets, supervise},
};

use self::runtime::HostRuntime;
use crate::settings::ProcessSettings;

/// The hidden subcommand of the farnode binary that runs [`run`].
pub const SUBCOMMAND: &str = "pod-supervisor";

/// What the provider starts a supervisor with.
#[derive(Debug, clap::Args)]
pub struct ProcessSupervisorArgs {
    /// The provider's settings, as JSON
    settings: String,
    /// The pod's directory
    dir: PathBuf,
}

/// Supervises one pod, until none of its containers is due to run again. Fails if the settings or
/// the pod's records cannot be read.
pub async fn run(args: ProcessSupervisorArgs) -> io::Result<()> {
    // It leaves the provider's session, so that neither a Ctrl-C there nor the hang-up of that
    // terminal reaches the pod.
    let _ = rustix::process::setsid();
    let dir = PodDir(args.dir);
    let settings: ProcessSettings = serde_json::from_str(&args.settings)?;
    // Without a sandbox, the pod's user has to pass through the pod's directory to its volumes.
    if settings.isolation.bubblewrap.is_none() && settings.isolation.user.is_some() {
        fs::set_permissions(&dir.0, fs::Permissions::from_mode(0o711))?;
    }

    let sockets = Sockets::from_launcher(&dir)?;
    let backoff_base = settings.restart_backoff;
    let runtime = HostRuntime::new(dir.clone(), settings);
    supervise(dir, Arc::new(runtime), sockets, backoff_base).await
}

// A released name.
#[doc(hidden)]
pub use ProcessSupervisorArgs as Args;
