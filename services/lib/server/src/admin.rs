//! The HTTP endpoints behind `--metrics-listen`.

use axum::{Router, http::StatusCode, routing::get};
use tokio::sync::watch;

pub fn router(ready: watch::Receiver<bool>) -> Router {
    let ready = move || *ready.borrow();
    let readyz = {
        let ready = ready.clone();
        async move || if ready() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
    };
    let metrics = async move || {
        format!(
            "# HELP farnode_build_info The running version.\n\
             # TYPE farnode_build_info gauge\n\
             farnode_build_info{{version=\"{}\"}} 1\n\
             # HELP farnode_ready Whether the process is ready to do its work.\n\
             # TYPE farnode_ready gauge\n\
             farnode_ready {}\n",
            crate::VERSION,
            u8::from(ready()),
        )
    };
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(readyz)).route("/metrics", get(metrics))
}
