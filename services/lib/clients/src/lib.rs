//! Clients of farnode's own gRPC services: connecting, reconnecting, and assembling snapshots.

pub mod cache;
mod connect;
pub mod provider;
pub mod standing;

pub use connect::{Hangup, Requests, check_health, connect, is_serving, over, within};
