//! How pods are kept from the machine and from each other: the flags, and what they come to here.

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use farnode_server::text::one_line;
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Debug, clap::Args)]
#[group(id = "isolation")]
pub struct Args {
    /// Whether each container gets a view of its own. auto uses bubblewrap if it works here
    #[arg(long, value_enum, ignore_case = true, default_value_t = Mode::Auto)]
    sandbox: Mode,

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
enum Mode {
    Auto,
    Bubblewrap,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl std::str::FromStr for User {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (uid, gid) = text.split_once(':').unwrap_or((text, text));
        let id = |text: &str| {
            text.trim()
                .parse()
                .ok()
                .filter(|id| *id != u32::MAX)
                .ok_or("expected a numeric UID or UID:GID, as `id` prints them")
        };
        Ok(Self {
            uid: id(uid)?,
            gid: id(gid)?,
        })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Isolation {
    pub bubblewrap: Option<PathBuf>,
    /// Set if pods run as another user than the provider.
    pub user: Option<User>,
    pub shared: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
}

impl Args {
    /// `private` are the provider's own paths.
    pub fn settle(
        &self,
        state: &Path,
        private: impl Iterator<Item = PathBuf>,
    ) -> Result<Isolation, Error> {
        let own = rustix::process::geteuid();
        let user = match self.run_as {
            _ if own.is_root() => Some(self.run_as.unwrap_or(User {
                uid: 65534,
                gid: 65534,
            })),
            Some(user) if user.uid != own.as_raw() => {
                return Err(Error::Isolation(
                    "--run-as needs the provider to be root".to_owned(),
                ));
            }
            _ => None,
        };
        let bubblewrap = match (self.sandbox != Mode::None)
            .then(|| try_bubblewrap(&self.bubblewrap))
        {
            Some(Ok(program)) => Some(program),
            Some(Err(why)) if self.sandbox == Mode::Bubblewrap => {
                return Err(Error::Isolation(format!(
                    "bubblewrap does not work here: {why}"
                )));
            }
            other => {
                let why = other.and_then(Result::err).map_or_else(
                    || "--sandbox is none".to_owned(),
                    |why| format!("bubblewrap does not work here: {why}"),
                );
                tracing::warn!(
                    "pods are not sandboxed, and find their volumes under $FARNODE_ROOT, since {why}"
                );
                None
            }
        };
        if bubblewrap.is_none() && user.is_some_and(|user| user.uid != 0) {
            open_way(state).map_err(|error| Error::State(state.to_owned(), error))?;
        }
        let shared = self.share.iter().map(|path| {
            path.canonicalize()
                .map_err(|error| Error::Isolation(format!("--share {}: {error}", path.display())))
        });
        let hidden = self
            .hide
            .iter()
            .cloned()
            .chain(private)
            .chain([state.to_owned()])
            .filter_map(|path| path.canonicalize().ok());
        Ok(Isolation {
            bubblewrap,
            user,
            shared: shared.collect::<Result<_, _>>()?,
            hidden: hidden.collect(),
        })
    }
}

/// Lets the pods' user pass through the state directory to its volumes, without seeing what else is there.
fn open_way(state: &Path) -> io::Result<()> {
    [state, &state.join("pods")]
        .iter()
        .try_for_each(|dir| fs::set_permissions(dir, fs::Permissions::from_mode(0o711)))?;
    if let Some(closed) = state.ancestors().find(|dir| {
        dir.metadata()
            .is_ok_and(|dir| dir.permissions().mode() & 0o001 == 0)
    }) {
        tracing::warn!(
            "pods may be unable to reach their volumes, since {} is closed to other users",
            closed.display()
        );
    }
    Ok(())
}

/// The program's full path, if it can make a sandbox on this machine.
fn try_bubblewrap(program: &Path) -> Result<PathBuf, String> {
    let on_path = || {
        std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|dir| dir.join(program))
            .find(|file| file.is_file())
    };
    let found = if program.components().count() > 1 {
        Some(program.to_owned())
    } else {
        on_path()
    };
    let found = found
        .and_then(|file| file.canonicalize().ok())
        .ok_or_else(|| format!("{} is not installed", program.display()))?;
    let run = |args: &str| {
        Command::new(&found)
            .args(args.split(' '))
            .stdin(Stdio::null())
            .output()
            .map_err(|error| error.to_string())
    };
    let help = run("--help")?;
    if ![help.stdout, help.stderr]
        .iter()
        .any(|text| String::from_utf8_lossy(text).contains("--tmp-overlay"))
    {
        return Err(format!("{} is older than 0.11", found.display()));
    }
    let trial = run(
        "--unshare-pid --unshare-ipc --unshare-uts --ro-bind / / --proc /proc --dev /dev true",
    )?;
    if trial.status.success() {
        Ok(found)
    } else {
        Err(one_line(&String::from_utf8_lossy(&trial.stderr)))
    }
}
