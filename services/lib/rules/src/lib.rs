//! Kubernetes' own rules, as pure functions of its objects. Nothing here calls an API server.
//!
//! - Of a pod: its owner and phase ([`pods`]), what it takes of a node ([`resources`]), where it
//!   may run ([`placement`]), and the objects that it names ([`references`]).
//! - Of a Node: its readiness ([`nodes`]) and its [`taints`].
//! - Of any object: its times and versions ([`meta`]), and its JSON, kept whole ([`raw`]) or read
//!   into a type ([`decode`]).

#![warn(missing_docs)]

pub mod decode;
pub mod meta;
pub mod nodes;
pub mod placement;
pub mod pods;
pub mod raw;
pub mod references;
pub mod resources;
pub mod taints;
