//! A kubelet's rules for a pod, with no I/O.
//!
//! ```text
//! Pod ─┬─▶ Lifecycle ── next_action(status, now) ─▶ wait, start or finish each container
//!      ├─▶ ContainerRole: init container, sidecar, app or ephemeral, and when each restarts
//!      ├─▶ manifest::PodSpec ─▶ identity: who a container runs as
//!      ├─▶ fields: which of its fields a provider honours, refuses or ignores
//!      ├─▶ command: its command line and environment; env_file: its variables from files
//!      ├─▶ resize: what a change of its resources takes
//!      ├─▶ resolver: its host name, hosts file and resolv.conf
//!      └─▶ paths: whether its names are safe on a disk
//! ```
//!
//! A *run* is one start of one container. Three types remember something between calls, in memory
//! only: [`Lifecycle`] how far each container has come, [`CrashLoop`] how often one has exited, and
//! [`ProbeTally`] a probe's latest results. All else is a function of its arguments.
//!
//! `farnode-pod-runner` carries these rules out. The sim provider shares the roles and back-off.

#![warn(missing_docs)]

pub mod command;
mod crash_loop;
pub mod env_file;
pub mod fields;
pub mod identity;
mod lifecycle;
pub mod manifest;
pub mod paths;
mod prepare;
mod probe;
pub mod resize;
pub mod resolver;
mod role;

pub use crash_loop::CrashLoop;
pub use lifecycle::{ContainerAction, ContainerOutcome, Lifecycle, Milestone, StopCause};
pub use prepare::{PrepareError, Wait};
pub use probe::ProbeTally;
pub use role::ContainerRole;
