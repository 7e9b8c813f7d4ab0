//! The options of Logs, for providers that keep output as timed entries.

use std::io::Write;

use farnode_proto::{
    provider::{LogsRequest, PodStatus, container_status::State},
    time::to_timestamp,
};
use farnode_server::text::one_line;
use jiff::Timestamp;
use tonic::Status;

/// A line of output, or a part of one.
pub struct Entry<'a> {
    pub time: Timestamp,
    /// Without its line break.
    pub text: &'a [u8],
    pub ends_line: bool,
}

/// Which run of the container the request means, by its restart count.
pub fn run_of(pod: &PodStatus, request: &LogsRequest) -> Result<u32, Status> {
    let which = format!(
        "container {:?} in pod {:?}",
        one_line(&request.container),
        pod.name
    );
    let container = pod
        .containers
        .iter()
        .find(|container| container.name == request.container);
    let container = container.ok_or_else(|| Status::not_found(format!("there is no {which}")))?;
    let in_a_run = container.running().is_some() || container.terminated().is_some();
    match (request.previous, container.last_termination.is_some()) {
        (true, false) => Err(Status::failed_precondition(format!(
            "previous terminated {which} not found"
        ))),
        (false, false) if !in_a_run => {
            let reason = if let Some(State::Waiting(waiting)) = &container.state {
                &waiting.reason
            } else {
                "ContainerCreating"
            };
            Err(Status::failed_precondition(format!(
                "{which} is waiting to start: {reason}"
            )))
        }
        // While it waits to restart, its last run is both the newest and the previous one.
        (previous, _) => Ok(container
            .restart_count
            .saturating_sub(u32::from(previous && in_a_run))),
    }
}

/// Turns a run's entries, from its first on, into the bytes that were asked for.
pub struct Renderer {
    lines_to_skip: u64,
    since: Option<Timestamp>,
    timestamps: bool,
    mid_line: bool,
}

impl Renderer {
    /// `lines` is how many there are now, an unfinished one included. It matters only with `tail_lines`.
    pub fn new(request: &LogsRequest, lines: u64) -> Self {
        let lines_to_skip = request
            .tail_lines
            .map_or(0, |tail| lines.saturating_sub(tail));
        Self {
            lines_to_skip,
            since: to_timestamp(request.since),
            timestamps: request.timestamps,
            mid_line: false,
        }
    }

    pub fn render(&mut self, entry: &Entry, output: &mut Vec<u8>) {
        if self.lines_to_skip > 0 {
            self.lines_to_skip -= u64::from(entry.ends_line);
        } else if self.since.is_none_or(|since| entry.time >= since) {
            if self.timestamps && !self.mid_line {
                let _ = write!(output, "{:.9} ", entry.time);
            }
            output.extend_from_slice(entry.text);
            output.extend(entry.ends_line.then_some(b'\n'));
            self.mid_line = !entry.ends_line;
        }
    }
}

#[cfg(test)]
mod tests {
    use farnode_proto::{provider::ContainerStatus, time::from_timestamp};

    use super::*;

    #[test]
    fn tail_since_and_timestamps_work_on_whole_lines() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let render = |request: LogsRequest| {
            let (mut renderer, mut output) = (Renderer::new(&request, 3), Vec::new());
            for (second, text, ends_line) in [
                (1, "a", true),
                (2, "b", false),
                (3, "c", true),
                (4, "d", false),
            ] {
                renderer.render(
                    &Entry {
                        time: at(second),
                        text: text.as_bytes(),
                        ends_line,
                    },
                    &mut output,
                );
            }
            String::from_utf8(output).unwrap()
        };
        assert_eq!(
            [9, 2, 0].map(|tail| render(LogsRequest {
                tail_lines: Some(tail),
                ..Default::default()
            })),
            ["a\nbc\nd", "bc\nd", ""]
        );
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

    #[test]
    fn previous_means_the_last_termination() {
        let mut pod = PodStatus {
            containers: vec![ContainerStatus::new("c")],
            ..Default::default()
        };
        let steps: [(fn(&mut ContainerStatus), _); 5] = [
            (|_| {}, [None, None]),
            (ContainerStatus::start, [Some(0), None]),
            (
                |container| container.terminate(1, "", String::new()),
                [Some(0), None],
            ),
            (
                |container| container.wait("CrashLoopBackOff", String::new()),
                [Some(0), Some(0)],
            ),
            (ContainerStatus::start, [Some(1), Some(0)]),
        ];
        for (step, expected) in steps {
            step(&mut pod.containers[0]);
            assert_eq!(
                [false, true].map(|previous| run_of(
                    &pod,
                    &LogsRequest {
                        container: "c".into(),
                        previous,
                        ..Default::default()
                    }
                )
                .ok()),
                expected
            );
        }
    }
}
