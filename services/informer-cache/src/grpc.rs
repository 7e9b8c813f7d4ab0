//! The InformerCache service.

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock},
    time::Duration,
};

use farnode_kube::{raw::RawObject, selector};
use farnode_proto::cache::{informer_cache_server::InformerCache, watch_response::Event, *};
use farnode_server::{
    feed::{self, Batch, Subscription},
    metrics,
    text::one_line,
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use kube::core::SelectorExt;
use tokio::time::{MissedTickBehavior, timeout};
use tonic::{Request, Response, Status};

use crate::{
    batching::Batching,
    informer::{Informer, Interest},
    store::{Entry, Shard},
};

/// How long a call waits for its kind to load.
const LOAD_WAIT: Duration = Duration::from_secs(2);
const HEARTBEAT: Duration = Duration::from_secs(5);

static LAG: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings(
        "cache_lag_seconds",
        "The time from a change's arrival until a reader is sent it",
    )
});

pub struct Service {
    informers: Vec<Arc<Informer>>,
}

type Reply<T> = Result<Response<T>, Status>;

impl Service {
    pub fn new(informers: Vec<Arc<Informer>>) -> Self {
        Self { informers }
    }

    fn informer(&self, kind: &str) -> Result<&Arc<Informer>, Status> {
        let kind = kind.trim();
        if ["secret", "secrets"]
            .iter()
            .any(|secret| kind.eq_ignore_ascii_case(secret))
        {
            return Err(Status::permission_denied(
                "the cache never holds Secrets; ask the API server",
            ));
        }
        self.informers
            .iter()
            .find(|informer| informer.kind.is_called(kind))
            .ok_or_else(|| {
                let known: Vec<_> = self
                    .informers
                    .iter()
                    .map(|informer| informer.kind.name)
                    .collect();
                Status::invalid_argument(format!(
                    "unknown kind {:?}; use one of {}",
                    one_line(kind),
                    known.join(", ")
                ))
            })
    }

    async fn subscribe(
        &self,
        wanted: Option<Selector>,
    ) -> Result<(Interest, Subscription<Entry>), Status> {
        let wanted = wanted.ok_or_else(|| Status::invalid_argument("selector is required"))?;
        let informer = self.informer(&wanted.kind)?;
        let labels = selector::parse(&wanted.label_selector)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let namespace = if informer.kind.namespaced {
            wanted.namespace.trim().to_owned()
        } else {
            String::new()
        };
        let shards = shards(informer, &wanted.node_names)?;
        let interest = load(informer, shards.clone()).await?;
        let filter = move |Entry(object, _): &Entry| {
            shards.contains(&object.node_name)
                && (namespace.is_empty() || object.namespace == namespace)
                && labels.matches(&object.labels)
        };
        Ok((
            interest,
            informer.read(|store| store.feed.subscribe(filter)),
        ))
    }
}

fn shards(informer: &Informer, node_names: &[String]) -> Result<BTreeSet<Shard>, Status> {
    let names: BTreeSet<_> = node_names
        .iter()
        .map(|name| name.trim().to_owned())
        .filter(|name| !name.is_empty())
        .collect();
    match (informer.kind.is_by_node(), names.is_empty()) {
        (true, false) => Ok(names),
        (false, true) => Ok(BTreeSet::from([Shard::new()])),
        (true, true) => Err(Status::invalid_argument(
            "pods are kept only for named nodes; set node_names",
        )),
        (false, false) => Err(Status::invalid_argument("node_names applies to pods only")),
    }
}

async fn load(informer: &Arc<Informer>, shards: BTreeSet<Shard>) -> Result<Interest, Status> {
    let interest = informer.want(shards);
    if timeout(LOAD_WAIT, interest.loaded()).await.is_err() {
        let cause = informer
            .failure()
            .map_or_else(|| "try again".to_owned(), |error| error.message);
        return Err(Status::unavailable(format!(
            "{} are not loaded yet: {cause}",
            informer.kind.plural
        )));
    }
    Ok(interest)
}

fn object(entry: &Arc<Entry>) -> Object {
    let RawObject {
        namespace,
        name,
        uid,
        resource_version,
        node_name,
        json,
        ..
    } = &entry.0;
    Object {
        namespace: namespace.clone(),
        name: name.clone(),
        uid: uid.clone(),
        resource_version: resource_version.clone(),
        node_name: node_name.clone(),
        json: json.clone(),
        traceparent: entry.1.traceparent.to_string(),
    }
}

fn event(batch: Batch<Entry>) -> Event {
    match batch {
        Batch::Snapshot {
            first,
            items,
            complete,
        } => Event::Snapshot(SnapshotChunk {
            first,
            objects: items.iter().map(object).collect(),
            complete,
        }),
        Batch::Changes(changes) => {
            let changes = changes.iter().map(|(change, entry)| {
                let kind = match change {
                    feed::Change::Applied => {
                        LAG.observe(&[], entry.1.at.map(|at| at.elapsed()).unwrap_or_default());
                        ChangeType::Applied
                    }
                    feed::Change::Removed => ChangeType::Deleted,
                    feed::Change::Left => ChangeType::Left,
                };
                Change {
                    r#type: kind.into(),
                    object: Some(object(entry)),
                }
            });
            Event::Changes(Changes {
                changes: changes.collect(),
            })
        }
    }
}

#[tonic::async_trait]
impl InformerCache for Service {
    type ListStream = BoxStream<'static, Result<ListResponse, Status>>;
    type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;

    async fn get(&self, request: Request<GetRequest>) -> Reply<GetResponse> {
        let request = request.into_inner();
        let informer = self.informer(&request.kind)?;
        let (namespace, name) = (
            if informer.kind.namespaced {
                request.namespace.trim()
            } else {
                ""
            },
            request.name.trim(),
        );
        if name.is_empty() || (informer.kind.namespaced && namespace.is_empty()) {
            return Err(Status::invalid_argument(
                "name is required, and so is namespace for kinds that have one",
            ));
        }
        let shards = shards(informer, &request.node_names)?;
        let _interest = load(informer, shards.clone()).await?;
        let found = informer
            .read(|store| store.find(namespace, name))
            .filter(|entry| shards.contains(&entry.0.node_name));
        let missing = || {
            Status::not_found(format!(
                "there is no {} {:?}",
                informer.kind.name,
                one_line(name)
            ))
        };
        Ok(Response::new(GetResponse {
            object: Some(object(&found.ok_or_else(missing)?)),
        }))
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<Self::ListStream> {
        let (_interest, mut subscription) = self.subscribe(request.into_inner().selector).await?;
        let mut chunks = Vec::new();
        while let Some(Batch::Snapshot {
            first,
            items,
            complete,
        }) = subscription.try_next()
        {
            chunks.retain(|_| !first);
            chunks.push(items);
            if complete {
                break;
            }
        }
        let chunks = stream::iter(chunks).map(|items| {
            Ok(ListResponse {
                objects: items.iter().map(object).collect(),
            })
        });
        Ok(Response::new(chunks.boxed()))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        let (interest, subscription) = self.subscribe(request.into_inner().selector).await?;
        let mut beats = tokio::time::interval(HEARTBEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The first message is the snapshot's, and a heartbeat follows it at once.
        let events = stream::unfold(
            (interest, Batching::new(subscription), beats, false),
            async |(interest, mut subscription, mut beats, begun)| {
                let event = tokio::select! {
                    biased;
                    _ = beats.tick(), if begun => {
                        let failure = interest.informer.failure().map(|error| error.message);
                        Event::Heartbeat(Heartbeat { upstream_healthy: failure.is_none(), message: failure.unwrap_or_default() })
                    }
                    batch = subscription.next() => event(batch),
                };
                Some((
                    Ok(WatchResponse { event: Some(event) }),
                    (interest, subscription, beats, true),
                ))
            },
        );
        Ok(Response::new(events.boxed()))
    }
}
