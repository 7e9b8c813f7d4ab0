//! Logs, on standard error.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    filter::{Targets, filter_fn},
    prelude::*,
};

use crate::{otlp, trace};

#[derive(Clone, Debug, clap::Args)]
pub struct LogArgs {
    /// The least severe messages to log
    #[arg(long, value_enum, ignore_case = true, default_value_t = Level::Info)]
    log_level: Level,

    /// The form of log lines
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    log_format: Format,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Level {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogArgs {
    /// Installs the process's logger, and its exporter of spans.
    pub fn init(&self, service: &str) -> Result<(), String> {
        let level = match self.log_level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
            Level::Trace => LevelFilter::TRACE,
        };
        // Libraries stay silent at every level: they log request and response bodies, which can hold secrets, and
        // their errors reach our own messages anyway.
        let logged = Targets::new()
            .with_target("farnode", level)
            .with_target(trace::TARGET, LevelFilter::OFF);
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
            Format::Json => lines
                .json()
                .flatten_event(true)
                .with_span_list(false)
                .boxed(),
        };
        let mut layers = vec![lines.with_filter(logged).boxed()];
        if let Some(tracer) = otlp::start(service)? {
            // No events: they quote providers' messages.
            let exported = filter_fn(|what| what.is_span() && what.target().starts_with("farnode"))
                .with_max_level_hint(LevelFilter::INFO);
            let spans = tracing_opentelemetry::layer()
                .with_tracer(tracer)
                .with_location(false)
                .with_threads(false);
            layers.push(
                spans
                    .with_tracked_inactivity(false)
                    .with_filter(exported)
                    .boxed(),
            );
        }
        let _ = tracing_subscriber::registry().with(layers).try_init();
        Ok(())
    }
}
