//! What a farnode process records about itself.
//!
//! - [`metrics`] holds one Prometheus registry for the process. Code registers a metric on first
//!   use and updates it in place, and [`metrics::render`] reads them all out as text.
//! - [`trace`] makes `tracing` spans that belong to a pod's trace, and the header that carries a
//!   span to another process.
//!
//! Nothing here does I/O: `farnode_server` serves the metrics and exports the spans.

#![warn(missing_docs)]

pub mod metrics;
pub mod trace;
