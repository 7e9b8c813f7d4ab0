//! The cluster's Services, for service links and the address of its DNS. Followed from the first time one is needed.

use std::{collections::BTreeMap, sync::Arc};

use farnode_clients::cache::{self, Update};
use farnode_proto::cache::Object;
use farnode_server::Address;
use futures::StreamExt;
use k8s_openapi::api::core::v1 as k8s;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::world::World;

/// A Service that has a cluster IP.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub ip: String,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: Option<String>,
    pub number: i32,
    pub protocol: String,
}

/// By namespace and name.
pub type Directory = BTreeMap<(String, String), Service>;

#[derive(Default)]
pub struct Services {
    directory: Mutex<Option<Arc<Directory>>>,
    needed: Notify,
}

impl Services {
    /// `None` until they are loaded, when every pod is queued.
    pub fn read(&self) -> Option<Arc<Directory>> {
        self.needed.notify_one();
        self.directory.lock().clone()
    }

    pub async fn follow(&self, address: &Address, world: &World) {
        self.needed.notified().await;
        let mut updates = cache::follow(address, cache::select("Service", ""));
        while let Some(update) = updates.next().await {
            let (service, object) = match update {
                Update::Snapshot(objects) => {
                    let entries = objects.into_iter().filter_map(|object| {
                        parse(&object).map(|service| ((object.namespace, object.name), service))
                    });
                    let directory = Some(Arc::new(entries.collect()));
                    if std::mem::replace(&mut *self.directory.lock(), directory.clone())
                        != directory
                    {
                        world.queue_pods(|_| true);
                    }
                    continue;
                }
                Update::Applied(object) => (parse(&object), object),
                Update::Deleted(object) | Update::Left(object) => (None, object),
                Update::Current(_) => continue,
            };
            let key = (object.namespace, object.name);
            if let Some(directory) = self
                .directory
                .lock()
                .as_mut()
                .filter(|directory| directory.get(&key) != service.as_ref())
            {
                match service {
                    Some(service) => Arc::make_mut(directory).insert(key.clone(), service),
                    None => Arc::make_mut(directory).remove(&key),
                };
                // Their containers get the new links when they next start.
                world.queue_pods(|pod| pod.namespace == key.0);
            }
        }
    }
}

fn parse(object: &Object) -> Option<Service> {
    let spec = serde_json::from_str::<k8s::Service>(&object.json)
        .ok()?
        .spec?;
    let port = |port: k8s::ServicePort| Port {
        name: port.name,
        number: port.port,
        protocol: port.protocol.unwrap_or_else(|| "TCP".to_owned()),
    };
    let ip = spec
        .cluster_ip
        .filter(|ip| !ip.is_empty() && ip != "None")?;
    Some(Service {
        ip,
        ports: spec.ports.into_iter().flatten().map(port).collect(),
    })
}
