//! What a simulated pod does, as its annotations say.

use std::{collections::BTreeMap, time::Duration};

use farnode_core::duration;

const START_DELAY: &str = "farnode.dev/sim-start-delay";
const RUN_TIME: &str = "farnode.dev/sim-run-time";
const EXIT_CODE: &str = "farnode.dev/sim-exit-code";

/// By default, a pod starts at once and runs until it is stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Script {
    pub start_delay: Duration,
    /// `None` if the containers run until the pod is stopped.
    pub run: Option<ScriptedRun>,
}

/// How each run of the app containers ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScriptedRun {
    pub length: Duration,
    pub exit_code: i32,
}

impl Script {
    /// An error names the annotation that is invalid.
    pub fn read(annotations: &BTreeMap<String, String>) -> Result<Self, String> {
        let exit_code = read_exit_code(annotations)?;
        let run_time = read_duration(annotations, RUN_TIME)?;
        let start_delay = read_duration(annotations, START_DELAY)?;

        let run = if run_time.is_some() || exit_code.is_some() {
            Some(ScriptedRun {
                length: run_time.unwrap_or_default(),
                exit_code: exit_code.unwrap_or_default().into(),
            })
        } else {
            None
        };
        Ok(Self {
            start_delay: start_delay.unwrap_or_default(),
            run,
        })
    }
}

fn read_exit_code(annotations: &BTreeMap<String, String>) -> Result<Option<u8>, String> {
    let Some(text) = annotations.get(EXIT_CODE) else {
        return Ok(None);
    };
    match text.trim().parse() {
        Ok(code) => Ok(Some(code)),
        Err(_) => Err(format!("{EXIT_CODE}: use a number from 0 to 255")),
    }
}

fn read_duration(
    annotations: &BTreeMap<String, String>,
    key: &str,
) -> Result<Option<Duration>, String> {
    let Some(text) = annotations.get(key) else {
        return Ok(None);
    };
    match duration::duration(text) {
        Ok(duration) => Ok(Some(duration)),
        Err(error) => Err(format!("{key}: {error}")),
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
            Some(ScriptedRun {
                length: Duration::from_secs(2),
                exit_code: 0
            })
        );
        assert_eq!(
            read(EXIT_CODE, " 3").unwrap().run,
            Some(ScriptedRun {
                length: Duration::ZERO,
                exit_code: 3
            })
        );
    }

    #[test]
    fn a_bad_annotation_is_named() {
        for key in [START_DELAY, RUN_TIME, EXIT_CODE] {
            assert!(read(key, "soon").unwrap_err().starts_with(key));
        }
    }
}
