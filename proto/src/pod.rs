//! Rules of the provider contract that both of its sides apply.

use crate::provider::{
    Capability, Container, ContainerRunning, ContainerStatus, ContainerTerminated,
    ContainerWaiting, GetInfoResponse, Pod, PodEvent, PodStatus, ProcessInput, ProcessOutput,
    RestartPolicy, RestartRule, container_status::State, process_input, process_output,
};
use crate::time;

/// How many events a [`PodStatus`] keeps.
const MAX_EVENTS: usize = 16;

impl GetInfoResponse {
    /// Whether the provider has the capability.
    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability.into())
    }

    /// Whether the provider serves ObjectProvider, for any kind of object.
    pub fn takes_objects(&self) -> bool {
        [
            Capability::ConfigMaps,
            Capability::Secrets,
            Capability::Services,
            Capability::Claims,
            Capability::NetworkPolicies,
            Capability::DisruptionBudgets,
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

    /// The capability with this [`label`](Self::label).
    pub fn from_label(label: &str) -> Option<Self> {
        let name = label.to_uppercase().replace('-', "_");
        Self::from_str_name(&format!("CAPABILITY_{name}"))
    }
}

impl Pod {
    /// Init containers and then the others, in the order in which they start.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> + Clone {
        self.init_containers.iter().chain(&self.containers)
    }

    /// Those of [`Pod::all_containers`], and then the ephemeral ones.
    pub fn containers_with_ephemeral(&self) -> impl Iterator<Item = &Container> + Clone {
        self.all_containers().chain(&self.ephemeral_containers)
    }

    /// The text, with the pod's addresses in place of their placeholders.
    pub fn complete(&self, text: &str, ips: &[String]) -> String {
        let mut text = text.to_owned();
        if !self.pod_ip_placeholder.is_empty() {
            let first_ip = ips.first().map_or("", String::as_str);
            text = text.replace(&self.pod_ip_placeholder, first_ip);
        }
        if !self.pod_ips_placeholder.is_empty() {
            text = text.replace(&self.pod_ips_placeholder, &ips.join(","));
        }
        text
    }

    /// Fills in the volumes and containers that this revision leaves unresolved from the revision
    /// before. One that the earlier revision lacks stays unresolved.
    pub fn inherit(&mut self, earlier: &Pod) {
        for volume in self.volumes.iter_mut().filter(|volume| volume.unresolved) {
            if let Some(old) = earlier.volumes.iter().find(|old| old.name == volume.name) {
                volume.clone_from(old);
            }
        }

        let inits = self.init_containers.iter_mut();
        let containers = inits
            .chain(&mut self.containers)
            .chain(&mut self.ephemeral_containers);
        for container in containers.filter(|container| container.unresolved) {
            if let Some(old) = earlier
                .containers_with_ephemeral()
                .find(|old| old.name == container.name && !old.unresolved)
            {
                container.command = old.command.clone();
                container.args = old.args.clone();
                container.env = old.env.clone();
                container.mounts = old.mounts.clone();
                container.file_variables = old.file_variables.clone();
                container.unresolved = false;
            }
        }
    }
}

impl PodStatus {
    /// Adds an event with the next sequence number. Only the newest sixteen are kept.
    pub fn add_event(&mut self, warning: bool, reason: &str, message: String) {
        let sequence = self.events.last().map_or(1, |last| last.sequence + 1);
        let excess = (self.events.len() + 1).saturating_sub(MAX_EVENTS);
        self.events.drain(..excess);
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

impl RestartRule {
    /// Whether it has a container that exited with this code start again.
    pub fn matches(&self, exit_code: i32) -> bool {
        self.exit_codes.contains(&exit_code) != self.negated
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

    /// The current run, if the container is running.
    pub fn running(&self) -> Option<&ContainerRunning> {
        match &self.state {
            Some(State::Running(running)) => Some(running),
            _ => None,
        }
    }

    /// How the container ended, if it has ended and does not wait for a restart.
    pub fn terminated(&self) -> Option<&ContainerTerminated> {
        match &self.state {
            Some(State::Terminated(terminated)) => Some(terminated),
            _ => None,
        }
    }

    /// Makes the container wait. If it had terminated, that becomes its last termination.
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
        if self.last_termination.is_some() {
            self.restart_count += 1;
        }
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
