//! The provider's rules, with no I/O.
//!
//! `options` and `partition` give a pod's `request`, the arguments of its `sbatch`. `refusal` and
//! `listing` read Slurm's answers. `plan` chooses each pod's next step, which can be an `ending`.

pub mod ending;
pub mod listing;
pub mod options;
pub mod partition;
pub mod plan;
pub mod refusal;
pub mod request;
pub mod time_limit;
