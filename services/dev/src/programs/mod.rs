//! Finds the programs that a control plane needs, and installs pinned versions of those that are missing.

mod conda;
mod download;

use std::{
    env,
    ffi::OsString,
    fs::File,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{Error, Explain, Progress, workspace::private_dir};

const KUBERNETES_VERSION: &str = "1.34.3";
const ETCD_VERSION: &str = "3.4.16";
const GRPCURL_VERSION: &str = "1.9.3";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Program {
    pub name: &'static str,
    /// Its conda-forge package.
    package: &'static str,
    version: &'static str,
}

const fn kubernetes(name: &'static str, package: &'static str) -> Program {
    Program {
        name,
        package,
        version: KUBERNETES_VERSION,
    }
}

pub const ETCD: Program = Program {
    name: "etcd",
    package: "etcd",
    version: ETCD_VERSION,
};
pub const API_SERVER: Program = kubernetes("kube-apiserver", "kubernetes-server");
pub const CONTROLLER_MANAGER: Program = kubernetes("kube-controller-manager", "kubernetes-server");
pub const SCHEDULER: Program = kubernetes("kube-scheduler", "kubernetes-server");
pub const KUBECTL: Program = kubernetes("kubectl", "kubernetes-client");
pub const GRPCURL: Program = Program {
    name: "grpcurl",
    package: "grpcurl",
    version: GRPCURL_VERSION,
};

pub const BUBBLEWRAP: Program = Program {
    name: "bwrap",
    package: "bubblewrap",
    version: "0.11.1",
};

/// Only the tests use these two.
pub const HELM: Program = Program {
    name: "helm",
    package: "kubernetes-helm",
    version: "4.2.0",
};
pub const PROMETHEUS: Program = Program {
    name: "prometheus",
    package: "prometheus",
    version: "2.34.0",
};

pub const CONTROL_PLANE: &[Program] = &[ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER, KUBECTL];

/// Installed along with the others, but their absence stops nothing.
const EXTRAS: &[Program] = &[GRPCURL, BUBBLEWRAP];

/// Where programs are looked for, and where they come from.
#[derive(Clone)]
pub struct Sources {
    bin_dir: Option<PathBuf>,
    cache: PathBuf,
    /// Searched for an installer.
    path: OsString,
    sites: download::Sites,
}

impl Sources {
    pub fn from_environment(bin_dir: Option<PathBuf>) -> Result<Self, Error> {
        let variable = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let bin_dir = bin_dir.or(variable("KUBEBUILDER_ASSETS"));
        let bin_dir = bin_dir.map(|dir| {
            dir.canonicalize().explain(format_args!(
                "cannot look for programs in {}",
                dir.display()
            ))
        });
        let cache = variable("XDG_CACHE_HOME")
            .filter(|dir| dir.is_absolute())
            .or(env::home_dir().map(|home| home.join(".cache")));
        let cache = cache
            .ok_or_else(|| Error("there is no home directory; set XDG_CACHE_HOME".to_owned()))?;
        let path = env::var_os("PATH").unwrap_or_default();
        Ok(Self {
            bin_dir: bin_dir.transpose()?,
            cache: cache.join("farnode"),
            path,
            sites: download::Sites::default(),
        })
    }

    /// Where a program is once it is installed. It appears there only when it is whole.
    fn cached(&self, program: &Program) -> PathBuf {
        self.cache
            .join("bin")
            .join(format!("{}-{}", program.name, program.version))
    }
}

/// A way to the programs that have been found.
pub struct Programs(Sources);

impl Programs {
    /// Makes sure of the `required` programs. Only one process installs at a time.
    pub async fn find(
        sources: &Sources,
        required: &[Program],
        progress: &Progress,
    ) -> Result<Self, Error> {
        let programs = Self(sources.clone());
        let missing = |among: &[Program]| -> Vec<Program> {
            among
                .iter()
                .filter(|program| programs.path(program).is_err())
                .copied()
                .collect()
        };
        let can_add_extras = env::consts::OS == "linux"
            && sources.bin_dir.is_none()
            && conda::installer(&sources.path).is_some();
        if missing(required).is_empty() && (missing(EXTRAS).is_empty() || !can_add_extras) {
            return Ok(programs);
        }
        private_dir(&sources.cache.join("bin"))?;
        let lock = File::create(sources.cache.join("lock"))
            .explain(format_args!("cannot write to {}", sources.cache.display()))?;
        while let Err(std::fs::TryLockError::WouldBlock) = lock.try_lock() {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
        let extras: Vec<_> = EXTRAS
            .iter()
            .filter(|extra| !required.contains(extra))
            .copied()
            .collect();
        for (wanted, essential) in [(missing(required), true), (missing(&extras), false)] {
            match install(sources, &wanted, progress).await {
                Err(error) if essential => {
                    return Err(Error(format!(
                        "{error}; or pass --bin-dir with these programs in it"
                    )));
                }
                Err(error) => progress.note(&format!("warning: {error}")),
                Ok(()) => {}
            }
        }
        Ok(programs)
    }

    pub fn path(&self, program: &Program) -> Result<PathBuf, Error> {
        let own = self
            .0
            .bin_dir
            .iter()
            .map(|dir| dir.join(program.name))
            .chain([self.0.cached(program)]);
        own.into_iter()
            .find(|path| is_executable(path))
            .ok_or_else(|| Error(format!("{} is not installed", program.name)))
    }
}

async fn install(sources: &Sources, wanted: &[Program], progress: &Progress) -> Result<(), Error> {
    if wanted.is_empty() {
        return Ok(());
    }
    let names = wanted
        .iter()
        .map(|program| program.name)
        .collect::<Vec<_>>()
        .join(", ");
    if let Some(installer) = conda::installer(&sources.path) {
        progress.step(&format!("Installing {names} from conda-forge, once"));
        return conda::install(&installer, sources, wanted)
            .await
            .explain(format_args!(
                "cannot install {names} with {}",
                installer.display()
            ));
    }
    for program in wanted {
        progress.step(&format!(
            "Downloading {} {}, once",
            program.name, program.version
        ));
        download::install(sources, program)
            .await
            .explain(format_args!("cannot download {}", program.name))?;
    }
    Ok(())
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests;
