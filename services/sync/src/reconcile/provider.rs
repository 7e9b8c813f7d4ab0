//! A turn's calls to the provider.

use std::time::Duration;

use farnode_clients::{provider::Session, within};
use farnode_kube::events;
use farnode_proto::{
    provider::{ApplyPodRequest, Capability, RemovePodRequest, Revision, StopPodRequest},
    time,
};
use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;
use tonic::Status;

use super::Turn;
use crate::{
    inputs::{Inputs, restart_policy},
    plan::FORCED_GRACE,
    status::{Notice, all_statuses},
};

impl Turn<'_> {
    pub(super) async fn apply(
        &mut self,
        session: &Session,
        source: &Pod,
        inputs: &Inputs,
        mut revision: Revision,
    ) {
        tracing::debug!(revision = revision.number, "applying");
        let mut pod = inputs.pod.clone();
        match self
            .shared
            .issuer
            .fill(source, &inputs.tokens, &mut self.memory.tokens, &mut pod)
            .await
        {
            Err(error) => {
                let notice = Notice::new(
                    "FailedMount",
                    format!("cannot get a service account token: {error}"),
                );
                self.memory
                    .note_unsent(revision.digest, session.id, notice, Instant::now());
            }
            Ok(renew_at) => {
                revision.tokens_renew_at = renew_at.map(time::from_timestamp);
                let request = ApplyPodRequest {
                    pod: Some(pod),
                    revision: Some(revision.clone()),
                    fencing_token: self.shared.term.token().await,
                };
                let result = within(self.shared.deadline, request, |request| async {
                    session.pods().apply_pod(request).await
                })
                .await;
                self.memory.note_apply(
                    revision,
                    restart_policy(source),
                    session.id,
                    result.as_ref().map(drop),
                    Instant::now(),
                );
            }
        }
        self.handle_setback(Some(source));
    }

    pub(super) async fn stop(&mut self, session: &Session, pod: Option<&Pod>, grace: Duration) {
        tracing::debug!(?grace, "stopping");
        let unknown = self.stop_pod(session, grace, false).await;
        if let Some(pod) =
            pod.filter(|_| matches!(unknown, Ok(false)) && self.memory.stop.is_none())
        {
            for container in all_statuses(pod).filter(|container| {
                container
                    .state
                    .as_ref()
                    .is_some_and(|state| state.running.is_some())
            }) {
                self.lane.events.routine(
                    events::about(pod),
                    "Killing",
                    &format!("Stopping container {}", container.name),
                );
            }
        }
        self.memory
            .note_stop(grace, session.id, unknown.as_ref().copied(), Instant::now());
        self.handle_setback(pod);
    }

    pub(super) async fn bury(&mut self, session: &Session, pod: Option<&Pod>) {
        tracing::debug!("leaving a tombstone");
        // The grace is for a provider that ignores `tombstone_only`.
        let unknown = self.stop_pod(session, FORCED_GRACE, true).await;
        self.memory
            .note_burial(session.id, unknown.as_ref().copied(), Instant::now());
        self.handle_setback(pod);
    }

    /// Returns whether the provider says that it does not hold the pod.
    async fn stop_pod(
        &self,
        session: &Session,
        grace: Duration,
        tombstone_only: bool,
    ) -> Result<bool, Status> {
        let request = StopPodRequest {
            uid: self.uid.to_string(),
            grace_period: Some(time::from_duration(grace)),
            fencing_token: self.shared.term.token().await,
            tombstone_only,
        };
        if !session.info.can(Capability::Pods) {
            return Ok(true);
        }
        let answer = within(self.shared.deadline, request, |request| async {
            session.pods().stop_pod(request).await
        });
        answer.await.map(|answer| answer.unknown)
    }

    pub(super) async fn remove(&mut self, session: &Session) {
        tracing::debug!("removing");
        let request = RemovePodRequest {
            uid: self.uid.to_string(),
            fencing_token: self.shared.term.token().await,
        };
        let result = within(self.shared.deadline, request, |request| async {
            session.pods().remove_pod(request).await
        })
        .await;
        self.memory
            .note_remove(session.id, result.as_ref().map(drop), Instant::now());
        self.handle_setback(None);
    }

    /// If the call failed, says so, and books its retry within the provider's budget.
    fn handle_setback(&mut self, pod: Option<&Pod>) {
        let Some(setback) = &mut self.memory.setback else {
            return;
        };
        if let Some(at) = &mut setback.retry_at {
            *at = (*at)
                .max(Instant::now() + self.shared.world.queue(&self.lane.provider).retry_turn());
        }
        if setback.failures.is_power_of_two() {
            tracing::warn!(
                failures = setback.failures,
                error = setback.notice.message,
                "a call for the pod failed"
            );
        }
        if let Some(pod) = pod {
            self.lane.events.warning(
                events::about(pod),
                &setback.notice.reason,
                &setback.notice.message,
            );
        }
    }
}
