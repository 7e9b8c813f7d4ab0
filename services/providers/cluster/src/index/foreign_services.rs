//! The selectors of other people's Services in the remote, which may catch our pods.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use farnode_kube::{
    ApiError, paths,
    reflector::{Via, WatchStore, reflect},
    watch::WatchTarget,
};
use k8s_openapi::api::core::v1::Service;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch::Sender;

use crate::translate::{
    neighbours::{ServiceSelector, foreign_selector, selects},
    origin::CopyOrigin,
};

/// A namespace and a name.
type ServiceName = (String, String);

pub struct ForeignServiceIndex {
    origin: Arc<CopyOrigin>,
    selectors: Mutex<BTreeMap<ServiceName, ServiceSelector>>,
    /// Whether the first list has ended or failed.
    has_tried_list: Sender<bool>,
}

impl ForeignServiceIndex {
    pub fn new(origin: Arc<CopyOrigin>) -> Self {
        Self {
            origin,
            selectors: Mutex::default(),
            has_tried_list: Sender::new(false),
        }
    }

    /// The names of those that would send traffic to a pod with these labels.
    pub async fn selecting(&self, namespace: &str, pod_labels: &Value) -> Vec<String> {
        let _ = self
            .has_tried_list
            .subscribe()
            .wait_for(|tried| *tried)
            .await;
        let selectors = self.selectors.lock();
        selectors
            .range((namespace.to_owned(), String::new())..)
            .take_while(|((other, _), _)| other == namespace)
            .filter(|(_, selector)| selects(selector, pod_labels))
            .map(|((_, name), _)| name.clone())
            .collect()
    }

    /// Runs until dropped.
    pub async fn follow(&self, client: &Client) {
        let target = WatchTarget {
            path: paths::collection_of::<Service>(None),
            ..Default::default()
        };
        reflect(client, &target, self).await;
    }
}

impl WatchStore for &ForeignServiceIndex {
    type Object = Service;
    type Key = ServiceName;

    fn key(service: &Service) -> ServiceName {
        (service.namespace().unwrap_or_default(), service.name_any())
    }

    fn begin_list(&mut self) -> HashSet<ServiceName> {
        self.selectors.lock().keys().cloned().collect()
    }

    fn apply(&mut self, service: Service, _: Via) {
        let name = Self::key(&service);
        let mut selectors = self.selectors.lock();
        match foreign_selector(&self.origin, service) {
            Some(selector) => selectors.insert(name, selector),
            None => selectors.remove(&name),
        };
    }

    fn delete(&mut self, last: Service) {
        self.selectors.lock().remove(&Self::key(&last));
    }

    fn end_list(&mut self, unlisted: HashSet<ServiceName>) {
        self.selectors
            .lock()
            .retain(|name, _| !unlisted.contains(name));
        self.has_tried_list.send_replace(true);
    }

    /// The warning is only advice, so pods start without it.
    fn watch_failed(&mut self, _: ApiError) {
        self.has_tried_list.send_replace(true);
    }
}
