//! Our objects of one kind in the remote, by its watch and by the answers to our own writes.

use std::{collections::HashMap, sync::Arc};

use farnode_kube::{
    is_older,
    raw::RawObject,
    watch::{self, Event, Outage, Target},
};
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::watch::Sender;

use crate::{
    origin::Place,
    remote::{Resource, place},
};

/// Hears of an object and whether it has gone. It is called under the store's lock, so that it hears in order.
pub type Listener<'a> = &'a (dyn Fn(Resource, &RawObject, bool) + Sync);

pub struct Store {
    resource: Resource,
    state: Mutex<State>,
    pub listed: Sender<bool>,
}

#[derive(Default)]
struct State {
    /// Each with the number of the last list during which it was seen.
    objects: HashMap<Place, (Arc<RawObject>, u64)>,
    lists: u64,
}

impl Store {
    pub fn new(resource: Resource) -> Self {
        Self {
            resource,
            state: Mutex::default(),
            listed: Sender::new(false),
        }
    }

    pub fn get(&self, place: &Place) -> Option<Arc<RawObject>> {
        self.state
            .lock()
            .objects
            .get(place)
            .map(|(object, _)| object.clone())
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<RawObject>> {
        self.state
            .lock()
            .objects
            .values()
            .filter(|(object, _)| object.namespace == namespace)
            .map(|(object, _)| object.clone())
            .collect()
    }

    pub fn put(&self, object: RawObject, listener: Listener) {
        let State { objects, lists } = &mut *self.state.lock();
        match objects.get_mut(&place(&object)) {
            Some((held, seen))
                if **held == object
                    || is_older(&object.resource_version, &held.resource_version) =>
            {
                *seen = *lists
            }
            held => {
                held.filter(|(held, _)| held.uid != object.uid)
                    .into_iter()
                    .for_each(|(old, _)| listener(self.resource, old, true));
                listener(self.resource, &object, false);
                objects.insert(place(&object), (object.into(), *lists));
            }
        }
    }

    pub fn remove(&self, last: &RawObject, listener: Listener) {
        let objects = &mut self.state.lock().objects;
        if objects
            .get(&place(last))
            .is_some_and(|(held, _)| held.uid == last.uid)
        {
            objects.remove(&place(last));
            listener(self.resource, last, true);
        }
    }

    /// Lists, then watches, until dropped.
    pub async fn follow(
        &self,
        client: &Client,
        selector: String,
        listener: Listener<'_>,
        failed: &(dyn Fn(String) + Sync),
    ) {
        let (target, mut outage) = (
            Target {
                path: self.resource.path(None),
                labels: Some(selector),
                fields: None,
            },
            Outage::default(),
        );
        watch::follow_json(client, &target, |event| {
            outage.note(&target, &event);
            match event {
                Event::Applied(json) => self
                    .resource
                    .parse(json)
                    .into_iter()
                    .for_each(|object| self.put(object, listener)),
                Event::Deleted(json) => self
                    .resource
                    .parse(json)
                    .iter()
                    .for_each(|object| self.remove(object, listener)),
                Event::Listing => self.state.lock().lists += 1,
                Event::Listed => {
                    let State { objects, lists } = &mut *self.state.lock();
                    objects
                        .extract_if(|_, (_, seen)| seen < lists)
                        .for_each(|(_, (last, _))| listener(self.resource, &last, true));
                    self.listed.send_replace(true);
                }
                Event::Failed(error) => failed(error.message),
                Event::Watching => {}
            }
        })
        .await;
    }
}
