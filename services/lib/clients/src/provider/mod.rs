//! Connections to providers.

mod watch;
mod wire;

use std::{
    collections::HashSet,
    str::FromStr,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use farnode_kube::names::{LABEL_SYNTAX, ProviderName, is_label_value};
use farnode_proto::{
    MAX_RESPONSE_BYTES,
    provider::{
        GetInfoRequest, GetInfoResponse, PingRequest, WatchNodesResponse, WatchObjectsResponse,
        WatchPodsResponse, node_provider_client::NodeProviderClient,
        object_provider_client::ObjectProviderClient, pod_provider_client::PodProviderClient,
        stream_provider_client::StreamProviderClient,
    },
};
use farnode_server::{Address, AddressError, text, tls};
use tokio::time::{Instant, sleep};
use tonic::{Status, transport::Channel};
pub use watch::{Entries, Page, Watch, snapshot};

use crate::{
    connect::{Hangup, RECONNECT, connect_owned, within},
    standing,
};

const INFO_TIMEOUT: Duration = Duration::from_secs(10);

/// The value of `--provider`.
#[derive(Clone, Debug, PartialEq)]
pub struct Provider {
    pub name: ProviderName,
    pub address: Address,
}

impl FromStr for Provider {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, address) = text
            .split_once('=')
            .ok_or("expected NAME=ADDR, such as gpu=127.0.0.1:7450")?;
        let name = name.trim();
        if name.is_empty() || !is_label_value(name) {
            return Err(format!("a provider's name has {LABEL_SYNTAX}"));
        }
        Ok(Self {
            name: name.into(),
            address: address
                .parse()
                .map_err(|error: AddressError| error.to_string())?,
        })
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
        address
            .check_private(insecure)
            .map_err(|error| ProvidersError::Address(name.clone(), error))?;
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
    pub async fn keep_connected<F>(
        &self,
        cluster_id: &str,
        work: impl Fn(Session) -> F,
        lost: impl Fn(&Status),
    ) where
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
            failures = if began.elapsed() > INFO_TIMEOUT {
                1
            } else {
                failures.saturating_add(1)
            };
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
        let info = within(
            INFO_TIMEOUT,
            GetInfoRequest {
                cluster_id: cluster_id.to_owned(),
            },
            |request| client.get_info(request),
        )
        .await?;
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            info: info.into(),
            channel,
            _hangup: hangup.into(),
        })
    }

    fn nodes(&self) -> NodeProviderClient<Channel> {
        NodeProviderClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn pods(&self) -> PodProviderClient<Channel> {
        PodProviderClient::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn objects(&self) -> ObjectProviderClient<Channel> {
        ObjectProviderClient::new(self.channel.clone())
            .max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn streams(&self) -> StreamProviderClient<Channel> {
        StreamProviderClient::new(self.channel.clone())
            .max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub async fn ping(&self, deadline: Duration) -> Result<(), Status> {
        let mut client = self.nodes();
        within(deadline, PingRequest {}, |request| client.ping(request))
            .await
            .map(drop)
    }

    pub async fn watch_nodes(&self) -> Result<Watch<WatchNodesResponse>, Status> {
        wire::open(
            &self.channel,
            "/farnode.provider.v1.NodeProvider/WatchNodes",
        )
        .await
        .map(Watch::new)
    }

    pub async fn watch_objects(&self) -> Result<Watch<WatchObjectsResponse>, Status> {
        wire::open(
            &self.channel,
            "/farnode.provider.v1.ObjectProvider/WatchObjects",
        )
        .await
        .map(Watch::new)
    }

    pub async fn watch_pods(&self) -> Result<Watch<WatchPodsResponse>, Status> {
        wire::open(&self.channel, "/farnode.provider.v1.PodProvider/WatchPods")
            .await
            .map(Watch::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn provider_flags_are_checked_alone_and_together() {
        let provider = |text: &str| text.parse::<Provider>();
        assert_eq!(
            provider(" a = unix:/x=y ").unwrap().address.to_string(),
            "unix:/x=y"
        );
        assert!(provider("localhost:1").unwrap_err().contains("NAME=ADDR"));
        assert!(provider("a b=localhost:1").unwrap_err().contains("name"));
        let (near, far) = (
            provider("a=localhost:1").unwrap(),
            provider("b=192.0.2.1:1").unwrap(),
        );
        assert!(matches!(
            check(&[near.clone(), near.clone()], false),
            Err(ProvidersError::Duplicate(_))
        ));
        assert!(matches!(
            check(&[near.clone(), far.clone()], false),
            Err(ProvidersError::Address(..))
        ));
        assert!(check(&[near, far], true).is_ok());
    }
}
