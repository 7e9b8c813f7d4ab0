//! All that the provider asks of Slurm.
//!
//! `commands` runs its programs. `rounds` lists our jobs for all pods at once, `submitter` lets
//! pods take turns at `sbatch`, and `steps` reaches into a job that runs.

pub mod commands;
pub mod rounds;
pub mod steps;
pub mod submitter;
