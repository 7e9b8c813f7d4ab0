//! Creates a pod's copy in the remote, at most once however often the call is repeated.

use std::sync::Arc;

use farnode_core::names::is_dns_subdomain;
use farnode_proto::provider::Pod;
use farnode_provider_kit::{Reporter, Status};
use farnode_rules::resources;
use jiff::Timestamp;
use serde_json::json;
use tonic::Code;

use super::{sweep::SweepLocks, writer::RemoteObjectWriter};
use crate::{
    index::{
        foreign_services::ForeignServiceIndex,
        objects::RemoteObjectIndex,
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
        hand_back::UnplacedPod,
        neighbours::check_host_access,
        origin::{CopyOrigin, RemoteName},
        pod::{NeededCopy, PodCopy},
        pool::GroupKey,
        status,
    },
};

pub struct RemotePodStarter {
    pub api: Arc<RemoteApi>,
    pub origin: Arc<CopyOrigin>,
    pub pods: Arc<RemotePodIndex>,
    pub objects: Arc<RemoteObjectIndex>,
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
        self.pods
            .table()
            .track(&pod.uid, reporter.clone(), copy.name.clone(), group);
        let mut result = self.create_with_support(&pod.uid, &mut copy).await;

        // The watch may have seen the pod, whatever the answer was.
        if let Some(seen) = self.pods.get(&copy.name) {
            self.pods.observe(&seen);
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

        for needed in &copy.needs {
            self.check_needed_copy(namespace, needed).await?;
        }
        self.writer.ensure_account(namespace).await?;
        self.writer.put_tokens(copy).await?;
        self.create(uid, copy).await
    }

    /// Fails if the pod would use somebody else's object, or lacks one that it requires.
    async fn check_needed_copy(&self, namespace: &str, needed: &NeededCopy) -> Result<(), Status> {
        let kind = RemoteKind::Object(needed.kind);
        let name = RemoteName::new(namespace, &needed.name);
        // No object can have an invalid name, and such a name is not safe in a path.
        if self.objects.get(kind, &name).is_some() || !is_dns_subdomain(&needed.name) {
            return Ok(());
        }
        match self.api.get(kind, &name).await.map_err(mutation_status)? {
            Some(found) if !self.origin.owns(&found.labels) => Err(name_clash(kind, &name)),
            None if !needed.optional => Err(Status::failed_precondition(format!(
                "the {kind} {} has not arrived",
                needed.name
            ))),
            _ => Ok(()),
        }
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
