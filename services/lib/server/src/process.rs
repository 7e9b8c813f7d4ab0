//! The process as a whole: its version, its limits and its signals.

use std::io;

use futures::future::{self, BoxFuture, FutureExt};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

/// farnode's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Lifts this process's limit on open files as far as it may, as Go programs do by themselves. If
/// that fails, the limit stays as it was.
pub fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Resolves on SIGTERM or SIGINT. Both are caught from this call on, not from the first poll. It
/// fails if a handler cannot be installed.
pub fn shutdown_signal() -> io::Result<BoxFuture<'static, ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let either = async move {
        future::select(terminate.recv().boxed(), interrupt.recv().boxed()).await;
    };
    Ok(either.boxed())
}
