//! Rules of the provider contract that both of its sides apply.

use crate::provider::{
    Capability, Container, ContainerRunning, ContainerStatus, ContainerTerminated,
    ContainerWaiting, GetInfoResponse, Pod, PodEvent, PodStatus, ProcessInput, ProcessOutput,
    RestartPolicy, container_status::State, process_input, process_output,
};
use crate::time;

impl GetInfoResponse {
    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability.into())
    }

    /// Whether it serves ObjectProvider.
    pub fn takes_objects(&self) -> bool {
        [
            Capability::ConfigMaps,
            Capability::Secrets,
            Capability::Services,
            Capability::Claims,
        ]
        .into_iter()
        .any(|kind| self.can(kind))
    }
}

impl Capability {
    /// The name that people see, such as `init-containers`.
    pub fn label(self) -> String {
        self.as_str_name()
            .trim_start_matches("CAPABILITY_")
            .to_lowercase()
            .replace('_', "-")
    }
}

impl Pod {
    /// Init containers and then the others, in the order in which they start.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> + Clone {
        self.init_containers.iter().chain(&self.containers)
    }

    /// The text, with the pod's addresses in place of their placeholders.
    pub fn complete(&self, text: &str, ips: &[String]) -> String {
        let values = [
            (
                &self.pod_ip_placeholder,
                ips.first().cloned().unwrap_or_default(),
            ),
            (&self.pod_ips_placeholder, ips.join(",")),
        ];
        let known = values
            .iter()
            .filter(|(placeholder, _)| !placeholder.is_empty());
        known.fold(text.to_owned(), |text, (placeholder, value)| {
            text.replace(*placeholder, value)
        })
    }

    /// Takes whatever this revision leaves unresolved from the one before.
    pub fn inherit(&mut self, earlier: &Pod) {
        for volume in self.volumes.iter_mut().filter(|volume| volume.unresolved) {
            earlier
                .volumes
                .iter()
                .find(|old| old.name == volume.name)
                .into_iter()
                .for_each(|old| volume.clone_from(old));
        }
        for container in self
            .init_containers
            .iter_mut()
            .chain(&mut self.containers)
            .filter(|container| container.unresolved)
        {
            if let Some(old) = earlier
                .all_containers()
                .find(|old| old.name == container.name)
                .cloned()
            {
                (
                    container.command,
                    container.args,
                    container.env,
                    container.mounts,
                ) = (old.command, old.args, old.env, old.mounts);
                container.unresolved = false;
            }
        }
    }
}

impl PodStatus {
    /// Adds an event, and drops the oldest beyond sixteen.
    pub fn add_event(&mut self, warning: bool, reason: &str, message: String) {
        let sequence = self.events.last().map_or(1, |last| last.sequence + 1);
        self.events.drain(..self.events.len().saturating_sub(15));
        self.events.push(PodEvent {
            sequence,
            reason: reason.to_owned(),
            message,
            warning,
        });
    }
}

impl From<process_input::Kind> for Option<ProcessInput> {
    fn from(kind: process_input::Kind) -> Self {
        Some(ProcessInput { kind: Some(kind) })
    }
}

impl From<process_output::Kind> for Option<ProcessOutput> {
    fn from(kind: process_output::Kind) -> Self {
        Some(ProcessOutput { kind: Some(kind) })
    }
}

impl RestartPolicy {
    /// Whether a container that exited with this code starts again.
    pub fn restarts_after(self, exit_code: i32) -> bool {
        match self {
            Self::Unspecified | Self::Always => true,
            Self::OnFailure => exit_code != 0,
            Self::Never => false,
        }
    }
}

impl ContainerStatus {
    /// A container that waits to be created.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..Self::default()
        }
    }

    pub fn running(&self) -> Option<&ContainerRunning> {
        match &self.state {
            Some(State::Running(running)) => Some(running),
            _ => None,
        }
    }

    pub fn terminated(&self) -> Option<&ContainerTerminated> {
        match &self.state {
            Some(State::Terminated(terminated)) => Some(terminated),
            _ => None,
        }
    }

    /// Waits, keeping the end of the run before as the last termination.
    pub fn wait(&mut self, reason: &str, message: String) {
        self.enter(State::Waiting(ContainerWaiting {
            reason: reason.to_owned(),
            message,
        }));
    }

    /// Begins a run now. Any run but the first counts as a restart.
    pub fn start(&mut self) {
        self.enter(State::Running(ContainerRunning {
            started_at: Some(time::now()),
            ..Default::default()
        }));
        self.restart_count += u32::from(self.last_termination.is_some());
    }

    /// Ends the current run now.
    pub fn terminate(&mut self, exit_code: i32, reason: &str, message: String) {
        self.state = Some(State::Terminated(ContainerTerminated {
            exit_code,
            reason: reason.to_owned(),
            message,
            started_at: self.running().and_then(|running| running.started_at),
            finished_at: Some(time::now()),
        }));
    }

    fn enter(&mut self, state: State) {
        if let Some(State::Terminated(ended)) = self.state.replace(state) {
            self.last_termination = Some(ended);
        }
    }
}
