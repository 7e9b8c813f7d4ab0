//! `farnode conformance` against the Slurm provider, under Apptainer.

use std::fs;

use super::*;
use crate::fixtures::conformance::assert_passes;

/// The checks that do not apply, by the start of their names.
const MAY_SKIP: [&str; 7] = [
    "dns",
    "held",
    "resize",
    "undeclared",
    "objects",
    "fencing-objects",
    "own-environment",
];

#[tokio::test]
async fn the_slurm_provider_passes_with_the_restart_checks_and_is_left_empty() {
    needs_root!();
    let rig = SlurmRig::new("conform", "").await;
    rig.start_provider(rig.provider("--partition cpu")).await;
    let restart = async || {
        rig.kill_provider().await;
        rig.restart(&rig.name);
    };
    assert_passes(&rig.socket(&rig.name), &rig.dir, restart, &MAY_SKIP).await;
    until("the pods' files and jobs to go", async || {
        let has_files = fs::read_dir(rig.state.join("pods")).unwrap().count() > 0;
        !has_files && rig.slurm("squeue --noheader").await.is_empty()
    })
    .await;
}
