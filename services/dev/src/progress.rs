//! Shows the steps of a start.

use std::time::Duration;

use indicatif::ProgressBar;

/// Says on standard error what is going on: a spinner on a terminal, plain lines elsewhere.
pub struct StartupProgress(ProgressBar);

impl Default for StartupProgress {
    fn default() -> Self {
        Self(ProgressBar::new_spinner())
    }
}

impl StartupProgress {
    /// Says that a step has begun. On a terminal it takes the place of the last step.
    pub fn step(&self, what: &str) {
        if self.0.is_hidden() {
            eprintln!("{what}...");
            return;
        }
        self.0.set_message(format!("{what}..."));
        self.0.enable_steady_tick(Duration::from_millis(100));
    }

    /// Prints a line that stays, above the spinner.
    pub fn note(&self, text: &str) {
        self.0.suspend(|| eprintln!("{text}"));
    }

    /// Clears the spinner away. Notes can still follow.
    pub fn finish(&self) {
        self.0.finish_and_clear();
    }
}
