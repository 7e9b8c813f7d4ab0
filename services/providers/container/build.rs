//! Compiles `pause/main.rs`, which the provider carries inside itself.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

const SOURCE: &str = "pause/main.rs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed={SOURCE}");
    let program = PathBuf::from(env::var("OUT_DIR")?).join("pause");
    let is_linux = env::var("CARGO_CFG_TARGET_OS")? == "linux";
    let architecture = env::var("CARGO_CFG_TARGET_ARCH")?;
    if !is_linux || !["x86_64", "aarch64"].contains(&architecture.as_str()) {
        // The provider then says that it cannot share a pod's processes.
        return Ok(fs::write(program, "")?);
    }

    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc
        .args([SOURCE, "--edition=2024", "--target", &env::var("TARGET")?])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols"])
        .arg("-Crelocation-model=static")
        .args(["-Clink-arg=-nostdlib", "-Clink-arg=-static"])
        .arg("-o")
        .arg(program);
    if env::var("CARGO_CFG_TARGET_ENV")? == "musl" {
        // rustc would add musl's start files by itself.
        rustc.arg("-Clink-self-contained=no");
    }
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    if !rustc.status()?.success() {
        return Err(format!("cannot compile {SOURCE}").into());
    }
    Ok(())
}
