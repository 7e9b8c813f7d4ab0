//! Results, for people and as JUnit XML.

use std::{fmt, time::Duration};

use farnode_server::text::one_line;

use crate::checks::{Check, Need};

pub enum Outcome {
    Passed,
    Skipped(String),
    Broken { sent: Vec<String>, got: String },
}

pub struct Finding {
    pub check: &'static Check,
    pub outcome: Outcome,
    pub took: Duration,
}

impl Finding {
    pub fn failed(&self) -> bool {
        self.word() == "FAIL"
    }

    fn word(&self) -> &'static str {
        match self.outcome {
            Outcome::Passed => "ok",
            Outcome::Skipped(_) => "skip",
            Outcome::Broken { .. } if self.check.needs.contains(&Need::Advice) => "warn",
            Outcome::Broken { .. } => "FAIL",
        }
    }

    fn details(&self) -> String {
        match &self.outcome {
            Outcome::Passed => String::new(),
            Outcome::Skipped(reason) => format!(": {}", one_line(reason)),
            Outcome::Broken { sent, got } => {
                let sent: String = sent
                    .iter()
                    .map(|call| format!("\n     sent: {}", one_line(call)))
                    .collect();
                format!(
                    "{sent}\n     got:  {}\n     rule: {}",
                    one_line(got),
                    self.check.rule
                )
            }
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:4} {}{}",
            self.word(),
            self.check.name(),
            self.details()
        )
    }
}

fn count(findings: &[Finding], word: &str) -> usize {
    findings
        .iter()
        .filter(|finding| finding.word() == word)
        .count()
}

pub fn summary(findings: &[Finding], took: Duration) -> String {
    let [passed, failed, warned, skipped] =
        ["ok", "FAIL", "warn", "skip"].map(|word| count(findings, word));
    format!(
        "{passed} passed, {failed} failed, {warned} warned, {skipped} skipped, in {:.1} s",
        took.as_secs_f32()
    )
}

fn escape(text: &str) -> String {
    let escaped = text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;");
    // XML has no way to write these.
    escaped.replace(['\u{fffe}', '\u{ffff}'], " ")
}

pub fn junit(provider: &str, findings: &[Finding]) -> String {
    let case = |finding: &Finding| {
        let (rule, details) = (
            escape(finding.check.rule),
            escape(finding.details().trim_start_matches(": ")),
        );
        let inside = match finding.word() {
            "FAIL" => format!("<failure message=\"{rule}\">{details}</failure>"),
            "skip" => format!("<skipped message=\"{details}\"/>"),
            "warn" => format!("<system-out>{details}</system-out>"),
            _ => String::new(),
        };
        let (name, time) = (finding.check.name(), finding.took.as_secs_f32());
        format!(
            "  <testcase classname=\"conformance\" name=\"{name}\" time=\"{time:.3}\">{inside}</testcase>\n"
        )
    };
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n\
         <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{}\">\n{}</testsuite>\n</testsuites>\n",
        escape(&one_line(provider)),
        findings.len(),
        count(findings, "FAIL"),
        count(findings, "skip"),
        findings.iter().map(case).collect::<String>(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_providers_words_stay_text_in_the_xml() {
        let outcome = Outcome::Broken {
            sent: vec!["Ping".into()],
            got: "</failure>\u{1b}&".into(),
        };
        let check = crate::checks::select(&["ping".into()]).unwrap()[0];
        let xml = junit(
            "a\"b",
            &[Finding {
                check,
                outcome,
                took: Duration::ZERO,
            }],
        );
        assert!(
            xml.contains("name=\"a&quot;b\" tests=\"1\" failures=\"1\"")
                && xml.contains("&lt;/failure&gt; &amp;")
        );
    }
}
