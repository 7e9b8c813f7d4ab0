//! Where programs are looked for, and where missing ones come from.

use std::{
    env,
    ffi::OsString,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::catalog::{PASTA, Program};
use crate::error::{DevError, Explain};

/// Where programs are looked for, and where missing ones come from.
#[derive(Clone)]
pub struct ProgramSources {
    /// The user's own programs, which come before those in the cache.
    pub(super) bin_dir: Option<PathBuf>,
    /// Where programs are installed.
    pub(super) cache: PathBuf,
    /// The value of `PATH`, which is searched only for a conda installer.
    pub(super) path: OsString,
    pub(super) sites: ReleaseSites,
}

/// The base URLs of the projects' own releases. The tests replace them.
#[derive(Clone)]
pub(super) struct ReleaseSites {
    pub kubernetes: String,
    pub github: String,
}

impl ProgramSources {
    /// Looks first in `bin_dir` or else `$KUBEBUILDER_ASSETS`, and then in the user's cache.
    ///
    /// Fails if that first directory does not exist, or if the user has no place for a cache.
    pub fn from_environment(bin_dir: Option<PathBuf>) -> Result<Self, DevError> {
        let cache = user_cache()?.join("farnode");
        let bin_dir = bin_dir.or_else(|| path_variable("KUBEBUILDER_ASSETS"));
        Ok(Self {
            bin_dir: bin_dir.as_deref().map(canonical_bin_dir).transpose()?,
            cache,
            path: env::var_os("PATH").unwrap_or_default(),
            sites: ReleaseSites {
                kubernetes: "https://dl.k8s.io".to_owned(),
                github: "https://github.com".to_owned(),
            },
        })
    }

    /// Where a program is once it is installed. It appears there only when it is whole.
    pub(super) fn cached(&self, program: &Program) -> PathBuf {
        let file_name = format!("{}-{}", program.name, program.version);
        let versioned = self.cache.join("bin").join(file_name);
        // pasta and passt are one program, which picks its mode by the name that it is run under.
        if *program == PASTA {
            return versioned.join(program.name);
        }
        versioned
    }
}

fn canonical_bin_dir(dir: &Path) -> Result<PathBuf, DevError> {
    dir.canonicalize().explain(format_args!(
        "cannot look for programs in {}",
        dir.display()
    ))
}

fn user_cache() -> Result<PathBuf, DevError> {
    if let Some(dir) = path_variable("XDG_CACHE_HOME")
        && dir.is_absolute()
    {
        return Ok(dir);
    }
    match env::home_dir() {
        Some(home) => Ok(home.join(".cache")),
        None => Err(DevError(
            "there is no home directory; set XDG_CACHE_HOME".to_owned(),
        )),
    }
}

/// An empty variable counts as unset.
fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

pub(super) fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
