//! What every incoming call passes through: the check of its peer, its span, and its metric.

use std::{
    convert::Infallible,
    sync::LazyLock,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use farnode_telemetry::{metrics, trace};
use futures::future::BoxFuture;
use http::{Request, Response};
use tonic::{Code, Status, body::Body, service::Routes};
use tower::Service;
use tracing::{Instrument, Span};

use crate::incoming::PeerAccess;

static SERVED: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "rpc_server_seconds",
        "The time until a gRPC call is answered, or its stream begins",
    )
});

/// Wraps all the services of a server.
#[derive(Clone)]
pub struct CallMiddleware(pub Routes);

impl Service<Request<Body>> for CallMiddleware {
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;
    type Response = Response<Body>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Infallible>> {
        Service::<Request<Body>>::poll_ready(&mut self.0, context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        // A call over a Unix socket has no such extension. The socket's mode keeps others out.
        if request.extensions().get() == Some(&PeerAccess::Denied) {
            return Box::pin(std::future::ready(Ok(refuse())));
        }

        let began = Instant::now();
        let uri = request.uri().clone();
        let span = span_of(&request);
        let answer = self.0.call(request).instrument(span);
        Box::pin(async move {
            let response = answer.await?;
            let code = code_of(&response);
            measure(method_label(uri.path(), code), code, began.elapsed());
            Ok(response)
        })
    }
}

fn refuse() -> Response<Body> {
    measure("unknown", Code::PermissionDenied, Duration::ZERO);
    Status::permission_denied("this certificate may not call this server; see its --allow-peer")
        .into_http()
}

/// A call gets a span only if its caller is tracing it.
fn span_of(request: &Request<Body>) -> Span {
    let header = request.headers().get(trace::HEADER);
    match header.and_then(|value| value.to_str().ok()) {
        Some(parent) => trace::served(request.uri().path(), parent),
        None => Span::none(),
    }
}

/// Only a call that fails at once has its status in the headers. Any other counts as OK.
fn code_of(response: &Response<Body>) -> Code {
    match response.headers().get("grpc-status") {
        Some(code) => Code::from_bytes(code.as_bytes()),
        None => Code::Ok,
    }
}

/// Callers choose the path, and must not be able to add label values with it. So a method that the
/// server lacks is `unknown`.
fn method_label(path: &str, code: Code) -> &str {
    if code == Code::Unimplemented {
        return "unknown";
    }
    path.rsplit('/').next().unwrap_or("unknown")
}

fn measure(method: &str, code: Code, time: Duration) {
    SERVED.observe(&[("method", method), ("code", &format!("{code:?}"))], time);
}
