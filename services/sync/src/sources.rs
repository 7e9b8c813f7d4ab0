//! The ConfigMaps and Secrets that live pods name. Each has a watch of its own, for as long as a pod names it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use farnode_kube::{
    names::{PodUid, ProviderName},
    watch::{self, Event, Target},
};
pub use farnode_proto::object::{Key, Kind};
use k8s_openapi::ByteString;
use kube::{Client, api::ObjectMeta};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::AbortHandle;

use crate::world::World;

/// An object's entries. It has no `Debug`, so that it cannot be logged.
#[derive(Default, PartialEq)]
pub struct Content {
    pub data: BTreeMap<String, Vec<u8>>,
    /// A ConfigMap's `binaryData`, which volumes see and the environment does not.
    pub binary: BTreeMap<String, Vec<u8>>,
    pub uid: String,
    /// A Secret's type.
    pub r#type: Option<String>,
    /// Of all the above. The UID in it keeps a reader from guessing a short secret.
    pub digest: String,
}

impl Content {
    /// The object, less its metadata.
    pub fn manifest(&self, kind: Kind) -> Value {
        let encoded = |entries: &BTreeMap<String, Vec<u8>>| {
            json!(BTreeMap::from_iter(
                entries
                    .iter()
                    .map(|(key, value)| (key, ByteString(value.clone())))
            ))
        };
        let text = || {
            BTreeMap::from_iter(
                self.data
                    .iter()
                    .map(|(key, value)| (key, String::from_utf8_lossy(value))),
            )
        };
        match kind {
            Kind::Secret => json!({"type": self.r#type, "data": encoded(&self.data)}),
            _ => json!({"data": text(), "binaryData": encoded(&self.binary)}),
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub enum Source {
    #[default]
    Loading,
    /// It could not be loaded, so even an optional one may not be taken for missing.
    Failed(String),
    Missing,
    Present(Arc<Content>),
}

type User = (ProviderName, PodUid);

pub struct Sources {
    client: Client,
    world: Arc<World>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    watched: HashMap<Key, Watched>,
    named: HashMap<PodUid, BTreeSet<Key>>,
}

struct Watched {
    source: Source,
    users: HashSet<User>,
    task: AbortHandle,
}

impl Sources {
    pub fn new(client: Client, world: Arc<World>) -> Self {
        Self {
            client,
            world,
            state: Mutex::default(),
        }
    }

    /// The object as it is known now. From here on, the pod is queued whenever that changes.
    pub fn read(self: &Arc<Self>, user: &User, key: &Key) -> Source {
        let State { watched, named } = &mut *self.state.lock();
        named.entry(user.1.clone()).or_default().insert(key.clone());
        let watched = watched.entry(key.clone()).or_insert_with(|| {
            let task = tokio::spawn(self.clone().follow(key.clone())).abort_handle();
            Watched {
                source: Source::Loading,
                users: HashSet::new(),
                task,
            }
        });
        watched.users.insert(user.clone());
        watched.source.clone()
    }

    /// The object, if a pod names it.
    pub fn peek(&self, key: &Key) -> Source {
        self.state
            .lock()
            .watched
            .get(key)
            .map(|watched| watched.source.clone())
            .unwrap_or_default()
    }

    /// Lets go of every object that the pod named. A pod's references cannot change, so this is for its end.
    pub fn release(&self, user: &User) {
        let State { watched, named } = &mut *self.state.lock();
        for key in named.remove(&user.1).into_iter().flatten() {
            if watched
                .get_mut(&key)
                .is_some_and(|watched| watched.users.remove(user) && watched.users.is_empty())
            {
                watched.remove(&key).inspect(|watched| watched.task.abort());
            }
        }
    }

    async fn follow(self: Arc<Self>, key: Key) {
        let path = key.kind.path(Some(&key.namespace));
        let name = key
            .name
            .replace('\\', "\\\\")
            .replace(',', "\\,")
            .replace('=', "\\=");
        let target = Target {
            path,
            labels: None,
            fields: Some(format!("metadata.name={name}")),
        };
        let (mut listed, mut loaded) = (false, false);
        watch::follow_json(&self.client, &target, |event| {
            let source = match event {
                Event::Listing => return listed = false,
                Event::Applied(json) => {
                    listed = true;
                    parse(key.kind, json).map_or_else(
                        || Source::Failed("it is unreadable".to_owned()),
                        |content| Source::Present(content.into()),
                    )
                }
                Event::Listed if !listed => Source::Missing,
                Event::Deleted(_) => Source::Missing,
                // Once loaded, the last known state serves until the watch is back.
                Event::Failed(error) if !loaded => {
                    return self.set(&key, Source::Failed(error.message));
                }
                Event::Listed | Event::Watching | Event::Failed(_) => return,
            };
            loaded = true;
            self.set(&key, source);
        })
        .await;
    }

    fn set(&self, key: &Key, source: Source) {
        if let Some(watched) = self
            .state
            .lock()
            .watched
            .get_mut(key)
            .filter(|watched| watched.source != source)
        {
            watched.source = source;
            watched
                .users
                .iter()
                .for_each(|(provider, uid)| self.world.queue(provider).add(uid.clone()));
        }
    }
}

fn parse(kind: Kind, json: &str) -> Option<Content> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Entries<T> {
        metadata: ObjectMeta,
        r#type: Option<String>,
        data: Option<BTreeMap<String, T>>,
        binary_data: Option<BTreeMap<String, Option<ByteString>>>,
    }
    let bytes = |entries: Option<BTreeMap<String, Option<ByteString>>>| {
        entries
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, value.unwrap_or_default().0))
            .collect()
    };
    let (metadata, r#type, data, binary) = if kind == Kind::Secret {
        let Entries {
            metadata,
            r#type,
            data,
            ..
        } = serde_json::from_str(json).ok()?;
        (metadata, r#type, bytes(data), BTreeMap::new())
    } else {
        let Entries::<String> {
            metadata,
            data,
            binary_data,
            ..
        } = serde_json::from_str(json).ok()?;
        (
            metadata,
            None,
            data.into_iter()
                .flatten()
                .map(|(key, text)| (key, text.into_bytes()))
                .collect(),
            bytes(binary_data),
        )
    };
    let content = Content {
        data,
        binary,
        uid: metadata.uid?,
        r#type,
        digest: String::new(),
    };
    Some(Content {
        digest: farnode_kube::digest(format!("{}{}", content.uid, content.manifest(kind))),
        ..content
    })
}
