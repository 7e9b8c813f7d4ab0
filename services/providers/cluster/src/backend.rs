//! The provider's side of the contract. It learns which home cluster it serves, and passes each
//! call to the part that carries it out.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use farnode_pod::fields::{FieldDecision, ShippedProvider, paths_with};
use farnode_proto::{
    object::Key,
    provider::{
        ApplyObjectRequest, Capability, GetInfoResponse, LogsRequest, Pod, ProbeCount,
        ProcessStart, Revision, StatsResponse, process_input::Kind as Input,
        process_output::Kind as Output,
    },
};
use farnode_provider_kit::{
    Backend, Ledger, Part, Reporter, Status, async_trait,
    streams::{Incoming, Outgoing, Streams},
};
use tokio::{sync::Notify, time::timeout};

use crate::{
    act::probe_counts,
    flags::{self, ClusterProviderArgs},
    home::ServedHome,
    remote::{api::RemoteApi, health::RemoteApiHealth, subresource::ProcessSubresource},
    translate::gate,
};

/// How long a call waits for the first lists of the remote.
const LOAD_WAIT: Duration = Duration::from_secs(5);

/// `Durable` is not among them: a remote pod is its own only record, and others can delete it.
/// Start gates make up for that.
const CAPABILITIES: [Capability; 27] = [
    Capability::Pods,
    Capability::OwnEnvironment,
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
    Capability::ConfigMaps,
    Capability::Secrets,
    Capability::Services,
    Capability::Claims,
    Capability::StartGates,
    Capability::EphemeralContainers,
    Capability::Resize,
    Capability::ContainerRestartRules,
    Capability::HeldContainers,
    Capability::SharedProcesses,
    Capability::StopSignals,
    Capability::PodResources,
    Capability::HostNames,
    Capability::NetworkPolicies,
    Capability::DisruptionBudgets,
];

pub struct ClusterBackend {
    args: ClusterProviderArgs,
    api: Arc<RemoteApi>,
    health: RemoteApiHealth,
    ledger: Ledger,
    /// This is set once, from `--home-cluster` or else from the first caller.
    home: OnceLock<Arc<ServedHome>>,
    home_is_set: Notify,
}

impl ClusterBackend {
    pub fn new(
        args: ClusterProviderArgs,
        api: RemoteApi,
        health: RemoteApiHealth,
        ledger: Ledger,
    ) -> Self {
        Self {
            args,
            api: Arc::new(api),
            health,
            ledger,
            home: OnceLock::new(),
            home_is_set: Notify::new(),
        }
    }

    /// Does the provider's background work until dropped.
    pub async fn run(&self) {
        if let Some(cluster_id) = &self.args.home_cluster {
            self.choose_home(cluster_id);
        }
        let serve_home = async {
            self.home_is_set.notified().await;
            if let Some(home) = self.home.get() {
                home.run(&self.health).await;
            }
        };
        tokio::join!(self.health.probe(), serve_home);
    }

    /// Returns the home that is served. It is the candidate only if there is no other.
    fn choose_home(&self, candidate_id: &str) -> &ServedHome {
        let home = self.home.get_or_init(|| {
            let id = self.args.home_cluster.as_deref().unwrap_or(candidate_id);
            Arc::new(ServedHome::new(
                id.to_owned(),
                &self.args,
                self.api.clone(),
                &self.ledger,
            ))
        });
        self.home_is_set.notify_one();
        home
    }

    fn home(&self) -> Result<&ServedHome, Status> {
        match self.home.get() {
            Some(home) => Ok(home),
            None => Err(Status::unavailable(
                "the provider does not know its home cluster yet: connect sync to it, \
                 or pass --home-cluster",
            )),
        }
    }

    async fn process(
        &self,
        subresource: ProcessSubresource,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let pod = self.ledger.held(&start.uid)?.status();
        self.home()?
            .streams
            .process(&pod, subresource, start, input)
            .await
    }
}

#[async_trait]
impl Backend for ClusterBackend {
    fn info(&self) -> GetInfoResponse {
        GetInfoResponse {
            name: "cluster".to_owned(),
            version: farnode_server::VERSION.to_owned(),
            capabilities: CAPABILITIES.map(i32::from).to_vec(),
            volume_types: vec!["*".to_owned()],
            ignored_fields: paths_with(ShippedProvider::Cluster, FieldDecision::Ignored),
            refused_fields: paths_with(ShippedProvider::Cluster, FieldDecision::Refused),
        }
    }

    fn greet(&self, cluster_id: &str) -> Result<(), Status> {
        if cluster_id.is_empty() {
            return Ok(());
        }
        let caller = flags::cluster_id(cluster_id).map_err(Status::invalid_argument)?;
        let served = &self.choose_home(&caller).origin.cluster;
        if *served != caller {
            return Err(Status::failed_precondition(format!(
                "this provider serves the cluster {served}, not {caller}; run one for each"
            )));
        }
        Ok(())
    }

    async fn ping(&self) -> Result<(), Status> {
        self.health.check()
    }

    async fn loaded(&self, part: Part) -> Result<(), Status> {
        let home = self.home()?;
        // Offers and Events both begin only after our pods and objects have been listed.
        let loading = async {
            match part {
                Part::Nodes => home.offerer.wait_until_offered().await,
                Part::Pods | Part::Objects => home.events.wait_for_first_list().await,
            }
        };
        timeout(LOAD_WAIT, loading).await.map_err(|_| {
            self.health
                .unavailable("the remote cluster has not been listed yet")
        })
    }

    async fn start(&self, pod: Pod, revision: &Revision, reporter: Reporter) -> Result<(), Status> {
        let home = self.home()?;
        let group = home.offerer.group_of(&pod.node_name)?;
        let copy = home
            .translator
            .translate(&pod, revision, group.as_deref())?;
        home.starter.start(&pod, copy, group, reporter).await
    }

    async fn start_gated(
        &self,
        pod: Pod,
        revision: &Revision,
        reporter: Reporter,
    ) -> Result<(), Status> {
        let home = self.home()?;
        let group = home.offerer.group_of(&pod.node_name)?;
        let mut copy = home
            .translator
            .translate(&pod, revision, group.as_deref())?;
        gate::add(&mut copy.manifest);
        home.starter.start(&pod, copy, group, reporter).await
    }

    async fn update(&self, pod: Pod, revision: &Revision) -> Result<(), Status> {
        self.home()?.changer.update(&pod, revision).await
    }

    async fn settle(&self, uid: &str) -> Result<(), Status> {
        self.home()?.changer.settle(uid).await
    }

    async fn stop(&self, uid: &str, grace: Duration) -> Result<(), Status> {
        self.home()?.changer.stop(uid, grace).await
    }

    async fn remove(&self, uid: &str) -> Result<(), Status> {
        self.home()?.changer.remove(uid).await
    }

    async fn apply_object(&self, key: Key, object: ApplyObjectRequest) -> Result<(), Status> {
        self.home()?.copier.apply(&key, &object).await
    }

    async fn delete_object(&self, key: Key) -> Result<(), Status> {
        self.home()?.copier.delete(&key).await
    }
}

#[async_trait]
impl Streams for ClusterBackend {
    async fn logs(&self, request: LogsRequest) -> Result<Outgoing<Vec<u8>>, Status> {
        let pod = self.ledger.held(&request.uid)?.status();
        let home = self.home()?;
        if let Some(why) = home.changer.why_refused(&request.uid, &request.container) {
            return Err(Status::failed_precondition(format!(
                "it never started: {why}"
            )));
        }
        home.streams.logs(&pod, request).await
    }

    async fn exec(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        self.process(ProcessSubresource::Exec, start, input).await
    }

    async fn attach(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        self.process(ProcessSubresource::Attach, start, input).await
    }

    async fn port_forward(
        &self,
        uid: String,
        port: u16,
        input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        let pod = self.ledger.held(&uid)?.status();
        self.home()?.streams.port_forward(&pod, port, input).await
    }

    async fn stats(&self, node: &str) -> Result<StatsResponse, Status> {
        self.home()?.stats.read(node).await
    }

    async fn probe_counts(&self, node: &str) -> Result<Vec<ProbeCount>, Status> {
        probe_counts::read(&self.home()?.stats, node).await
    }
}
