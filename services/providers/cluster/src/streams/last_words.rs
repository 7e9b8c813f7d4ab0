//! The end of a pod's logs. Stopping a remote pod means deleting it, logs and all, yet a stopped pod keeps its logs.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use farnode_kube::raw::RawObject;
use farnode_proto::provider::{LogsRequest, PodStatus};
use farnode_provider_kit::{
    Status,
    logs::{Entry, Renderer},
};
use futures::{AsyncReadExt, future::join_all};
use kube::Client;
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;

/// For each container.
const KEPT_BYTES: usize = 128 << 10;
const KEPT_LINES: u64 = 1000;

/// The longest that a stop is held up for it, or a reader for its last lines.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct LastWords(Arc<HashMap<String, Tail>>);

struct Tail {
    /// With timestamps.
    bytes: Arc<Mutex<VecDeque<u8>>>,
    /// Closed at the log's end.
    ended: watch::Receiver<()>,
    _task: AbortOnDropHandle<()>,
}

impl LastWords {
    pub async fn record(client: &Client, pod: &RawObject, status: &PodStatus) -> Self {
        let begun = status.containers.iter().filter(|own| {
            own.running().is_some() || own.terminated().or(own.last_termination.as_ref()).is_some()
        });
        let tails = begun.map(async |container| {
            let request = LogsRequest {
                container: container.name.clone(),
                follow: true,
                timestamps: true,
                tail_lines: Some(KEPT_LINES),
                ..Default::default()
            };
            let mut log = Box::pin(
                timeout(PATIENCE, super::open_log(client, pod, &request))
                    .await
                    .ok()?
                    .ok()?,
            );
            let (bytes, (ending, ended)) =
                (Arc::new(Mutex::new(VecDeque::new())), watch::channel(()));
            let kept = bytes.clone();
            let task = tokio::spawn(async move {
                let (_ending, mut chunk) = (ending, vec![0; 8 << 10]);
                while let Ok(length @ 1..) = log.read(&mut chunk).await {
                    let mut kept = kept.lock();
                    kept.extend(&chunk[..length]);
                    let excess = kept.len().saturating_sub(KEPT_BYTES);
                    kept.drain(..excess);
                }
            });
            Some((
                request.container,
                Tail {
                    bytes,
                    ended,
                    _task: AbortOnDropHandle::new(task),
                },
            ))
        });
        Self(Arc::new(
            join_all(tails).await.into_iter().flatten().collect(),
        ))
    }

    pub async fn read(&self, request: &LogsRequest) -> Result<Vec<u8>, Status> {
        let tail = self.0.get(&request.container).filter(|_| !request.previous);
        let tail = tail.ok_or_else(|| {
            Status::failed_precondition("that log went with the pod in the remote cluster")
        })?;
        let _ = timeout(PATIENCE, tail.ended.clone().changed()).await;
        let bytes = Vec::from(tail.bytes.lock().clone());
        // A first line that has lost its beginning has no time, and is left out.
        let entries = bytes
            .split_inclusive(|byte| *byte == b'\n')
            .filter_map(|line| {
                let (time, text) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
                let whole = text[1..].strip_suffix(b"\n");
                Some(Entry {
                    time: str::from_utf8(time).ok()?.parse().ok()?,
                    text: whole.unwrap_or(&text[1..]),
                    ends_line: whole.is_some(),
                })
            });
        let (mut renderer, mut output) = (
            Renderer::new(request, entries.clone().count() as u64),
            Vec::new(),
        );
        entries.for_each(|entry| renderer.render(&entry, &mut output));
        Ok(output)
    }
}
