//! Says what is going on: a spinner on a terminal, plain lines elsewhere.

use std::time::Duration;

use indicatif::ProgressBar;

pub struct Progress(ProgressBar);

impl Default for Progress {
    fn default() -> Self {
        Self(ProgressBar::new_spinner())
    }
}

impl Progress {
    pub fn step(&self, what: &str) {
        if self.0.is_hidden() {
            return eprintln!("{what}...");
        }
        self.0.set_message(format!("{what}..."));
        self.0.enable_steady_tick(Duration::from_millis(100));
    }

    pub fn note(&self, text: &str) {
        self.0.suspend(|| eprintln!("{text}"));
    }

    pub fn finish(&self) {
        self.0.finish_and_clear();
    }
}
