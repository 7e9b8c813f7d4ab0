//! One run of a container, from its start to its exit code.

use std::{
    cell::Cell,
    io::{self, Read},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use farnode_proto::provider::{
    Container, ContainerRunning, Pod, container_status::State, process_output::Kind as Output,
};
use farnode_server::flags;
use rustix::process::Pid;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Context, actions,
    health::Health,
    leftovers,
    sandbox::{Process, Sandbox, Signals, Streams, Wiring},
    sessions::Running,
};

use crate::logs::Log;

/// How long output is still read after the end: longer than an attached reader can hold it up. Where orphans cannot
/// be tracked, one can hold the pipes for ever.
const DRAIN: Duration = Duration::from_secs(8);

/// What a container still gets after a preStop hook that has used up its grace period.
const HOOK_EXTENSION: Duration = Duration::from_secs(2);

const MAX_TERMINATION_MESSAGE: u64 = 4096;

/// Why a container was stopped.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    PodStopping,
    NewImage,
    Unhealthy,
}

/// Runs the container, and leaves its end in the status, unsaved. Returns why it was stopped, if it was.
pub async fn once(context: &Context, index: usize) -> Option<Cause> {
    let pod = context.pod.borrow().clone();
    let spec = pod.all_containers().nth(index)?;
    // On record before the process exists, so that no crash can make a run-once container run twice.
    context.change(index, |status| {
        status.start();
        (status.container_id, status.image) = (String::new(), spec.image.clone());
        if let Some(State::Running(running)) = &mut status.state {
            let starting = spec.post_start.is_some() || spec.startup_probe.is_some();
            *running = ContainerRunning {
                starting,
                unready: spec.readiness_probe.is_some(),
                ..*running
            };
        }
    });
    context.write().await;

    let (sandbox, process, streams, log) = match start(context, index, &pod, spec).await {
        Ok(started) => started,
        Err(error) => {
            context.change(index, |status| {
                status.terminate(128, "StartError", error.to_string())
            });
            return None;
        }
    };
    let leader = if context.settings.isolation.bubblewrap.is_some() {
        None
    } else {
        Pid::from_raw(process.pid)
    };
    context.change(index, |status| {
        status.container_id = leftovers::identify(leader.unwrap_or(sandbox.pid))
    });

    let running = Arc::new(Running::new(
        sandbox,
        streams.stdin,
        spec.tty,
        spec.stdin_once,
    ));
    context
        .sessions
        .0
        .lock()
        .insert(spec.name.clone(), running.clone());
    let sandbox = &running.sandbox;
    let run = Run {
        context,
        index,
        spec,
        sandbox,
        cause: Cell::new(None),
    };
    let life = async {
        let (exit_code, ()) = tokio::join!(run.until_exit(process), context.save());
        context.sessions.0.lock().remove(&spec.name);
        sandbox.close().await;
        leftovers::kill(&context.container(index));
        exit_code
    };
    let output = async {
        tokio::join!(
            log.copy("stdout", Some(streams.stdout), async |data| running
                .show(|| Output::Stdout(data.to_vec()))
                .await),
            log.copy("stderr", streams.stderr, async |data| running
                .show(|| Output::Stderr(data.to_vec()))
                .await),
        );
    };
    let exit_code = super::with_output(life, output, DRAIN).await;
    running.detach_all();

    let mut message = Vec::new();
    let _ = std::fs::File::open(&sandbox.termination_log)
        .and_then(|file| file.take(MAX_TERMINATION_MESSAGE).read_to_end(&mut message));
    if message.is_empty() && exit_code != 0 && spec.termination_message_from_logs {
        message = log.tail();
    }
    context.change(index, |status| {
        status.terminate(
            exit_code,
            "",
            String::from_utf8_lossy(&message).into_owned(),
        )
    });
    run.cause.get()
}

async fn start(
    context: &Context,
    index: usize,
    pod: &Pod,
    spec: &Container,
) -> io::Result<(Sandbox, Process, Streams, Log)> {
    let log = Log::create(
        &context.dir.logs(&spec.name),
        context.container(index).restart_count,
    )?;
    let sandbox = Sandbox::start(context, pod, spec)?;
    let command = spec
        .command
        .iter()
        .chain(&spec.args)
        .map(|word| pod.complete(word, &context.settings.ips))
        .collect();
    match sandbox
        .spawn(
            command,
            Wiring {
                stdin: spec.stdin,
                terminal: spec.tty,
            },
        )
        .await
    {
        Ok((process, streams)) => Ok((sandbox, process, streams, log)),
        Err(error) => Err(Some(sandbox.close().await)
            .filter(|complaint| !complaint.is_empty())
            .map_or(error, io::Error::other)),
    }
}

struct Run<'a> {
    context: &'a Context,
    index: usize,
    spec: &'a Container,
    sandbox: &'a Sandbox,
    cause: Cell<Option<Cause>>,
}

impl Run<'_> {
    async fn until_exit(
        &self,
        Process {
            mut signals,
            mut fate,
            ..
        }: Process,
    ) -> i32 {
        let Self {
            context,
            index,
            spec,
            sandbox,
            ..
        } = *self;
        let health = Health {
            context,
            index,
            spec,
            sandbox,
            started_at: Instant::now(),
        };
        let exit_code = {
            let mut stop = pin!(self.stop_when_due(&health, &mut signals));
            let exit_code = tokio::select! {
                code = fate.exit() => Some(code),
                () = &mut stop => None,
                never = health.track_readiness() => never,
            };
            // A wrapper shell dies of SIGTERM at once, and what it started still gets the rest of the grace.
            if exit_code.is_some() && self.cause.get().is_some() {
                tokio::select! {
                    () = fate.group_gone() => {}
                    () = stop => {}
                }
            }
            exit_code
        };
        if let Some(code) = exit_code {
            return code;
        }
        signals.kill().await;
        tokio::time::timeout(DRAIN, fate.exit())
            .await
            .unwrap_or(137)
    }

    /// Waits for a cause to stop the container, asks it to end, and returns when it is time to kill it.
    async fn stop_when_due(&self, health: &Health<'_>, signals: &mut Signals) {
        let (context, spec) = (self.context, self.spec);
        let (cause, grace) = tokio::select! {
            () = context.stopping() => (Cause::PodStopping, None),
            () = context.new_image(self.index) => (Cause::NewImage, Some(context.grace_period())),
            grace = health.until_unhealthy() => (Cause::Unhealthy, Some(grace)),
        };
        self.cause.set(Some(cause));

        let mut kill_time = pin!(self.kill_time(grace.map(|grace| Instant::now() + grace)));
        let in_hook = Cell::new(false);
        let prepare = async {
            in_hook.set(spec.pre_stop.is_some());
            if in_hook.get()
                && let Err(why) =
                    actions::perform(self.sandbox, spec.pre_stop.as_ref(), flags::LONGEST).await
            {
                context
                    .event(
                        true,
                        "FailedPreStopHook",
                        format!("PreStopHook of container {} failed: {why}", spec.name),
                    )
                    .await;
            }
            in_hook.set(false);
            if spec.sidecar && cause == Cause::PodStopping {
                context.later_ones_ended(self.index).await;
            }
        };
        let in_time = tokio::select! {
            biased;
            () = &mut kill_time => false,
            () = prepare => true,
        };
        signals.term().await;
        if in_time {
            kill_time.await;
        } else if in_hook.get() || (spec.sidecar && cause == Cause::PodStopping) {
            sleep(HOOK_EXTENSION).await;
        }
    }

    /// Resolves at the container's own deadline or at the pod's, which can move closer meanwhile.
    async fn kill_time(&self, own: Option<Instant>) {
        let mut pods = self.context.kill_at.subscribe();
        loop {
            let Some(at) = own
                .into_iter()
                .chain(*pods.borrow_and_update())
                .min()
                .filter(|at| *at > Instant::now())
            else {
                return;
            };
            tokio::select! {
                () = sleep_until(at) => return,
                _ = pods.changed() => {}
            }
        }
    }
}
