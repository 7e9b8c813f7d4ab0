//! Prometheus' text format.

use std::fmt::{Display, Write};

use jiff::Timestamp;

/// A page of metrics. Each metric's samples follow its declaration.
#[derive(Default)]
pub struct MetricsPage {
    text: String,
    /// The name of the metric that was declared last.
    metric: &'static str,
}

impl MetricsPage {
    pub fn counter(&mut self, name: &'static str, help: &str) {
        self.declare(name, "counter", help);
    }

    pub fn gauge(&mut self, name: &'static str, help: &str) {
        self.declare(name, "gauge", help);
    }

    /// Adds a sample of the present.
    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        let labels: Vec<_> = labels
            .iter()
            .map(|(name, value)| format!("{name}=\"{}\"", escaped(value)))
            .collect();
        self.text.push_str(self.metric);
        if !labels.is_empty() {
            let _ = write!(self.text, "{{{}}}", labels.join(","));
        }
        let _ = writeln!(self.text, " {value}");
    }

    /// Adds a sample that was taken at `time`.
    pub fn sample_at(&mut self, labels: &[(&str, &str)], value: impl Display, time: Timestamp) {
        self.sample(labels, format_args!("{value} {}", time.as_millisecond()));
    }

    /// Adds a line for a person who reads the page.
    pub fn comment(&mut self, text: &str) {
        let _ = writeln!(self.text, "# {}", text.replace('\n', " "));
    }

    pub fn into_text(self) -> String {
        self.text
    }

    fn declare(&mut self, name: &'static str, kind: &str, help: &str) {
        self.metric = name;
        self.comment(&format!("HELP {name} {help}"));
        self.comment(&format!("TYPE {name} {kind}"));
    }
}

fn escaped(label_value: &str) -> String {
    label_value
        .replace('\\', r"\\")
        .replace('"', r#"\""#)
        .replace('\n', r"\n")
}
