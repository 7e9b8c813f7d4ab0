//! A container's environment.

use std::collections::BTreeMap;

use farnode_proto::provider::EnvVar;
use k8s_openapi::api::core::v1::Container;

use super::Hold;
use crate::status::Notice;

pub fn resolve(container: &Container) -> Result<Vec<EnvVar>, Hold> {
    let variables = || container.env.iter().flatten();
    if container.env_from.is_some() || variables().any(|variable| variable.value_from.is_some()) {
        return Err(Hold::Refuse(Notice::new(
            "ProviderUnsupported",
            "only literal environment variables are supported",
        )));
    }
    let unique: BTreeMap<_, _> = variables().map(|variable| (variable.name.clone(), variable.value.clone())).collect();
    Ok(unique.into_iter().map(|(name, value)| EnvVar { name, value: value.unwrap_or_default() }).collect())
}
