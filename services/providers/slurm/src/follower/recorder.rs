//! The status that a pod shows: the supervisor's, with what the provider knows of its job.

use std::io;

use farnode_pod::Wait;
use farnode_pod_runner::{files, provider::merge, state::PodDir};
use farnode_proto::provider::{ContainerStatus, Pod, PodStatus, container_status::State};
use farnode_provider_kit::Reporter;
use prost::Message;

use super::observer::PodObservation;
use crate::{
    core::{
        ending::PodEnding,
        listing::{JobId, JobState, ListedJob},
        plan::Interruption,
    },
    records::{FOLLOWER_FILE, FollowerRecord, off_thread, read_follower},
};

/// A pod's record, which is saved before its status is reported. So a restarted provider takes
/// nothing back, and repeats no Event.
pub struct PodRecorder {
    pub record: FollowerRecord,
    saved: FollowerRecord,
    dir: PodDir,
    reporter: Reporter,
}

impl PodRecorder {
    pub async fn load(dir: &PodDir, reporter: Reporter) -> io::Result<Self> {
        let own_dir = dir.clone();
        let saved = off_thread(move || read_follower(&own_dir)).await?;
        let mut record = saved.clone();
        if record.shown.containers.is_empty() {
            record.shown.containers = reporter.read(|status| status.containers.clone());
        }
        Ok(Self {
            record,
            saved,
            dir: dir.clone(),
            reporter,
        })
    }

    pub async fn save(&mut self) -> io::Result<()> {
        if self.record == self.saved {
            return Ok(());
        }
        let path = self.dir.0.join(FOLLOWER_FILE);
        let bytes = self.record.encode_to_vec();
        off_thread(move || files::replace(&path, &bytes)).await?;
        self.saved.clone_from(&self.record);
        Ok(())
    }

    /// Saves and reports the status, if it has changed. On a full disk it reports all the same,
    /// since the pods that fill it must be able to end.
    pub async fn publish(&mut self) {
        let _ = self.save().await;
        let shown = self.record.shown.clone();
        self.reporter.report(|status| merge(shown, status));
    }

    pub fn has_stopped(&self) -> bool {
        self.record.shown.stopped
    }

    pub fn add_event(&mut self, warning: bool, reason: &str, message: String) {
        self.record.shown.add_event(warning, reason, message);
    }

    /// Says why the pod as a whole waits.
    pub fn show_reason(&mut self, reason: &str, message: String) {
        self.record.shown.reason = reason.to_owned();
        self.record.shown.message = message;
    }

    pub fn clear_reason(&mut self) {
        self.show_reason("", String::new());
        self.record.shown.disruption = None;
    }

    /// Says why a container waits for its image, or that it no longer does. Once the job runs, that
    /// is the supervisor's to say.
    pub fn show_image_wait(&mut self, name: &str, wait: Option<Wait>) {
        let mut containers = self.record.shown.containers.iter_mut();
        if !self.record.has_started
            && let Some(container) = containers.find(|container| container.name == name)
        {
            match wait {
                Some(wait) => container.wait(wait.reason, wait.message),
                None => container.state = None,
            }
        }
    }

    pub fn show_submitted(&mut self, job: JobId) {
        self.record.job = job;
        self.add_event(false, "JobSubmitted", format!("Submitted Slurm job {job}"));
    }

    /// Says why the job has not started, as far as the last round tells.
    pub fn show_queued(&mut self, listed: Option<&ListedJob>, outage: Option<String>) {
        self.warn_of(listed, Interruption::None);
        let mut message = format!("Slurm job {} waits to start", self.record.job);
        if let Some(job) = listed.filter(|job| job.state == JobState::Pending) {
            if !job.reason.is_empty() {
                message += &format!(": {}", job.reason);
            }
            // Slurm keeps its last estimate for a job that is held.
            if let Some(start) = job.start
                && !job.reason.starts_with("JobHeld")
            {
                message += &format!("; it is expected to start at {start}");
            }
        }
        if outage.is_some() {
            message += "; Slurm does not answer now";
        }
        self.show_reason("Queued", message);
    }

    /// Shows what the supervisor of the job that has the claim has recorded.
    pub fn show_started(
        &mut self,
        pod: &Pod,
        job: JobId,
        listed: Option<&ListedJob>,
        seen: &PodObservation,
    ) {
        if !self.record.has_started {
            if self.record.job != job {
                self.show_submitted(job);
            }
            self.clear_reason();
            self.record.has_started = true;
            self.add_event(false, "JobStarted", format!("Slurm job {job} has started"));
        }
        self.warn_of(listed, seen.report.interruption());
        let Some(recorded) = &seen.status else {
            return;
        };

        for event in &recorded.events {
            if event.sequence > self.record.supervisor_sequence {
                self.record.supervisor_sequence = event.sequence;
                self.add_event(event.warning, &event.reason, event.message.clone());
            }
        }
        let shown = &mut self.record.shown;
        shown.ips.clone_from(&recorded.ips);
        shown.host_ips.clone_from(&recorded.ips);
        // From the containers alone, the cluster would conclude how the pod has ended. But one that
        // exits with 0 when its job is preempted has not succeeded.
        if !may_have_ended(pod, &recorded.containers) {
            shown.containers.clone_from(&recorded.containers);
        }
        self.record.is_suspended = listed.is_some_and(|job| job.state == JobState::Suspended);
        if self.record.is_suspended {
            for container in &mut shown.containers {
                if let Some(State::Running(running)) = &mut container.state {
                    running.unready = true;
                }
            }
        }
    }

    /// Adds an Event when the job comes into a condition that no status shows.
    fn warn_of(&mut self, listed: Option<&ListedJob>, interruption: Interruption) {
        let (reason, what) = match listed.map(|job| &job.state) {
            Some(JobState::Suspended) => ("JobSuspended", "is suspended".to_owned()),
            Some(JobState::Unknown(word)) => {
                ("JobStateUnknown", format!("has the unknown state {word}"))
            }
            _ if interruption == Interruption::TimeLimit => (
                "JobTimeLimit",
                "is near its time limit, so the pod is stopping".to_owned(),
            ),
            _ => {
                self.record.warning.clear();
                return;
            }
        };
        let message = format!("Slurm job {} {what}", self.record.job);
        if self.record.warning != message {
            self.record.warning.clone_from(&message);
            self.add_event(true, reason, message);
        }
    }

    /// Says why the pod ends. Once it has started, the first reason stays.
    pub fn explain(&mut self, ending: &PodEnding, job_output: &str) {
        let shown = &mut self.record.shown;
        if !self.record.has_started || shown.reason.is_empty() {
            ending.explain(self.record.job, job_output, shown);
        }
    }

    /// Shows that nothing runs, with the supervisor's last status if there is one.
    pub fn show_end(&mut self, ending: &PodEnding, recorded: Option<PodStatus>) {
        if let Some(recorded) = recorded {
            self.record.shown.containers = recorded.containers;
        }
        ending.stop(&mut self.record.shown);
    }
}

/// Whether the cluster could take these statuses for those of a pod that has ended. Sidecars and
/// ephemeral containers that wait do not keep it from that.
fn may_have_ended(pod: &Pod, containers: &[ContainerStatus]) -> bool {
    let keeps_pod_alive = |container: &ContainerStatus| match container.state {
        Some(State::Running(_)) => true,
        Some(State::Waiting(_)) => pod
            .all_containers()
            .any(|spec| spec.name == container.name && !spec.sidecar),
        _ => false,
    };
    let has_end = containers
        .iter()
        .any(|container| container.terminated().is_some());
    has_end && !containers.iter().any(keeps_pod_alive)
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider::Container;

    use super::*;

    #[test]
    fn only_an_app_or_init_container_that_waits_keeps_a_pod_from_seeming_ended() {
        let spec = |name: &str| Container {
            name: name.to_owned(),
            sidecar: name == "sidecar",
            ..Default::default()
        };
        let pod = Pod {
            init_containers: vec![spec("sidecar")],
            containers: vec![spec("main"), spec("other")],
            ephemeral_containers: vec![spec("debug")],
            ..Default::default()
        };
        let mut main = ContainerStatus::new("main");
        main.terminate(0, "", String::new());
        for (name, expected) in [("sidecar", true), ("debug", true), ("other", false)] {
            let mut beside = ContainerStatus::new(name);
            beside.wait("CrashLoopBackOff", String::new());
            assert_eq!(
                may_have_ended(&pod, &[main.clone(), beside.clone()]),
                expected,
                "{name}"
            );
            beside.start();
            assert!(!may_have_ended(&pod, &[main.clone(), beside]));
        }
    }
}
