//! The HTTP endpoints behind `--metrics-listen`.

use axum::{Router, http::StatusCode, routing::get};
use tokio::sync::watch;

use crate::metrics;

pub fn router(ready: watch::Receiver<bool>) -> Router {
    let ready = move || *ready.borrow();
    let readyz = {
        let ready = ready.clone();
        async move || {
            if ready() {
                (StatusCode::OK, "ok\n")
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
            }
        }
    };
    metrics::gauges("build_info", "The running version")
        .with(&[("version", crate::VERSION)])
        .set(1);
    let is_ready = metrics::gauge("ready", "Whether the process is ready to do its work");
    let tasks = metrics::gauge("tasks", "Its asynchronous tasks");
    let metrics = async move || {
        is_ready.set(ready().into());
        tasks.set(
            tokio::runtime::Handle::current()
                .metrics()
                .num_alive_tasks() as i64,
        );
        (
            [(http::header::CONTENT_TYPE, metrics::CONTENT_TYPE)],
            metrics::render(),
        )
    };
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
}
