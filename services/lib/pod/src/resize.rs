//! What it takes to give a running container the resources of a newer revision.

use farnode_proto::provider::{Container, ContainerResources};

/// A container's requests and limits.
pub fn resources_of(spec: &Container) -> ContainerResources {
    ContainerResources {
        requests: spec.requests.clone(),
        limits: spec.limits.clone(),
    }
}

/// Whether a container that was started as `old` has to restart to become `new`.
pub fn needs_restart(old: &Container, new: &Container) -> bool {
    new.restart_on_resize.iter().any(|resource| {
        old.requests.get(resource) != new.requests.get(resource)
            || old.limits.get(resource) != new.limits.get(resource)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_to_a_listed_resource_needs_a_restart() {
        let with = |cpu: &str, memory: &str| Container {
            requests: [("cpu".into(), cpu.into())].into(),
            limits: [("memory".into(), memory.into())].into(),
            restart_on_resize: vec!["memory".into()],
            ..Default::default()
        };
        assert!(!needs_restart(&with("1", "1Gi"), &with("2", "1Gi")));
        assert!(needs_restart(&with("1", "1Gi"), &with("1", "2Gi")));
    }
}
