//! The life of one container: start, run, stop, restart.

use std::time::Duration;

use farnode_proto::{
    provider::{Container, ContainerStatus},
    time::to_duration,
};
use farnode_provider_kit::CrashLoop;
use rustix::process::Signal;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Context, process::Process};

/// Runs the container until it is done, or until the pod stops. Returns whether it is done.
pub async fn run(context: &Context, name: &str) -> bool {
    let mut crashes = CrashLoop::new(context.settings.restart_backoff);
    let mut wait = Duration::ZERO;
    let mut replaced = false;
    loop {
        let policy = context.pod.borrow().restart_policy();
        if !replaced
            && context.container(name).terminated().is_some_and(|ended| !policy.restarts_after(ended.exit_code))
        {
            context.save().await;
            return true;
        }
        if !wait.is_zero() && context.kill_at.borrow().is_none() {
            context.change(name, |status| CrashLoop::show(wait, status));
            context.save().await;
            tokio::select! {
                () = sleep(wait) => {}
                () = context.stopping() => {}
            }
        }
        let spec = context.pod.borrow().containers.iter().find(|spec| spec.name == name).cloned();
        let Some(spec) = spec.filter(|_| context.kill_at.borrow().is_none()) else {
            context.save().await;
            return false;
        };
        let began = Instant::now();
        replaced = run_once(context, &spec).await;
        wait = if replaced { Duration::ZERO } else { crashes.after_run(began.elapsed()) };
    }
}

/// One run. Returns whether it was ended to make way for a new image.
async fn run_once(context: &Context, spec: &Container) -> bool {
    let name = &spec.name;
    // On record before the process exists, so that no crash can make a run-once container run twice.
    context.change(name, |status| {
        ContainerStatus::start(status);
        (status.container_id, status.image) = (String::new(), spec.image.clone());
    });
    context.write().await;

    let process = match Process::start(context, spec, context.container(name).restart_count) {
        Ok(process) => process,
        Err(error) => {
            context.change(name, |status| status.terminate(128, "StartError", error.to_string()));
            return false;
        }
    };
    context.change(name, |status| status.container_id = process.id());

    let mut replaced = false;
    let group = process.group();
    let ending = async {
        let own_deadline = tokio::select! {
            () = context.stopping() => None,
            grace = image_change(context, spec) => Some(Instant::now() + grace),
        };
        replaced = own_deadline.is_some();
        group.signal(Signal::TERM);
        kill_time(context, own_deadline).await;
        group.signal(Signal::KILL);
        std::future::pending().await
    };
    let (exit_code, ()) = tokio::join!(
        async {
            tokio::select! {
                exit_code = process.wait() => exit_code,
                never = ending => never,
            }
        },
        context.save(),
    );
    context.change(name, |status| status.terminate(exit_code, "", String::new()));
    replaced
}

/// Resolves, with the pod's grace period, once a revision names another image for the container.
async fn image_change(context: &Context, spec: &Container) -> Duration {
    let changed = |new: &Container| new.name == spec.name && new.image != spec.image;
    let _ = context.pod.subscribe().wait_for(|pod| pod.containers.iter().any(changed)).await;
    to_duration(context.pod.borrow().termination_grace_period)
}

/// Resolves at the container's own deadline or at the pod's, which can move closer meanwhile.
async fn kill_time(context: &Context, own: Option<Instant>) {
    let mut pods = context.kill_at.subscribe();
    loop {
        let Some(at) = own.into_iter().chain(*pods.borrow_and_update()).min() else { return };
        tokio::select! {
            () = sleep_until(at) => return,
            _ = pods.changed() => {}
        }
    }
}
