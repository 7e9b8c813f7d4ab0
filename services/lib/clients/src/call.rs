//! Makes one gRPC call, with a deadline, a span and a metric.

use std::{
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll},
    time::Duration,
};

use farnode_core::duration;
use farnode_telemetry::{metrics, trace};
use futures::{Stream, stream::BoxStream};
use tokio::time::{Instant, timeout};
use tonic::{Code, Request, Response, Status};
use tracing::Instrument;

static CALLS: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "rpc_client_seconds",
        "The time that a gRPC call of ours took, streams aside",
    )
});

/// Makes a call under a deadline, which the server is told too.
///
/// Any failure at or after the deadline is DEADLINE_EXCEEDED. The server may then have carried the
/// call out, or may yet do so.
pub async fn call_with_deadline<Q, R, F>(
    deadline: Duration,
    request: Q,
    call: impl FnOnce(Request<Q>) -> F,
) -> Result<R, Status>
where
    F: Future<Output = Result<Response<R>, Status>>,
{
    let method = method_of::<Q>();
    let began = Instant::now();
    let span = trace::outgoing(method);

    let mut request = Request::new(request);
    request.set_timeout(deadline);
    let parent = trace::header(&span);
    if !parent.is_empty()
        && let Ok(parent) = parent.parse()
    {
        request.metadata_mut().insert(trace::HEADER, parent);
    }

    let outcome = timeout(deadline, call(request))
        .instrument(span.clone())
        .await;
    let answer = match outcome {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) if began.elapsed() < deadline => Err(status),
        // tonic has a timer of its own, whose expiry it reports as CANCELLED.
        Ok(Err(_)) | Err(_) => {
            let waited = duration::show(deadline);
            Err(Status::deadline_exceeded(format!(
                "no answer within {waited}"
            )))
        }
    };

    let code = match &answer {
        Ok(_) => Code::Ok,
        Err(status) => status.code(),
    };
    let code = format!("{code:?}");
    trace::note_outcome(&span, &code, answer.is_err());
    CALLS.observe(&[("method", method), ("code", &code)], began.elapsed());
    answer
}

/// The method that takes this type of request. Each type is named after its method.
fn method_of<Q>() -> &'static str {
    let path = std::any::type_name::<Q>();
    let name = path.rsplit("::").next().unwrap_or_default();
    name.trim_end_matches("Request")
}

/// The requests of a streaming call. Given a `BoxStream` without this wrapper, tonic makes a future
/// that rustc cannot prove to be `Send`.
pub struct Requests<T>(pub BoxStream<'static, T>);

impl<T> Stream for Requests<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        self.0.as_mut().poll_next(context)
    }
}
