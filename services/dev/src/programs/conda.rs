//! Installs programs from conda-forge.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
    process::Stdio,
};

use farnode_server::text::one_line;
use tokio::process::Command;

use super::{Program, Sources, is_executable};

/// The first of micromamba, mamba and conda that is on the path.
pub fn installer(path: &OsStr) -> Option<PathBuf> {
    let places = |name| std::env::split_paths(path).map(move |dir| dir.join(name));
    ["micromamba", "mamba", "conda"]
        .into_iter()
        .flat_map(places)
        .find(|file| is_executable(file))
}

pub async fn install(installer: &Path, sources: &Sources, wanted: &[Program]) -> io::Result<()> {
    let packages: BTreeSet<_> = wanted
        .iter()
        .map(|program| format!("{}={}", program.package, program.version))
        .collect();
    // An environment cannot be moved, so each has a place of its own and the cache links into it.
    let parent = tempfile::Builder::new()
        .prefix("conda-")
        .tempdir_in(&sources.cache)?;
    let prefix = parent.path().join("env");
    let output = Command::new(installer)
        .args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ])
        .arg(&prefix)
        .args(packages)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        return Err(io::Error::other(format!(
            "{}: {}",
            output.status,
            one_line(&said)
        )));
    }
    let _ = parent.keep();
    wanted.iter().try_for_each(|program| {
        let _ = fs::remove_file(sources.cached(program));
        std::os::unix::fs::symlink(
            prefix.join("bin").join(program.name),
            sources.cached(program),
        )
    })
}
