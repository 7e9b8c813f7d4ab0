//! What every incoming call passes through: the check of its peer, its span, and its metric.

use std::{
    convert::Infallible,
    sync::LazyLock,
    task::{Context, Poll},
    time::Instant,
};

use futures::future::BoxFuture;
use http::{Request, Response};
use tonic::{Code, Status, body::Body, service::Routes};
use tower::Service;
use tracing::Instrument;

use crate::{incoming::Stranger, metrics, trace};

static SERVED: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "rpc_server_seconds",
        "The time until a gRPC call is answered, or its stream begins",
    )
});

#[derive(Clone)]
pub struct Calls(pub Routes);

impl Service<Request<Body>> for Calls {
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;
    type Response = Response<Body>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Infallible>> {
        Service::<Request<Body>>::poll_ready(&mut self.0, context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        if request.extensions().get() == Some(&Stranger(true)) {
            SERVED.observe(
                &[("method", "unknown"), ("code", "PermissionDenied")],
                Default::default(),
            );
            let refusal = Status::permission_denied(
                "this certificate may not call this server; see its --allow-peer",
            );
            return Box::pin(std::future::ready(Ok(refusal.into_http())));
        }
        let (began, uri) = (Instant::now(), request.uri().clone());
        let parent = request
            .headers()
            .get(trace::HEADER)
            .and_then(|value| value.to_str().ok());
        let span = parent.map_or_else(tracing::Span::none, |parent| {
            trace::served(uri.path(), parent)
        });
        let answer = self.0.call(request).instrument(span);
        Box::pin(async move {
            let response = answer.await?;
            let code = response
                .headers()
                .get("grpc-status")
                .map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
            // Callers choose the path, and must not be able to add label values with it.
            let method = uri
                .path()
                .rsplit('/')
                .next()
                .filter(|_| code != Code::Unimplemented)
                .unwrap_or("unknown");
            SERVED.observe(
                &[("method", method), ("code", &format!("{code:?}"))],
                began.elapsed(),
            );
            Ok(response)
        })
    }
}
