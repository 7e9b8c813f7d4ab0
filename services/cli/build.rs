//! Records the commit that is being built, for `--version`.

use std::{path::Path, process::Command};

fn main() {
    println!("cargo:rerun-if-changed=services/cli/build.rs");

    let commit = checked_out_commit()
        .or_else(packaged_commit)
        .unwrap_or_else(|| "commit unknown".to_owned());
    println!("cargo:rustc-env=FARNODE_BUILD_COMMIT={commit}");
}

/// The commit and its date, in a git checkout. Also asks cargo to run this again when HEAD moves.
fn checked_out_commit() -> Option<String> {
    // Only this package's own repository counts, not one that it was unpacked into.
    if !Path::new(".git").exists() {
        return None;
    }
    if let Some(reflog) = git(&["rev-parse", "--git-path", "logs/HEAD"])
        && Path::new(&reflog).exists()
    {
        println!("cargo:rerun-if-changed={reflog}");
    }
    git(&["log", "-1", "--abbrev=12", "--format=commit %h, %cs"])
}

/// The commit that `cargo package` noted, in a file that holds `"sha1": "HASH"`.
fn packaged_commit() -> Option<String> {
    let info = std::fs::read_to_string(".cargo_vcs_info.json").ok()?;
    let (_, after_key) = info.split_once("\"sha1\"")?;
    let hash = after_key.split('"').nth(1)?;
    Some(format!("commit {}", hash.get(..12)?))
}

/// What git prints, or `None` if it is missing or fails.
fn git(args: &[&str]) -> Option<String> {
    let output = Command::new("git").args(args).output().ok()?;
    if !output.status.success() {
        return None;
    }
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}
