//! What every farnode process shares, free of Kubernetes: flags, logs, addresses, serving, shutdown, and the
//! snapshot-then-changes feed behind every Watch.

mod address;
mod admin;
mod backoff;
mod crypto;
pub mod feed;
pub mod flags;
mod logging;
mod serve;
pub mod text;

pub use address::{Address, AddressError, Connection};
pub use backoff::Backoff;
pub use crypto::crypto_provider;
pub use flags::ServerArgs;
pub use logging::LogArgs;
pub use serve::{Error, Health, Server, raise_file_limit, shutdown_signal};

/// farnode's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
