//! Simulated pods.

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use farnode_proto::provider::{
    Capability, ContainerStatus, GetInfoResponse, Pod, RestartPolicy, Revision,
};
use farnode_provider_kit::{Backend, CrashLoop, Ledger, Reporter, Status, async_trait};
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::sleep};

use crate::script::Script;

pub struct Sim {
    pub ledger: Ledger,
    pub born: jiff::Timestamp,
    pods: Mutex<HashMap<String, SimPod>>,
    started: AtomicU32,
}

impl Sim {
    pub fn new(ledger: Ledger) -> Self {
        Self {
            ledger,
            born: jiff::Timestamp::now(),
            pods: Mutex::default(),
            started: AtomicU32::new(0),
        }
    }
}

struct SimPod {
    reporter: Reporter,
    /// Only pods that change by themselves have one.
    task: Option<JoinHandle<()>>,
}

/// Changes the containers from this index on, unless the pod has been stopped.
fn each(reporter: &Reporter, from: usize, change: impl Fn(&mut ContainerStatus)) {
    reporter.report(|pod| {
        pod.containers
            .iter_mut()
            .skip(from)
            .filter(|_| !pod.stopped)
            .for_each(change)
    });
}

/// Starts every container. Init containers succeed at once.
fn begin(reporter: &Reporter, sidecars: &[bool]) {
    reporter.report(|pod| {
        for (index, container) in pod
            .containers
            .iter_mut()
            .enumerate()
            .filter(|_| !pod.stopped)
        {
            container.start();
            if sidecars.get(index) == Some(&false) {
                container.terminate(0, "", String::new());
            }
        }
    });
}

fn end(reporter: &Reporter) {
    reporter.report(|pod| {
        let running = pod
            .containers
            .iter_mut()
            .filter(|container| container.running().is_some());
        running.for_each(|container| container.terminate(0, "", String::new()));
        pod.stopped = true;
    });
}

/// `sidecars` says of each init container whether it is one.
async fn play(script: Script, policy: RestartPolicy, sidecars: Vec<bool>, reporter: Reporter) {
    if !script.start_delay.is_zero() {
        sleep(script.start_delay).await;
        begin(&reporter, &sidecars);
    }
    let Some((run_time, exit_code)) = script.run else {
        return;
    };
    let (mut crashes, apps) = (CrashLoop::new(CrashLoop::BASE), sidecars.len());
    loop {
        sleep(run_time).await;
        each(&reporter, apps, |container| {
            container.terminate(exit_code, "", String::new())
        });
        if !policy.restarts_after(exit_code) {
            return end(&reporter);
        }
        let wait = crashes.after_run(run_time);
        if !wait.is_zero() {
            each(&reporter, apps, |container| {
                CrashLoop::show(wait, container)
            });
            sleep(wait).await;
        }
        each(&reporter, apps, ContainerStatus::start);
    }
}

#[async_trait]
impl Backend for Sim {
    fn info(&self) -> GetInfoResponse {
        // It pretends to do everything, and so needs nothing resolved.
        let pretended = [
            Capability::OwnEnvironment,
            Capability::InitContainers,
            Capability::Sidecars,
            Capability::Probes,
            Capability::Hooks,
        ];
        GetInfoResponse {
            name: "sim".to_owned(),
            version: farnode_server::VERSION.to_owned(),
            capabilities: pretended
                .into_iter()
                .chain([Capability::Pods, Capability::Logs, Capability::Stats])
                .map(i32::from)
                .collect(),
            volume_types: vec!["*".to_owned()],
        }
    }

    async fn start(&self, pod: Pod, _: &Revision, reporter: Reporter) -> Result<(), Status> {
        let script = Script::read(&pod.annotations).map_err(Status::invalid_argument)?;
        // From 198.18.0.0/15, which is set aside for benchmarks, so that a Service sends traffic to nobody real.
        let host = 1 + self.started.fetch_add(1, Ordering::Relaxed) % ((1 << 17) - 2);
        reporter.report(|status| {
            status.ips =
                vec![Ipv4Addr::from(u32::from(Ipv4Addr::new(198, 18, 0, 0)) + host).to_string()];
            status
                .containers
                .iter_mut()
                .zip(pod.all_containers())
                .for_each(|(status, spec)| status.image = spec.image.clone());
        });
        let sidecars: Vec<_> = pod
            .init_containers
            .iter()
            .map(|init| init.sidecar)
            .collect();
        if script.start_delay.is_zero() {
            begin(&reporter, &sidecars);
        }
        let task = (script != Script::default()).then(|| {
            tokio::spawn(play(
                script,
                pod.restart_policy(),
                sidecars,
                reporter.clone(),
            ))
        });
        self.pods.lock().insert(pod.uid, SimPod { reporter, task });
        Ok(())
    }

    async fn update(&self, pod: Pod, _: &Revision) -> Result<(), Status> {
        let Some(reporter) = self
            .pods
            .lock()
            .get(&pod.uid)
            .map(|held| held.reporter.clone())
        else {
            return Ok(());
        };
        each(&reporter, 0, |status| {
            let Some(spec) = pod
                .all_containers()
                .find(|spec| spec.name == status.name && spec.image != status.image)
            else {
                return;
            };
            status.image = spec.image.clone();
            if status.running().is_some() {
                status.terminate(0, "", String::new());
                status.start();
            }
        });
        Ok(())
    }

    async fn stop(&self, uid: &str, _: Duration) -> Result<(), Status> {
        if let Some(pod) = self.pods.lock().get_mut(uid) {
            pod.task.take().inspect(JoinHandle::abort);
            end(&pod.reporter);
        }
        Ok(())
    }

    async fn remove(&self, uid: &str) -> Result<(), Status> {
        self.pods
            .lock()
            .remove(uid)
            .and_then(|pod| pod.task)
            .inspect(JoinHandle::abort);
        Ok(())
    }
}
