//! Ways to run two things at once: beside a stream, while output drains, or on another thread.

use std::{io, pin::pin, sync::Arc, time::Duration};

use farnode_provider_kit::{Status, streams::Outgoing};
use futures::{Stream, StreamExt, future};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::Runtime;

/// Polls `work` and `output` together. Once `work` has ended, `output` gets at most `drain` longer.
/// Returns the result of `work`.
pub async fn run_and_drain<T>(
    work: impl Future<Output = T>,
    output: impl Future<Output = ()>,
    drain: Duration,
) -> T {
    match future::select(pin!(work), pin!(output)).await {
        future::Either::Right(((), work)) => work.await,
        future::Either::Left((result, output)) => {
            let _ = tokio::time::timeout(drain, output).await;
            result
        }
    }
}

/// Returns `output`, and runs `work` until that is dropped. The work has a task of its own, so that
/// input still flows while the output waits for its reader.
pub fn with_background_task<T>(
    output: impl Stream<Item = Result<T, Status>> + Send + 'static,
    work: impl Future<Output = ()> + Send + 'static,
) -> Outgoing<T> {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    let output = output.inspect(move |_| {
        // The closure owns the task, which is thus aborted when the stream is dropped.
        let _owned = &task;
    });
    output.boxed()
}

/// Does blocking work in the pod's network. It gets a new thread, since a thread that has entered
/// that network cannot leave it.
pub async fn in_pod_network<T: Send + 'static>(
    runtime: &Arc<dyn Runtime>,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let runtime = runtime.clone();
    let (done, result) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let _ = done.send(runtime.enter_network().and_then(|()| work()));
    })?;
    result.await.map_err(io::Error::other)?
}
