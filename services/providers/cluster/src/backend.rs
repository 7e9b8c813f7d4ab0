//! The provider's state, its background work, and its side of the contract.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use farnode_kube::{ApiError, queue::Queue, raw::RawObject};
use farnode_proto::{
    object::{Key, Kind},
    provider::{ApplyObjectRequest, Capability, GetInfoResponse, Pod, Revision},
};
use farnode_provider_kit::{Backend, Ledger, Part, Reporter, Status, async_trait};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    Args, flags, namespaces, nodes,
    origin::{Origin, Place},
    pods::Pods,
    remote::{Remote, Resource},
    store::Store,
    streams::Meter,
};

const WORKERS: usize = 50;

/// The time between fresh lists of our objects.
const RELIST: Duration = Duration::from_secs(60);

/// How long a call waits for the first lists.
const LOADING: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Chore {
    /// By its UID at home.
    Pod(String),
    /// By its remote name.
    Namespace(String),
}

pub struct Provider {
    pub args: Args,
    pub remote: Remote,
    pub ledger: Ledger,
    pub chores: Queue<Chore>,
    pub pods: Mutex<Pods>,
    pub nodes: nodes::Nodes,
    pub namespaces: namespaces::Locks,
    pub meter: Meter,
    /// The key of the copy at each place.
    pub keys: Mutex<HashMap<(Resource, Place), String>>,
    /// Set once the pods' Events have been listed, or have failed to be.
    pub events_listed: watch::Sender<bool>,
    stores: HashMap<Resource, Store>,
    origin: OnceLock<Origin>,
    greeted: Notify,
    last_answer: Mutex<Instant>,
    last_error: Mutex<String>,
}

impl Provider {
    pub fn new(args: Args, remote: Remote, ledger: Ledger) -> Self {
        let resources = Kind::ALL
            .map(Resource::Object)
            .into_iter()
            .chain([Resource::Pod, Resource::ServiceAccount]);
        Self {
            args,
            remote,
            ledger,
            chores: Queue::default(),
            pods: Mutex::default(),
            nodes: Default::default(),
            namespaces: Default::default(),
            meter: Default::default(),
            keys: Mutex::default(),
            events_listed: Default::default(),
            stores: resources
                .map(|resource| (resource, Store::new(resource)))
                .collect(),
            origin: OnceLock::new(),
            greeted: Notify::new(),
            last_answer: Mutex::new(Instant::now()),
            last_error: Mutex::new("no answer yet".to_owned()),
        }
    }

    pub fn origin(&self) -> Result<&Origin, Status> {
        let unknown = "the provider does not know its home cluster yet: connect sync to it, or pass --home-cluster";
        self.origin
            .get()
            .ok_or_else(|| Status::unavailable(unknown))
    }

    pub fn store(&self, resource: Resource) -> &Store {
        &self.stores[&resource]
    }

    /// Takes in the answer to one of our own requests.
    pub fn remember(&self, resource: Resource, object: RawObject) {
        self.store(resource).put(object, &|resource, object, gone| {
            self.changed(resource, object, gone)
        });
    }

    pub fn forget(&self, resource: Resource, object: &RawObject) {
        self.store(resource)
            .remove(object, &|resource, object, gone| {
                self.changed(resource, object, gone)
            });
    }

    fn changed(&self, resource: Resource, object: &RawObject, gone: bool) {
        if resource == Resource::Pod {
            self.pod_changed(object, gone)
        } else {
            self.object_changed(resource, object, gone)
        }
    }

    pub fn note_error(&self, error: String) {
        *self.last_error.lock() = error;
    }

    pub async fn run(self: Arc<Self>) {
        self.args
            .home_cluster
            .iter()
            .for_each(|id| drop(self.greet(id)));
        tokio::join!(self.check_remote(), self.serve_home());
    }

    async fn serve_home(self: &Arc<Self>) {
        self.greeted.notified().await;
        let Ok(origin) = self.origin() else { return };
        tracing::info!(cluster = origin.cluster, "serving the home cluster");
        let follow = self.stores.iter().map(async |(resource, store)| {
            let listener = |resource, object: &RawObject, gone| self.changed(resource, object, gone);
            let failed = |error| self.note_error(error);
            loop {
                let relist = async {
                    let _ = store.listed.subscribe().wait_for(|listed| *listed).await;
                    sleep(RELIST).await;
                };
                tokio::select! {
                    () = store.follow(&self.remote.client, origin.selector(), &listener, &failed) => {}
                    () = relist, if *resource != Resource::Pod => {}
                }
            }
        });
        let after_lists = async {
            for store in self.stores.values() {
                let _ = store.listed.subscribe().wait_for(|listed| *listed).await;
            }
            let chores = self
                .chores
                .run("remote", WORKERS, |chore| self.clone().perform(chore));
            tokio::join!(self.follow_nodes(origin), self.follow_events(), chores)
        };
        tokio::join!(join_all(follow), after_lists);
    }

    async fn check_remote(&self) {
        let period = (self.args.remote_grace / 4).min(Duration::from_secs(2));
        loop {
            match timeout(period * 4, self.remote.probe.apiserver_version()).await {
                Ok(Ok(_)) => *self.last_answer.lock() = Instant::now(),
                Ok(Err(error)) => self.note_error(ApiError::from(error).message),
                Err(_) => self.note_error("no answer".to_owned()),
            }
            sleep(period).await;
        }
    }
}

#[async_trait]
impl Backend for Provider {
    /// Not durable: the remote pod is the only record, and somebody else can delete it.
    fn info(&self) -> GetInfoResponse {
        use Capability::*;
        let pods = [
            Pods,
            OwnEnvironment,
            Tokens,
            InitContainers,
            Sidecars,
            Probes,
            Hooks,
        ];
        let rest = [
            Logs,
            Exec,
            Attach,
            PortForward,
            Stats,
            ConfigMaps,
            Secrets,
            Services,
            Claims,
        ];
        GetInfoResponse {
            name: "cluster".to_owned(),
            version: farnode_server::VERSION.to_owned(),
            capabilities: pods.into_iter().chain(rest).map(i32::from).collect(),
            volume_types: vec!["*".to_owned()],
        }
    }

    fn greet(&self, cluster_id: &str) -> Result<(), Status> {
        if cluster_id.is_empty() {
            return Ok(());
        }
        let cluster = flags::cluster_id(cluster_id).map_err(Status::invalid_argument)?;
        let first = || Origin {
            cluster: self.args.home_cluster.clone().unwrap_or(cluster.clone()),
            provider: self.args.node.clone(),
            namespace_template: self.args.namespace_template.clone(),
        };
        let served = &self.origin.get_or_init(first).cluster;
        self.greeted.notify_one();
        if *served != cluster {
            return Err(Status::failed_precondition(format!(
                "this provider serves the cluster {served}, not {cluster}; run one for each"
            )));
        }
        Ok(())
    }

    async fn ping(&self) -> Result<(), Status> {
        if self.last_answer.lock().elapsed() > self.args.remote_grace {
            return Err(Status::unavailable(format!(
                "the remote cluster is unreachable: {}",
                self.last_error.lock()
            )));
        }
        Ok(())
    }

    async fn loaded(&self, part: Part) -> Result<(), Status> {
        self.origin()?;
        // Both follow the lists of our own objects.
        let mut last = if part == Part::Nodes {
            self.nodes.offered.subscribe()
        } else {
            self.events_listed.subscribe()
        };
        let late = |_| {
            Status::unavailable(format!(
                "the remote cluster has not been listed yet: {}",
                self.last_error.lock()
            ))
        };
        timeout(LOADING, last.wait_for(|done| *done))
            .await
            .map(drop)
            .map_err(late)
    }

    async fn start(&self, pod: Pod, revision: &Revision, reporter: Reporter) -> Result<(), Status> {
        self.start_pod(&pod, revision, reporter).await
    }

    async fn update(&self, pod: Pod, revision: &Revision) -> Result<(), Status> {
        self.update_pod(&pod, revision).await
    }

    async fn settle(&self, uid: &str) -> Result<(), Status> {
        if self.pods.lock().over_quota.remove(uid).is_some() {
            self.nodes.changed.notify_one();
        }
        self.settle_pod(uid).await
    }

    async fn stop(&self, uid: &str, grace: Duration) -> Result<(), Status> {
        self.stop_pod(uid, grace).await
    }

    async fn remove(&self, uid: &str) -> Result<(), Status> {
        self.remove_pod(uid).await
    }

    async fn apply_object(&self, key: Key, object: ApplyObjectRequest) -> Result<(), Status> {
        self.copy(&key, &object).await
    }

    async fn delete_object(&self, key: Key) -> Result<(), Status> {
        self.delete_copy(&key).await
    }
}
