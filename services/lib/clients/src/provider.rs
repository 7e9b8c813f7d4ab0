//! Connections to providers.

use std::{
    collections::{HashMap, HashSet},
    str::FromStr,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use farnode_kube::names::{LABEL_SYNTAX, ProviderName, is_label_value};
use farnode_proto::{
    MAX_RESPONSE_BYTES,
    provider::{
        GetInfoRequest, GetInfoResponse, Node, ObjectStatus, PingRequest, PodStatus, WatchNodesRequest,
        WatchNodesResponse, WatchObjectsRequest, WatchObjectsResponse, WatchPodsRequest, WatchPodsResponse,
        node_provider_client::NodeProviderClient, object_provider_client::ObjectProviderClient,
        pod_provider_client::PodProviderClient, stream_provider_client::StreamProviderClient,
    },
};
use farnode_server::{Address, AddressError, text, tls};
use tokio::time::{Instant, sleep};
use tonic::{Status, Streaming, transport::Channel};

use crate::{
    connect::{Hangup, RECONNECT, connect_owned, within},
    standing,
};

const INFO_TIMEOUT: Duration = Duration::from_secs(10);

/// The most that the items of one watch may take, encoded.
const MAX_LISTED_MIB: usize = 256;

/// The value of `--provider`.
#[derive(Clone, Debug, PartialEq)]
pub struct Provider {
    pub name: ProviderName,
    pub address: Address,
}

impl FromStr for Provider {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, address) = text.split_once('=').ok_or("expected NAME=ADDR, such as gpu=127.0.0.1:7450")?;
        let name = name.trim();
        if name.is_empty() || !is_label_value(name) {
            return Err(format!("a provider's name has {LABEL_SYNTAX}"));
        }
        Ok(Self { name: name.into(), address: address.parse().map_err(|error: AddressError| error.to_string())? })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ProvidersError {
    #[error("the provider name {0} is used twice")]
    Duplicate(ProviderName),
    #[error("provider {0}")]
    Address(ProviderName, #[source] AddressError),
}

/// Checks a process's `--provider` flags as a whole.
pub fn check(providers: &[Provider], insecure: bool) -> Result<(), ProvidersError> {
    let mut names = HashSet::new();
    for Provider { name, address } in providers {
        address.check_private(insecure).map_err(|error| ProvidersError::Address(name.clone(), error))?;
        if !names.insert(name) {
            return Err(ProvidersError::Duplicate(name.clone()));
        }
    }
    Ok(())
}

impl Provider {
    /// What its certificate is named.
    pub fn identity(&self) -> String {
        tls::provider_identity(&self.name)
    }

    /// Runs `work` on one session after another, for ever, and tells `lost` why each ended or could not begin.
    pub async fn keep_connected<F>(&self, cluster_id: &str, work: impl Fn(Session) -> F, lost: impl Fn(&Status))
    where
        F: Future<Output = Status>,
    {
        let (mut failures, mut last_error) = (0u32, String::new());
        loop {
            let began = Instant::now();
            let status = match Session::open(&self.address, &self.identity(), cluster_id).await {
                Ok(session) => work(session).await,
                Err(status) => status,
            };
            standing::note(&self.name, Err(&status));
            lost(&status);
            failures = if began.elapsed() > INFO_TIMEOUT { 1 } else { failures.saturating_add(1) };
            let error = text::status(&status);
            if failures == 1 || error != last_error {
                tracing::warn!(provider = %self.name, error, "no connection to the provider; retrying");
            }
            last_error = error;
            sleep(RECONNECT.jittered(failures)).await;
        }
    }
}

/// One connection to one provider process. It closes when the last clone is dropped.
#[derive(Clone)]
pub struct Session {
    /// Unique within this process.
    pub id: u64,
    pub info: std::sync::Arc<GetInfoResponse>,
    channel: Channel,
    _hangup: std::sync::Arc<Hangup>,
}

impl Session {
    pub async fn open(address: &Address, identity: &str, cluster_id: &str) -> Result<Self, Status> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (channel, hangup) = connect_owned(address, identity).await?;
        let mut client = NodeProviderClient::new(channel.clone());
        let info = within(INFO_TIMEOUT, GetInfoRequest { cluster_id: cluster_id.to_owned() }, |request| {
            client.get_info(request)
        })
        .await?;
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), info: info.into(), channel, _hangup: hangup.into() })
    }

    fn nodes(&self) -> NodeProviderClient<Channel> {
        NodeProviderClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn pods(&self) -> PodProviderClient<Channel> {
        PodProviderClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn objects(&self) -> ObjectProviderClient<Channel> {
        ObjectProviderClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn streams(&self) -> StreamProviderClient<Channel> {
        StreamProviderClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub async fn ping(&self, deadline: Duration) -> Result<(), Status> {
        let mut client = self.nodes();
        within(deadline, PingRequest {}, |request| client.ping(request)).await.map(drop)
    }

    pub async fn watch_nodes(&self) -> Result<Watch<WatchNodesResponse>, Status> {
        Ok(Watch::new(self.nodes().watch_nodes(WatchNodesRequest {}).await?.into_inner()))
    }

    pub async fn watch_objects(&self) -> Result<Watch<WatchObjectsResponse>, Status> {
        Ok(Watch::new(self.objects().watch_objects(WatchObjectsRequest {}).await?.into_inner()))
    }

    pub async fn watch_pods(&self) -> Result<Watch<WatchPodsResponse>, Status> {
        Ok(Watch::new(self.pods().watch_pods(WatchPodsRequest {}).await?.into_inner()))
    }
}

/// Opens a watch and reads its snapshot, which a provider may take two minutes over.
pub async fn snapshot<P: Page>(
    opening: impl Future<Output = Result<Watch<P>, Status>>,
) -> Result<(Watch<P>, Entries<P::Item>), Status> {
    let read = async {
        let mut watch = opening.await?;
        watch.snapshot().await.map(|entries| (watch, entries))
    };
    let late = |_| Status::deadline_exceeded("its snapshot never ended");
    tokio::time::timeout(Duration::from_secs(120), read).await.map_err(late).flatten()
}

/// A message of a provider's watch.
pub trait Page {
    type Item: prost::Message;
    /// The most items that a provider may have.
    const LIMIT: usize;

    fn key(item: &Self::Item) -> &str;

    /// The changed items, the removed keys, and the snapshot marker.
    fn into_parts(self) -> (Vec<Self::Item>, Vec<String>, bool);
}

impl Page for WatchNodesResponse {
    type Item = Node;
    const LIMIT: usize = 10_000;

    fn key(node: &Node) -> &str {
        &node.name
    }

    fn into_parts(self) -> (Vec<Node>, Vec<String>, bool) {
        (self.nodes, self.withdrawn, self.snapshot_complete)
    }
}

impl Page for WatchPodsResponse {
    type Item = PodStatus;
    const LIMIT: usize = 200_000;

    fn key(pod: &PodStatus) -> &str {
        &pod.uid
    }

    fn into_parts(self) -> (Vec<PodStatus>, Vec<String>, bool) {
        (self.pods, self.removed, self.snapshot_complete)
    }
}

impl Page for WatchObjectsResponse {
    type Item = ObjectStatus;
    const LIMIT: usize = 200_000;

    fn key(object: &ObjectStatus) -> &str {
        &object.key
    }

    fn into_parts(self) -> (Vec<ObjectStatus>, Vec<String>, bool) {
        (self.objects, self.removed, self.snapshot_complete)
    }
}

/// The newest state of some keys; `None` for one that was removed.
pub type Entries<T> = HashMap<String, Option<T>>;

/// A provider's watch: first [`Watch::snapshot`], then [`Watch::changes`].
pub struct Watch<P> {
    stream: Streaming<P>,
    /// The size of each item that the provider lists, and their sum.
    present: HashMap<String, usize>,
    bytes: usize,
}

impl<P: Page> Watch<P> {
    fn new(stream: Streaming<P>) -> Self {
        Self { stream, present: HashMap::new(), bytes: 0 }
    }

    /// Everything up to the snapshot's marker.
    pub async fn snapshot(&mut self) -> Result<Entries<P::Item>, Status> {
        let mut entries = Entries::new();
        while !self.read_into(&mut entries).await? {}
        Ok(entries)
    }

    /// The next message's changes. Safe to cancel.
    pub async fn changes(&mut self) -> Result<Entries<P::Item>, Status> {
        let mut entries = Entries::new();
        self.read_into(&mut entries).await?;
        Ok(entries)
    }

    async fn read_into(&mut self, entries: &mut Entries<P::Item>) -> Result<bool, Status> {
        let page = self.stream.message().await?.ok_or_else(|| Status::unavailable("the provider ended its watch"))?;
        let (items, removed, complete) = page.into_parts();
        for item in items {
            let size = prost::Message::encoded_len(&item);
            self.bytes = self.bytes + size - self.present.insert(P::key(&item).to_owned(), size).unwrap_or_default();
            entries.insert(P::key(&item).to_owned(), Some(item));
        }
        for key in removed {
            self.bytes -= self.present.remove(&key).unwrap_or_default();
            // No name is this long, and a snapshot keeps what it removes.
            if key.len() <= 1024 {
                entries.insert(key, None);
            }
        }
        if self.present.len().max(entries.len()) > P::LIMIT {
            return Err(Status::resource_exhausted(format!("the provider lists more than {} items", P::LIMIT)));
        }
        if self.bytes > MAX_LISTED_MIB << 20 {
            return Err(Status::resource_exhausted(format!("the provider lists more than {MAX_LISTED_MIB} MiB")));
        }
        Ok(complete)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn provider_flags_are_checked_alone_and_together() {
        let provider = |text: &str| text.parse::<Provider>();
        assert_eq!(provider(" a = unix:/x=y ").unwrap().address.to_string(), "unix:/x=y");
        assert!(provider("localhost:1").unwrap_err().contains("NAME=ADDR"));
        assert!(provider("a b=localhost:1").unwrap_err().contains("name"));
        let (near, far) = (provider("a=localhost:1").unwrap(), provider("b=192.0.2.1:1").unwrap());
        assert!(matches!(check(&[near.clone(), near.clone()], false), Err(ProvidersError::Duplicate(_))));
        assert!(matches!(check(&[near.clone(), far.clone()], false), Err(ProvidersError::Address(..))));
        assert!(check(&[near, far], true).is_ok());
    }
}
