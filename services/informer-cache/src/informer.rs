//! Runs one kind's list and watch while somebody wants it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, LazyLock, OnceLock},
    time::Duration,
};

use farnode_kube::{
    ApiError,
    raw::RawObject,
    watch::{self, Event, Outage, Target},
};
use farnode_server::{metrics, trace};
use kube::Client;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    kinds::Kind,
    store::{Arrival, Shard, Store},
};

/// New node names within this time share one relist. So do those within the time that the last one took, so that a
/// stream of new nodes leaves at least half of the time to the watch.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// A list that took longer has most likely been waiting for the API server.
const LONGEST_REST: Duration = Duration::from_secs(10);

static OBJECTS: LazyLock<metrics::Gauges> =
    LazyLock::new(|| metrics::gauges("cache_objects", "Objects in the cache"));
static STALE: LazyLock<metrics::Gauges> = LazyLock::new(|| {
    metrics::gauges(
        "cache_stale",
        "Whether the watch of the API server is failing",
    )
});

pub struct Informer {
    pub kind: &'static Kind,
    state: Mutex<State>,
    /// Signals new demand, and the end of a list.
    changed: Notify,
    gauges: OnceLock<(metrics::Gauge, metrics::Gauge)>,
}

#[derive(Default)]
struct State {
    store: Store,
    demand: HashMap<Shard, Demand>,
    /// Why the API server cannot be followed just now.
    failure: Option<ApiError>,
}

struct Demand {
    readers: usize,
    last_left: Instant,
}

/// Keeps shards loaded while it lives.
pub struct Interest {
    pub informer: Arc<Informer>,
    shards: BTreeSet<Shard>,
}

impl Informer {
    pub fn new(kind: &'static Kind) -> Self {
        Self {
            kind,
            state: Mutex::default(),
            changed: Notify::new(),
            gauges: OnceLock::new(),
        }
    }

    pub fn want(self: &Arc<Self>, shards: BTreeSet<Shard>) -> Interest {
        let mut state = self.state.lock();
        for shard in &shards {
            state
                .demand
                .entry(shard.clone())
                .or_insert(Demand {
                    readers: 0,
                    last_left: Instant::now(),
                })
                .readers += 1;
        }
        self.changed.notify_waiters();
        Interest {
            informer: self.clone(),
            shards,
        }
    }

    pub fn read<R>(&self, read: impl FnOnce(&Store) -> R) -> R {
        read(&self.state.lock().store)
    }

    pub fn failure(&self) -> Option<ApiError> {
        self.state.lock().failure.clone()
    }

    pub async fn run(&self, client: &Client, linger: Duration) {
        let fields = self.kind.is_by_node().then(|| "spec.nodeName!=".to_owned());
        let target = Target {
            path: self.kind.path(),
            labels: None,
            fields,
        };
        let mut outage = Outage::default();
        loop {
            self.until(|state| !state.demand.is_empty()).await;
            tracing::debug!(kind = self.kind.name, "listing");
            let follow = watch::follow_json(client, &target, |event| {
                outage.note(&target, &event);
                self.handle(event);
            });
            // Never during a list: a stream of new names would keep any from ending.
            let new_shards = async {
                let began = Instant::now();
                self.until(|state| !state.store.is_listing()).await;
                let rested = Instant::now() + began.elapsed().min(LONGEST_REST);
                let unloaded = |state: &State| {
                    state
                        .demand
                        .keys()
                        .any(|shard| !state.store.is_loaded(shard))
                };
                self.until(|state| unloaded(state) && !state.store.is_listing())
                    .await;
                sleep_until(rested.max(Instant::now() + DEBOUNCE)).await;
            };
            tokio::select! {
                // The list must have begun before `new_shards` looks.
                biased;
                () = follow => {}
                () = new_shards => {}
                () = self.expire(linger) => {}
            }
            self.measure();
        }
    }

    fn handle(&self, event: Event<&str>) {
        let parse = |json| {
            let mut object = RawObject::parse(json, self.kind.api_version, self.kind.name)
                .inspect_err(|_| {
                    tracing::error!(
                        kind = self.kind.name,
                        "the API server sent an unreadable object"
                    )
                })
                .ok()?;
            if !self.kind.is_by_node() {
                object.node_name.clear();
            }
            Some(object)
        };
        match event {
            Event::Applied(json) => parse(json)
                .into_iter()
                .for_each(|object| self.apply(object)),
            Event::Deleted(json) => parse(json)
                .into_iter()
                .for_each(|object| self.state.lock().store.delete(object)),
            Event::Listing => {
                let State { store, demand, .. } = &mut *self.state.lock();
                store.begin_list(demand.keys().cloned());
            }
            Event::Listed => {
                let mut state = self.state.lock();
                state.store.end_list();
                state.failure = None;
                self.changed.notify_waiters();
            }
            Event::Watching => self.state.lock().failure = None,
            Event::Failed(error) => self.state.lock().failure = Some(error),
        }
        self.measure();
    }

    fn apply(&self, object: RawObject) {
        let store = &mut self.state.lock().store;
        let mut arrival = Arrival {
            at: Some(std::time::Instant::now()),
            ..Default::default()
        };
        if self.kind.is_by_node() && store.keeps(&object.node_name) && !store.is_listing() {
            let RawObject {
                namespace,
                name,
                node_name,
                resource_version,
                ..
            } = &object;
            let span = tracing::info_span!(target: trace::TARGET, "cache", node = node_name, pod = %format_args!("{namespace}/{name}"), resource_version);
            arrival.traceparent = trace::header(&trace::in_pod(span, &object.uid, "")).into();
        }
        store.apply(object, arrival);
    }

    fn measure(&self) {
        let (state, kind) = (self.state.lock(), [("kind", self.kind.name)]);
        let (objects, stale) = self
            .gauges
            .get_or_init(|| (OBJECTS.with(&kind), STALE.with(&kind)));
        objects.set(state.store.feed.count() as i64);
        stale.set((state.failure.is_some() && !state.demand.is_empty()).into());
    }

    /// Releases shards that have had no reader for `linger`, and returns once none is left.
    async fn expire(&self, linger: Duration) {
        loop {
            sleep(linger / 4).await;
            let mut state = self.state.lock();
            let idle = state.demand.extract_if(|_, demand| {
                demand.readers == 0 && demand.last_left.elapsed() >= linger
            });
            let idle: BTreeSet<Shard> = idle.map(|(shard, _)| shard).collect();
            if !idle.is_empty() {
                state.store.release(&idle);
            }
            if state.demand.is_empty() {
                return;
            }
        }
    }

    async fn until(&self, condition: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(&self.state.lock()) {
                return;
            }
            changed.await;
        }
    }
}

impl Interest {
    pub async fn loaded(&self) {
        self.informer
            .until(|state| self.shards.iter().all(|shard| state.store.is_loaded(shard)))
            .await;
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        let mut state = self.informer.state.lock();
        for shard in &self.shards {
            if let Some(demand) = state.demand.get_mut(shard) {
                *demand = Demand {
                    readers: demand.readers - 1,
                    last_left: Instant::now(),
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_of_new_nodes_leaves_half_of_the_time_to_the_watch() {
        let (asked, mut lists) = tokio::sync::mpsc::unbounded_channel();
        let begun = Instant::now();
        let server = tower::service_fn(move |request: http::Request<_>| {
            let is_list = !request.uri().query().unwrap().contains("watch=true");
            is_list.then(|| asked.send(begun.elapsed().as_secs()));
            async move {
                sleep(Duration::from_secs(if is_list { 2 } else { 3600 })).await;
                let list = br#"{"metadata": {"resourceVersion": "7"}}"#.to_vec();
                Ok::<_, Infallible>(http::Response::new(kube::client::Body::from(list)))
            }
        });
        let (client, informer) = (
            Client::new(server, "default"),
            Arc::new(Informer::new(&crate::kinds::ALL[0])),
        );
        let add_nodes = async {
            for node in 0..100 {
                informer.want([node.to_string()].into());
                sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! {
            () = informer.run(&client, Duration::from_secs(60)) => {}
            () = add_nodes => {}
        }
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| lists.try_recv().ok())),
            [0, 4, 8]
        );
    }
}
