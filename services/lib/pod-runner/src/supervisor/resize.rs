//! Gives a running container the resources of each new revision.

use std::time::Duration;

use farnode_pod::{
    manifest::PodSpec,
    resize::{needs_restart, resources_of},
};
use farnode_proto::provider::{Container, Pod, ResizeProblem};

use super::context::{Context, spec_of};
use crate::runtime::Sandbox;

/// The wait before a resize that failed is tried again.
const RETRY: Duration = Duration::from_secs(2);

/// Resizes the run in place for as long as it is polled. `started_as` is its spec at its start.
/// Never returns.
pub async fn follow<T>(context: &Context, started_as: &Container, sandbox: &dyn Sandbox) -> T {
    let name = &started_as.name;
    let mut revisions = context.pod.subscribe();
    loop {
        let pod = revisions.borrow_and_update().clone();
        let due = spec_of(&pod, name).filter(|spec| {
            let is_in_force = context.container(name).resources == Some(resources_of(spec));
            !is_in_force && !needs_restart(started_as, spec)
        });
        let result = due.map_or(Ok(()), |spec| sandbox.resize(spec));
        if let Some(spec) = due
            && result.is_ok()
        {
            context.change(name, |status| status.resources = Some(resources_of(spec)));
        }

        let has_failed = result.is_err();
        let has_news = note_result(context, name, result);
        if has_news || (due.is_some() && !has_failed) {
            context.save().await;
        }
        tokio::select! {
            _ = revisions.changed() => {}
            () = tokio::time::sleep(RETRY), if has_failed => {}
        }
    }
}

/// Forgets the resources of a run that has ended. The next one gets those of the newest revision.
pub fn run_ended(context: &Context, name: &str) {
    context.change(name, |status| status.resources = None);
    note_result(context, name, Ok(()));
}

/// Says so whenever a revision has other limits for the pod as a whole than it started with. No
/// runtime changes those. Never returns.
pub async fn refuse_for_pod<T>(context: &Context) -> T {
    let limits_of = |pod: &Pod| PodSpec::of(pod).unwrap_or_default().resources.limits;
    let mut revisions = context.pod.subscribe();
    let at_start = limits_of(&revisions.borrow_and_update());
    while revisions.changed().await.is_ok() {
        let mut why = None;
        if limits_of(&revisions.borrow_and_update()) != at_start {
            why = Some("its own limits cannot be resized".to_owned());
        }
        if note_problem(context, "the pod: ", "Infeasible", why) {
            context.save().await;
        }
    }
    std::future::pending().await
}

fn note_result(context: &Context, name: &str, result: Result<(), String>) -> bool {
    note_problem(
        context,
        &format!("container {name}: "),
        "Error",
        result.err(),
    )
}

/// Sets or clears the pod's problem, and returns whether that changed it. A pod shows one at a
/// time, and its message begins with its subject.
fn note_problem(context: &Context, subject: &str, reason: &str, why: Option<String>) -> bool {
    let problem = why.map(|why| ResizeProblem {
        reason: reason.to_owned(),
        message: format!("{subject}{why}"),
    });
    context.status.send_if_modified(|status| {
        let shown = status.resize_problem.as_ref();
        let is_anothers = shown.is_some_and(|shown| !shown.message.starts_with(subject));
        if is_anothers || status.resize_problem == problem {
            return false;
        }
        status.resize_problem = problem;
        true
    })
}
