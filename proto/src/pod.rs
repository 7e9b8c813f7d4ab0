//! Rules of the provider contract that both of its sides apply.

use crate::provider::{
    Capability, ContainerRunning, ContainerStatus, ContainerTerminated, ContainerWaiting, GetInfoResponse,
    RestartPolicy, container_status::State,
};
use crate::time;

impl GetInfoResponse {
    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability.into())
    }
}

impl Capability {
    /// The name that people see, such as `init-containers`.
    pub fn label(self) -> String {
        self.as_str_name().trim_start_matches("CAPABILITY_").to_lowercase().replace('_', "-")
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
        Self { name: name.to_owned(), ..Self::default() }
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
        self.enter(State::Waiting(ContainerWaiting { reason: reason.to_owned(), message }));
    }

    /// Begins a run now. Any run but the first counts as a restart.
    pub fn start(&mut self) {
        self.enter(State::Running(ContainerRunning { started_at: Some(time::now()), ..Default::default() }));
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
