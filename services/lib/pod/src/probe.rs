//! How the results of a probe's checks add up.

use farnode_proto::provider::Probe;

/// Counts a probe's equal results in a row.
#[derive(Debug, Default)]
pub struct ProbeTally {
    last_passed: bool,
    in_a_row: u32,
}

impl ProbeTally {
    /// Counts a check, and says whether its result has now reached the probe's threshold.
    pub fn count(&mut self, probe: &Probe, passed: bool) -> bool {
        if passed != self.last_passed {
            self.in_a_row = 0;
        }
        self.last_passed = passed;
        self.in_a_row = self.in_a_row.saturating_add(1);
        let threshold = if passed {
            probe.success_threshold
        } else {
            probe.failure_threshold
        };
        self.in_a_row >= threshold
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_results_in_a_row_count() {
        let probe = Probe {
            success_threshold: 2,
            failure_threshold: 3,
            ..Default::default()
        };
        let mut tally = ProbeTally::default();
        let decided = [false, false, true, false, false, false, true, true]
            .map(|passed| tally.count(&probe, passed));
        assert_eq!(
            decided,
            [false, false, false, false, false, true, false, true]
        );
    }
}
