//! What simulated pods print and use.

use std::time::Duration;

use farnode_proto::{
    provider::{ContainerStats, LogsRequest, StatsResponse, Usage},
    time::{from_timestamp, to_timestamp},
};
use farnode_provider_kit::{
    Reporter, Status, async_trait,
    logs::{Renderer, TimedLogEntry, run_of},
    streams::{Outgoing, Streams},
};
use futures::{StreamExt, stream};
use jiff::Timestamp;

use crate::pods::Sim;

/// The memory of each running container, and of each node by itself.
const MEMORY_BYTES: u64 = 16 << 20;

/// How often a followed log looks for the end of its run.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

/// What has been used between two times, at a hundredth of a core.
fn usage(since: Timestamp, now: Timestamp) -> Usage {
    let cpu_time = since.duration_until(now).as_nanos() / 100;
    Usage {
        time: Some(from_timestamp(now)),
        cpu_nanoseconds: u64::try_from(cpu_time).unwrap_or_default().max(1),
        memory_bytes: MEMORY_BYTES,
    }
}

/// The log of one run, made up from the pod's status: a line for its start, and one for its end.
struct SimLog {
    reporter: Reporter,
    container: String,
    /// The container's restart count during that run.
    run: u32,
}

struct SimLogLine {
    time: Timestamp,
    text: String,
}

impl SimLog {
    /// The lines so far.
    fn lines(&self) -> Vec<SimLogLine> {
        let name = &self.container;
        let status = self.reporter.status();
        let Some(container) = status.containers.iter().find(|each| each.name == *name) else {
            return Vec::new();
        };
        let line = |time, event: &str| SimLogLine {
            time: to_timestamp(time).unwrap_or_default(),
            text: format!("{name} {event}"),
        };

        let is_newest_run = container.restart_count == self.run;
        if is_newest_run && let Some(running) = container.running() {
            return vec![line(running.started_at, "started")];
        }
        let ended = match container.terminated() {
            Some(ended) if is_newest_run => Some(ended),
            _ => container.last_termination.as_ref(),
        };
        let Some(ended) = ended else {
            return Vec::new();
        };
        let exited = format!("exited with code {}", ended.exit_code);
        vec![
            line(ended.started_at, "started"),
            line(ended.finished_at, &exited),
        ]
    }
}

/// Sends a [`SimLog`] to one caller.
struct SimLogReader {
    log: SimLog,
    renderer: Renderer,
    follow: bool,
    lines_sent: usize,
}

impl SimLogReader {
    /// The first chunk has the lines so far. If the run goes on, a follower gets a second with its
    /// end.
    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        match self.lines_sent {
            0 => {}
            1 if self.follow => {
                while self.log.lines().len() == 1 {
                    tokio::time::sleep(FOLLOW_INTERVAL).await;
                }
            }
            _ => return None,
        }

        let lines = self.log.lines();
        let mut chunk = Vec::new();
        for line in lines.iter().skip(self.lines_sent) {
            let entry = TimedLogEntry {
                time: line.time,
                text: line.text.as_bytes(),
                ends_line: true,
            };
            self.renderer.render(&entry, &mut chunk);
        }
        // A chunk without lines counts as one, so that the stream comes to an end.
        self.lines_sent = lines.len().max(self.lines_sent + 1);
        Some(chunk)
    }
}

#[async_trait]
impl Streams for Sim {
    async fn logs(&self, request: LogsRequest) -> Result<Outgoing<Vec<u8>>, Status> {
        let reporter = self.ledger.held(&request.uid)?;
        let log = SimLog {
            run: run_of(&reporter.status(), &request)?,
            container: request.container.clone(),
            reporter,
        };
        let reader = SimLogReader {
            renderer: Renderer::new(&request, log.lines().len() as u64),
            log,
            follow: request.follow,
            lines_sent: 0,
        };
        let chunks = stream::unfold(reader, |mut reader| async move {
            let chunk = reader.next_chunk().await?;
            Some((Ok(chunk), reader))
        });
        Ok(chunks.boxed())
    }

    async fn stats(&self, node: &str) -> Result<StatsResponse, Status> {
        let now = Timestamp::now();
        let mut containers = Vec::new();
        for pod in self.ledger.pods_on(node) {
            for container in &pod.containers {
                let Some(running) = container.running() else {
                    continue;
                };
                let since = to_timestamp(running.started_at).unwrap_or(now);
                containers.push(ContainerStats {
                    uid: pod.uid.clone(),
                    name: container.name.clone(),
                    started_at: running.started_at,
                    usage: Some(usage(since, now)),
                });
            }
        }

        let node = Usage {
            memory_bytes: MEMORY_BYTES * (containers.len() as u64 + 1),
            ..usage(self.started_at, now)
        };
        Ok(StatsResponse {
            node: Some(node),
            containers,
            ..Default::default()
        })
    }
}
