//! Follows our remote pods: reports their state, finds out why one has vanished, and hands back those without a place.

use std::{sync::Arc, time::Duration};

use farnode_kube::{ApiError, pods::is_terminal, queue::Next, raw::RawObject, resources};
use farnode_proto::provider as proto;
use farnode_server::flags;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use serde_json::json;

use crate::{
    backend::{Chore, Provider},
    handback::Waiting,
    namespaces::SECRETS,
    objects::Sealed,
    origin::{self, Record, UID},
    remote::{Resource, place},
    status::{self, Intent},
};

/// How often a pod without a place is held against the remote's nodes.
const RECHECK: Duration = Duration::from_secs(2);

fn typed(raw: &RawObject) -> Pod {
    serde_json::from_str(&raw.json).unwrap_or_default()
}

fn record(pod: &Pod) -> Record {
    Record::read(pod.annotations().get(origin::RECORD).map(String::as_str))
}

impl Provider {
    pub fn pod_changed(&self, raw: &RawObject, gone: bool) {
        let Some(uid) = raw.labels.get(UID) else {
            return;
        };
        let pod = typed(raw);
        // Later, one that we do not hold may be an echo of one that we have removed, so its review asks first.
        if !*self.store(Resource::Pod).listed.borrow() && !gone {
            self.adopt(uid, raw);
        }
        let mut pods = self.pods.lock();
        match pods.held.get_mut(uid) {
            Some(held) if held.place != place(raw) => return,
            Some(held) => {
                // One that merely lost our labels leaves the watch too.
                let certain = gone && pod.metadata.deletion_timestamp.is_some();
                held.vanished = (gone && !certain).then(|| raw.clone().into());
                held.reporter
                    .report(|status| status::update(status, &pod, &held.intent, certain));
            }
            None if !gone => drop(pods.uncertain.entry(uid.clone()).or_insert(place(raw))),
            None => {}
        }
        self.chores.add(Chore::Pod(uid.clone()));
    }

    /// Lists a remote pod that we do not hold, if its name shows that we made it.
    pub fn adopt(&self, uid: &str, raw: &RawObject) {
        let (pod, mut pods) = (typed(raw), self.pods.lock());
        let note = |key| pod.annotations().get(key).cloned().unwrap_or_default();
        if pods.held.contains_key(uid)
            || !self
                .origin()
                .is_ok_and(|origin| origin.pod_name(&note(origin::NAME), uid) == raw.name)
        {
            return;
        }
        let (record, spec) = (record(&pod), pod.spec.clone().unwrap_or_default());
        let names = spec
            .init_containers
            .iter()
            .flatten()
            .chain(&spec.containers)
            .map(|container| container.name.clone());
        // Not those that the remote's webhooks have added.
        let own = names.filter(|name| {
            record
                .pod
                .as_ref()
                .is_none_or(|record| record.images.contains_key(name))
        });
        let home = proto::Pod {
            uid: uid.to_owned(),
            namespace: raw
                .labels
                .get(origin::NAMESPACE)
                .cloned()
                .unwrap_or_default(),
            name: note(origin::NAME),
            node_name: note(origin::NODE),
            containers: own
                .map(|name| proto::Container {
                    name,
                    ..Default::default()
                })
                .collect(),
            ..Default::default()
        };
        let reporter = self.ledger.adopt(&home, record.revision(), |status| {
            status::update(status, &pod, &Intent::None, false)
        });
        let group = self
            .args
            .split_by
            .as_ref()
            .and_then(|label| spec.node_selector.as_ref()?.get(label).cloned());
        pods.hold(uid, reporter, place(raw), group);
        pods.uncertain.remove(uid);
    }

    pub async fn perform(self: Arc<Self>, chore: Chore) -> Next {
        let result = match &chore {
            Chore::Pod(uid) => self.review(uid).await,
            Chore::Namespace(namespace) => self.sweep(namespace).await.map(|()| Next::Rest),
        };
        result.unwrap_or_else(|error| {
            tracing::debug!(%error, "a request to the remote failed; retrying");
            Next::Retry
        })
    }

    async fn review(&self, uid: &str) -> Result<Next, ApiError> {
        let known = self
            .pods
            .lock()
            .held
            .get(uid)
            .map(|held| (held.place.clone(), held.vanished.clone()));
        let Some((place, vanished)) = known else {
            return Ok(if self.settle_pod(uid).await.is_ok() {
                Next::Rest
            } else {
                Next::Retry
            });
        };
        if let Some(last) = vanished {
            self.trace(uid, &last).await?;
        }
        let (raw, may_run) = (
            self.store(Resource::Pod).get(&place),
            self.pods.lock().may_run(uid),
        );
        let pod = raw
            .as_deref()
            .map(typed)
            .filter(|pod| !is_terminal(pod.status.as_ref()));
        let (Some(raw), Some(pod), true) = (&raw, &pod, may_run) else {
            self.set_credit(uid, None);
            if !may_run {
                self.chores.add(Chore::Namespace(place.0));
            }
            // A create that was long on its way must not run what has been reported as ended.
            if let Some(late) =
                raw.filter(|_| pod.is_some_and(|pod| pod.metadata.deletion_timestamp.is_none()))
            {
                self.remote
                    .delete(Resource::Pod, &late, None, false)
                    .await?;
            }
            return Ok(Next::Rest);
        };
        self.check_tokens(uid, &place.0, &record(pod));
        self.hand_back_if_due(uid, raw, pod).await
    }

    /// Finds out whether a pod that left the watch has been deleted, or has had our labels taken off.
    async fn trace(&self, uid: &str, last: &RawObject) -> Result<(), ApiError> {
        match self
            .remote
            .get(Resource::Pod, &place(last))
            .await?
            .filter(|live| live.uid == last.uid)
        {
            Some(live) => {
                let ours = last
                    .labels
                    .iter()
                    .filter(|(key, _)| key.starts_with(origin::RECORD));
                let patch =
                    json!({"metadata": {"labels": std::collections::BTreeMap::from_iter(ours)}});
                self.remember(
                    Resource::Pod,
                    self.remote
                        .change("PATCH", Resource::Pod, &live, patch)
                        .await?,
                );
            }
            None => {
                if let Some(held) = self.pods.lock().held.get_mut(uid) {
                    held.vanished = None;
                    held.reporter
                        .report(|status| status::update(status, &typed(last), &held.intent, true));
                }
            }
        }
        Ok(())
    }

    /// We keep no tokens, so if their Secret is damaged, sync has to send them again.
    fn check_tokens(&self, uid: &str, namespace: &str, record: &Record) {
        let (Ok(origin), Some(reporter)) = (self.origin(), self.ledger.pod(uid)) else {
            return;
        };
        let intact = || {
            self.store(SECRETS)
                .get(&(namespace.to_owned(), origin.token_secret(uid)))
                .is_some_and(|secret| Sealed::of(&secret).is_intact())
        };
        if record.pod.as_ref().is_some_and(|pod| pod.has_tokens) && !intact() {
            reporter.report(|status| {
                status
                    .revision
                    .iter_mut()
                    .for_each(|revision| revision.digest.clear())
            });
        }
    }

    fn set_credit(&self, uid: &str, credit: Option<resources::Amounts>) {
        if let Some(held) = self
            .pods
            .lock()
            .held
            .get_mut(uid)
            .filter(|held| held.credit != credit)
        {
            held.credit = credit;
            self.nodes.changed.notify_one();
        }
    }

    /// How long a pod gets to find a place: no time at all, if no node could ever hold it.
    pub fn patience(&self, spec: &PodSpec) -> Duration {
        if self.args.capacity.is_empty() && self.nodes.is_too_large(spec) {
            Duration::ZERO
        } else {
            self.args.unschedulable_timeout
        }
    }

    pub fn hand_back_message(&self, patience: Duration, cause: Option<String>) -> String {
        let why = match patience {
            Duration::ZERO => "it fits no single node of the remote cluster".to_owned(),
            patience => format!(
                "it found no place in the remote cluster for {}",
                flags::show(patience)
            ),
        };
        format!(
            "the pod is handed back: {why}{}",
            cause.map(|cause| format!(" ({cause})")).unwrap_or_default()
        )
    }

    async fn hand_back_if_due(
        &self,
        uid: &str,
        raw: &RawObject,
        pod: &Pod,
    ) -> Result<Next, ApiError> {
        let spec = pod.spec.as_ref().filter(|spec| spec.node_name.is_none());
        let patience = spec.map(|spec| self.patience(spec));
        self.set_credit(
            uid,
            spec.filter(|_| patience == Some(Duration::ZERO))
                .map(resources::requests),
        );
        if pod.metadata.deletion_timestamp.is_some() {
            return Ok(Next::Rest);
        }
        {
            let crate::pods::Pods { held, pace, .. } = &mut *self.pods.lock();
            let Some(held) = held.get_mut(uid).filter(|held| held.intent != Intent::Stop) else {
                return Ok(Next::Rest);
            };
            let Some(patience) = patience else {
                held.intent = Intent::None;
                return Ok(Next::Rest);
            };
            let (controller, now) = (
                record(pod).pod.and_then(|pod| pod.controller),
                Timestamp::now(),
            );
            let waiting = Waiting {
                controller: controller.as_deref(),
                since: held.since,
                patience,
            };
            if held.intent == Intent::None {
                match pace.remaining(&waiting, now) {
                    Duration::ZERO => pace.count(&waiting, now),
                    remaining => return Ok(Next::After(remaining.min(RECHECK))),
                }
                held.intent = Intent::HandBack(
                    self.hand_back_message(patience, status::scheduling_message(pod)),
                );
            }
        }
        // Only as it was read, so never one that has just found a node.
        self.remote
            .delete(Resource::Pod, raw, None, true)
            .await
            .map(|()| Next::Rest)
    }
}
