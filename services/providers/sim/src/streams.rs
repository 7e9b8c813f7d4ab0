//! What simulated pods print and use.

use std::time::Duration;

use farnode_proto::{
    provider::{ContainerStats, LogsRequest, StatsResponse, Usage},
    time::{from_timestamp, to_timestamp},
};
use farnode_provider_kit::{
    Status, async_trait,
    logs::{Entry, Renderer, run_of},
    streams::{Outgoing, Streams},
};
use futures::{StreamExt, stream};
use jiff::Timestamp;

use crate::pods::Sim;

/// Each container uses a hundredth of a core and this much memory, and so does each node by itself.
const MEMORY_BYTES: u64 = 16 << 20;

fn usage(since: Timestamp, now: Timestamp) -> Usage {
    let cpu_nanoseconds = u64::try_from(since.duration_until(now).as_nanos() / 100)
        .unwrap_or_default()
        .max(1);
    Usage {
        time: Some(from_timestamp(now)),
        cpu_nanoseconds,
        memory_bytes: MEMORY_BYTES,
    }
}

#[async_trait]
impl Streams for Sim {
    /// One line for the start of a run, and one for its end.
    async fn logs(&self, request: LogsRequest) -> Result<Outgoing<Vec<u8>>, Status> {
        let reporter = self.ledger.held(&request.uid)?;
        let (run, name) = (
            run_of(&reporter.status(), &request)?,
            request.container.clone(),
        );
        let lines = move || {
            let container = reporter
                .status()
                .containers
                .into_iter()
                .find(|container| container.name == name)
                .unwrap_or_default();
            let running = container
                .running()
                .filter(|_| container.restart_count == run);
            let ended = container
                .terminated()
                .filter(|_| container.restart_count == run)
                .or(container.last_termination.as_ref())
                .filter(|_| running.is_none());
            let started = running
                .map(|running| running.started_at)
                .or(ended.map(|ended| ended.started_at));
            let lines = [
                started.map(|at| (at, format!("{name} started"))),
                ended.map(|ended| {
                    (
                        ended.finished_at,
                        format!("{name} exited with code {}", ended.exit_code),
                    )
                }),
            ];
            lines.into_iter().flatten().collect::<Vec<_>>()
        };
        let renderer = Renderer::new(&request, lines().len() as u64);
        let chunks = stream::unfold(
            (lines, renderer, 0),
            move |(lines, mut renderer, sent)| async move {
                if sent > 0 && (sent > 1 || !request.follow) {
                    return None;
                }
                while sent > 0 && lines().len() == sent {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                let (all, mut output) = (lines(), Vec::new());
                for (time, text) in all.iter().skip(sent) {
                    renderer.render(
                        &Entry {
                            time: to_timestamp(*time).unwrap_or_default(),
                            text: text.as_bytes(),
                            ends_line: true,
                        },
                        &mut output,
                    );
                }
                Some((Ok(output), (lines, renderer, all.len().max(sent + 1))))
            },
        );
        Ok(chunks.boxed())
    }

    async fn stats(&self, node: &str) -> Result<StatsResponse, Status> {
        let (now, mut containers) = (Timestamp::now(), Vec::new());
        for pod in self.ledger.pods_on(node) {
            for (name, running) in pod
                .containers
                .iter()
                .filter_map(|container| Some((&container.name, container.running()?)))
            {
                let usage = Some(usage(to_timestamp(running.started_at).unwrap_or(now), now));
                containers.push(ContainerStats {
                    uid: pod.uid.clone(),
                    name: name.clone(),
                    started_at: running.started_at,
                    usage,
                });
            }
        }
        let node = Usage {
            memory_bytes: MEMORY_BYTES * (containers.len() as u64 + 1),
            ..usage(self.born, now)
        };
        Ok(StatsResponse {
            node: Some(node),
            containers,
        })
    }
}
