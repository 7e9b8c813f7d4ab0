//! Following the informer cache.

use std::time::Duration;

use farnode_proto::{
    MAX_RESPONSE_BYTES,
    cache::{
        ChangeType, GetRequest, Object, Selector, WatchRequest,
        informer_cache_client::InformerCacheClient, watch_response::Event,
    },
};
use farnode_server::{Address, text, tls};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::{sleep, timeout};
use tonic::{Status, Streaming};

use crate::connect::{RECONNECT, connect, within};

/// Three missed heartbeats.
const SILENCE: Duration = Duration::from_secs(15);

const GET_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Update {
    /// Every selected object, in place of all that was known.
    Snapshot(Vec<Object>),
    Applied(Object),
    Deleted(Object),
    /// It still exists, outside the selector.
    Left(Object),
    /// Whether updates are arriving from the API server. A snapshot implies it.
    Current(bool),
}

/// A selector for every object of a kind that the labels match.
pub fn select(kind: &str, labels: &str) -> Selector {
    Selector {
        kind: kind.to_owned(),
        label_selector: labels.to_owned(),
        ..Default::default()
    }
}

/// One object of a kind other than Pod.
pub async fn get(
    address: &Address,
    kind: &str,
    namespace: &str,
    name: &str,
) -> Result<Object, Status> {
    let mut client = InformerCacheClient::new(connect(address, tls::CACHE).await?)
        .max_decoding_message_size(MAX_RESPONSE_BYTES);
    let request = GetRequest {
        kind: kind.to_owned(),
        namespace: namespace.to_owned(),
        name: name.to_owned(),
        node_names: Vec::new(),
    };
    Ok(within(GET_TIMEOUT, request, |request| client.get(request))
        .await?
        .object
        .unwrap_or_default())
}

/// A watch that never ends: it reconnects by itself, and every connection begins with a whole snapshot.
pub fn follow(address: &Address, selector: Selector) -> BoxStream<'static, Update> {
    let follower = Follower {
        address: address.clone(),
        selector,
        stream: None,
        partial: Vec::new(),
        failures: 0,
    };
    stream::unfold(follower, async |mut follower| {
        Some((stream::iter(follower.next().await), follower))
    })
    .flatten()
    .boxed()
}

struct Follower {
    address: Address,
    selector: Selector,
    stream: Option<Streaming<farnode_proto::cache::WatchResponse>>,
    partial: Vec<Object>,
    failures: u32,
}

impl Follower {
    async fn next(&mut self) -> Vec<Update> {
        if self.stream.is_none() && self.failures > 0 {
            sleep(RECONNECT.jittered(self.failures)).await;
        }
        let silent = |_| Status::unavailable("the cache is silent");
        match timeout(SILENCE, self.receive())
            .await
            .map_err(silent)
            .flatten()
        {
            Ok(updates) => updates,
            Err(status) => {
                if self.failures == 0 {
                    tracing::warn!(
                        kind = self.selector.kind,
                        error = text::status(&status),
                        "waiting for the cache"
                    );
                }
                self.failures = self.failures.saturating_add(1);
                self.stream = None;
                vec![Update::Current(false)]
            }
        }
    }

    async fn receive(&mut self) -> Result<Vec<Update>, Status> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            unconnected => {
                let client = InformerCacheClient::new(connect(&self.address, tls::CACHE).await?);
                let request = WatchRequest {
                    selector: Some(self.selector.clone()),
                };
                let response = client
                    .max_decoding_message_size(MAX_RESPONSE_BYTES)
                    .watch(request)
                    .await?;
                unconnected.insert(response.into_inner())
            }
        };
        let message = stream
            .message()
            .await?
            .ok_or_else(|| Status::unavailable("the cache ended the watch"))?;
        Ok(match message.event {
            Some(Event::Snapshot(chunk)) => {
                if chunk.first {
                    self.partial.clear();
                }
                self.partial.extend(chunk.objects);
                if !chunk.complete {
                    return Ok(Vec::new());
                }
                if std::mem::take(&mut self.failures) > 0 {
                    tracing::info!(kind = self.selector.kind, "following the cache");
                }
                vec![Update::Snapshot(std::mem::take(&mut self.partial))]
            }
            Some(Event::Changes(batch)) => (batch.changes.into_iter())
                .filter_map(|change| match change.r#type() {
                    ChangeType::Applied => change.object.map(Update::Applied),
                    ChangeType::Deleted => change.object.map(Update::Deleted),
                    ChangeType::Left => change.object.map(Update::Left),
                    ChangeType::Unspecified => None,
                })
                .collect(),
            Some(Event::Heartbeat(beat)) => vec![Update::Current(beat.upstream_healthy)],
            None => Vec::new(),
        })
    }
}
