//! Wires the parts together for one home cluster, and runs their background work.

use std::sync::Arc;

use farnode_kube::queue::Next;
use farnode_provider_kit::Ledger;

use crate::{
    act::{
        amend::RemotePodAmender,
        change::RemotePodChanger,
        copies::RemoteObjectCopier,
        events::RemoteEventForwarder,
        offers::PoolOfferer,
        review::RemotePodReviewer,
        settle::UncertainPodSettler,
        start::RemotePodStarter,
        stats::RemoteStatsReader,
        streams::RemotePodStreams,
        sweep::{NamespaceSweeper, SweepLocks},
        writer::RemoteObjectWriter,
    },
    flags::ClusterProviderArgs,
    index::{
        foreign_services::ForeignServiceIndex,
        objects::RemoteObjectIndex,
        pods::RemotePodIndex,
        pool::RemotePoolIndex,
        work::{RemoteWorkItem, RemoteWorkQueue},
    },
    remote::{api::RemoteApi, health::RemoteApiHealth},
    translate::{origin::CopyOrigin, pod::PodTranslator},
};

const BACKGROUND_WORKERS: usize = 50;

/// All the parts that need the home cluster's ID, by which they name and find our objects.
pub struct ServedHome {
    pub origin: Arc<CopyOrigin>,
    pub translator: Arc<PodTranslator>,
    api: Arc<RemoteApi>,

    pods: Arc<RemotePodIndex>,
    objects: Arc<RemoteObjectIndex>,
    foreign_services: Arc<ForeignServiceIndex>,
    pool: Arc<RemotePoolIndex>,
    work_queue: Arc<RemoteWorkQueue>,

    pub starter: RemotePodStarter,
    pub changer: RemotePodChanger,
    pub copier: RemoteObjectCopier,
    pub streams: RemotePodStreams,
    pub stats: RemoteStatsReader,
    pub offerer: PoolOfferer,
    pub events: RemoteEventForwarder,
    reviewer: RemotePodReviewer,
    sweeper: NamespaceSweeper,
}

impl ServedHome {
    /// Does no I/O. Nothing is known of the remote until [`Self::run`] has listed it.
    pub fn new(
        cluster_id: String,
        args: &ClusterProviderArgs,
        api: Arc<RemoteApi>,
        ledger: &Ledger,
    ) -> Self {
        let origin = Arc::new(CopyOrigin {
            cluster: cluster_id,
            provider: args.node.clone(),
            namespace_template: args.namespace_template.clone(),
        });
        let settings = Arc::new(args.pool_settings());
        let translator = Arc::new(PodTranslator {
            origin: origin.clone(),
            pool: settings.clone(),
            ignored_labels: args.ignore_labels.clone(),
        });

        let work_queue = Arc::new(RemoteWorkQueue::default());
        let pods = Arc::new(RemotePodIndex::new(
            origin.clone(),
            settings.split_by.clone(),
            ledger.clone(),
            work_queue.clone(),
        ));
        let objects = Arc::new(RemoteObjectIndex::new(
            origin.clone(),
            ledger.clone(),
            work_queue.clone(),
            args.relist_interval,
        ));
        let foreign_services = Arc::new(ForeignServiceIndex::new(origin.clone()));
        let pool = Arc::new(RemotePoolIndex::new(
            origin.clone(),
            settings.clone(),
            args.unschedulable_timeout,
        ));

        let sweep_locks = Arc::new(SweepLocks::default());
        let writer = RemoteObjectWriter {
            api: api.clone(),
            origin: origin.clone(),
            objects: objects.clone(),
        };
        let settler = UncertainPodSettler {
            api: api.clone(),
            pods: pods.clone(),
            work_queue: work_queue.clone(),
        };
        Self {
            starter: RemotePodStarter {
                api: api.clone(),
                pods: pods.clone(),
                foreign_services: foreign_services.clone(),
                pool: pool.clone(),
                work_queue: work_queue.clone(),
                writer: writer.clone(),
                sweep_locks: sweep_locks.clone(),
            },
            changer: RemotePodChanger {
                api: api.clone(),
                translator: translator.clone(),
                pods: pods.clone(),
                pool: pool.clone(),
                work_queue: work_queue.clone(),
                writer: writer.clone(),
                amender: RemotePodAmender {
                    api: api.clone(),
                    writer: writer.clone(),
                },
                settler: settler.clone(),
            },
            copier: RemoteObjectCopier {
                api: api.clone(),
                origin: origin.clone(),
                storage_classes: args.storage_class.iter().cloned().collect(),
                ignored_labels: args.ignore_labels.clone(),
                objects: objects.clone(),
                writer: writer.clone(),
            },
            streams: RemotePodStreams {
                api: api.clone(),
                pods: pods.clone(),
            },
            stats: RemoteStatsReader {
                api: api.clone(),
                origin: origin.clone(),
                ledger: ledger.clone(),
                pods: pods.clone(),
                pool: pool.clone(),
                totals: Default::default(),
                counters: Default::default(),
            },
            offerer: PoolOfferer::new(settings, ledger.clone(), pods.clone(), pool.clone()),
            events: RemoteEventForwarder::new(pods.clone()),
            reviewer: RemotePodReviewer {
                api: api.clone(),
                origin: origin.clone(),
                ledger: ledger.clone(),
                pods: pods.clone(),
                objects: objects.clone(),
                pool: pool.clone(),
                work_queue: work_queue.clone(),
                settler,
            },
            sweeper: NamespaceSweeper {
                origin: origin.clone(),
                pods: pods.clone(),
                objects: objects.clone(),
                writer,
                locks: sweep_locks,
            },
            origin,
            translator,
            api,
            pods,
            objects,
            foreign_services,
            pool,
            work_queue,
        }
    }

    /// Runs until dropped. Our own pods and objects are listed before any other work begins.
    pub async fn run(self: &Arc<Self>, health: &RemoteApiHealth) {
        tracing::info!(cluster = self.origin.cluster, "serving the home cluster");
        let client = &self.api.client;
        let after_lists = async {
            self.pods.wait_until_listed().await;
            self.objects.wait_until_listed().await;
            tokio::join!(
                self.pool.follow(client, health),
                self.offerer.run(),
                self.events.run(client),
                self.work_queue
                    .run("remote", BACKGROUND_WORKERS, |item| self
                        .clone()
                        .perform(item)),
            );
        };
        tokio::join!(
            self.pods.follow(client, health),
            self.objects.follow(client, health),
            self.foreign_services.follow(client),
            after_lists,
        );
    }

    async fn perform(self: Arc<Self>, item: RemoteWorkItem) -> Next {
        let result = match &item {
            RemoteWorkItem::ReviewPod(uid) => self.reviewer.review(uid).await,
            RemoteWorkItem::SweepNamespace(name) => {
                self.sweeper.sweep(name).await.map(|()| Next::Rest)
            }
        };
        result.unwrap_or_else(|error| {
            tracing::debug!(%error, "a request to the remote failed; retrying");
            Next::Retry
        })
    }
}
