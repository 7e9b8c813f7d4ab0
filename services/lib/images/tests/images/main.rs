//! Tests of the public API, against mock registries on loopback.

#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "fixtures fail their tests by panicking")]

mod access;
mod concurrency;
mod fixtures;
mod format;
mod import;
mod layers;
mod names;
mod network;
mod pull;
mod store;
