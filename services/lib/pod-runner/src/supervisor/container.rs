//! The life of one container: carries out what [`farnode_pod::Lifecycle`] says, run after run.

use farnode_pod::{ContainerAction, Wait};
use farnode_proto::provider::Pod;
use tokio::time::{Instant, sleep_until};

use super::{
    context::{Context, spec_of},
    run,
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
/// mend a failed pull.
async fn back_off(context: &Context, name: &str, wait: Wait, attempted: &Pod) {
    context.change(name, |status| status.wait(wait.reason, wait.message));
    context.save().await;
    tokio::select! {
        () = sleep_until(wait.until.into()) => {}
        () = context.stopping() => {}
        () = context.revised(|pod| pulls_differently(attempted, pod, name)) => {
            context.lifecycle.send_modify(|lifecycle| lifecycle.reset_backoff(name));
        }
    }
}

/// Whether a revision changes the container's image, or the secrets that it is pulled with.
fn pulls_differently(old: &Pod, new: &Pod, name: &str) -> bool {
    let image = |pod| spec_of(pod, name).map(|spec| &spec.image);
    image(old) != image(new) || old.image_pull_secrets != new.image_pull_secrets
}

/// Prepares a run of the container and, if that succeeds, runs it to its end.
async fn attempt(context: &Context, name: &str, pod: &Pod) {
    let Some(spec) = spec_of(pod, name) else {
        // No revision can drop a container, and a damaged one must not make this loop spin.
        return context.stopping().await;
    };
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
        prepared = context.runtime.prepare(pod, spec, context) => prepared,
    };
    match prepared {
        Ok(prepared) => {
            if !run::record_run(context, spec, prepared.image_id()).await {
                return;
            }
            let began = now();
            let cause = run::run_to_end(context, name, prepared).await;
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
