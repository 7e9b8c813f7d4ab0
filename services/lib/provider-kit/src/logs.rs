//! Applies the options of a Logs call, for providers that keep output as timed entries.

use std::io::Write;

use farnode_proto::{
    provider::{LogsRequest, PodStatus, container_status::State},
    time::to_timestamp,
};
use farnode_server::text::one_line;
use jiff::Timestamp;
use tonic::Status;

/// A line of a container's output, or a part of one.
pub struct TimedLogEntry<'a> {
    /// When the container wrote it.
    pub time: Timestamp,
    /// What the container wrote, without the line break.
    pub text: &'a [u8],
    /// Whether a line break followed. If not, the next entry continues the line.
    pub ends_line: bool,
}

/// Which run of the container the request asks for. A run is numbered by its restart count.
///
/// Fails with `NOT_FOUND` if the pod has no such container, and with `FAILED_PRECONDITION` if there
/// has been no such run yet.
pub fn run_of(pod: &PodStatus, request: &LogsRequest) -> Result<u32, Status> {
    let name = one_line(&request.container);
    let which = format!("container {name:?} in pod {:?}", pod.name);
    let container = pod
        .containers
        .iter()
        .find(|container| container.name == request.container)
        .ok_or_else(|| Status::not_found(format!("there is no {which}")))?;

    let is_waiting = container.running().is_none() && container.terminated().is_none();
    let has_run_before = container.last_termination.is_some();
    if request.previous && !has_run_before {
        let message = format!("previous terminated {which} not found");
        return Err(Status::failed_precondition(message));
    }
    if is_waiting && !has_run_before {
        let reason = match &container.state {
            Some(State::Waiting(waiting)) => &waiting.reason,
            _ => "ContainerCreating",
        };
        let message = format!("{which} is waiting to start: {reason}");
        return Err(Status::failed_precondition(message));
    }

    // While a container waits to restart, its last run is both the newest and the previous one.
    if request.previous && !is_waiting {
        Ok(container.restart_count.saturating_sub(1))
    } else {
        Ok(container.restart_count)
    }
}

/// Turns a run's entries into the bytes that a request asks for: it applies `tail_lines`, `since`
/// and `timestamps`.
pub struct Renderer {
    lines_to_skip: u64,
    since: Option<Timestamp>,
    timestamps: bool,
    /// Whether the output so far ends in an unfinished line.
    mid_line: bool,
}

impl Renderer {
    /// `lines` is how many lines the run has now, an unfinished one included. It matters only if
    /// the request sets `tail_lines`.
    pub fn new(request: &LogsRequest, lines: u64) -> Self {
        let lines_to_skip = match request.tail_lines {
            Some(tail) => lines.saturating_sub(tail),
            None => 0,
        };
        Self {
            lines_to_skip,
            since: to_timestamp(request.since),
            timestamps: request.timestamps,
            mid_line: false,
        }
    }

    /// Appends the entry to `output`, unless the request leaves it out. It must be given every
    /// entry of those `lines` and of later ones, in order.
    pub fn render(&mut self, entry: &TimedLogEntry, output: &mut Vec<u8>) {
        if self.lines_to_skip > 0 {
            if entry.ends_line {
                self.lines_to_skip -= 1;
            }
            return;
        }
        if self.since.is_some_and(|since| entry.time < since) {
            return;
        }

        if self.timestamps && !self.mid_line {
            let _ = write!(output, "{:.9} ", entry.time);
        }
        output.extend_from_slice(entry.text);
        if entry.ends_line {
            output.push(b'\n');
        }
        self.mid_line = !entry.ends_line;
    }
}

// A released name.
#[doc(hidden)]
pub use TimedLogEntry as Entry;

#[cfg(test)]
mod tests {
    use farnode_proto::{provider::ContainerStatus, time::from_timestamp};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Renders three lines: a whole one, one in two parts, and an unfinished one.
    fn render(request: LogsRequest) -> String {
        let mut renderer = Renderer::new(&request, 3);
        let mut output = Vec::new();
        for (second, text) in [(1, "a\n"), (2, "b"), (3, "c\n"), (4, "d")] {
            let entry = TimedLogEntry {
                time: at(second),
                text: text.trim_end().as_bytes(),
                ends_line: text.ends_with('\n'),
            };
            renderer.render(&entry, &mut output);
        }
        String::from_utf8(output).unwrap()
    }

    #[test]
    fn tail_since_and_timestamps_work_on_whole_lines() {
        for (tail, expected) in [(9, "a\nbc\nd"), (2, "bc\nd"), (0, "")] {
            let request = LogsRequest {
                tail_lines: Some(tail),
                ..Default::default()
            };
            assert_eq!(render(request), expected);
        }

        let stamped = render(LogsRequest {
            since: Some(from_timestamp(at(2))),
            timestamps: true,
            ..Default::default()
        });
        assert_eq!(
            stamped,
            "1970-01-01T00:00:02.000000000Z bc\n1970-01-01T00:00:04.000000000Z d"
        );
    }

    fn newest_and_previous_run(container: &ContainerStatus) -> [Option<u32>; 2] {
        let pod = PodStatus {
            containers: vec![container.clone()],
            ..Default::default()
        };
        [false, true].map(|previous| {
            let request = LogsRequest {
                container: container.name.clone(),
                previous,
                ..Default::default()
            };
            run_of(&pod, &request).ok()
        })
    }

    #[test]
    fn previous_means_the_last_termination() {
        let mut container = ContainerStatus::new("c");
        assert_eq!(newest_and_previous_run(&container), [None, None]);

        container.start();
        assert_eq!(newest_and_previous_run(&container), [Some(0), None]);

        container.terminate(1, "", String::new());
        assert_eq!(newest_and_previous_run(&container), [Some(0), None]);

        container.wait("CrashLoopBackOff", String::new());
        assert_eq!(newest_and_previous_run(&container), [Some(0), Some(0)]);

        container.start();
        assert_eq!(newest_and_previous_run(&container), [Some(1), Some(0)]);
    }
}
