//! The container provider: one node, whose pods are OCI images under runc, with no daemon and no
//! need for root.
//!
//! ```text
//! provider                     in the machine's namespaces; serves the contract
//! ├─ node-net, pasta           the node's network: a bridge, Services, DNS, egress     (node/)
//! └─ a supervisor a pod        PID 1 of its own namespace; the pod runner on runc      (runtime/)
//!    ├─ a puller, for a while  fills the image store                                   (puller)
//!    └─ the containers         in the pod's network, IPC and UTS namespaces
//! ```
//!
//! All but the provider and pasta are root of the node's one user namespace, which is an ordinary
//! user outside it, and all outlive the provider. They are hidden subcommands, in [`helper`].
//!
//! Pods come in over gRPC, and their status goes out the same way. The pod runner does both, and
//! asks `launcher` which pods to refuse and how to start a supervisor. All that must survive a
//! restart is in the state directory, which `layout` describes. The node's namespaces are the
//! exception: they last while any process holds them, and a restarted provider asks one for them.
//!
//! `flags` become three sets of settings: a supervisor gets its own on its command line, and
//! node-net and pullers read theirs from files. `provider` sets the node up and serves, `shutdown`
//! is `--halt` and `--wipe`, and [`images`] is `farnode images`. `claims` and `devices` are the
//! node's storage and extended resources, and `relay` carries the traffic of Services and host ports.

#![cfg(target_os = "linux")]
#![warn(missing_docs)]

mod claims;
mod devices;
mod error;
mod flags;
pub mod helper;
pub mod images;
mod launcher;
mod layout;
mod node;
mod pidfd;
mod provider;
mod puller;
mod relay;
mod runtime;
mod shutdown;
mod subprocess;

pub use error::ContainerProviderError;
pub use flags::ContainerProviderArgs;
pub use node::dial::connect_in_node;
pub use provider::run;
