//! The provider under test, and what the run has made there.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use farnode_clients::{provider::Session, within};
use farnode_proto::provider::{
    DeleteObjectRequest, GetInfoResponse, RemovePodRequest, WatchNodesRequest,
    node_provider_client::NodeProviderClient,
};
use farnode_server::{Address, text};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};

use crate::Args;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Made {
    Pod(String),
    Object(String),
}

pub struct Target {
    pub address: Address,
    pub args: Args,
    pub info: GetInfoResponse,
    /// Empty if none is on offer.
    pub node: String,
    pub starts_pods: Cell<bool>,
    pub made: RefCell<BTreeSet<Made>>,
}

/// Repeats a call while its error has one of the codes.
pub async fn persist<T>(
    patience: Duration,
    codes: &[Code],
    call: impl AsyncFn() -> Result<T, Status>,
) -> Result<T, Status> {
    let deadline = Instant::now() + patience;
    loop {
        match call().await {
            Err(status) if codes.contains(&status.code()) && Instant::now() < deadline => {
                sleep(Duration::from_millis(100)).await;
            }
            answer => return answer,
        }
    }
}

impl Target {
    pub async fn meet(address: Address, mut args: Args) -> Result<Self, Status> {
        // Long enough for a provider that was started a moment ago.
        let open = async || Session::open(&address, &args.tls_server_name, &args.cluster_id).await;
        let session = persist(
            args.timeout.min(Duration::from_secs(5)),
            &[Code::Unavailable],
            open,
        )
        .await?;
        args.pods.simulated |= session.info.name == "sim";
        let first_node = async || {
            let mut client = NodeProviderClient::new(
                farnode_clients::connect(&address, &args.tls_server_name).await?,
            );
            let mut stream = client.watch_nodes(WatchNodesRequest {}).await?.into_inner();
            while let Some(page) = stream.message().await? {
                if let Some(node) = page.nodes.into_iter().next() {
                    return Ok(Some(node.name));
                }
            }
            Ok(None)
        };
        let node = match &args.pods.node {
            Some(node) => Some(node.clone()),
            None => {
                let found = timeout(
                    args.timeout,
                    persist(args.timeout, &[Code::Unavailable], first_node),
                )
                .await;
                found.ok().and_then(Result::ok).flatten()
            }
        };
        let (info, node) = ((*session.info).clone(), node.unwrap_or_default());
        Ok(Self {
            address,
            args,
            info,
            node,
            starts_pods: Cell::new(true),
            made: RefCell::default(),
        })
    }

    pub fn introduction(&self) -> String {
        let capabilities: Vec<_> = self
            .info
            .capabilities()
            .map(|capability| capability.label())
            .collect();
        let GetInfoResponse { name, version, .. } = &self.info;
        text::one_line(&format!(
            "{name} {version}, node {}, declares: {}",
            self.node,
            capabilities.join(" ")
        ))
    }

    /// Removes these, and forgets each that has gone.
    pub async fn remove(&self, made: Vec<Made>) {
        let remove = async |made: &Made| {
            let session = Session::open(
                &self.address,
                &self.args.tls_server_name,
                &self.args.cluster_id,
            )
            .await?;
            match made.clone() {
                Made::Pod(uid) => {
                    let (mut client, request) = (
                        session.pods(),
                        RemovePodRequest {
                            uid,
                            fencing_token: 0,
                        },
                    );
                    within(self.args.timeout, request, |request| {
                        client.remove_pod(request)
                    })
                    .await
                    .map(drop)
                }
                Made::Object(key) => {
                    let (mut client, request) = (
                        session.objects(),
                        DeleteObjectRequest {
                            key,
                            fencing_token: 0,
                        },
                    );
                    within(self.args.timeout, request, |request| {
                        client.delete_object(request)
                    })
                    .await
                    .map(drop)
                }
            }
        };
        join_all(made.iter().map(async |made| {
            let answer = persist(self.args.timeout, &[Code::Unavailable], async || {
                remove(made).await
            })
            .await;
            if answer
                .err()
                .is_none_or(|status| [Code::Unimplemented, Code::NotFound].contains(&status.code()))
            {
                self.made.borrow_mut().remove(made);
            }
        }))
        .await;
    }

    /// Removes all that is left, and names what would not go.
    pub async fn clean_up(&self) -> Vec<String> {
        let all = || self.made.borrow().iter().cloned().collect::<Vec<_>>();
        self.remove(all()).await;
        let name = |made| match made {
            Made::Pod(uid) => format!("the pod with UID {uid}"),
            Made::Object(key) => key,
        };
        all().into_iter().map(name).collect()
    }
}
