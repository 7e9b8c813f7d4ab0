//! OpenTelemetry spans. A pod's trace ID is its UID, so its whole life is one trace, whichever processes take part.
//!
//! Unless an exporter is configured, the spans of [`TARGET`] are disabled, and nothing here does any work.

use std::collections::HashMap;

use opentelemetry::{Context, TraceId, propagation::TextMapPropagator};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::otlp;

/// The target of spans that are exported, but left out of logs.
pub const TARGET: &str = "farnode_span";

/// The W3C header that names a span to another process.
pub const HEADER: &str = "traceparent";

pub fn id_of_pod(uid: &str) -> String {
    uid.replace('-', "")
}

/// Puts a new span into a pod's trace: below the `parent` if there is one, or else at its top.
pub fn in_pod(span: Span, uid: &str, parent: &str) -> Span {
    if otlp::is_on() {
        let _ = span.set_parent(remote(parent));
        // Asking for the context is what gives the span its IDs.
        otlp::with_trace_id(TraceId::from_hex(&id_of_pod(uid)).ok(), || span.context());
    }
    span
}

fn remote(header: &str) -> Context {
    let headers = HashMap::from([(HEADER.to_owned(), header.to_owned())]);
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

/// The span's [`HEADER`], or nothing if it is not exported.
pub fn header(span: &Span) -> String {
    let mut headers = HashMap::new();
    if otlp::is_on() {
        TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    }
    headers.remove(HEADER).unwrap_or_default()
}

/// A request of ours. Only one that is made for a pod gets a span: heartbeats and pings would drown the rest.
pub fn outgoing(name: impl std::fmt::Display) -> Span {
    if !otlp::is_on() || Span::current().is_none() {
        return Span::none();
    }
    tracing::info_span!(target: TARGET, "request", otel.name = %name, otel.kind = "client")
}

pub(crate) fn served(path: &str, parent: &str) -> Span {
    let name = crate::text::clip(path.trim_start_matches('/'), 128);
    let span = tracing::info_span!(target: TARGET, "call", otel.name = name, otel.kind = "server");
    let _ = span.set_parent(remote(parent));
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
