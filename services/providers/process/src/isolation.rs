//! The flags that isolate pods, and what they come to on this machine.

use std::{
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use farnode_core::text::one_line;
use farnode_pod_runner::{machine, state::StateDir, volumes::User};

use crate::{error::ProcessProviderError, settings::Isolation};

/// The user that pods run as by default, if the provider is root.
const NOBODY: User = User {
    uid: 65534,
    gid: 65534,
};

#[derive(Debug, clap::Args)]
#[group(id = "isolation")]
pub struct IsolationArgs {
    /// Whether each container gets a view of its own. auto uses bubblewrap if it works here
    #[arg(long, value_enum, ignore_case = true, default_value_t = SandboxMode::Auto)]
    sandbox: SandboxMode,

    /// The bubblewrap program, version 0.11 or newer
    #[arg(long, value_name = "FILE", default_value = "bwrap")]
    bubblewrap: PathBuf,

    /// The user that pods run as, if the provider is root [default: 65534:65534]
    #[arg(long, value_name = "UID[:GID]")]
    run_as: Option<User>,

    /// A further path that sandboxed containers see, read-only. Repeat it, or separate by commas
    #[arg(long, value_name = "PATH", value_delimiter = ',')]
    share: Vec<PathBuf>,

    /// A path that they never see, even in a system directory. Repeat it for more
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum SandboxMode {
    Auto,
    Bubblewrap,
    None,
}

impl IsolationArgs {
    /// Checks the flags against this machine. The state directory and the provider's `socket` are
    /// hidden from pods.
    pub fn resolve(
        &self,
        state: &StateDir,
        socket: Option<&Path>,
    ) -> Result<Isolation, ProcessProviderError> {
        let user = self.pod_user()?;
        let bubblewrap = self.working_bubblewrap()?;
        if bubblewrap.is_none() && user.is_some_and(|user| user.uid != 0) {
            allow_traversal(state)
                .map_err(|error| ProcessProviderError::State(state.path().to_owned(), error))?;
        }

        let mut shared = Vec::new();
        for path in &self.share {
            let real = path.canonicalize().map_err(|error| {
                ProcessProviderError::Isolation(format!("--share {}: {error}", path.display()))
            })?;
            shared.push(real);
        }

        let mut hidden: Vec<&Path> = self.hide.iter().map(PathBuf::as_path).collect();
        hidden.extend(socket);
        hidden.push(state.path());
        let hidden = hidden.iter().filter_map(|path| path.canonicalize().ok());

        Ok(Isolation {
            bubblewrap,
            user,
            shared,
            hidden: hidden.collect(),
        })
    }

    /// The user that pods are switched to. `None` if the provider is not root, and so cannot.
    fn pod_user(&self) -> Result<Option<User>, ProcessProviderError> {
        let own = rustix::process::geteuid();
        if own.is_root() {
            return Ok(Some(self.run_as.unwrap_or(NOBODY)));
        }
        if self.run_as.is_some_and(|user| user.uid != own.as_raw()) {
            let problem = "--run-as needs the provider to be root".to_owned();
            return Err(ProcessProviderError::Isolation(problem));
        }
        Ok(None)
    }

    /// bubblewrap's full path, or `None` with a warning if pods go without it.
    fn working_bubblewrap(&self) -> Result<Option<PathBuf>, ProcessProviderError> {
        let why = if self.sandbox == SandboxMode::None {
            "--sandbox is none".to_owned()
        } else {
            match try_bubblewrap(&self.bubblewrap) {
                Ok(program) => return Ok(Some(program)),
                Err(cause) => format!("bubblewrap does not work here: {cause}"),
            }
        };
        if self.sandbox == SandboxMode::Bubblewrap {
            return Err(ProcessProviderError::Isolation(why));
        }
        tracing::warn!(
            "pods are not sandboxed, and find their volumes under $FARNODE_ROOT, since {why}"
        );
        Ok(None)
    }
}

/// Lets the pods' user pass through the state directory to its volumes, without seeing what else is
/// there. Warns if a directory above it stands in the way.
fn allow_traversal(state: &StateDir) -> io::Result<()> {
    state.allow_traversal()?;
    if let Some(closed) = state
        .path()
        .ancestors()
        .find(|dir| is_closed_to_others(dir))
    {
        tracing::warn!(
            "pods may be unable to reach their volumes, since {} is closed to other users",
            closed.display()
        );
    }
    Ok(())
}

fn is_closed_to_others(dir: &Path) -> bool {
    dir.metadata()
        .is_ok_and(|metadata| metadata.permissions().mode() & 0o001 == 0)
}

/// The program's full path, if it can make a sandbox on this machine.
fn try_bubblewrap(program: &Path) -> Result<PathBuf, String> {
    let found = machine::find_program(program)?;
    let run = |args: &str| {
        Command::new(&found)
            .args(args.split(' '))
            .stdin(Stdio::null())
            .output()
            .map_err(|error| error.to_string())
    };

    let help = run("--help")?;
    let has_overlays = |text: &[u8]| String::from_utf8_lossy(text).contains("--tmp-overlay");
    if !has_overlays(&help.stdout) && !has_overlays(&help.stderr) {
        return Err(format!("{} is older than 0.11", found.display()));
    }

    let trial = run(
        "--unshare-pid --unshare-ipc --unshare-uts --ro-bind / / --proc /proc --dev /dev true",
    )?;
    if !trial.status.success() {
        return Err(one_line(&String::from_utf8_lossy(&trial.stderr)));
    }
    Ok(found)
}
