//! The ways to reach the remote's API server. Nothing here knows which objects are ours.

pub mod api;
pub mod errors;
pub mod health;
pub mod kind;
pub mod log_tails;
pub mod subresource;
pub mod tunnel;
