//! What a simulated pod does, as its annotations say.

use std::{collections::BTreeMap, time::Duration};

use farnode_server::flags;

const START_DELAY: &str = "farnode.dev/sim-start-delay";
const RUN_TIME: &str = "farnode.dev/sim-run-time";
const EXIT_CODE: &str = "farnode.dev/sim-exit-code";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Script {
    pub start_delay: Duration,
    /// How long each run lasts, and its exit code. `None` runs until stopped.
    pub run: Option<(Duration, i32)>,
}

impl Script {
    pub fn read(annotations: &BTreeMap<String, String>) -> Result<Self, String> {
        let duration = |key| {
            annotations
                .get(key)
                .map(|text| flags::duration(text).map_err(|error| format!("{key}: {error}")))
                .transpose()
        };
        let code = annotations
            .get(EXIT_CODE)
            .map(|text| text.trim().parse::<u8>())
            .transpose();
        let code = code.map_err(|_| format!("{EXIT_CODE}: use a number from 0 to 255"))?;
        let run_time = duration(RUN_TIME)?.or(code.map(|_| Duration::ZERO));
        Ok(Self {
            start_delay: duration(START_DELAY)?.unwrap_or_default(),
            run: run_time.map(|time| (time, code.unwrap_or_default().into())),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(key: &str, value: &str) -> Result<Script, String> {
        Script::read(&[(key.to_owned(), value.to_owned())].into())
    }

    #[test]
    fn either_a_run_time_or_an_exit_code_makes_a_pod_end() {
        assert_eq!(
            read(START_DELAY, "1s").unwrap(),
            Script {
                start_delay: Duration::from_secs(1),
                run: None
            }
        );
        assert_eq!(
            read(RUN_TIME, "2S").unwrap().run,
            Some((Duration::from_secs(2), 0))
        );
        assert_eq!(
            read(EXIT_CODE, " 3").unwrap().run,
            Some((Duration::ZERO, 3))
        );
    }

    #[test]
    fn a_bad_annotation_is_named() {
        for key in [START_DELAY, RUN_TIME, EXIT_CODE] {
            assert!(read(key, "soon").unwrap_err().starts_with(key));
        }
    }
}
