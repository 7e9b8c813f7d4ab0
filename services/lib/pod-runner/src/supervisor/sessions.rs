//! Exec, attach, port-forward and stats, for the containers that run.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_core::text::one_line;
use farnode_proto::provider::{
    ContainerStats, ProbeCount, ProcessStart, StatsResponse, process_input::Kind as Input,
    process_output::Kind as Output,
};
use farnode_provider_kit::{
    Status, async_trait,
    streams::{self, Incoming, Outgoing},
};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{actions, attach::AttachableRun, exec, probe_counts::ProbeCounter};
use crate::{port_forward, runtime::Runtime, stdio::Wiring, tasks::with_background_task};

/// How many chunks of output wait for one reader.
const QUEUED_CHUNKS: usize = 16;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The containers that run, by name.
pub struct Sessions {
    runtime: Arc<dyn Runtime>,
    running: Mutex<HashMap<String, Arc<AttachableRun>>>,
    pub probes: ProbeCounter,
}

impl Sessions {
    pub fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self {
            runtime,
            running: Mutex::default(),
            probes: ProbeCounter::default(),
        }
    }

    pub fn add(&self, name: &str, running: Arc<AttachableRun>) {
        self.running.lock().insert(name.to_owned(), running);
    }

    pub fn remove(&self, name: &str) {
        self.running.lock().remove(name);
    }

    fn get(&self, name: &str) -> Result<Arc<AttachableRun>, Status> {
        let found = self.running.lock().get(name).cloned();
        found.ok_or_else(|| {
            Status::failed_precondition(format!("container {:?} is not running", one_line(name)))
        })
    }
}

#[async_trait]
impl streams::Streams for Sessions {
    async fn exec(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let wiring = Wiring {
            stdin: start.stdin,
            terminal: start.tty,
        };
        let running = self.get(&start.container)?;
        let spawned = running.sandbox.exec(start.command, wiring).await;
        let process = spawned.map_err(|error| Status::failed_precondition(error.to_string()))?;

        let (queue, output) = mpsc::channel(QUEUED_CHUNKS);
        let session = exec::session(process, wiring, input, queue);
        Ok(with_background_task(ReceiverStream::new(output), session))
    }

    async fn attach(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let running = self.get(&start.container)?;
        let (queue, output) = mpsc::channel(QUEUED_CHUNKS);
        running.attach(queue);
        // This task is not tied to the output. If the user vanishes, the input ends too, and
        // `stdinOnce` has to see that.
        tokio::spawn(async move { running.feed(&start, input).await });
        Ok(ReceiverStream::new(output).boxed())
    }

    async fn port_forward(
        &self,
        _uid: String,
        port: u16,
        input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        let mut hosts = Vec::from(port_forward::LOOPBACK.map(|ip| ip.to_string()));
        hosts.push(self.runtime.probe_host());
        let connection = actions::dial(&self.runtime, hosts, port, CONNECT_TIMEOUT).await;
        port_forward::relay(port, connection, input)
    }

    async fn probe_counts(&self, _node: &str) -> Result<Vec<ProbeCount>, Status> {
        Ok(self.probes.all())
    }

    /// Only the containers' names and usage are filled in.
    async fn stats(&self, _node: &str) -> Result<StatsResponse, Status> {
        let running = self.running.lock();
        let containers = running.iter().map(|(name, running)| ContainerStats {
            name: name.clone(),
            usage: running.sandbox.usage(),
            ..Default::default()
        });
        Ok(StatsResponse {
            node: None,
            containers: containers.collect(),
            ..Default::default()
        })
    }
}
