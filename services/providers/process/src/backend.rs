//! The provider contract's calls, as changes to the state directory.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use farnode_kube::names::is_label_value;
use farnode_proto::provider::{Capability, Container, GetInfoResponse, Pod, Revision};
use farnode_provider_kit::{Backend, Ledger, Reporter, Status, async_trait};
use farnode_server::text::one_line;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    monitor::{self, Launcher, Monitor},
    state::{self, StateDir},
    supervisor::Settings,
};

const KILL_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Processes {
    state: Arc<StateDir>,
    node: String,
    launcher: Arc<Launcher>,
    pods: Mutex<HashMap<String, Arc<Monitor>>>,
}

impl Processes {
    /// Lists every recorded pod in the ledger. A record that cannot be read is an error: leaving the pod out would
    /// tell the cluster that it is lost.
    pub fn recover(state: StateDir, node: &str, settings: Settings, ledger: &Ledger) -> io::Result<Self> {
        let launcher = Arc::new(Launcher { program: std::env::current_exe()?, settings });
        let records =
            state::pod_dirs(state.path())?.into_iter().map(|dir| Ok((dir.read_pod()?, dir.read_status()?, dir)));
        let mut pods = HashMap::new();
        for ((pod, revision), recorded, dir) in records.collect::<io::Result<Vec<_>>>()? {
            let reporter = ledger.adopt(&pod, revision, |status| {
                recorded.into_iter().for_each(|recorded| monitor::merge(recorded, status))
            });
            pods.insert(pod.uid, Monitor::start(dir, reporter, launcher.clone()));
        }
        Ok(Self { state: state.into(), node: node.to_owned(), launcher, pods: pods.into() })
    }

    fn check(&self, pod: &Pod) -> Result<(), String> {
        if pod.node_name != self.node {
            return Err(format!("this provider's only node is {}", self.node));
        }
        // These become file names.
        let names = std::iter::once(&pod.uid).chain(pod.containers.iter().map(|container| &container.name));
        if let Some(bad) = names.into_iter().find(|name| name.is_empty() || !is_label_value(name)) {
            return Err(format!("{:?} is not a valid UID or container name", one_line(bad)));
        }
        // Arguments alone are run as they would be in an image with no entry point.
        let runnable = |container: &&Container| {
            !container.command.is_empty() || container.args.first().is_some_and(|first| !first.starts_with('-'))
        };
        match pod.containers.iter().find(|container| !runnable(container)) {
            Some(Container { name, .. }) => Err(format!(
                "container {name} has no command: the process provider ignores images, so set `command` to a program on its machine"
            )),
            None => Ok(()),
        }
    }

    fn monitor(&self, uid: &str) -> Result<Arc<Monitor>, Status> {
        self.pods.lock().get(uid).cloned().ok_or_else(|| Status::internal("the pod has no monitor"))
    }
}

/// Does file work off the async threads.
async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T, Status> {
    let result = tokio::task::spawn_blocking(work).await.map_err(io::Error::other).flatten();
    result.map_err(|error| Status::unavailable(format!("cannot write to the state directory: {error}")))
}

#[async_trait]
impl Backend for Processes {
    fn info(&self) -> GetInfoResponse {
        let capabilities = [Capability::Pods, Capability::Durable, Capability::Environment].map(i32::from).into();
        GetInfoResponse { name: "process".to_owned(), version: farnode_server::VERSION.to_owned(), capabilities }
    }

    async fn start(&self, pod: Pod, revision: &Revision, reporter: Reporter) -> Result<(), Status> {
        self.check(&pod).map_err(Status::invalid_argument)?;
        let (state, uid, revision) = (self.state.clone(), pod.uid.clone(), revision.clone());
        let dir = on_disk(move || state.create(&pod, &revision)).await?;
        self.pods.lock().insert(uid, Monitor::start(dir, reporter, self.launcher.clone()));
        Ok(())
    }

    async fn update(&self, pod: Pod, revision: &Revision) -> Result<(), Status> {
        self.check(&pod).map_err(Status::invalid_argument)?;
        let (monitor, revision) = (self.monitor(&pod.uid)?, revision.clone());
        on_disk(move || monitor.dir.write_pod(&pod, &revision).map(|()| monitor.ring())).await
    }

    async fn stop(&self, uid: &str, grace: Duration) -> Result<(), Status> {
        let (monitor, kill_at) = (self.monitor(uid)?, Timestamp::now() + grace);
        on_disk(move || state::optional(monitor.dir.write_stop(kill_at)).map(|_| monitor.ring())).await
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
