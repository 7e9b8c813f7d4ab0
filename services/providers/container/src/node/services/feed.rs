//! The provider's end: passes sync's updates on to node-net, and fills a node-net that is new.

use std::{io, path::PathBuf};

use farnode_pod_runner::files;
use farnode_proto::provider::{UpdateServicesRequest, UpdateServicesResponse};
use rustix::process::Pid;
use tokio::sync::Mutex;

use super::{socket, table::ServiceTable};
use crate::layout::Layout;

pub struct ServiceFeed {
    socket: PathBuf,
    /// It is held during a call, so that node-net gets the updates in their order.
    state: Mutex<ServiceFeedState>,
}

struct ServiceFeedState {
    table: ServiceTable,
    /// The node-net that has had every update, if one has.
    current: Option<Pid>,
}

impl ServiceFeed {
    pub fn new(layout: &Layout) -> Self {
        Self {
            socket: layout.services_socket(),
            state: Mutex::new(ServiceFeedState {
                table: ServiceTable::new(""),
                current: None,
            }),
        }
    }

    pub async fn update(
        &self,
        update: UpdateServicesRequest,
    ) -> io::Result<UpdateServicesResponse> {
        let mut state = self.state.lock().await;
        let answer = self.call(&update).await;
        state.table.apply(update);
        if answer.is_err() {
            state.current = None;
        }
        answer
    }

    /// Sends all Services to this node-net, unless it has them. Until sync has sent them all,
    /// node-net may know more than the provider does, and is left alone.
    pub async fn catch_up(&self, node_net: Pid) -> io::Result<()> {
        let mut state = self.state.lock().await;
        if state.current != Some(node_net) && state.table.is_complete() {
            self.call(&state.table.as_update()).await?;
            state.current = Some(node_net);
        }
        Ok(())
    }

    async fn call(&self, update: &UpdateServicesRequest) -> io::Result<UpdateServicesResponse> {
        let node_net = files::connect(&self.socket)?;
        let mut node_net = node_net.ok_or_else(|| io::Error::other("node-net is not running"))?;
        socket::write(&mut node_net, update).await?;
        socket::read(&mut node_net).await
    }
}
