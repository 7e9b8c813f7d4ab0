//! Reads the parts of a remote pod that several modules ask about.

use k8s_openapi::api::core::v1::{Container, Pod, PodCondition};

pub fn phase(copy: &Pod) -> Option<&str> {
    copy.status.as_ref()?.phase.as_deref()
}

/// The condition of this type, if it has this status.
pub fn condition<'a>(copy: &'a Pod, type_: &str, status: &str) -> Option<&'a PodCondition> {
    let conditions = copy.status.as_ref()?.conditions.as_ref()?;
    conditions
        .iter()
        .find(|condition| condition.type_ == type_ && condition.status == status)
}

pub fn init_containers(copy: &Pod) -> impl Iterator<Item = &Container> {
    let lists = copy.spec.iter().flat_map(|spec| &spec.init_containers);
    lists.flatten()
}

/// The containers that are neither init nor ephemeral containers.
pub fn app_containers(copy: &Pod) -> impl Iterator<Item = &Container> {
    copy.spec.iter().flat_map(|spec| &spec.containers)
}

pub fn init_and_app_containers(copy: &Pod) -> impl Iterator<Item = &Container> {
    init_containers(copy).chain(app_containers(copy))
}

pub fn ephemeral_names(copy: &Pod) -> impl Iterator<Item = &String> {
    let lists = copy.spec.iter().flat_map(|spec| &spec.ephemeral_containers);
    lists.flatten().map(|container| &container.name)
}
