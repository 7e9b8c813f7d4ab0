//! The life of one container: its turn to start, its runs, and the waits between them.

use std::time::Duration;

use farnode_proto::provider::RestartPolicy;
use farnode_provider_kit::CrashLoop;
use tokio::time::{Instant, sleep};

use super::{
    Context,
    run::{self, Cause},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    /// It has ended, with no restart due.
    Done,
    /// It is an init container that has failed for good.
    Fatal,
    /// The pod is stopping.
    Interrupted,
}

/// Runs the container at this index of the pod's, init containers first.
pub async fn live(context: &Context, index: usize) -> Outcome {
    let pod = context.pod.borrow().clone();
    let (policy, is_init) = (pod.restart_policy(), index < pod.init_containers.len());
    let is_sidecar = pod
        .init_containers
        .get(index)
        .is_some_and(|init| init.sidecar);
    drop(pod);
    tokio::select! {
        () = context.turn(index) => {}
        () = context.stopping() => {}
    }

    let (mut crashes, mut wait, mut owed) = (
        CrashLoop::new(context.settings.restart_backoff),
        Duration::ZERO,
        false,
    );
    loop {
        match context
            .container(index)
            .terminated()
            .map(|ended| ended.exit_code)
            .filter(|_| !owed && !is_sidecar)
        {
            Some(code) if code != 0 && is_init && policy == RestartPolicy::Never => {
                return Outcome::Fatal;
            }
            Some(code) if (is_init && code == 0) || !policy.restarts_after(code) => {
                context.pass(index);
                return Outcome::Done;
            }
            _ => {}
        }
        if !wait.is_zero() && !context.is_stopping() {
            context.change(index, |status| CrashLoop::show(wait, status));
            context.save().await;
            tokio::select! {
                () = sleep(wait) => {}
                () = context.stopping() => {}
                () = context.new_image(index) => crashes = CrashLoop::new(context.settings.restart_backoff),
            }
        }
        if context.is_stopping() {
            return Outcome::Interrupted;
        }
        let began = Instant::now();
        let cause = run::once(context, index).await;
        if !is_init {
            context.pass(index);
        }
        // A container that we stopped is owed its restart even if it left with code 0.
        owed = cause == Some(Cause::NewImage)
            || (cause == Some(Cause::Unhealthy) && policy != RestartPolicy::Never);
        wait = if cause == Some(Cause::NewImage) {
            Duration::ZERO
        } else {
            crashes.after_run(began.elapsed())
        };
    }
}
