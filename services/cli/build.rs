//! Records the commit that is being built, for `--version`.

use std::{path::Path, process::Command};

fn git(args: &[&str]) -> Option<String> {
    let output = Command::new("git")
        .args(args)
        .output()
        .ok()
        .filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

/// The commit that `cargo package` noted.
fn packaged() -> Option<String> {
    let info = std::fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(format!(
        "commit {}",
        info.split("\"sha1\"")
            .nth(1)?
            .split('"')
            .nth(1)?
            .get(..12)?
    ))
}

fn main() {
    println!("cargo:rerun-if-changed=services/cli/build.rs");
    // Only this package's own repository counts, not one that it was unpacked into.
    let checkout = Path::new(".git").exists();
    if let Some(moves) = git(&["rev-parse", "--git-path", "logs/HEAD"])
        .filter(|path| checkout && Path::new(path).exists())
    {
        println!("cargo:rerun-if-changed={moves}");
    }
    let commit = git(&["log", "-1", "--abbrev=12", "--format=commit %h, %cs"])
        .filter(|_| checkout)
        .or_else(packaged);
    println!(
        "cargo:rustc-env=FARNODE_BUILD_COMMIT={}",
        commit.unwrap_or_else(|| "commit unknown".to_owned())
    );
}
