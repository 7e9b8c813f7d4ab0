//! The cluster's Services, as the node serves them: what kube-proxy and the cluster's DNS do for a
//! real node.
//!
//! ```text
//! sync ─▶ provider: feed ─▶ socket ─▶ node-net: table ─┬─▶ plan ─▶ proxy    ClusterIPs, node ports
//!                                                      └─▶ zone ─▶ dns ─▶ upstream
//! ```
//!
//! `table`, `plan` and `zone` are pure. Nothing is on disk: node-net serves on while the provider is
//! away, the provider fills a new node-net, and sync fills a new provider.

mod dns;
pub mod feed;
mod plan;
mod proxy;
mod socket;
mod table;
mod upstream;
mod zone;

use std::{io, sync::Arc, time::Duration};

use farnode_pod_runner::files;
use farnode_proto::provider::UpdateServicesResponse;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::watch,
    time::interval,
};

use self::{dns::NameServer, proxy::ServiceProxy, table::ServiceTable};
use super::{links::Netlink, network_settings::NetworkSettings};
use crate::{layout::Layout, relay::Networks};

/// The time between attempts to listen on a port that something else has.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// node-net's end.
pub struct ServiceServer {
    updates: UnixListener,
    table: watch::Sender<ServiceTable>,
    proxy: ServiceProxy,
}

impl ServiceServer {
    /// Returns once DNS is served, and the provider can send updates.
    pub async fn start(
        layout: &Layout,
        settings: Arc<NetworkSettings>,
        networks: &Networks,
        netlink: Netlink,
    ) -> io::Result<Self> {
        let table = watch::Sender::new(ServiceTable::new(&settings.cluster_domain));
        NameServer::start(table.subscribe(), settings.clone(), networks.clone()).await?;
        Ok(Self {
            updates: UnixListener::from_std(files::listen(&layout.services_socket())?)?,
            table,
            proxy: ServiceProxy::new(settings, networks.clone(), netlink),
        })
    }

    /// Never returns.
    pub async fn run<T>(mut self) -> T {
        let mut retries = interval(RETRY_INTERVAL);
        retries.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                // After an error, the provider sends the Services again.
                provider = files::accept(&self.updates) => {
                    let _ = self.answer(provider).await;
                }
                _ = retries.tick(), if self.proxy.has_blocked_ports() => self.proxy.retry().await,
            }
        }
    }

    async fn answer(&mut self, mut provider: UnixStream) -> io::Result<()> {
        let update = socket::read(&mut provider).await?;
        let mut keys = Vec::new();
        self.table.send_modify(|table| keys = table.apply(update));

        let mut response = UpdateServicesResponse::default();
        for key in keys {
            let service = self.table.borrow().get(&key).cloned();
            let problems = self.proxy.set(&key, service.as_deref()).await;
            if !problems.is_empty() {
                response
                    .problems
                    .insert(key, Vec::from_iter(problems).join("; "));
            }
        }
        socket::write(&mut provider, &response).await
    }
}
