//! When each of a pod's containers starts, waits, restarts and ends.
//!
//! A supervisor asks [`Lifecycle::next_action`] what to do with a container, does it, and reports
//! back what happened. Time is an argument.

use std::time::{Duration, Instant};

use farnode_proto::provider::{ContainerStatus, Pod, RestartPolicy, RestartRule};

use crate::{
    crash_loop::{CRASH_LOOP_REASON, CrashLoop, crash_loop_message},
    prepare::{PrepareError, Wait},
    role::ContainerRole,
};

/// What to do with a container that does not run.
#[derive(Clone, Debug, PartialEq)]
pub enum ContainerAction {
    /// Do nothing until an earlier container has come further.
    WaitForTurn,
    /// Show why it waits, and ask again when the wait is over.
    Wait(Wait),
    /// Prepare a run, and start it.
    Start,
    /// Record the outcome: the container does not run again under this supervisor.
    Finish(ContainerOutcome),
}

/// Why a container will not run again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContainerOutcome {
    /// It has ended, with no restart due.
    Done,
    /// It is an init container that has failed for good.
    Fatal,
    /// The pod is stopping.
    Interrupted,
}

/// Why a run was stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopCause {
    /// The whole pod stops.
    PodStopping,
    /// A revision names another image.
    NewImage,
    /// A revision changes a resource that the container takes only at its start.
    Resized,
    /// A probe or the postStart hook failed.
    Unhealthy,
}

/// A point that a run has reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Milestone {
    /// Its process exists, and its postStart hook has returned.
    Launched,
    /// Its startup probe has passed too.
    Started,
}

/// What is remembered of a pod's containers, besides their statuses. A new supervisor starts
/// afresh.
#[derive(Clone, Debug)]
pub struct Lifecycle {
    /// In the order in which they start.
    containers: Vec<TrackedContainer>,
    backoff_base: Duration,
}

/// What is remembered of one container.
#[derive(Clone, Debug)]
struct TrackedContainer {
    name: String,
    role: ContainerRole,
    restart: RestartPolicy,
    /// An exit code that one of these matches has it restart, whatever `restart` says.
    restart_rules: Vec<RestartRule>,
    /// It no longer holds up the containers after it.
    unblocks_next: bool,
    /// We stopped its last run, so it runs again whatever its exit code was.
    is_owed_a_run: bool,
    crashes: CrashLoop,
    failed_preparations: u32,
    /// The waits before its next start, the one that ends soonest first.
    waits: Vec<Wait>,
    /// Set once it will not run again.
    outcome: Option<ContainerOutcome>,
}

impl Lifecycle {
    /// The life cycle of a pod in which nothing has started. `backoff_base` is the first wait
    /// between restarts, and between pulls.
    pub fn new(pod: &Pod, backoff_base: Duration) -> Self {
        let mut lifecycle = Self {
            containers: Vec::new(),
            backoff_base,
        };
        lifecycle.add_new_containers(pod);
        lifecycle
    }

    /// Takes on the containers that a revision adds, and returns their names.
    pub fn add_new_containers(&mut self, pod: &Pod) -> Vec<String> {
        let mut added = Vec::new();
        for (spec, role) in ContainerRole::of_each(pod) {
            if self.position(&spec.name).is_some() {
                continue;
            }
            let policy = match spec.restart_policy() {
                RestartPolicy::Unspecified => pod.restart_policy(),
                own => own,
            };
            self.containers.push(TrackedContainer {
                name: spec.name.clone(),
                role,
                restart: role.restart_rule(policy),
                restart_rules: spec.restart_rules.clone(),
                unblocks_next: false,
                is_owed_a_run: false,
                crashes: CrashLoop::new(self.backoff_base),
                failed_preparations: 0,
                waits: Vec::new(),
                outcome: None,
            });
            added.push(spec.name.clone());
        }
        added
    }

    /// The containers' names, in the order in which they start.
    pub fn names(&self) -> Vec<String> {
        self.containers
            .iter()
            .map(|container| container.name.clone())
            .collect()
    }

    /// What to do next with the container that has this status, and does not run. A container that
    /// the pod lacks counts as done.
    pub fn next_action(
        &self,
        status: &ContainerStatus,
        pod_is_stopping: bool,
        now: Instant,
    ) -> ContainerAction {
        let Some(position) = self.position(&status.name) else {
            return ContainerAction::Finish(ContainerOutcome::Done);
        };
        let container = &self.containers[position];
        let earlier = &self.containers[..position];
        let has_turn = container.role == ContainerRole::Ephemeral
            || earlier.iter().all(|container| container.unblocks_next);
        if !has_turn && !pod_is_stopping {
            return ContainerAction::WaitForTurn;
        }
        if let Some(outcome) = container.final_outcome(status) {
            return ContainerAction::Finish(outcome);
        }
        if pod_is_stopping {
            return ContainerAction::Finish(ContainerOutcome::Interrupted);
        }
        match container.waits.iter().find(|wait| wait.until > now) {
            Some(wait) => ContainerAction::Wait(wait.clone()),
            None => ContainerAction::Start,
        }
    }

    /// Notes that a run could not be prepared. That never ends a container: it is tried again.
    pub fn prepare_failed(&mut self, name: &str, error: &PrepareError, now: Instant) {
        let base = self.backoff_base;
        let Some(container) = self.container_mut(name) else {
            return;
        };
        // As under a kubelet, an app container that cannot start holds up no other.
        if container.role == ContainerRole::App {
            container.unblocks_next = true;
        }

        container.failed_preparations = container.failed_preparations.saturating_add(1);
        container.waits = error.waits(container.failed_preparations, base, now);
    }

    /// Notes how far a run has come, which may let the next container start.
    pub fn reached(&mut self, name: &str, milestone: Milestone) {
        let Some(container) = self.container_mut(name) else {
            return;
        };
        let lets_next_start = match container.role {
            ContainerRole::Init | ContainerRole::Ephemeral => false,
            ContainerRole::Sidecar => milestone == Milestone::Started,
            ContainerRole::App => true,
        };
        if lets_next_start {
            container.unblocks_next = true;
        }
    }

    /// Notes the end of a run of this length. `cause` is why it was stopped, if it was.
    pub fn run_ended(
        &mut self,
        name: &str,
        cause: Option<StopCause>,
        length: Duration,
        now: Instant,
    ) {
        let Some(container) = self.container_mut(name) else {
            return;
        };
        if container.role == ContainerRole::App {
            container.unblocks_next = true;
        }
        container.failed_preparations = 0;
        container.is_owed_a_run = match cause {
            Some(StopCause::NewImage | StopCause::Resized) => true,
            Some(StopCause::Unhealthy) => container.restart != RestartPolicy::Never,
            Some(StopCause::PodStopping) | None => false,
        };

        container.waits.clear();
        if !matches!(cause, Some(StopCause::NewImage | StopCause::Resized)) {
            let wait = container.crashes.after_run(length);
            container.waits.push(Wait {
                until: now + wait,
                reason: CRASH_LOOP_REASON,
                message: crash_loop_message(wait, name),
            });
        }
    }

    /// Forgets a container's failures, since what caused them may have been mended.
    pub fn reset_backoff(&mut self, name: &str) {
        let base = self.backoff_base;
        let Some(container) = self.container_mut(name) else {
            return;
        };
        container.crashes = CrashLoop::new(base);
        container.failed_preparations = 0;
        container.waits.clear();
    }

    /// Notes that [`ContainerAction::Finish`] was carried out.
    pub fn finished(&mut self, name: &str, outcome: ContainerOutcome) {
        let Some(container) = self.container_mut(name) else {
            return;
        };
        if outcome == ContainerOutcome::Done {
            container.unblocks_next = true;
        }
        container.outcome = Some(outcome);
    }

    /// Whether the pod has come to its end by itself, so that only its sidecars and ephemeral
    /// containers are left to stop.
    pub fn is_over(&self) -> bool {
        let has_failed = self
            .containers
            .iter()
            .any(|container| container.outcome == Some(ContainerOutcome::Fatal));
        let mut apps = self
            .containers
            .iter()
            .filter(|container| container.role == ContainerRole::App);
        has_failed || apps.all(|app| app.outcome == Some(ContainerOutcome::Done))
    }

    /// Whether a container of a stopping pod may be asked to end. A sidecar waits for all that
    /// started after it, but for ephemeral containers.
    pub fn may_stop(&self, name: &str) -> bool {
        let Some(position) = self.position(name) else {
            return true;
        };
        if self.containers[position].role != ContainerRole::Sidecar {
            return true;
        }
        let later = &self.containers[position + 1..];
        later.iter().all(|container| {
            container.outcome.is_some() || container.role == ContainerRole::Ephemeral
        })
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.containers
            .iter()
            .position(|container| container.name == name)
    }

    fn container_mut(&mut self, name: &str) -> Option<&mut TrackedContainer> {
        self.containers
            .iter_mut()
            .find(|container| container.name == name)
    }
}

impl TrackedContainer {
    fn restarts_after(&self, exit_code: i32) -> bool {
        // No rule has an init container that has succeeded run again.
        if self.role == ContainerRole::Init && exit_code == 0 {
            return false;
        }
        let mut rules = self.restart_rules.iter();
        rules.any(|rule| rule.matches(exit_code)) || self.restart.restarts_after(exit_code)
    }

    /// The outcome, if the container has exited and no restart is due.
    fn final_outcome(&self, status: &ContainerStatus) -> Option<ContainerOutcome> {
        let exit_code = status.terminated()?.exit_code;
        if self.is_owed_a_run || self.restarts_after(exit_code) {
            None
        } else if self.role == ContainerRole::Init && exit_code != 0 {
            Some(ContainerOutcome::Fatal)
        } else {
            Some(ContainerOutcome::Done)
        }
    }
}

#[cfg(test)]
mod tests;
