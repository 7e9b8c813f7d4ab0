//! Logs, on standard error.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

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
    /// Installs the process's logger. Later calls do nothing.
    pub fn init(&self) {
        let level = match self.log_level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
            Level::Trace => LevelFilter::TRACE,
        };
        // Libraries stay silent at every level: they log request and response bodies, which can hold secrets, and
        // their errors reach our own messages anyway.
        let registry = tracing_subscriber::registry().with(Targets::new().with_target("farnode", level));
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        let _ = match self.log_format {
            Format::Text => registry.with(lines.with_ansi(std::io::stderr().is_terminal())).try_init(),
            Format::Json => registry.with(lines.json().flatten_event(true).with_span_list(false)).try_init(),
        };
    }
}
