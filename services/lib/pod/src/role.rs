//! The kinds of container, and when each restarts.

use farnode_proto::provider::{Container, Pod, RestartPolicy};

/// A container's part in its pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContainerRole {
    /// It runs to its end before the next container starts.
    Init,
    /// It starts among the init containers, runs beside the others, and is stopped after them.
    Sidecar,
    /// It does the pod's work.
    App,
    /// It was added to debug the pod. It runs once, and nothing waits for it.
    Ephemeral,
}

impl ContainerRole {
    /// A pod's containers with their roles, in the order in which they start.
    pub fn of_each(pod: &Pod) -> impl Iterator<Item = (&Container, Self)> {
        let inits = pod.init_containers.iter().map(|spec| {
            let role = if spec.sidecar {
                Self::Sidecar
            } else {
                Self::Init
            };
            (spec, role)
        });
        let apps = pod.containers.iter().map(|spec| (spec, Self::App));
        let ephemeral = pod.ephemeral_containers.iter();
        inits
            .chain(apps)
            .chain(ephemeral.map(|spec| (spec, Self::Ephemeral)))
    }

    /// When a container of this role restarts, if this is its policy or else its pod's.
    pub fn restart_rule(self, policy: RestartPolicy) -> RestartPolicy {
        match self {
            Self::Sidecar => RestartPolicy::Always,
            Self::Ephemeral => RestartPolicy::Never,
            Self::Init if policy != RestartPolicy::Never => RestartPolicy::OnFailure,
            Self::Init | Self::App => policy,
        }
    }
}
