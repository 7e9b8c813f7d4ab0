//! Logs, exec, attach and port-forward for our pods, through the remote API server.

use std::sync::Arc;

use farnode_proto::provider::{
    LogsRequest, PodStatus, ProcessStart, process_input::Kind as Input,
    process_output::Kind as Output,
};
use farnode_provider_kit::{
    Status,
    logs::run_of,
    streams::{Incoming, Outgoing},
};
use farnode_rules::raw::RawObject;
use futures::{AsyncReadExt, StreamExt, stream};

use crate::{
    index::pods::RemotePodIndex,
    remote::{
        api::RemoteApi,
        errors::broken_stream,
        log_tails::PodLogTails,
        subresource::{ProcessSubresource, open_log, open_port, open_process},
    },
};

const LOG_CHUNK_BYTES: usize = 32 << 10;

/// Each call takes the pod's status as the ledger has it.
pub struct RemotePodStreams {
    pub api: Arc<RemoteApi>,
    pub pods: Arc<RemotePodIndex>,
}

impl RemotePodStreams {
    pub async fn logs(
        &self,
        pod: &PodStatus,
        request: LogsRequest,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        // This fails if the container, or the run that is asked for, does not exist.
        run_of(pod, &request)?;
        if pod.stopped
            && let Some(tails) = self.log_tails(&pod.uid)
        {
            return Ok(stream::iter([tails.read(&request).await]).boxed());
        }

        let copy = self.copy_of(&pod.uid)?;
        let log = open_log(&self.api.streaming_client, &copy, &request).await?;
        let chunks = stream::try_unfold(log, async |mut log| {
            let mut chunk = vec![0; LOG_CHUNK_BYTES];
            let length = log.read(&mut chunk).await.map_err(broken_stream)?;
            if length == 0 {
                return Ok(None);
            }
            chunk.truncate(length);
            Ok(Some((chunk, log)))
        });
        Ok(chunks.boxed())
    }

    pub async fn process(
        &self,
        pod: &PodStatus,
        subresource: ProcessSubresource,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let name = &start.container;
        let Some(container) = pod.containers.iter().find(|own| own.name == *name) else {
            return Err(Status::not_found("the pod has no such container"));
        };
        if container.running().is_none() {
            return Err(Status::failed_precondition(format!(
                "container {name} is not running"
            )));
        }
        let copy = self.copy_of(&pod.uid)?;
        open_process(&self.api.streaming_client, &copy, subresource, start, input).await
    }

    pub async fn port_forward(
        &self,
        pod: &PodStatus,
        port: u16,
        input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        let copy = self.copy_of(&pod.uid)?;
        open_port(&self.api.streaming_client, &copy, port, input).await
    }

    fn copy_of(&self, uid: &str) -> Result<Arc<RawObject>, Status> {
        self.pods
            .copy_of(uid)
            .ok_or_else(|| Status::failed_precondition("the pod is gone from the remote cluster"))
    }

    fn log_tails(&self, uid: &str) -> Option<PodLogTails> {
        self.pods.table().get(uid)?.log_tails.clone()
    }
}
