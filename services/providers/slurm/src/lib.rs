//! The Slurm provider: a node for each partition, and a batch job for each pod.
//!
//! ```text
//! login node                       shared file system        compute node
//!
//! follower, one a pod ── writes ─▶ the pod's directory ◀───▶ job: the pod runner's supervisor
//!  │   ▲   └─ images ────────────▶ SIF files ──────────────▶      └─▶ [Apptainer ─▶] init
//!  │   └─ rounds ◀─ squeue                                        ▲
//!  └─ submitter ─▶ sbatch          steps ─▶ srun ─────────────────┘ exec, attach, port-forward
//! ```
//!
//! | module | its job |
//! | --- | --- |
//! | `core` | pure: a pod's job options, what Slurm's answers mean, and each pod's next step |
//! | `records` | what the provider and a job write for each other |
//! | `slurm` | runs Slurm's commands: in rounds, to submit, and for job steps |
//! | `images` | downloads images, and builds their SIF files |
//! | `follower` | takes one pod from its images to its end, and reports on it |
//! | `flags`, `serve`, `nodes`, `launcher` | the provider's process |
//! | `job`, `helper` | what runs in other processes |
//! | `settings`, `image_file`, `scratch`, `subprocess` | what the provider and its jobs share |

#![cfg(target_os = "linux")]
#![warn(missing_docs)]

mod core;
mod error;
mod flags;
mod follower;
mod helper;
mod image_file;
mod images;
mod job;
mod launcher;
mod nodes;
mod records;
mod scratch;
mod serve;
mod settings;
mod slurm;
mod subprocess;

pub use error::SlurmProviderError;
pub use flags::SlurmProviderArgs;
pub use helper::SlurmHelper;
pub use serve::run;
pub use subprocess::SUBCOMMAND;
