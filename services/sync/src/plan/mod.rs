//! What to do next for one pod. Pure: the caller performs the step, notes its result, and asks again.
//!
//! A pod is in one of four situations, each with its function: the provider cannot be reached, it holds the pod,
//! it does not, or the cluster no longer has the pod.

use std::{collections::BTreeMap, time::Duration};

use farnode_kube::{keys, pods};
use farnode_proto::{
    provider::{self as proto, RestartPolicy, Revision},
    time::to_timestamp,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use tokio::time::Instant;

use crate::{
    inputs::{Hold, grace_period, restart_policy},
    memory::{Call, Memory},
    status::{self, Notice, Report},
    world::NodeFacts,
};

/// The grace of a pod that was deleted with none, as a kubelet gives it.
pub const FORCED_GRACE: Duration = Duration::from_secs(2);

/// After a start or a stop, a passing state is kept back this long, so that a quick pod costs one status write.
const SETTLE: Duration = Duration::from_millis(500);

/// How long a provider's watch gets to show the effect of a call, before we look for ourselves.
const REPORT_WAIT: Duration = Duration::from_secs(5);

/// How long a provider may be unreachable before the pods that wait for it say so.
const QUIET_OUTAGE: Duration = Duration::from_secs(3);

/// How often a pod that the provider has and the cache lacks is looked up again.
const ORPHAN_RECHECK: Duration = Duration::from_secs(10);

pub struct Facts<'a> {
    /// `None` if the cache does not have the pod.
    pub pod: Option<&'a Pod>,
    pub observed: Option<&'a proto::PodStatus>,
    pub link: Result<Link<'a>, Outage<'a>>,
    pub node: &'a NodeFacts,
    pub memory: &'a Memory,
    pub now: Instant,
    pub time: Timestamp,
    /// How long a pod that its provider is taking away may take to end before it is replaced.
    pub disruption_timeout: Duration,
}

#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub session: u64,
    pub snapshot_begun: Instant,
    pub durable: bool,
    /// What the provider should have, or why it can be sent nothing. `None` for a pod that is not to be sent.
    pub wanted: Option<Result<Wanted<'a>, &'a Hold>>,
}

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub digest: &'a str,
    /// Something that is missing, which keeps the pod from starting but not from being updated.
    pub gap: Option<&'a Notice>,
}

#[derive(Clone, Copy)]
pub struct Outage<'a> {
    pub since: Instant,
    pub error: &'a str,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Rest,
    Wait(Duration),
    /// Read the pod from the API server, since the cache may be behind.
    Confirm,
    /// Judge whether the pod fits its node.
    Admit,
    /// Ask the provider for a new snapshot.
    Resnapshot,
    Apply(Revision),
    Stop(Duration),
    /// Keep the pod from starting, but let it run if it already does.
    Bury,
    Remove,
    Write(Box<PodStatus>),
    /// Write a status that marks the pod as dispatched.
    Mark(Box<PodStatus>),
    /// Delete the pod from the cluster, with no grace.
    Delete,
    /// Delete it with its own grace. Its controller then decides whether to wait for its end.
    Evict,
    /// Nothing is left of the pod on either side.
    Forget,
}

impl Step {
    /// This step if it does something, else the other; of two waits, the shorter.
    fn or(self, other: impl FnOnce() -> Step) -> Step {
        match self {
            Step::Rest => other(),
            Step::Wait(wait) => match other() {
                Step::Rest => Step::Wait(wait),
                Step::Wait(other) => Step::Wait(wait.min(other)),
                step => step,
            },
            step => step,
        }
    }
}

pub fn next_step(facts: &Facts) -> Step {
    match (facts.pod.filter(|_| !facts.memory.gone), facts.link) {
        (None, Ok(link)) => facts.orphaned(link),
        (None, Err(_)) if facts.observed.is_none() && facts.memory.sent.is_none() => Step::Forget,
        (None, Err(_)) => Step::Wait(ORPHAN_RECHECK),
        // Without a Node, all that is still ours to do is to end pods.
        (Some(pod), _) if !facts.node.exists && stop_grace(pod).is_none() => Step::Rest,
        (Some(pod), _) if facts.is_withheld(pod) => facts.withheld(pod),
        (Some(pod), Err(outage)) => facts.unreachable(pod, outage),
        (Some(pod), Ok(link)) => {
            let step = facts.observed.map_or_else(
                || facts.absent(pod, link),
                |observed| facts.held(pod, observed, link),
            );
            step.or(|| {
                active_deadline(pod)
                    .and_then(|deadline| facts.time_until(deadline))
                    .map_or(Step::Rest, Step::Wait)
            })
        }
    }
}

/// Whether the next step is to stop or finish the pod, whatever its inputs, so that they need not be built.
pub fn ignores_inputs(pod: &Pod, memory: &Memory) -> bool {
    pod.metadata.deletion_timestamp.is_some() && memory.stop.is_none() && memory.setback.is_none()
}

/// The grace period, if the cluster wants the pod stopped.
fn stop_grace(pod: &Pod) -> Option<Duration> {
    let seconds = pod
        .metadata
        .deletion_grace_period_seconds
        .and_then(|seconds| u64::try_from(seconds).ok());
    let grace = seconds
        .filter(|seconds| *seconds > 0)
        .map_or(FORCED_GRACE, Duration::from_secs);
    (pod.metadata.deletion_timestamp.is_some() || status::is_terminal(pod.status.as_ref()))
        .then_some(grace)
}

/// When a pod that has not ended runs out of its `activeDeadlineSeconds`.
fn active_deadline(pod: &Pod) -> Option<Timestamp> {
    let started = pod
        .status
        .as_ref()
        .filter(|status| !status::is_terminal(Some(status)))?
        .start_time
        .as_ref()?;
    started
        .0
        .checked_add(Duration::from_secs(
            pod.spec
                .as_ref()?
                .active_deadline_seconds?
                .try_into()
                .ok()?,
        ))
        .ok()
}

fn deadline_exceeded() -> Notice {
    Notice::new(
        "DeadlineExceeded",
        "Pod was active on the node longer than the specified deadline",
    )
}

/// Whether running the pod again would repeat work that must be done once.
fn is_run_once(pod: &Pod) -> bool {
    let apps = pod
        .status
        .iter()
        .flat_map(|status| status.container_statuses.iter().flatten());
    let mut exits = apps.filter_map(|app| Some(app.state.as_ref()?.terminated.as_ref()?.exit_code));
    let policy = restart_policy(pod);
    policy == RestartPolicy::Never || exits.any(|code| !policy.restarts_after(code))
}

impl Facts<'_> {
    /// Whether it is a DaemonSet's pod that no provider has, or is to get.
    fn is_withheld(&self, pod: &Pod) -> bool {
        let never_sent = self.observed.is_none()
            && self.memory.sent.is_none()
            && (self.link.is_ok() || !self.may_have_run(pod));
        never_sent && pods::is_unwelcome_daemon(&pod.metadata)
    }

    /// It stays Pending, since its DaemonSet would replace a failed pod without end.
    fn withheld(&self, pod: &Pod) -> Step {
        if stop_grace(pod).is_some() {
            return self.finish(pod, Report::Ended(None));
        }
        let message = format!(
            "DaemonSet pods do not run on virtual nodes. While this one is Pending it uses up the DaemonSet's \
             maxUnavailable, which stalls its rollouts on real nodes too. To cure that, give the DaemonSet the \
             required node affinity {{key: {}, operator: DoesNotExist}}, or run farnode taint with \
             --exclude-daemonsets. To run the pod here, annotate its template {}=true.",
            keys::PROVIDER,
            keys::ALLOW_DAEMONSET,
        );
        self.write(
            pod,
            self.derive(
                pod,
                Report::Waiting(Some(&Notice::new("DaemonSetNotAllowed", message))),
            ),
        )
    }

    /// Unreachable never means gone: nothing ends here.
    fn unreachable(&self, pod: &Pod, outage: Outage) -> Step {
        if status::is_terminal(pod.status.as_ref()) {
            return self.finish(pod, Report::Ended(None));
        }
        if stop_grace(pod).is_none() && !self.may_have_run(pod) {
            let notice = Notice::new(
                "ProviderUnavailable",
                format!(
                    "provider {} cannot be reached: {}",
                    self.node.provider, outage.error
                ),
            );
            return self.after(outage.since + QUIET_OUTAGE, || {
                self.write(pod, status::unjudged(pod, &notice, self.node, self.time))
            });
        }
        if self.node.ready {
            Step::Rest
        } else {
            self.write(pod, status::unready(pod, self.time))
        }
    }

    fn held(&self, pod: &Pod, observed: &proto::PodStatus, link: Link) -> Step {
        let overdue = active_deadline(pod).filter(|deadline| self.time >= *deadline);
        if status::has_ended(pod, observed) {
            // It may have ended in time, while nobody looked.
            let ends = observed.containers.iter().map(|container| {
                container
                    .terminated()
                    .and_then(|ended| to_timestamp(ended.finished_at))
            });
            let late = overdue.is_some_and(|deadline| {
                ends.into_iter()
                    .any(|end| end.map_or(observed.stopped, |end| end >= deadline))
            });
            return self.finish(
                pod,
                Report::Observed(observed, late.then(deadline_exceeded).as_ref()),
            );
        }
        let grace = stop_grace(pod)
            .into_iter()
            .chain(overdue.map(|_| grace_period(pod)))
            .min();
        let stop = grace.map_or(Step::Rest, |grace| self.stop(grace, link));
        if status::is_terminal(pod.status.as_ref()) {
            return stop;
        }
        // Only the last failure is remembered, so two failing calls in turn would erase each other's back-off.
        let call = if stop == Step::Rest {
            self.update(observed, link)
        } else {
            stop
        };
        call.or(|| {
            let notice = self.memory.setback.as_ref().map(|setback| &setback.notice);
            let status = self.derive(pod, Report::Observed(observed, notice));
            let starting = status.phase.as_deref() == Some("Pending") && !status::was_taken(pod);
            match self
                .memory
                .stop
                .map(|stop| stop.at)
                .or(self.memory.accepted_at.filter(|_| starting))
            {
                Some(began) => self.after(began + SETTLE, || self.write(pod, status)),
                None => self.write(pod, status),
            }
        })
        .or(|| self.replace_if_stuck(pod, observed))
    }

    fn replace_if_stuck(&self, pod: &Pod, observed: &proto::PodStatus) -> Step {
        let replaceable = observed.disruption.is_some()
            && stop_grace(pod).is_none()
            && pods::controller(&pod.metadata).is_some();
        let due = status::disrupted_since(pod)
            .filter(|_| replaceable)
            .and_then(|since| since.checked_add(self.disruption_timeout).ok());
        due.map_or(Step::Rest, |due| {
            self.time_until(due).map_or(Step::Evict, Step::Wait)
        })
    }

    /// Sends the next revision if the provider's is not the wanted one, or a token in it is due.
    fn update(&self, observed: &proto::PodStatus, link: Link) -> Step {
        let Some(Ok(Wanted { digest, .. })) = link.wanted else {
            return Step::Rest;
        };
        let held = observed.revision.clone().unwrap_or_default();
        match &self.memory.sent {
            // A revision whose fate is unknown could still land, so even the old content needs a newer number.
            Some((sent, accepted)) if sent.number > held.number => {
                let echo_due = self
                    .memory
                    .accepted_at
                    .is_some_and(|at| at >= link.snapshot_begun);
                if *accepted && sent.digest == digest && echo_due {
                    return Step::Rest;
                }
            }
            _ if held.digest == digest => {
                match to_timestamp(held.tokens_renew_at).map(|due| self.time_until(due)) {
                    None => return Step::Rest,
                    Some(Some(wait)) => return Step::Wait(wait),
                    Some(None) => {}
                }
            }
            _ => {}
        }
        self.call(
            Call::Apply(digest.to_owned()),
            link,
            Step::Apply(self.revision(digest, held.number, held.earlier_restarts)),
        )
    }

    fn absent(&self, pod: &Pod, link: Link) -> Step {
        if status::is_terminal(pod.status.as_ref()) && self.memory.sent.is_none() {
            return self.finish(pod, Report::Ended(None));
        }
        if stop_grace(pod).is_some() {
            return self.end(pod, None, link);
        }
        if active_deadline(pod).is_some_and(|deadline| self.time >= deadline) {
            return self.end(pod, Some(&deadline_exceeded()), link);
        }
        if let Some(accepted_at) = self
            .memory
            .accepted_at
            .filter(|at| *at >= link.snapshot_begun)
        {
            return self.after(accepted_at + REPORT_WAIT, || Step::Resnapshot);
        }

        let marked_elsewhere = !self.memory.marked
            || self
                .memory
                .uncertain_in
                .is_some_and(|session| session != link.session);
        let lost = self.may_have_run(pod) || (status::is_dispatched(pod) && marked_elsewhere);
        // A stale cache could hide that the pod has already run, or has ended.
        if (lost || is_run_once(pod))
            && self
                .memory
                .confirmed_at
                .is_none_or(|at| at < link.snapshot_begun)
        {
            return Step::Confirm;
        }
        if lost && is_run_once(pod) {
            let message = format!(
                "provider {} no longer has this pod, which may have run and must not run twice",
                self.node.provider
            );
            return self.end(pod, Some(&Notice::new("ProviderLostPod", message)), link);
        }
        // What the scheduler has placed is not judged again, nor what may have started.
        if !lost && !self.memory.judged && !status::is_scheduled(pod) {
            return Step::Admit;
        }
        if let Some(refusal) = &self.memory.refusal {
            return self.end(pod, Some(refusal), link);
        }
        match link.wanted {
            Some(Ok(Wanted { digest, gap: None })) => self.start(pod, digest, link),
            Some(Err(Hold::Refuse(notice))) if restart_policy(pod) != RestartPolicy::Always => {
                self.end(pod, Some(notice), link)
            }
            Some(
                Ok(Wanted {
                    gap: Some(notice), ..
                })
                | Err(Hold::Wait(notice) | Hold::Refuse(notice)),
            ) => self.write(pod, self.derive(pod, Report::Waiting(Some(notice)))),
            Some(Err(Hold::Loading)) | None => Step::Rest,
        }
    }

    fn start(&self, pod: &Pod, digest: &str, link: Link) -> Step {
        let earlier = status::all_statuses(pod).filter(|container| status::has_run(container));
        let earlier = earlier
            .map(|container| {
                (
                    container.name.clone(),
                    container.restart_count.unsigned_abs() + 1,
                )
            })
            .collect();
        let notice = self.memory.setback.as_ref().map(|setback| &setback.notice);
        let waiting = || self.derive(pod, Report::Waiting(notice));
        match self.call(
            Call::Apply(digest.to_owned()),
            link,
            Step::Apply(self.revision(digest, 0, earlier)),
        ) {
            Step::Apply(_) if !link.durable && is_run_once(pod) && !status::is_dispatched(pod) => {
                let mut status = waiting();
                status::set_dispatched(pod, &mut status, true, self.time);
                Step::Mark(status.into())
            }
            step => step.or(|| {
                let mut status = waiting();
                // Every attempt was declined, so a restart of sync need not take the pod for lost.
                if status::is_dispatched(pod) && self.memory.uncertain_in.is_none() {
                    status::set_dispatched(pod, &mut status, false, self.time);
                }
                self.write(pod, status)
            }),
        }
    }

    /// Ends a pod that the provider does not list. A tombstone comes first: it keeps a late apply from starting the
    /// pod, and the answer says whether one already has. Then a pod that is still wanted is not ended after all.
    fn end(&self, pod: &Pod, notice: Option<&Notice>, link: Link) -> Step {
        // One that the provider has had and lost could only be there now as a second run.
        let unseen = !self.may_have_run(pod);
        let burial = self
            .memory
            .burial
            .filter(|burial| unseen && burial.session == link.session);
        let tombstone = match (burial, stop_grace(pod)) {
            (Some(_), _) => (Step::Rest, burial),
            (None, None) if unseen => (self.call(Call::Bury, link, Step::Bury), None),
            (None, grace) => (
                self.stop(grace.unwrap_or(FORCED_GRACE), link),
                self.memory.stop,
            ),
        };
        match tombstone {
            (Step::Rest, Some(stop)) if stop.unknown || stop.at < link.snapshot_begun => {
                self.finish(pod, Report::Ended(notice))
            }
            (Step::Rest, Some(stop)) => self.after(stop.at + REPORT_WAIT, || Step::Resnapshot),
            (step, _) => step,
        }
    }

    /// For a pod of which nothing runs: the terminal status, once, and then the deletion that was asked for.
    fn finish(&self, pod: &Pod, report: Report) -> Step {
        if !status::is_terminal(pod.status.as_ref()) {
            self.write(pod, self.derive(pod, report))
        } else if pod
            .metadata
            .deletion_grace_period_seconds
            .is_some_and(|seconds| seconds > 0)
        {
            Step::Delete
        } else {
            Step::Rest
        }
    }

    fn orphaned(&self, link: Link) -> Step {
        let memory = self.memory;
        let removed = memory.removed_in == Some(link.session);
        match self.observed {
            None if removed || memory.sent.is_none() => Step::Forget,
            _ if removed => Step::Rest,
            // Only what may still run is worth a request.
            Some(observed) if observed.stopped && (memory.gone || memory.deleted) => {
                self.call(Call::Remove, link, Step::Remove)
            }
            _ if !memory.gone => self.after(
                memory
                    .confirmed_at
                    .map_or(self.now, |at| at + ORPHAN_RECHECK),
                || Step::Confirm,
            ),
            None => self.call(Call::Remove, link, Step::Remove),
            Some(_) => match (self.stop(FORCED_GRACE, link), memory.stop) {
                (Step::Rest, Some(stop)) => self.after(stop.at + stop.grace + REPORT_WAIT, || {
                    self.call(Call::Remove, link, Step::Remove)
                }),
                (step, _) => step,
            },
        }
    }

    /// `Rest` once this provider process knows of a grace period at least as short.
    fn stop(&self, grace: Duration, link: Link) -> Step {
        match self.memory.stop {
            Some(stop) if stop.session == link.session && stop.grace <= grace => Step::Rest,
            _ => self.call(Call::Stop, link, Step::Stop(grace)),
        }
    }

    /// The step, unless the same call has failed and its retry is not due.
    fn call(&self, call: Call, link: Link, step: Step) -> Step {
        match self
            .memory
            .setback
            .as_ref()
            .filter(|setback| setback.call == call && setback.session == link.session)
        {
            None => step,
            Some(setback) => setback
                .retry_at
                .map_or(Step::Rest, |at| self.after(at, || step)),
        }
    }

    /// A repeated call keeps its number. New content gets one above all that the provider may have seen.
    fn revision(
        &self,
        digest: &str,
        held: u64,
        earlier_restarts: BTreeMap<String, u32>,
    ) -> Revision {
        let number = match &self.memory.sent {
            Some((sent, _)) if sent.digest == digest && sent.number > held => sent.number,
            sent => sent
                .as_ref()
                .map_or(0, |(sent, _)| sent.number)
                .max(held)
                .saturating_add(1),
        };
        Revision {
            number,
            digest: digest.to_owned(),
            earlier_restarts,
            tokens_renew_at: None,
        }
    }

    fn may_have_run(&self, pod: &Pod) -> bool {
        self.memory.taken || status::was_taken(pod)
    }

    fn derive(&self, pod: &Pod, report: Report) -> PodStatus {
        status::derive(pod, report, self.node, self.time)
    }

    fn write(&self, pod: &Pod, status: PodStatus) -> Step {
        let altered = self.memory.altered.as_deref();
        let futile = altered.is_some_and(|(sent, version)| {
            *sent == status && pod.metadata.resource_version.as_ref() == Some(version)
        });
        if futile || pod.status.as_ref() == Some(&status) {
            Step::Rest
        } else {
            Step::Write(status.into())
        }
    }

    /// `None` once that time has come.
    fn time_until(&self, due: Timestamp) -> Option<Duration> {
        Duration::try_from(self.time.duration_until(due))
            .ok()
            .filter(|wait| !wait.is_zero())
    }

    fn after(&self, due: Instant, step: impl FnOnce() -> Step) -> Step {
        if self.now < due {
            Step::Wait(due - self.now)
        } else {
            step()
        }
    }
}

#[cfg(test)]
mod tests;
