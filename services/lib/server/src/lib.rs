//! What every farnode process shares, free of Kubernetes: flags, logs, metrics, traces, TLS, serving, and the
//! snapshot-then-changes feed behind every Watch.

mod address;
mod admin;
mod backoff;
mod calls;
mod crypto;
pub mod feed;
pub mod flags;
mod incoming;
mod logging;
pub mod metrics;
mod otlp;
mod serve;
mod task;
pub mod text;
pub mod tls;
pub mod trace;

pub use address::{Address, AddressError, Connection};
pub use backoff::Backoff;
pub use crypto::crypto_provider;
pub use flags::ServerArgs;
pub use incoming::Io;
pub use logging::LogArgs;
pub use otlp::flush as flush_spans;
pub use serve::{Error, Health, Server, raise_file_limit, shutdown_signal};
pub use task::apart;

/// farnode's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
