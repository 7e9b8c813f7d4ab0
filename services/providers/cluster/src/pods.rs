//! The mutations of pods.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_kube::{
    raw::RawObject,
    resources::{self, Amounts},
};
use farnode_proto::provider::{Disruption, Pod, Revision};
use farnode_provider_kit::{Reporter, Status};
use jiff::Timestamp;
use serde_json::json;

use crate::{
    backend::{Chore, Provider},
    handback::{Pace, Waiting},
    namespaces::SECRETS,
    objects::Sealed,
    origin::{Place, UID},
    remote::{Resource, clash, is_refusal, to_status},
    status::{Intent, UNSCHEDULABLE},
    streams::LastWords,
    translate::pod::{self, Translated},
};

/// How long a pod that the remote's quota refused is remembered after its last attempt.
pub const REFUSAL_MEMORY: Duration = Duration::from_secs(90);

/// All by their UIDs at home.
#[derive(Default)]
pub struct Pods {
    pub held: HashMap<String, Held>,
    /// A create whose answer was lost may have taken effect.
    pub uncertain: HashMap<String, Place>,
    pub over_quota: HashMap<String, Refused>,
    pub by_place: HashMap<Place, String>,
    pub pace: Pace,
}

pub struct Held {
    pub reporter: Reporter,
    pub place: Place,
    /// The value of `--split-by` that it is kept to.
    pub group: Option<String>,
    pub intent: Intent,
    /// When we first saw it.
    pub since: Timestamp,
    /// Its last state, once the watch has lost it and until we know why.
    pub vanished: Option<Arc<RawObject>>,
    /// What it takes of its node at home, while it waits to be handed back and so takes nothing of the remote.
    pub credit: Option<Amounts>,
    pub last_words: Option<LastWords>,
}

pub struct Refused {
    pub node: String,
    pub requests: Amounts,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Pods {
    pub fn hold(&mut self, uid: &str, reporter: Reporter, place: Place, group: Option<String>) {
        self.by_place.insert(place.clone(), uid.to_owned());
        let (intent, since) = (Intent::None, Timestamp::now());
        self.held.insert(
            uid.to_owned(),
            Held {
                reporter,
                place,
                group,
                intent,
                since,
                vanished: None,
                credit: None,
                last_words: None,
            },
        );
    }

    fn release(&mut self, uid: &str) {
        self.held
            .remove(uid)
            .and_then(|held| self.by_place.remove(&held.place));
    }

    pub fn may_run(&self, uid: &str) -> bool {
        self.uncertain.contains_key(uid)
            || self
                .held
                .get(uid)
                .is_some_and(|held| !held.reporter.read(|status| status.stopped))
    }

    pub fn has_any_in(&self, namespace: &str) -> bool {
        self.by_place
            .keys()
            .chain(self.uncertain.values())
            .any(|(own, _)| own == namespace)
    }
}

impl Provider {
    /// The remote pod, unless it has gone.
    pub fn remote_pod(&self, uid: &str) -> Option<Arc<RawObject>> {
        let (place, vanished) = self
            .pods
            .lock()
            .held
            .get(uid)
            .map(|held| (held.place.clone(), held.vanished.clone()))?;
        self.store(Resource::Pod).get(&place).or(vanished)
    }

    pub async fn start_pod(
        &self,
        pod: &Pod,
        revision: &Revision,
        reporter: Reporter,
    ) -> Result<(), Status> {
        let group = self.group_of(&pod.node_name)?;
        let mut copy = pod::translate(pod, revision, self.origin()?, &self.args, group.as_deref())?;
        let (namespace, lock) = (copy.place.0.clone(), self.namespaces.of(&copy.place.0));
        let _starting = lock.read().await;
        let foreign = self
            .foreign_selectors(&namespace, &copy.pod["metadata"]["labels"])
            .await
            .join(", ");
        if !foreign.is_empty() {
            let message = format!(
                "Services of the remote that are not ours select this pod: {foreign}. See --ignore-labels"
            );
            reporter.report(|status| status.add_event(true, "RemoteServiceClash", message));
        }
        self.pods
            .lock()
            .hold(&pod.uid, reporter.clone(), copy.place.clone(), group);
        let mut result = self.create(&pod.uid, &mut copy).await;
        // The watch may know better than the answer.
        if let Some(made) = self.store(Resource::Pod).get(&copy.place) {
            self.pod_changed(&made, false);
            result = Ok(());
        }
        if let Err(status) = &result
            && let Some(message) = self.give_up(pod, &copy, status)
        {
            let disruption = Some(Disruption {
                reason: UNSCHEDULABLE.to_owned(),
                message,
            });
            reporter.report(|status| (status.disruption, status.stopped) = (disruption, true));
            result = Ok(());
        }
        let mut pods = self.pods.lock();
        match result {
            Ok(()) => drop((
                pods.uncertain.remove(&pod.uid),
                pods.over_quota.remove(&pod.uid),
            )),
            Err(_) => pods.release(&pod.uid),
        }
        if result.is_err() || !pods.may_run(&pod.uid) {
            self.chores.add(Chore::Namespace(namespace));
            self.nodes.changed.notify_one();
        }
        // While an earlier attempt may yet land, no answer may promise that nothing has started.
        result.map_err(|status| {
            if pods.uncertain.contains_key(&pod.uid) {
                Status::unavailable(status.message())
            } else {
                status
            }
        })
    }

    async fn create(&self, uid: &str, copy: &mut Translated) -> Result<(), Status> {
        let namespace = copy.place.0.clone();
        let metadata = self.ensure_namespace(&namespace).await?;
        crate::neighbours::check_host_access(&mut copy.pod["spec"], &metadata)?;
        // An owner keeps the remote's ReplicaSets from adopting the pod, and then deleting it as one too many.
        let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": metadata["uid"], "controller": true});
        copy.pod["metadata"]["ownerReferences"] = json!([owner]);
        for (kind, name, optional) in &copy.named {
            self.check_ours(
                Resource::Object(*kind),
                &(namespace.clone(), name.clone()),
                *optional,
            )
            .await?;
        }
        self.ensure_account(&namespace).await?;
        self.put_tokens(copy).await?;

        let was_uncertain = self
            .pods
            .lock()
            .uncertain
            .insert(uid.to_owned(), copy.place.clone())
            .is_some();
        let error = match self
            .remote
            .create(Resource::Pod, &namespace, &copy.pod)
            .await
        {
            Ok(made) => {
                self.remember(Resource::Pod, made);
                return Ok(());
            }
            Err(error) if !error.is(409) && !is_refusal(&error) => return Err(to_status(error)),
            Err(error) => error,
        };
        // Admission comes before the check of the name, so even a refusal can hide a pod from an earlier attempt.
        let found = if error.is(409) || was_uncertain {
            self.remote
                .get(Resource::Pod, &copy.place)
                .await
                .map_err(to_status)?
        } else {
            None
        };
        self.pods.lock().uncertain.remove(uid);
        match found {
            Some(made) if self.is_copy_of(uid, &made) => {
                self.remember(Resource::Pod, made);
                Ok(())
            }
            Some(_) => Err(clash(Resource::Pod, &copy.place)),
            None => Err(to_status(error)),
        }
    }

    fn is_copy_of(&self, uid: &str, pod: &RawObject) -> bool {
        self.origin().is_ok_and(|origin| origin.owns(&pod.labels))
            && pod.labels.get(UID).is_some_and(|own| own == uid)
    }

    async fn check_ours(
        &self,
        resource: Resource,
        place: &Place,
        optional: bool,
    ) -> Result<(), Status> {
        if self.store(resource).get(place).is_some()
            || !farnode_kube::names::is_dns_subdomain(&place.1)
        {
            return Ok(());
        }
        match self.remote.get(resource, place).await.map_err(to_status)? {
            Some(found) if !self.origin()?.owns(&found.labels) => Err(clash(resource, place)),
            None if !optional => Err(Status::failed_precondition(format!(
                "the {} {} has not arrived",
                resource.kind(),
                place.1
            ))),
            _ => Ok(()),
        }
    }

    async fn put_tokens(&self, copy: &Translated) -> Result<(), Status> {
        let Some(secret) = copy.tokens.clone() else {
            return Ok(());
        };
        self.put(SECRETS, &copy.place.0, secret).await
    }

    /// A pod that the remote's quota keeps out is handed back as an unschedulable one is. Returns why, once it is due.
    fn give_up(&self, pod: &Pod, copy: &Translated, refusal: &Status) -> Option<String> {
        let spec = serde_json::from_value(copy.pod["spec"].clone())
            .ok()
            .filter(|_| refusal.code() == tonic::Code::ResourceExhausted)?;
        let (now, patience) = (Timestamp::now(), self.patience(&spec));
        let Pods {
            over_quota,
            pace,
            uncertain,
            ..
        } = &mut *self.pods.lock();
        let fresh = || Refused {
            node: pod.node_name.clone(),
            requests: resources::requests(&spec),
            first: now,
            last: now,
        };
        let refused = over_quota.entry(pod.uid.clone()).or_insert_with(fresh);
        refused.last = now;
        let waiting = Waiting {
            controller: copy.record.pod.as_ref()?.controller.as_deref(),
            since: refused.first,
            patience,
        };
        (pace.remaining(&waiting, now).is_zero() && !uncertain.contains_key(&pod.uid)).then(|| {
            pace.count(&waiting, now);
            self.hand_back_message(patience, Some(refusal.message().to_owned()))
        })
    }

    pub async fn update_pod(&self, pod: &Pod, revision: &Revision) -> Result<(), Status> {
        let Some(held) = self
            .remote_pod(&pod.uid)
            .filter(|_| self.pods.lock().may_run(&pod.uid))
        else {
            return Ok(());
        };
        let updated = async {
            let mut copy = pod::translate(pod, revision, self.origin()?, &self.args, None)?;
            copy.place = crate::remote::place(&held);
            self.put_tokens(&copy).await?;
            let patch = pod::patch(&copy, &Sealed::of(&held).record);
            match self
                .remote
                .change("PATCH", Resource::Pod, &held, patch)
                .await
            {
                Err(error) if error.is(404) => Ok(()),
                patched => patched
                    .map(|patched| self.remember(Resource::Pod, patched))
                    .map_err(to_status),
            }
        };
        // A refusal for good would also end the renewal of its tokens.
        updated.await.map_err(|status: Status| match status.code() {
            tonic::Code::InvalidArgument => Status::failed_precondition(status.message()),
            _ => status,
        })
    }

    pub async fn settle_pod(&self, uid: &str) -> Result<(), Status> {
        let Some(place) = self.pods.lock().uncertain.get(uid).cloned() else {
            return Ok(());
        };
        let found = self
            .remote
            .get(Resource::Pod, &place)
            .await
            .map_err(to_status)?;
        if let Some(made) = found.filter(|made| self.is_copy_of(uid, made)) {
            self.remember(Resource::Pod, made.clone());
            self.adopt(uid, &made);
        }
        self.pods.lock().uncertain.remove(uid);
        self.chores.add(Chore::Namespace(place.0));
        Ok(())
    }

    pub async fn stop_pod(&self, uid: &str, grace: Duration) -> Result<(), Status> {
        let Some(pod) = self
            .remote_pod(uid)
            .filter(|_| self.pods.lock().may_run(uid))
        else {
            return Ok(());
        };
        let first = self
            .pods
            .lock()
            .held
            .get_mut(uid)
            .filter(|held| held.intent == Intent::None)
            .map(|held| {
                held.intent = Intent::Stop;
                held.reporter.status()
            });
        if let Some(status) = first {
            let words = LastWords::record(&self.remote.patient, &pod, &status).await;
            self.pods
                .lock()
                .held
                .get_mut(uid)
                .into_iter()
                .zip([words])
                .for_each(|(held, words)| held.last_words = Some(words));
        }
        // With no grace at all, the remote would drop the pod without waiting for its end.
        self.remote
            .delete(Resource::Pod, &pod, Some(grace.as_secs().max(1)), false)
            .await
            .map_err(to_status)
    }

    pub async fn remove_pod(&self, uid: &str) -> Result<(), Status> {
        if let Some(pod) = self.remote_pod(uid) {
            self.remote
                .delete(Resource::Pod, &pod, Some(0), false)
                .await
                .map_err(to_status)?;
        }
        let mut pods = self.pods.lock();
        pods.held
            .get(uid)
            .into_iter()
            .for_each(|held| self.chores.add(Chore::Namespace(held.place.0.clone())));
        pods.release(uid);
        self.nodes.changed.notify_one();
        Ok(())
    }
}
