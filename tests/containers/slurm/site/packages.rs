//! Slurm from Debian and Apptainer from conda-forge, each put into farnode's cache once.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

use super::debian;

const SLURM_PACKAGES: [&str; 4] = [
    "slurm-client",
    "slurm-wlm-basic-plugins",
    "slurmctld",
    "slurmd",
];

const APPTAINER_VERSION: &str = "1.4.5";

/// An environment is made in place, so a file says that it is whole.
const INSTALL: &str = r#"
    installer=$(command -v micromamba || command -v mamba || command -v conda)
    rm -rf "$0"
    "$installer" create --yes --quiet --override-channels --channel conda-forge --prefix "$0" "$1"
    mkdir -p "$0/var/apptainer/mnt/session"
    touch "$0/complete"
"#;

/// Where Slurm's packages are unpacked. conda-forge's Slurm cannot load its own plugins.
pub fn slurm() -> PathBuf {
    debian::unpack(&SLURM_PACKAGES, "slurmctld slurmd")
}

/// The conda environment that has Apptainer. It runs from wherever that is mounted.
pub fn apptainer() -> PathBuf {
    let cache = debian::cache();
    fs::create_dir_all(&cache).unwrap();
    let lock = File::create(cache.join("apptainer.lock")).unwrap();
    lock.lock().unwrap();
    let prefix = cache.join(format!("apptainer-{APPTAINER_VERSION}"));
    if prefix.join("complete").exists() {
        return prefix;
    }

    let output = Command::new("sh")
        .args(["-ec", INSTALL])
        .arg(&prefix)
        .arg(format!("apptainer={APPTAINER_VERSION}"))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "cannot install Apptainer, which takes micromamba, mamba or conda: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    prefix
}
