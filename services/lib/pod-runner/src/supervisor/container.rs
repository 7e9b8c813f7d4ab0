//! The life of one container: carries out what [`farnode_pod::Lifecycle`] says, run after run.

use farnode_pod::{ContainerAction, PrepareError, Wait, paths};
use farnode_proto::provider::{Container, Pod};
use tokio::time::{Instant, sleep_until};

use super::{
    context::{Context, spec_of},
    file_variables::FileValues,
    run::{self, ReadyRun},
};

/// Waits, starts and restarts the container until it will not run again.
pub async fn run_until_finished(context: &Context, name: &str) {
    let mut lifecycle = context.lifecycle.subscribe();
    // The revision of the last attempt to run it.
    let mut attempted = context.pod.borrow().clone();
    loop {
        let status = context.container(name);
        let is_stopping = context.is_stopping();
        let action = lifecycle
            .borrow_and_update()
            .next_action(&status, is_stopping, now());
        match action {
            ContainerAction::WaitForTurn => tokio::select! {
                _ = lifecycle.changed() => {}
                () = context.stopping() => {}
            },
            ContainerAction::Wait(wait) => back_off(context, name, wait, &attempted).await,
            ContainerAction::Start => {
                attempted = context.pod.borrow().clone();
                attempt(context, name, &attempted).await;
            }
            ContainerAction::Finish(outcome) => {
                context
                    .lifecycle
                    .send_modify(|lifecycle| lifecycle.finished(name, outcome));
                return;
            }
        }
    }
}

/// tokio's clock, which tests can pause.
fn now() -> std::time::Instant {
    Instant::now().into_std()
}

/// Shows the wait and sits it out. The pod's stop cuts it short, and so does a revision that may
/// mend its cause.
async fn back_off(context: &Context, name: &str, wait: Wait, attempted: &Pod) {
    context.change(name, |status| status.wait(wait.reason, wait.message));
    context.save().await;
    tokio::select! {
        () = sleep_until(wait.until.into()) => {}
        () = context.stopping() => {}
        () = context.revised(|pod| may_mend(attempted, pod, name)) => {
            context.lifecycle.send_modify(|lifecycle| lifecycle.reset_backoff(name));
        }
    }
}

/// Whether a revision changes the container's image, the secrets that it is pulled with, its limits,
/// or what it lacks.
fn may_mend(old: &Pod, new: &Pod, name: &str) -> bool {
    let (Some(before), Some(after)) = (spec_of(old, name), spec_of(new, name)) else {
        return false;
    };
    let lacks_something_else = before.unresolved
        && (!after.unresolved || before.unresolved_message != after.unresolved_message);
    before.image != after.image
        || before.limits != after.limits
        || old.image_pull_secrets != new.image_pull_secrets
        || lacks_something_else
}

/// Says why the container is refused, if it is an ephemeral one. The provider has judged the others.
fn admit(context: &Context, pod: &Pod, spec: &Container) -> Result<(), String> {
    let mut ephemeral = pod.ephemeral_containers.iter();
    if spec.unresolved || !ephemeral.any(|debug| debug.name == spec.name) {
        return Ok(());
    }
    paths::check_one(pod, spec)?;
    context.runtime.admit_ephemeral(pod, spec)
}

async fn prepare(context: &Context, pod: &Pod, spec: &Container) -> Result<ReadyRun, PrepareError> {
    if spec.unresolved {
        return Err(PrepareError::Config(spec.unresolved_message.clone()));
    }
    let file_values = FileValues::read(&context.dir, spec).map_err(PrepareError::Config)?;
    let filled = file_values
        .fill_in(pod, spec)
        .map_err(PrepareError::Config)?;
    Ok(ReadyRun {
        prepared: context.runtime.prepare(pod, &filled, context).await?,
        file_values,
    })
}

/// Prepares a run of the container and, if that succeeds, runs it to its end.
async fn attempt(context: &Context, name: &str, pod: &Pod) {
    let Some(spec) = spec_of(pod, name) else {
        // No revision can drop a container, and a damaged one must not make this loop spin.
        return context.stopping().await;
    };
    if let Err(why) = admit(context, pod, spec) {
        return context.change(name, |status| status.terminate(128, "StartError", why));
    }
    // Preparing can take long, and a container that shows as ended meanwhile could end its pod.
    context.change(name, |status| {
        if status.terminated().is_some() {
            status.wait("", String::new());
        }
    });

    let prepared = tokio::select! {
        biased;
        () = context.stopping() => return,
        () = context.new_image(spec) => return,
        prepared = prepare(context, pod, spec) => prepared,
    };
    match prepared {
        Ok(ready) => {
            if !run::record_run(context, spec, ready.prepared.image_id()).await {
                return;
            }
            let began = now();
            let cause = run::run_to_end(context, name, ready).await;
            context
                .lifecycle
                .send_modify(|lifecycle| lifecycle.run_ended(name, cause, now() - began, now()));
        }
        Err(error) => {
            context.change(name, |status| {
                status.image.clone_from(&spec.image);
                status.image_id.clear();
            });
            context
                .lifecycle
                .send_modify(|lifecycle| lifecycle.prepare_failed(name, &error, now()));
        }
    }
}
