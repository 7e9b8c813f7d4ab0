//! Runs pods on any [`Runtime`], so that they outlive their provider.
//!
//! ```text
//! provider ── writes pod.pb, stop ─▶ the pod's directory ─▶ supervisor ─▶ Runtime ─▶ processes
//!          ◀─ reads status.pb, logs ─      (state)       ◀─ one a pod
//! ```
//!
//! A provider implements [`provider::Launcher`], which starts a supervisor, and [`Runtime`], which
//! that supervisor drives by the rules of `farnode-pod`. Restarts, probes, hooks, volumes, logs,
//! exec and attach are then the same for all of them. A *run* is one start of one container.
//!
//! All that must last is in the state directory, and each record there has one writer.
//!
//! | module | its job |
//! | --- | --- |
//! | [`state`] | the layout of the state directory, and its records |
//! | [`provider`] | turns the contract's calls into records, and keeps a supervisor for each pod |
//! | [`supervisor`] | runs one pod's containers, probes and hooks, and records their status |
//! | [`runtime`] | the traits through which it does so |
//! | [`volumes`], [`mounts`] | a pod's volumes on disk, and what one run sees of them |
//! | [`bare`], `host_path` | the same without a sandbox, and for paths of the machine |
//! | [`init`] | the parent of a container's processes, for runtimes that have no exec |
//! | [`service_links`] | a namespace's variables, which its pods share |
//! | `logs` | log files: the supervisor writes them, and the provider reads them |
//! | [`machine`] | this machine's capacity and processes |
//! | [`files`], [`spare`], [`descriptors`], [`stdio`], [`port_forward`], [`stop_signal`] | what runtimes share |

#![warn(missing_docs)]

pub mod bare;
pub mod descriptors;
pub mod files;
#[cfg(target_os = "linux")]
pub mod host_path;
pub mod init;
mod logs;
pub mod machine;
pub mod mounts;
mod open_below;
mod ownership;
pub mod port_forward;
pub mod provider;
mod remove;
pub mod runtime;
pub mod service_links;
pub mod spare;
pub mod state;
pub mod stdio;
pub mod stop_signal;
pub mod supervisor;
mod tasks;
pub mod volumes;

pub use runtime::Runtime;
