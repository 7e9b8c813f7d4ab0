//! OpenTelemetry spans. A pod's trace ID is its UID, so its whole life is one trace, whichever
//! processes take part.
//!
//! Unless an exporter is configured, the spans of [`TARGET`] are disabled, and nothing here does
//! any work.

use std::{
    cell::Cell,
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering},
};

use opentelemetry::{Context, TraceId, propagation::TextMapPropagator};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The target of spans that are exported, but left out of logs.
pub const TARGET: &str = "farnode_span";

/// The W3C header that names a span to another process.
pub const HEADER: &str = "traceparent";

static IS_EXPORTED: AtomicBool = AtomicBool::new(false);

// The SDK takes a new trace's ID only from its generator, so a pod's is handed over through this.
thread_local!(static CHOSEN_TRACE: Cell<Option<TraceId>> = const { Cell::new(None) });

/// Turns this module on. Call it once an exporter runs whose generator asks [`chosen_trace_id`].
pub fn enable() {
    IS_EXPORTED.store(true, Ordering::Relaxed);
}

fn is_exported() -> bool {
    IS_EXPORTED.load(Ordering::Relaxed)
}

/// The ID that a trace must get if it begins now on this thread, or `None` for a random one.
pub fn chosen_trace_id() -> Option<TraceId> {
    CHOSEN_TRACE.get()
}

/// The ID of a pod's trace, in hexadecimal.
pub fn id_of_pod(uid: &str) -> String {
    uid.replace('-', "")
}

/// Puts a new span into a pod's trace. `parent` is the [`header`] of the span above it, or empty
/// for a span at the top of the trace.
pub fn in_pod(span: Span, uid: &str, parent: &str) -> Span {
    if is_exported() {
        let _ = span.set_parent(context_of_header(parent));
        CHOSEN_TRACE.set(TraceId::from_hex(&id_of_pod(uid)).ok());
        // Asking for the context is what gives the span its IDs.
        let _ = span.context();
        CHOSEN_TRACE.set(None);
    }
    span
}

fn context_of_header(header: &str) -> Context {
    let headers = HashMap::from([(HEADER.to_owned(), header.to_owned())]);
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

/// The value of [`HEADER`] that names the span. It is empty if the span is not exported.
pub fn header(span: &Span) -> String {
    let mut headers = HashMap::new();
    if is_exported() {
        TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    }
    headers.remove(HEADER).unwrap_or_default()
}

/// The span of a request that this process sends. It is disabled unless the request is made within
/// another span, as a pod's are: heartbeats and pings would drown the rest.
pub fn outgoing(name: impl std::fmt::Display) -> Span {
    if !is_exported() || Span::current().is_none() {
        return Span::none();
    }
    tracing::info_span!(target: TARGET, "request", otel.name = %name, otel.kind = "client")
}

/// The span of a gRPC call that this process serves, below the span that the caller named in its
/// `parent` header.
pub fn served(path: &str, parent: &str) -> Span {
    let name = farnode_core::text::clip(path.trim_start_matches('/'), 128);
    let span = tracing::info_span!(target: TARGET, "call", otel.name = name, otel.kind = "server");
    let _ = span.set_parent(context_of_header(parent));
    span
}

/// Notes how a request ended, with its status code alone: a message could quote a secret.
pub fn note_outcome(span: &Span, code: &str, failed: bool) {
    if !span.is_none() {
        span.set_attribute("code", code.to_owned());
        if failed {
            span.set_status(opentelemetry::trace::Status::error(code.to_owned()));
        }
    }
}
