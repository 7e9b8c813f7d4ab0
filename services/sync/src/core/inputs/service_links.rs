//! The variables that tell a container of Services: Kubernetes' own, and those of Docker's links.

use std::collections::{BTreeMap, HashSet};

use farnode_core::names::ProviderName;
use farnode_proto::provider::Capability;
use k8s_openapi::api::core::v1::Container;

use super::{
    budget::{InputBudget, OverBudget},
    context::{InputSettings, PodContext},
};
use crate::core::{
    notice::Notice,
    service::{ExposedPort, ServiceAddress, ServiceDirectory},
    spec::all_containers,
};

pub type ServiceLinks = BTreeMap<String, String>;

/// How a pod gets the links of its namespace's Services.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LinkDelivery {
    /// It gets none of them.
    #[default]
    None,
    /// They are in each container's environment, so the pod is sent again when they change.
    Inline,
    /// Its provider is sent them once for the namespace, and adds them when a container starts.
    Shared,
}

impl LinkDelivery {
    pub(super) fn of(context: &PodContext) -> Self {
        if !context.can(Capability::Environment) || context.spec.enable_service_links == Some(false)
        {
            Self::None
        } else if context.may_share_links && !all_containers(context.spec).any(may_expand_a_link) {
            Self::Shared
        } else {
            Self::Inline
        }
    }
}

/// Whether the container refers to a `$(NAME)` that it does not set, and that could be a link.
fn may_expand_a_link(container: &Container) -> bool {
    let mut declared = HashSet::new();
    for variable in container.env.iter().flatten() {
        let value = variable.value.as_deref().unwrap_or_default();
        if refers_to_a_link(value, &declared) {
            return true;
        }
        // An optional key that is missing leaves its variable unset.
        if variable.value_from.is_none() {
            declared.insert(variable.name.as_str());
        }
    }
    let words = container.command.iter().chain(&container.args).flatten();
    let mounts = container.volume_mounts.iter().flatten();
    let paths = mounts.filter_map(|mount| mount.sub_path_expr.as_ref());
    words
        .chain(paths)
        .any(|text| refers_to_a_link(text, &declared))
}

fn refers_to_a_link(text: &str, declared: &HashSet<&str>) -> bool {
    let openings = text.split("$(").skip(1);
    let mut names = openings.filter_map(|opened| Some(opened.split_once(')')?.0));
    names.any(|name| {
        (name.contains("_PORT") || name.ends_with("_SERVICE_HOST")) && !declared.contains(name)
    })
}

/// The links that go into each container's environment.
pub(super) fn inline(
    context: &PodContext,
    delivery: LinkDelivery,
    services: &ServiceDirectory,
    budget: &mut InputBudget,
) -> Result<ServiceLinks, OverBudget> {
    let namespace = match delivery {
        LinkDelivery::Shared => return Ok(ServiceLinks::new()),
        LinkDelivery::Inline => Some(context.namespace()),
        LinkDelivery::None => None,
    };
    variables(
        context.settings,
        &context.node.provider,
        namespace,
        services,
        budget,
    )
}

/// The links that a provider is sent for a whole namespace. They have a budget of their own.
pub fn shared_links(
    settings: &InputSettings,
    provider: &ProviderName,
    namespace: &str,
    services: &ServiceDirectory,
) -> Result<ServiceLinks, Notice> {
    let budget = &mut InputBudget::default();
    variables(settings, provider, Some(namespace), services, budget)
        .map_err(|OverBudget| OverBudget::notice("the Services of its namespace"))
}

/// The variables of the API server's Service, and of those in the namespace if one is given.
fn variables(
    settings: &InputSettings,
    provider: &ProviderName,
    namespace: Option<&str>,
    services: &ServiceDirectory,
    budget: &mut InputBudget,
) -> Result<ServiceLinks, OverBudget> {
    let mut variables = ServiceLinks::new();
    let api_key = ("default".to_owned(), "kubernetes".to_owned());
    let overridden = overridden_api_server(settings, provider);
    if let Some(api_server) = overridden.as_ref().or(services.get(&api_key)) {
        add_service(&mut variables, "kubernetes", api_server, budget)?;
    }
    let Some(namespace) = namespace else {
        return Ok(variables);
    };

    let in_namespace = services
        .range((namespace.to_owned(), String::new())..)
        .take_while(|((other, _), _)| other == namespace)
        .filter(|(key, _)| **key != api_key);
    for ((_, name), service) in in_namespace {
        add_service(&mut variables, name, service, budget)?;
    }
    Ok(variables)
}

/// The address of `--home-api-server`, unless the provider's pods have a route to the Service's.
fn overridden_api_server(
    settings: &InputSettings,
    provider: &ProviderName,
) -> Option<ServiceAddress> {
    if settings.routed_providers.contains(provider) {
        return None;
    }
    let (ip, port) = settings.api_server.clone()?;
    let https = ExposedPort {
        name: Some("https".to_owned()),
        number: port.into(),
        protocol: "TCP".to_owned(),
    };
    Some(ServiceAddress {
        ip,
        ports: vec![https],
    })
}

fn add_service(
    variables: &mut ServiceLinks,
    name: &str,
    service: &ServiceAddress,
    budget: &mut InputBudget,
) -> Result<(), OverBudget> {
    let prefix = variable_name(name);
    let mut set = |suffix: &str, value: &str| {
        budget.spend_on_entry(prefix.len() + suffix.len() + value.len())?;
        variables.insert(format!("{prefix}_{suffix}"), value.to_owned());
        Ok(())
    };
    let ip = &service.ip;
    let host = service.host();
    set("SERVICE_HOST", ip)?;

    for (index, port) in service.ports.iter().enumerate() {
        let number = port.number.to_string();
        let scheme = port.protocol.to_lowercase();
        let url = format!("{scheme}://{host}:{number}");
        if index == 0 {
            set("SERVICE_PORT", &number)?;
            set("PORT", &url)?;
        }
        if let Some(name) = &port.name {
            set(&format!("SERVICE_PORT_{}", variable_name(name)), &number)?;
        }

        let link = format!("PORT_{number}_{}", port.protocol);
        set(&link, &url)?;
        set(&format!("{link}_PROTO"), &scheme)?;
        set(&format!("{link}_PORT"), &number)?;
        set(&format!("{link}_ADDR"), ip)?;
    }
    Ok(())
}

fn variable_name(name: &str) -> String {
    name.to_uppercase().replace('-', "_")
}
