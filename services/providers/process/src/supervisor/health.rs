//! A running container's postStart hook and probes.

use std::time::Duration;

use farnode_proto::{
    provider::{Container, ContainerRunning, Probe, container_status::State},
    time::to_duration,
};
use farnode_server::flags;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::{Context, actions, sandbox::Sandbox};

pub struct Health<'a> {
    pub context: &'a Context,
    pub index: usize,
    pub spec: &'a Container,
    pub sandbox: &'a Sandbox,
    pub started_at: Instant,
}

impl Health<'_> {
    /// Sees the container through its start, and returns when it is to be stopped as unhealthy, with the grace.
    pub async fn until_unhealthy(&self) -> Duration {
        let (context, spec) = (self.context, self.spec);
        if spec.post_start.is_some()
            && let Err(why) =
                actions::perform(self.sandbox, spec.post_start.as_ref(), flags::LONGEST).await
        {
            context
                .event(
                    true,
                    "FailedPostStartHook",
                    format!("PostStartHook of container {} failed: {why}", spec.name),
                )
                .await;
            return context.grace_period();
        }
        if self.index >= context.pod.borrow().init_containers.len() {
            context.pass(self.index);
        }
        if let Some(probe) = &spec.startup_probe
            && !self.probe("Startup", probe).verdict(None).await
        {
            return self.condemn("startup", probe).await;
        }
        self.show(|running| running.starting = false).await;
        if spec.sidecar {
            context.pass(self.index);
        }
        let Some(probe) = &spec.liveness_probe else {
            return std::future::pending().await;
        };
        self.probe("Liveness", probe).verdict(Some(true)).await;
        self.condemn("liveness", probe).await
    }

    /// Keeps the container's readiness up to date, also while it stops. Never returns.
    pub async fn track_readiness<T>(&self) -> T {
        let Some(probe) = &self.spec.readiness_probe else {
            return std::future::pending().await;
        };
        let has_started = |status: &farnode_proto::provider::PodStatus| {
            status.containers[self.index]
                .running()
                .is_some_and(|running| !running.starting)
        };
        let _ = self.context.status.subscribe().wait_for(has_started).await;
        let (mut prober, mut ready) = (self.probe("Readiness", probe), false);
        loop {
            ready = prober.verdict(Some(ready)).await;
            self.show(|running| running.unready = !ready).await;
        }
    }

    fn probe<'p>(&'p self, kind: &'static str, probe: &'p Probe) -> Prober<'p> {
        let first = (self.started_at + to_duration(probe.initial_delay)).max(Instant::now());
        let mut ticks = interval_at(
            first,
            to_duration(probe.period).max(Duration::from_millis(100)),
        );
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Prober {
            health: self,
            kind,
            probe,
            ticks,
        }
    }

    async fn condemn(&self, kind: &str, probe: &Probe) -> Duration {
        self.context
            .event(
                false,
                "Killing",
                format!("Container {} failed {kind} probe", self.spec.name),
            )
            .await;
        to_duration(probe.termination_grace_period)
    }

    async fn show(&self, change: impl FnOnce(&mut ContainerRunning)) {
        let before = self.context.container(self.index);
        self.context.change(self.index, |status| {
            if let Some(State::Running(running)) = &mut status.state {
                change(running);
            }
        });
        if self.context.container(self.index) != before {
            self.context.save().await;
        }
    }
}

struct Prober<'a> {
    health: &'a Health<'a>,
    kind: &'static str,
    probe: &'a Probe,
    ticks: tokio::time::Interval,
}

impl Prober<'_> {
    /// Checks until enough results in a row make a verdict other than the present one.
    async fn verdict(&mut self, present: Option<bool>) -> bool {
        let (mut last, mut in_a_row) = (None, 0);
        loop {
            self.ticks.tick().await;
            let timeout = to_duration(self.probe.timeout).max(Duration::from_secs(1));
            let result =
                actions::perform(self.health.sandbox, self.probe.action.as_ref(), timeout).await;
            let passed = result.is_ok();
            if let Err(why) = result {
                self.health
                    .context
                    .event(
                        true,
                        "Unhealthy",
                        format!("{} probe failed: {why}", self.kind),
                    )
                    .await;
            }
            in_a_row = if last.replace(passed) == Some(passed) {
                u32::saturating_add(in_a_row, 1)
            } else {
                1
            };
            if present != Some(passed)
                && in_a_row
                    >= if passed {
                        self.probe.success_threshold
                    } else {
                        self.probe.failure_threshold
                    }
            {
                return passed;
            }
        }
    }
}
