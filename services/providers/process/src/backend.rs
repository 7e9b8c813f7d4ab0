//! The provider contract's calls, as changes to the state directory.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use farnode_proto::provider::{Capability, GetInfoResponse, Pod, Revision};
use farnode_provider_kit::{Backend, Ledger, Reporter, Status, async_trait};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    check,
    monitor::{self, Monitor},
    state::{self, StateDir},
    supervisor::Settings,
};

const KILL_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Processes {
    pub ledger: Ledger,
    state: Arc<StateDir>,
    node: String,
    settings: Arc<Settings>,
    pods: Mutex<HashMap<String, Arc<Monitor>>>,
}

impl Processes {
    /// Lists every recorded pod in the ledger. A record that cannot be read is an error: leaving the pod out would
    /// tell the cluster that it is lost.
    pub fn recover(
        state: StateDir,
        node: &str,
        settings: Settings,
        ledger: &Ledger,
    ) -> io::Result<Self> {
        let settings = Arc::new(settings);
        let records = state::pod_dirs(state.path())?
            .into_iter()
            .map(|dir| Ok((dir.read_pod()?, dir.read_status()?, dir)));
        let mut pods = HashMap::new();
        for ((pod, revision), recorded, dir) in records.collect::<io::Result<Vec<_>>>()? {
            let reporter = ledger.adopt(&pod, revision, |status| {
                recorded
                    .into_iter()
                    .for_each(|recorded| monitor::merge(recorded, status))
            });
            pods.insert(pod.uid, Monitor::start(dir, reporter, settings.clone()));
        }
        Ok(Self {
            ledger: ledger.clone(),
            state: state.into(),
            node: node.to_owned(),
            settings,
            pods: pods.into(),
        })
    }

    pub fn monitor(&self, uid: &str) -> Result<Arc<Monitor>, Status> {
        self.pods
            .lock()
            .get(uid)
            .cloned()
            .ok_or_else(|| Status::internal("the pod has no monitor"))
    }
}

/// Does file work off the async threads.
async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Status> {
    let result = tokio::task::spawn_blocking(work)
        .await
        .map_err(io::Error::other)
        .flatten();
    result.map_err(|error| {
        Status::unavailable(format!("cannot write to the state directory: {error}"))
    })
}

#[async_trait]
impl Backend for Processes {
    fn info(&self) -> GetInfoResponse {
        use Capability::*;
        let pods = &[
            Pods,
            Durable,
            Environment,
            VolumeFiles,
            Tokens,
            InitContainers,
            Sidecars,
            Probes,
            Hooks,
        ][..];
        let streams = &[Logs, Exec, Attach, PortForward, Stats][..];
        GetInfoResponse {
            name: "process".to_owned(),
            version: farnode_server::VERSION.to_owned(),
            capabilities: [pods, streams]
                .concat()
                .into_iter()
                .map(i32::from)
                .collect(),
            volume_types: vec!["emptyDir".to_owned()],
        }
    }

    async fn start(&self, pod: Pod, revision: &Revision, reporter: Reporter) -> Result<(), Status> {
        check::pod(&pod, &self.node).map_err(Status::invalid_argument)?;
        let (state, uid, revision) = (self.state.clone(), pod.uid.clone(), revision.clone());
        let dir = on_disk(move || state.create(&pod, &revision)).await?;
        self.pods
            .lock()
            .insert(uid, Monitor::start(dir, reporter, self.settings.clone()));
        Ok(())
    }

    async fn update(&self, mut pod: Pod, revision: &Revision) -> Result<(), Status> {
        let (monitor, revision) = (self.monitor(&pod.uid)?, revision.clone());
        let dir = monitor.dir.clone();
        pod.inherit(&on_disk(move || dir.read_pod()).await?.0);
        check::pod(&pod, &self.node).map_err(Status::invalid_argument)?;
        on_disk(move || {
            monitor
                .dir
                .write_pod(&pod, &revision)
                .map(|()| monitor.ring())
        })
        .await
    }

    async fn stop(&self, uid: &str, grace: Duration) -> Result<(), Status> {
        let (monitor, kill_at) = (self.monitor(uid)?, Timestamp::now() + grace);
        on_disk(move || state::optional(monitor.dir.write_stop(kill_at)).map(|_| monitor.ring()))
            .await
    }

    async fn remove(&self, uid: &str) -> Result<(), Status> {
        self.stop(uid, Duration::ZERO).await?;
        let (state, monitor) = (self.state.clone(), self.monitor(uid)?);
        let killed = tokio::time::timeout(KILL_TIMEOUT, monitor.ended()).await;
        killed.map_err(|_| Status::unavailable("the pod's processes have not ended yet"))?;
        on_disk(move || state.delete(&monitor.dir)).await?;
        self.pods.lock().remove(uid);
        Ok(())
    }
}
