//! What every request to the API server passes through: its turn, the leader's term, its deadline and its metric.

use std::{
    sync::{Arc, LazyLock},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use farnode_server::{metrics, trace};
use futures::future::BoxFuture;
use http::{Request, Response};
use tower::{BoxError, Service};

use crate::{Bucket, Term};

/// The longest wait for a response to begin, waits for `Retry-After` included.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

static REQUESTS: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "api_request_seconds",
        "The time until the API server's response began",
    )
});

pub struct Paced<S> {
    pub inner: S,
    pub limit: Arc<Bucket>,
    pub term: Term,
}

impl<S, B, R: 'static> Service<Request<B>> for Paced<S>
where
    S: Service<Request<B>, Response = Response<R>, Error = BoxError, Future: Send + 'static>,
{
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<R>, BoxError>>;
    type Response = Response<R>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (wait, term, method) = (
            self.limit.reserve(),
            self.term.clone(),
            request.method().clone(),
        );
        let span = trace::outgoing(std::fmt::from_fn(|f| {
            write!(f, "{method} {}", resource(request.uri().path()))
        }));
        // It does nothing until it is polled.
        let response = self.inner.call(request);
        Box::pin(async move {
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
            // At every poll, since kube sends a request again by itself after a 429.
            let mut response = std::pin::pin!(response);
            let response = std::future::poll_fn(|context| {
                if term.time_left().is_zero() {
                    Poll::Pending
                } else {
                    response.as_mut().poll(context)
                }
            });
            let began = Instant::now();
            let late = |_| BoxError::from("the API server did not answer in time");
            let answer = tokio::time::timeout(REQUEST_TIMEOUT, response)
                .await
                .map_err(late)
                .flatten();
            let status = answer.as_ref().ok().map(Response::status);
            let code = status.as_ref().map_or("none", http::StatusCode::as_str);
            trace::note_outcome(
                &span,
                code,
                status.is_none_or(|status| !status.is_success()),
            );
            REQUESTS.observe(
                &[("method", method.as_str()), ("code", code)],
                began.elapsed(),
            );
            answer
        })
    }
}

/// What a path addresses, without names: `pods/status`.
fn resource(path: &str) -> String {
    let parts: Vec<_> = path
        .split('/')
        .skip(if path.starts_with("/apis/") { 4 } else { 3 })
        .collect();
    let scoped = if parts.len() > 2 && parts[0] == "namespaces" {
        &parts[2..]
    } else {
        &parts
    };
    scoped
        .iter()
        .step_by(2)
        .copied()
        .collect::<Vec<_>>()
        .join("/")
}
