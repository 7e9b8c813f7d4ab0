//! This version beside the released one, whose binary `FARNODE_RELEASED` names:
//!
//! ```sh
//! FARNODE_RELEASED=$(.ci/released) cargo test --test upgrade
//! ```
//!
//! docs/compatibility.md states the promises. The tests are in `mixed`, `everything`, `process`
//! and `dev`; the other modules serve the first two.

#![allow(clippy::unwrap_used)]

mod dev;
mod drains;
mod everything;
#[allow(dead_code, unused_imports, reason = "only a part of it is needed")]
#[path = "../e2e/harness/mod.rs"]
mod harness;
mod installation;
mod mixed;
mod pods;
mod process;
mod rollout;
mod tap;

use std::path::PathBuf;

/// The released version's binary.
fn released() -> PathBuf {
    let path = std::env::var_os("FARNODE_RELEASED")
        .expect("set FARNODE_RELEASED to the path that .ci/released prints");
    std::fs::canonicalize(path).expect("FARNODE_RELEASED names no file")
}

/// This version's binary.
fn current() -> PathBuf {
    harness::FARNODE.into()
}
