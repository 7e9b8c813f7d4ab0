//! Creates a pod's copy in the remote, at most once however often the call is repeated.

use std::sync::Arc;

use farnode_proto::provider::Pod;
use farnode_provider_kit::{Reporter, Status};
use farnode_rules::{raw::RawObject, resources};
use jiff::Timestamp;
use serde_json::json;
use tonic::Code;

use super::{amend::list_ephemeral_containers, sweep::SweepLocks, writer::RemoteObjectWriter};
use crate::{
    index::{
        foreign_services::ForeignServiceIndex,
        pod_table::QuotaRefusal,
        pods::RemotePodIndex,
        pool::RemotePoolIndex,
        work::{RemoteWorkItem, RemoteWorkQueue},
    },
    remote::{
        api::RemoteApi,
        errors::{is_refusal, mutation_status, name_clash},
        kind::RemoteKind,
    },
    translate::{
        alterations, hand_back::UnplacedPod, json::parse_manifest, neighbours::check_host_access,
        pod::PodCopy, pool::GroupKey, status, unapplied::ResendSchedule,
    },
};

pub struct RemotePodStarter {
    pub api: Arc<RemoteApi>,
    pub pods: Arc<RemotePodIndex>,
    pub foreign_services: Arc<ForeignServiceIndex>,
    pub pool: Arc<RemotePoolIndex>,
    pub work_queue: Arc<RemoteWorkQueue>,
    pub writer: RemoteObjectWriter,
    pub sweep_locks: Arc<SweepLocks>,
}

impl RemotePodStarter {
    /// On success the pod is tracked: it exists in the remote, or it has been handed back. An error
    /// other than `Unavailable` promises that it does not exist there.
    pub async fn start(
        &self,
        pod: &Pod,
        mut copy: PodCopy,
        group: GroupKey,
        reporter: Reporter,
    ) -> Result<(), Status> {
        let lock = self.sweep_locks.for_namespace(&copy.name.namespace);
        let _no_sweep = lock.read().await;

        self.warn_of_foreign_services(&copy, &reporter).await;
        warn_of_overridden_keys(&copy, &reporter);
        self.pods
            .table()
            .track(&pod.uid, reporter.clone(), copy.name.clone(), group);
        self.put_off_ephemeral_containers(&pod.uid, &mut copy);
        let mut result = self.create_with_support(&pod.uid, &mut copy).await;

        // The watch may have seen the pod, whatever the answer was.
        if let Some(seen) = self.pods.get(&copy.name) {
            self.pods.observe(&seen);
            warn_of_alterations(&copy, &seen, &reporter);
            result = Ok(());
        }
        if let Err(refusal) = &result
            && refusal.code() == Code::ResourceExhausted
            && let Some(message) = self.note_quota_refusal(pod, &copy, refusal)
        {
            reporter.report(|status| {
                status.disruption = Some(status::handed_back(message));
                status.stopped = true;
            });
            result = Ok(());
        }
        self.finish(&pod.uid, copy.name.namespace, result)
    }

    /// A pod cannot be created with ephemeral containers, so they come with its next revision.
    fn put_off_ephemeral_containers(&self, uid: &str, copy: &mut PodCopy) {
        if copy.ephemeral_containers.is_empty() {
            return;
        }
        copy.edit_record(|record| record.digest.clear());
        if let Some(tracked) = self.pods.table().get_mut(uid) {
            list_ephemeral_containers(&tracked.reporter, copy);
            tracked.resend = Some(ResendSchedule::after(None, Timestamp::now()));
        }
    }

    async fn warn_of_foreign_services(&self, copy: &PodCopy, reporter: &Reporter) {
        let labels = &copy.manifest["metadata"]["labels"];
        let selecting = self
            .foreign_services
            .selecting(&copy.name.namespace, labels);
        let names = selecting.await.join(", ");
        if !names.is_empty() {
            let message = format!(
                "Services of the remote that are not ours select this pod: {names}. \
                 See --ignore-labels"
            );
            reporter.report(|status| status.add_event(true, "RemoteServiceClash", message));
        }
    }

    /// Makes sure of everything that the pod needs in the remote, and then creates it.
    async fn create_with_support(&self, uid: &str, copy: &mut PodCopy) -> Result<(), Status> {
        let namespace = &copy.name.namespace;
        let namespace_metadata = self.writer.ensure_namespace(namespace).await?;
        check_host_access(&mut copy.manifest["spec"], &namespace_metadata)?;

        // An owner keeps the remote's ReplicaSets from adopting the pod, and then deleting it as
        // one too many.
        copy.manifest["metadata"]["ownerReferences"] = json!([{
            "apiVersion": "v1",
            "kind": "Namespace",
            "name": namespace,
            "uid": namespace_metadata["uid"],
            "controller": true,
        }]);

        self.writer.check_needs(copy).await?;
        self.writer.ensure_account(namespace).await?;
        self.writer.put_secrets(copy).await?;
        self.create(uid, copy).await
    }

    /// The pod is uncertain from before the request until an answer settles whether it exists.
    async fn create(&self, uid: &str, copy: &PodCopy) -> Result<(), Status> {
        let name = &copy.name;
        let earlier_attempt = self
            .pods
            .table()
            .uncertain
            .insert(uid.to_owned(), name.clone());
        let error = match self
            .api
            .create(RemoteKind::Pod, &name.namespace, &copy.manifest)
            .await
        {
            Ok(created) => {
                self.pods.put(created);
                return Ok(());
            }
            Err(error) if error.is(409) || is_refusal(&error) => error,
            // The request may yet take effect, so the pod stays uncertain.
            Err(error) => return Err(mutation_status(error)),
        };

        // Admission comes before the check of the name, so even a refusal can hide a pod from an
        // earlier attempt.
        let existing = if error.is(409) || earlier_attempt.is_some() {
            self.api
                .get(RemoteKind::Pod, name)
                .await
                .map_err(mutation_status)?
        } else {
            None
        };
        self.pods.table().uncertain.remove(uid);
        match existing {
            Some(existing) if self.pods.is_copy_of(uid, &existing) => {
                self.pods.put(existing);
                Ok(())
            }
            Some(_) => Err(name_clash(RemoteKind::Pod, name)),
            None => Err(mutation_status(error)),
        }
    }

    /// A pod that the remote's quota keeps out is handed back as an unschedulable one is. Returns
    /// the message for its owner, once that is due.
    fn note_quota_refusal(&self, pod: &Pod, copy: &PodCopy, refusal: &Status) -> Option<String> {
        let spec = serde_json::from_value(copy.manifest["spec"].clone()).ok()?;
        let now = Timestamp::now();
        let timeout = self.pool.placement_timeout(&spec);

        let mut table = self.pods.table();
        let first_refusal = || QuotaRefusal {
            node: pod.node_name.clone(),
            requests: resources::requests(&spec),
            first_at: now,
            last_at: now,
        };
        let refused = table
            .over_quota
            .entry(pod.uid.clone())
            .or_insert_with(first_refusal);
        refused.last_at = now;
        let unplaced = UnplacedPod {
            controller: copy.record.controller(),
            waiting_since: refused.first_at,
            timeout,
        };

        let is_due = table.hand_backs.remaining_wait(&unplaced, now).is_zero();
        if !is_due || table.uncertain.contains_key(&pod.uid) {
            return None;
        }
        table.hand_backs.record(&unplaced, now);
        Some(unplaced.hand_back_message(Some(refusal.message())))
    }

    /// Brings the table in line with the result of a start, and returns the answer for sync.
    fn finish(
        &self,
        uid: &str,
        namespace: String,
        result: Result<(), Status>,
    ) -> Result<(), Status> {
        let mut table = self.pods.table();
        if result.is_ok() {
            table.uncertain.remove(uid);
            table.over_quota.remove(uid);
        } else {
            table.untrack(uid);
        }
        if result.is_err() || !table.may_run(uid) {
            self.work_queue
                .add(RemoteWorkItem::SweepNamespace(namespace));
            self.pool.mark_capacity_changed();
        }

        match result {
            // While an attempt may yet land, no answer may promise that nothing has started.
            Err(error) if table.uncertain.contains_key(uid) => {
                Err(Status::unavailable(error.message()))
            }
            result => result,
        }
    }
}

fn warn_of_overridden_keys(copy: &PodCopy, reporter: &Reporter) {
    if !copy.overridden_keys.is_empty() {
        let keys = copy.overridden_keys.join(", ");
        let message = format!("the copy has the provider's own values for {keys}");
        reporter.report(|status| status.add_event(true, "ReservedKeys", message));
    }
}

fn warn_of_alterations(sent: &PodCopy, stored: &RawObject, reporter: &Reporter) {
    let stored = parse_manifest(&stored.json).unwrap_or_default();
    if let Some(message) = alterations::describe_new_pod(&sent.manifest["spec"], &stored["spec"]) {
        reporter.report(|status| status.add_event(true, alterations::REASON, message));
    }
}
