//! Keeps the end of a pod's logs in memory. Stopping a remote pod means deleting it, logs and all,
//! yet the contract says that a stopped pod keeps its logs.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use farnode_proto::provider::{ContainerStatus, LogsRequest, PodStatus};
use farnode_provider_kit::{
    Status,
    logs::{Renderer, TimedLogEntry},
};
use farnode_rules::raw::RawObject;
use futures::{AsyncRead, AsyncReadExt, future::join_all};
use kube::Client;
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::subresource::open_log;

/// How much is kept of each container's log.
const KEPT_BYTES: usize = 128 << 10;
/// How many of the lines from before the stop are asked for.
const EARLIER_LINES: u64 = 1000;

/// The longest that a stop waits for a log to open, and that a reader waits for it to end.
const LOG_WAIT: Duration = Duration::from_secs(2);

/// By the container's name. Clones share the logs, and recording ends when the last is dropped.
#[derive(Clone)]
pub struct PodLogTails(Arc<HashMap<String, ContainerLogTail>>);

impl PodLogTails {
    /// Begins to record the log of each container that has run. One that cannot be opened in time
    /// is left out.
    pub async fn record(client: &Client, pod: &RawObject, status: &PodStatus) -> Self {
        let containers = status
            .containers
            .iter()
            .filter(|container| has_run(container));
        let tails = containers.map(async |container| {
            let request = LogsRequest {
                container: container.name.clone(),
                follow: true,
                timestamps: true,
                tail_lines: Some(EARLIER_LINES),
                ..Default::default()
            };
            match timeout(LOG_WAIT, open_log(client, pod, &request)).await {
                Ok(Ok(log)) => Some((container.name.clone(), ContainerLogTail::record(log))),
                _ => None,
            }
        });
        let tails = join_all(tails).await;
        Self(Arc::new(tails.into_iter().flatten().collect()))
    }

    /// Fails for a log that was not recorded, as that of a previous run never is.
    pub async fn read(&self, request: &LogsRequest) -> Result<Vec<u8>, Status> {
        let tail = match self.0.get(&request.container) {
            Some(tail) if !request.previous => tail,
            _ => {
                let message = "that log went with the pod in the remote cluster";
                return Err(Status::failed_precondition(message));
            }
        };
        let bytes = tail.contents().await;
        let entries = bytes
            .split_inclusive(|byte| *byte == b'\n')
            .filter_map(parse_line);

        let mut renderer = Renderer::new(request, entries.clone().count() as u64);
        let mut output = Vec::new();
        for entry in entries {
            renderer.render(&entry, &mut output);
        }
        Ok(output)
    }
}

struct ContainerLogTail {
    /// Lines that each begin with a timestamp and a space.
    bytes: Arc<Mutex<VecDeque<u8>>>,
    /// This channel closes when the log ends.
    ended: watch::Receiver<()>,
    _recording: AbortOnDropHandle<()>,
}

impl ContainerLogTail {
    fn record(mut log: impl AsyncRead + Send + Unpin + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(VecDeque::new()));
        let (end_sender, ended) = watch::channel(());
        let kept = bytes.clone();
        let recording = tokio::spawn(async move {
            let _closes_at_the_end = end_sender;
            let mut chunk = vec![0; 8 << 10];
            while let Ok(length @ 1..) = log.read(&mut chunk).await {
                let mut kept = kept.lock();
                kept.extend(&chunk[..length]);
                let excess = kept.len().saturating_sub(KEPT_BYTES);
                kept.drain(..excess);
            }
        });
        Self {
            bytes,
            ended,
            _recording: AbortOnDropHandle::new(recording),
        }
    }

    /// What has been recorded, after a short wait for the last lines.
    async fn contents(&self) -> Vec<u8> {
        let _ = timeout(LOG_WAIT, self.ended.clone().changed()).await;
        Vec::from(self.bytes.lock().clone())
    }
}

fn has_run(container: &ContainerStatus) -> bool {
    container.running().is_some()
        || container.terminated().is_some()
        || container.last_termination.is_some()
}

/// `None` for a line without a timestamp, as the first is when its beginning has been cut off.
fn parse_line(line: &[u8]) -> Option<TimedLogEntry<'_>> {
    let space = line.iter().position(|byte| *byte == b' ')?;
    let time = str::from_utf8(&line[..space]).ok()?.parse().ok()?;
    let text = &line[space + 1..];
    Some(TimedLogEntry {
        time,
        text: text.strip_suffix(b"\n").unwrap_or(text),
        ends_line: text.ends_with(b"\n"),
    })
}
