//! The process provider: one node, whose containers are process groups on this machine.
//!
//! ```text
//! provider ─▶ the pod's directory ─▶ supervisor ─▶ [bubblewrap ─▶] init ─▶ command, probes, execs
//!                                    one a pod                     one for each run of a container
//! ```
//!
//! All three are the farnode program. The provider only passes on orders and reports, so pods
//! outlive it. Their state is in the state directory, which `farnode_pod_runner::state` describes.
//!
//! | runs in | modules |
//! | --- | --- |
//! | the provider | `flags` and `isolation` become `settings`; `serve`, `launcher`, `stats` |
//! | a supervisor | [`supervisor`], which gets `settings` as JSON on its command line |
//! | an init | [`init`], which its supervisor drives |
//!
//! `container_id` lets the provider and a new supervisor find a container's processes again.

#![warn(missing_docs)]

mod container_id;
mod error;
mod flags;
pub mod init;
mod isolation;
mod launcher;
mod serve;
mod settings;
mod stats;
pub mod supervisor;

pub use error::ProcessProviderError;
pub use flags::ProcessProviderArgs;
pub use serve::run;

// Released names.
#[doc(hidden)]
pub use self::{ProcessProviderArgs as Args, ProcessProviderError as Error};
