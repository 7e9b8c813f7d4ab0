//! Starts, updates, stops and removes pods, by writing to their directories.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    sync::Arc,
    time::{Duration, Instant},
};

use farnode_core::error::if_present;
use farnode_pod::{
    fields::{FieldDecision, FieldUsage, paths_with},
    manifest::spec_json,
    paths,
};
use farnode_proto::{
    object::Key,
    provider::{
        ApplyObjectRequest, Capability, GetInfoResponse, Pod, PodStatus, Revision,
        UpdateServicesRequest, UpdateServicesResponse,
    },
};
use farnode_provider_kit::{Backend, Ledger, Reporter, Status, async_trait};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::{
    launcher::Launcher,
    monitor::{self, Monitor},
};
use crate::{
    files::replace,
    service_links::ServiceLinkFiles,
    state::{PodDir, StateDir},
};

/// How long a removal waits for the pod's processes to end, before it asks to be called again.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

/// What the runner can do on any runtime.
const CAPABILITIES: &[Capability] = &[
    Capability::Pods,
    Capability::Durable,
    Capability::Environment,
    Capability::VolumeFiles,
    Capability::Tokens,
    Capability::InitContainers,
    Capability::Sidecars,
    Capability::Probes,
    Capability::Hooks,
    Capability::Logs,
    Capability::Exec,
    Capability::Attach,
    Capability::PortForward,
    Capability::Stats,
    Capability::ServiceLinks,
    Capability::EphemeralContainers,
    Capability::Resize,
    Capability::ContainerRestartRules,
    Capability::HeldContainers,
    Capability::FileVariables,
    Capability::SharedProcesses,
    Capability::StopSignals,
    Capability::PodResources,
    Capability::HostNames,
];

/// The back end of a provider each of whose pods has a supervisor.
pub struct SupervisedPods {
    pub(super) ledger: Ledger,
    state: Arc<StateDir>,
    nodes: Vec<String>,
    pub(super) launcher: Arc<dyn Launcher>,
    /// By the pod's UID.
    monitors: Mutex<HashMap<String, Arc<Monitor>>>,
    /// Held while the cluster on record is compared and replaced.
    greeting: Mutex<()>,
    service_links: Arc<Mutex<ServiceLinkFiles>>,
}

/// What a pod's directory held when the provider started.
struct RecoveredPod {
    dir: PodDir,
    pod: Pod,
    revision: Revision,
    recorded: Option<PodStatus>,
}

impl SupervisedPods {
    /// Lists every recorded pod in the ledger, and starts the supervisors that are missing. A
    /// record that cannot be read is an error: leaving the pod out would tell the cluster that it
    /// is lost.
    pub fn recover(
        state: StateDir,
        nodes: Vec<String>,
        launcher: Arc<dyn Launcher>,
        ledger: &Ledger,
    ) -> io::Result<Self> {
        for path in state.unfinished()? {
            // A child of the last provider may still be writing there.
            if let Err(error) = launcher.remove_tree(&path) {
                tracing::warn!(path = %path.display(), %error, "cannot delete unfinished files");
            }
        }

        // Every record is read before any supervisor starts, so that an error starts none.
        let mut records = Vec::new();
        for dir in state.pods()? {
            let (pod, revision) = dir.read_pod()?;
            let recorded = launcher.recorded_status(&dir)?;
            records.push(RecoveredPod {
                dir,
                pod,
                revision,
                recorded,
            });
        }

        let mut monitors = HashMap::new();
        for RecoveredPod {
            dir,
            pod,
            revision,
            recorded,
        } in records
        {
            let reporter = ledger.adopt(&pod, revision, |status| {
                if let Some(recorded) = recorded {
                    monitor::merge(recorded, status);
                }
            });
            monitors.insert(pod.uid, start_monitor(dir, reporter, launcher.clone()));
        }
        let service_links = ServiceLinkFiles::new(state.path(), launcher.supervisor_user());
        Ok(Self {
            service_links: Arc::new(service_links.into()),
            ledger: ledger.clone(),
            state: state.into(),
            nodes,
            launcher,
            monitors: monitors.into(),
            greeting: Mutex::default(),
        })
    }

    pub(super) fn monitor(&self, uid: &str) -> Result<Arc<Monitor>, Status> {
        let found = self.monitors.lock().get(uid).cloned();
        found.ok_or_else(|| Status::internal("the pod has no monitor"))
    }

    fn check(&self, pod: &Pod) -> Result<(), Status> {
        if !self.nodes.contains(&pod.node_name) {
            return Err(Status::invalid_argument(format!(
                "this provider has no such node, only {}",
                self.nodes.join(", ")
            )));
        }
        paths::check(pod).map_err(Status::invalid_argument)?;
        let mut resolved = pod.all_containers().filter(|spec| !spec.unresolved);
        resolved
            .try_for_each(|spec| self.launcher.check_resolved(spec))
            .and_then(|()| self.launcher.check(pod))
            .map_err(Status::invalid_argument)
    }

    /// A container that was held, and turns out to be unusable, goes on waiting and says why. To
    /// refuse the revision would keep its tokens and files from the containers that run.
    fn keep_holding_unusable(&self, pod: &mut Pod, earlier: &Pod) {
        for held in earlier.all_containers().filter(|spec| spec.unresolved) {
            let Some(spec) = pod.all_containers().find(|spec| spec.name == held.name) else {
                continue;
            };
            if spec.unresolved {
                continue;
            }
            let verdict = paths::check_one(pod, spec).and(self.launcher.check_resolved(spec));
            let Err(why) = verdict else {
                continue;
            };
            let specs = pod.init_containers.iter_mut().chain(&mut pod.containers);
            for spec in specs.filter(|spec| spec.name == held.name) {
                spec.clone_from(held);
                spec.unresolved_message.clone_from(&why);
            }
        }
    }
}

fn start_monitor(dir: PodDir, reporter: Reporter, launcher: Arc<dyn Launcher>) -> Arc<Monitor> {
    let monitor = Arc::new(Monitor::new(dir));
    let kept = monitor.clone();
    tokio::spawn(async move {
        launcher.keep(&kept, &reporter).await;
        kept.mark_ended();
    });
    monitor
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
impl Backend for SupervisedPods {
    fn info(&self) -> GetInfoResponse {
        let capabilities = CAPABILITIES
            .iter()
            .chain(self.launcher.further_capabilities())
            .filter(|capability| !self.launcher.missing_capabilities().contains(capability));
        let volume_types = ["emptyDir"]
            .iter()
            .chain(self.launcher.further_volume_types());
        GetInfoResponse {
            name: self.launcher.name().to_owned(),
            version: farnode_server::VERSION.to_owned(),
            capabilities: capabilities
                .map(|capability| i32::from(*capability))
                .collect(),
            volume_types: volume_types.map(ToString::to_string).collect(),
            ignored_fields: paths_with(self.launcher.field_decisions(), FieldDecision::Ignored),
            refused_fields: paths_with(self.launcher.field_decisions(), FieldDecision::Refused),
        }
    }

    async fn ping(&self) -> Result<(), Status> {
        self.launcher.ping().await
    }

    fn greet(&self, cluster_id: &str) -> Result<(), Status> {
        if cluster_id.is_empty() {
            return Ok(());
        }
        let _one_at_a_time = self.greeting.lock();
        let file = self.state.cluster_file();
        let served = if_present(fs::read_to_string(&file))?.unwrap_or_default();
        if served == cluster_id {
            return Ok(());
        }

        let way_out = format!("delete {} to give its pods up", file.display());
        self.ledger.check_cluster(&served, cluster_id, &way_out)?;
        // On a full disk, refusing the cluster would keep it from deleting the pods that fill it.
        if let Err(error) = replace(&file, cluster_id.as_bytes()) {
            tracing::warn!(%error, "cannot record which cluster this provider serves");
        }
        Ok(())
    }

    async fn set_service_links(
        &self,
        namespace: String,
        variables: BTreeMap<String, String>,
    ) -> Result<(), Status> {
        let files = self.service_links.clone();
        let ledger = self.ledger.clone();
        on_disk(move || {
            let mut files = files.lock();
            files.set(namespace, variables, Instant::now())?;
            files.sweep(|| ledger.namespaces_with_pods(), Instant::now())
        })
        .await
    }

    async fn update_services(
        &self,
        update: UpdateServicesRequest,
    ) -> Result<UpdateServicesResponse, Status> {
        self.launcher.update_services(update).await
    }

    async fn apply_object(&self, key: Key, object: ApplyObjectRequest) -> Result<(), Status> {
        let launcher = self.launcher.clone();
        on_disk(move || Ok(launcher.apply_object(&key, &object))).await?
    }

    async fn delete_object(&self, key: Key) -> Result<(), Status> {
        let launcher = self.launcher.clone();
        on_disk(move || Ok(launcher.delete_object(&key))).await?
    }

    async fn start(&self, pod: Pod, revision: &Revision, reporter: Reporter) -> Result<(), Status> {
        FieldUsage::of_pod(&spec_json(&pod))
            .admit_to(self.launcher.field_decisions())
            .map_err(Status::invalid_argument)?;
        self.check(&pod)?;
        self.launcher
            .admit(&pod)
            .map_err(Status::invalid_argument)?;

        let uid = pod.uid.clone();
        let state = self.state.clone();
        let revision = revision.clone();
        let owner = self.launcher.supervisor_user();
        let dir = on_disk(move || state.create(&pod, &revision, owner)).await?;

        let monitor = start_monitor(dir, reporter, self.launcher.clone());
        self.monitors.lock().insert(uid, monitor);
        Ok(())
    }

    async fn update(&self, mut pod: Pod, revision: &Revision) -> Result<(), Status> {
        let monitor = self.monitor(&pod.uid)?;
        let dir = monitor.dir.clone();
        let (earlier, _) = on_disk(move || dir.read_pod()).await?;
        pod.inherit(&earlier);
        self.keep_holding_unusable(&mut pod, &earlier);
        self.check(&pod)?;

        let dir = monitor.dir.clone();
        let revision = revision.clone();
        on_disk(move || dir.write_pod(&pod, &revision)).await?;
        monitor.notify();
        Ok(())
    }

    async fn stop(&self, uid: &str, grace: Duration) -> Result<(), Status> {
        let monitor = self.monitor(uid)?;
        let dir = monitor.dir.clone();
        let mut kill_at = Timestamp::now() + grace;
        if !grace.is_zero() {
            kill_at += self.launcher.order_delay();
        }
        on_disk(move || if_present(dir.write_stop(kill_at))).await?;
        monitor.notify();
        Ok(())
    }

    async fn remove(&self, uid: &str) -> Result<(), Status> {
        self.stop(uid, Duration::ZERO).await?;
        let monitor = self.monitor(uid)?;
        let killed = tokio::time::timeout(KILL_TIMEOUT, monitor.ended()).await;
        killed.map_err(|_| Status::unavailable("the pod's processes have not ended yet"))?;

        let state = self.state.clone();
        let launcher = self.launcher.clone();
        on_disk(move || launcher.remove_tree(&state.retire(&monitor.dir)?)).await?;
        self.monitors.lock().remove(uid);
        Ok(())
    }
}
