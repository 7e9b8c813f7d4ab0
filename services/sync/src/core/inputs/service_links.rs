//! The variables that tell a container of Services: Kubernetes' own, and those of Docker's links.

use std::collections::BTreeMap;

use super::{
    budget::{InputBudget, OverBudget},
    context::PodContext,
};
use crate::core::service::{ExposedPort, ServiceAddress, ServiceDirectory};

/// The variables of the API server's Service, and of those in the pod's namespace.
pub fn variables(
    context: &PodContext,
    services: &ServiceDirectory,
    budget: &mut InputBudget,
) -> Result<BTreeMap<String, String>, OverBudget> {
    let mut variables = BTreeMap::new();
    let api_key = ("default".to_owned(), "kubernetes".to_owned());
    let overridden = overridden_api_server(context);
    if let Some(api_server) = overridden.as_ref().or(services.get(&api_key)) {
        add_service(&mut variables, "kubernetes", api_server, budget)?;
    }
    if context.spec.enable_service_links == Some(false) {
        return Ok(variables);
    }

    let namespace = context.namespace();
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
fn overridden_api_server(context: &PodContext) -> Option<ServiceAddress> {
    let settings = context.settings;
    if settings.routed_providers.contains(&context.node.provider) {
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
    variables: &mut BTreeMap<String, String>,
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
    let host = if ip.contains(':') {
        format!("[{ip}]")
    } else {
        ip.clone()
    };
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
