//! Plays a pod's script, as changes to its status.
//!
//! The roles, the restart rule and the back-off are `farnode-pod`'s. Its `Lifecycle` is not used:
//! that tracks each container by itself, whereas here all app containers start and exit together,
//! and a pod without a script must cost no more than one change to its status.

use farnode_pod::{ContainerRole, CrashLoop};
use farnode_proto::provider::{ContainerStatus, Pod, RestartPolicy};
use farnode_provider_kit::Reporter;
use tokio::time::sleep;

use crate::script::Script;

/// The roles of a pod's containers, in the order of their statuses.
pub fn roles(pod: &Pod) -> impl Iterator<Item = ContainerRole> {
    ContainerRole::of_each(pod).map(|(_, role)| role)
}

/// Starts every container, unless the pod has been stopped. Init containers succeed at once.
pub fn start_containers(reporter: &Reporter, roles: impl Iterator<Item = ContainerRole>) {
    reporter.report(|pod| {
        if pod.stopped {
            return;
        }
        for (container, role) in pod.containers.iter_mut().zip(roles) {
            container.start();
            if role == ContainerRole::Init {
                container.terminate(0, "", String::new());
            }
        }
    });
}

/// Takes on a revision's images. A running container whose image has changed restarts at once.
pub fn update_images(reporter: &Reporter, revision: &Pod) {
    reporter.report(|pod| {
        if pod.stopped {
            return;
        }
        for container in &mut pod.containers {
            let mut specs = revision.all_containers();
            let changed =
                specs.find(|spec| spec.name == container.name && spec.image != container.image);
            let Some(spec) = changed else {
                continue;
            };
            container.image = spec.image.clone();
            if container.running().is_some() {
                container.terminate(0, "", String::new());
                container.start();
            }
        }
    });
}

/// Ends the running containers with code 0, and reports the pod as stopped.
pub fn stop_pod(reporter: &Reporter) {
    reporter.report(|pod| {
        for container in &mut pod.containers {
            if container.running().is_some() {
                container.terminate(0, "", String::new());
            }
        }
        pod.stopped = true;
    });
}

/// The part of a pod's life that takes time: a delayed start, exits and restarts.
pub struct Playback {
    script: Script,
    roles: Vec<ContainerRole>,
    /// When the app containers restart.
    restart: RestartPolicy,
    reporter: Reporter,
}

impl Playback {
    pub fn new(pod: &Pod, script: Script, reporter: Reporter) -> Self {
        Self {
            script,
            roles: roles(pod).collect(),
            restart: ContainerRole::App.restart_rule(pod.restart_policy()),
            reporter,
        }
    }

    /// Returns once the pod no longer changes by itself. If the script has no start delay, the
    /// caller has started the containers already.
    pub async fn play(self) {
        if !self.script.start_delay.is_zero() {
            sleep(self.script.start_delay).await;
            start_containers(&self.reporter, self.roles.iter().copied());
        }
        let Some(run) = self.script.run else {
            return;
        };

        let mut crashes = CrashLoop::new(CrashLoop::BASE);
        loop {
            sleep(run.length).await;
            self.change_apps(|app| app.terminate(run.exit_code, "", String::new()));
            if !self.restart.restarts_after(run.exit_code) {
                stop_pod(&self.reporter);
                return;
            }

            let wait = crashes.after_run(run.length);
            if !wait.is_zero() {
                self.change_apps(|app| CrashLoop::show(wait, app));
                sleep(wait).await;
            }
            self.change_apps(ContainerStatus::start);
        }
    }

    /// Changes every app container, unless the pod has been stopped.
    fn change_apps(&self, change: impl Fn(&mut ContainerStatus)) {
        self.reporter.report(|pod| {
            if pod.stopped {
                return;
            }
            for (container, role) in pod.containers.iter_mut().zip(&self.roles) {
                if *role == ContainerRole::App {
                    change(container);
                }
            }
        });
    }
}
