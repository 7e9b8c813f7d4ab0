//! One run of a container, from its start to its exit code.

use std::{
    cell::Cell,
    fs::File,
    io::{self, Read},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use farnode_core::duration::LONGEST;
use farnode_pod::{
    StopCause,
    manifest::PodSpec,
    resize::{needs_restart, resources_of},
};
use farnode_proto::provider::{
    Container, ContainerStatus, Pod, container_status::State, process_output::Kind as Output,
};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    actions,
    attach::AttachableRun,
    context::{Context, spec_of},
    file_variables::FileValues,
    health::RunHealth,
    resize,
};
use crate::{
    logs::RunLog,
    runtime::{ExitWatcher, Prepared, Process, Sandbox, Signals, Started},
    service_links,
    tasks::run_and_drain,
};

/// How long output is still read after the exit. It is longer than an attached reader can hold the
/// output up. There must be a limit, since an orphan that escaped the kill can keep the pipes open
/// for ever.
const DRAIN: Duration = Duration::from_secs(8);

/// What a container still gets after a preStop hook that has used up its grace period.
const HOOK_EXTENSION: Duration = Duration::from_secs(2);

const MAX_TERMINATION_MESSAGE: u64 = 4096;

/// A run that has all that it needs to start.
pub struct ReadyRun {
    pub prepared: Box<dyn Prepared>,
    pub file_values: FileValues,
}

/// Runs a container whose run [is on record](record_run), and leaves its end in the status, unsaved.
/// Returns why it was stopped, if it was.
pub async fn run_to_end(context: &Context, name: &str, ready: ReadyRun) -> Option<StopCause> {
    let pod = context.pod.borrow().clone();
    let spec = spec_of(&pod, name)?;

    match start(context, &pod, spec, ready).await {
        Ok((started, log)) => {
            context.change(name, |status| show_settings(status, &pod, spec));
            follow(context, spec, started, log).await
        }
        Err(error) => {
            context.change(name, |status| {
                status.terminate(128, "StartError", error.to_string())
            });
            None
        }
    }
}

/// Puts the run on record before its process exists, so that no crash can make a run-once container
/// run twice. On a full disk it waits, since the start would fail. Returns false if the pod begins
/// to stop meanwhile, or the container gets another image.
pub async fn record_run(context: &Context, spec: &Container, image_id: String) -> bool {
    let name = &spec.name;
    loop {
        let before = context.container(name);
        context.change(name, |status| mark_running(status, spec, image_id.clone()));
        let Err(error) = context.write_if_there_is_room() else {
            return true;
        };

        let message = format!("cannot write to the state directory: {error}");
        context.change(name, |status| {
            *status = before;
            status.wait("CreateContainerError", message);
        });
        context.save().await;
        context.wait_for_room().await;
        let has_new_image =
            spec_of(&context.pod.borrow(), name).is_some_and(|new| new.image != spec.image);
        if context.is_stopping() || has_new_image {
            return false;
        }
    }
}

/// Shows a new run in the status. It has no container ID until its process exists.
fn mark_running(status: &mut ContainerStatus, spec: &Container, image_id: String) {
    status.start();
    status.container_id.clear();
    status.image.clone_from(&spec.image);
    status.image_id = image_id;
    if let Some(State::Running(running)) = &mut status.state {
        running.starting = spec.post_start.is_some() || spec.startup_probe.is_some();
        running.unready = spec.readiness_probe.is_some();
    }
}

/// Shows what the run has started with.
fn show_settings(status: &mut ContainerStatus, pod: &Pod, spec: &Container) {
    status.resources = Some(resources_of(spec));
    if let Ok(manifest) = PodSpec::of(pod) {
        status.stop_signal = manifest.stop_signal_of(&spec.name).to_owned();
    }
}

/// Logs, probes and stops a run that has begun, and puts its end in the status.
async fn follow(
    context: &Context,
    spec: &Container,
    started: Started,
    log: RunLog,
) -> Option<StopCause> {
    let name = &spec.name;
    context.change(name, |status| status.container_id = started.container_id);

    let Process {
        signals,
        exit,
        streams,
    } = started.process;
    let running = Arc::new(AttachableRun::new(started.sandbox, streams.stdin, spec));
    context.sessions.add(name, running.clone());
    let sandbox = &*running.sandbox;
    let run = Run {
        context,
        spec,
        sandbox,
        cause: Cell::new(None),
    };

    let life = async {
        let (exit_code, ()) = tokio::join!(run.until_exit(signals, exit), context.save());
        context.sessions.remove(name);
        sandbox.close().await;
        context.runtime.kill_leftovers(&context.container(name));
        exit_code
    };
    let output = async {
        let stdout = log.copy("stdout", Some(streams.stdout), async |data| {
            running.broadcast(|| Output::Stdout(data.to_vec())).await
        });
        let stderr = log.copy("stderr", streams.stderr, async |data| {
            running.broadcast(|| Output::Stderr(data.to_vec())).await
        });
        tokio::join!(stdout, stderr);
    };
    let exit_code = run_and_drain(life, output, DRAIN).await;
    running.detach_all();

    let message = run.termination_message(exit_code, &log);
    let reason = sandbox.termination_reason().unwrap_or_default();
    context.change(name, |status| status.terminate(exit_code, reason, message));
    resize::run_ended(context, name);
    run.cause.get()
}

async fn start(
    context: &Context,
    pod: &Pod,
    spec: &Container,
    ready: ReadyRun,
) -> io::Result<(Started, RunLog)> {
    let run = context.container(&spec.name).restart_count;
    let log = RunLog::create(&context.dir.logs(&spec.name), run)?;
    let spec = ready
        .file_values
        .fill_in(pod, spec)
        .map_err(io::Error::other)?;
    let spec = service_links::add_to(&spec, pod, &context.dir)?;
    let started = ready.prepared.start(pod, &spec).await?;
    Ok((started, log))
}

/// A run whose process exists.
struct Run<'a> {
    context: &'a Context,
    spec: &'a Container,
    sandbox: &'a dyn Sandbox,
    /// Why it is being stopped, once it is.
    cause: Cell<Option<StopCause>>,
}

impl Run<'_> {
    /// Waits for the exit code. Meanwhile it runs the probes, and stops the container when that is
    /// due.
    async fn until_exit(
        &self,
        mut signals: Box<dyn Signals>,
        mut exit: Box<dyn ExitWatcher>,
    ) -> i32 {
        let health = RunHealth {
            context: self.context,
            spec: self.spec,
            sandbox: self.sandbox,
            started_at: Instant::now(),
        };
        let exited = self
            .exit_before_kill(&health, &mut *signals, &mut *exit)
            .await;
        if let Some(code) = exited {
            return code;
        }

        signals.kill().await;
        let killed = tokio::time::timeout(DRAIN, exit.code()).await;
        killed.unwrap_or(137)
    }

    /// The exit code, or `None` if it is time to kill the container first.
    async fn exit_before_kill(
        &self,
        health: &RunHealth<'_>,
        signals: &mut dyn Signals,
        exit: &mut dyn ExitWatcher,
    ) -> Option<i32> {
        let mut stop = pin!(self.stop_when_due(health, signals));
        let code = tokio::select! {
            code = exit.code() => code,
            () = &mut stop => return None,
            never = health.track_readiness() => never,
            never = resize::follow(self.context, self.spec, self.sandbox) => never,
        };
        // A wrapper shell dies of SIGTERM at once, and what it started still gets the rest of the
        // grace period.
        if self.cause.get().is_some() {
            tokio::select! {
                () = exit.group_gone() => {}
                () = stop => {}
            }
        }
        Some(code)
    }

    /// Waits for a cause to stop the container, asks it to end, and returns when it is time to kill
    /// it.
    async fn stop_when_due(&self, health: &RunHealth<'_>, signals: &mut dyn Signals) {
        let context = self.context;
        let is_resized = |pod: &Pod| {
            spec_of(pod, &self.spec.name).is_some_and(|new| needs_restart(self.spec, new))
        };
        let (cause, grace) = tokio::select! {
            () = context.stopping() => (StopCause::PodStopping, None),
            () = context.new_image(self.spec) => {
                (StopCause::NewImage, Some(context.grace_period()))
            }
            () = context.revised(is_resized) => (StopCause::Resized, Some(context.grace_period())),
            grace = health.until_unhealthy() => (StopCause::Unhealthy, Some(grace)),
        };
        self.cause.set(Some(cause));
        self.announce_restart(cause).await;

        let own_deadline = grace.map(|grace| Instant::now() + grace);
        let mut kill_time = pin!(self.kill_time(own_deadline));
        let is_in_hook = Cell::new(false);
        let waits_for_others = self.spec.sidecar && cause == StopCause::PodStopping;
        let before_signal = async {
            is_in_hook.set(true);
            self.pre_stop().await;
            is_in_hook.set(false);
            if waits_for_others {
                let mut lifecycle = context.lifecycle.subscribe();
                let _ = lifecycle
                    .wait_for(|lifecycle| lifecycle.may_stop(&self.spec.name))
                    .await;
            }
        };
        let is_in_time = tokio::select! {
            biased;
            () = &mut kill_time => false,
            () = before_signal => true,
        };

        signals.terminate().await;
        if is_in_time {
            kill_time.await;
        } else if is_in_hook.get() || waits_for_others {
            sleep(HOOK_EXTENSION).await;
        }
    }

    /// In a kubelet's words. The other causes have their Events from the probes, and from sync.
    async fn announce_restart(&self, cause: StopCause) {
        let why = match cause {
            StopCause::NewImage => "definition changed, will be restarted",
            StopCause::Resized => "resize requires restart",
            _ => return,
        };
        let message = format!("Container {} {why}", self.spec.name);
        self.context.inform("Killing", &message).await;
    }

    async fn pre_stop(&self) {
        let Some(hook) = &self.spec.pre_stop else {
            return;
        };
        let context = self.context;
        let result = actions::perform(&context.runtime, self.sandbox, Some(hook), LONGEST).await;
        if let Err(why) = result {
            let message = format!("PreStopHook of container {} failed: {why}", self.spec.name);
            context.warn("FailedPreStopHook", &message).await;
        }
    }

    /// Resolves at the container's own deadline or at the pod's, which can move closer meanwhile.
    async fn kill_time(&self, own_deadline: Option<Instant>) {
        let mut pod_deadline = self.context.kill_at.subscribe();
        loop {
            let deadlines = [own_deadline, *pod_deadline.borrow_and_update()];
            let Some(soonest) = deadlines.into_iter().flatten().min() else {
                return;
            };
            if soonest <= Instant::now() {
                return;
            }
            tokio::select! {
                () = sleep_until(soonest) => return,
                _ = pod_deadline.changed() => {}
            }
        }
    }

    /// What the container wrote to its termination log. If that is nothing and the run failed, its
    /// spec can ask for the end of its output instead.
    fn termination_message(&self, exit_code: i32, log: &RunLog) -> String {
        let mut message = Vec::new();
        if let Ok(file) = File::open(self.sandbox.termination_log()) {
            let _ = file.take(MAX_TERMINATION_MESSAGE).read_to_end(&mut message);
        }
        if message.is_empty() && exit_code != 0 && self.spec.termination_message_from_logs {
            message = log.tail();
        }
        String::from_utf8_lossy(&message).into_owned()
    }
}
