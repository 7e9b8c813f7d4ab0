//! A container's environment, in a kubelet's order: `envFrom`, then `env`, then service links for names left unset.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EnvVarSource};

use super::{Findings, Gap, Resolver};
use crate::{
    services::{Port, Service},
    sources::Kind,
    status::Notice,
};

pub type Environment = BTreeMap<String, String>;

/// Replaces `$(NAME)` with its value, and `$$` with `$`. An unknown name stays as it is, and values are not
/// expanded again.
pub fn expand<'a>(text: &str, value_of: impl Fn(&str) -> Option<&'a String>) -> String {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        if let Some((name, after)) = after
            .strip_prefix('(')
            .and_then(|reference| reference.split_once(')'))
        {
            expanded.push_str(
                &value_of(name)
                    .cloned()
                    .unwrap_or_else(|| format!("$({name})")),
            );
            rest = after;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    expanded + rest
}

impl Resolver<'_> {
    pub(super) fn environment(
        &self,
        container: &Container,
        found: &mut Findings,
    ) -> Result<Environment, Gap> {
        let (mut links, mut env) = (self.service_links()?, Environment::new());
        for from in container.env_from.iter().flatten() {
            let config_map = from
                .config_map_ref
                .as_ref()
                .map(|named| (Kind::ConfigMap, &named.name, named.optional));
            let Some((kind, name, optional)) = config_map.or(from
                .secret_ref
                .as_ref()
                .map(|named| (Kind::Secret, &named.name, named.optional)))
            else {
                continue;
            };
            for (key, value) in self
                .object(kind, name, optional)?
                .iter()
                .flat_map(|content| &content.data)
            {
                match text(kind, name, key, value) {
                    Ok(value) => drop(env.insert(
                        format!("{}{key}", from.prefix.as_deref().unwrap_or_default()),
                        value,
                    )),
                    Err(why) => found.warnings.push(Notice::new(
                        "InvalidEnvironmentVariable",
                        format!("{why}, so it is left out"),
                    )),
                }
            }
        }
        for variable in container.env.iter().flatten() {
            let value = match (
                variable.value.as_deref().unwrap_or_default(),
                &variable.value_from,
            ) {
                ("", Some(source)) => self.value_from(source, container)?,
                (literal, _) => Some(expand(literal, |name| env.get(name).or(links.get(name)))),
            };
            env.extend(value.map(|value| (variable.name.clone(), value)));
        }
        links.extend(env);
        Ok(links)
    }

    /// `None` for an optional key that is missing.
    fn value_from(
        &self,
        source: &EnvVarSource,
        container: &Container,
    ) -> Result<Option<String>, Gap> {
        if let Some(field) = &source.field_ref {
            return self.field(&field.field_path).map(Some);
        }
        if let Some(resource) = &source.resource_field_ref {
            return self.resource(resource, Some(container)).map(Some);
        }
        let config_map = source
            .config_map_key_ref
            .as_ref()
            .map(|named| (Kind::ConfigMap, &named.name, &named.key, named.optional));
        let secret = source
            .secret_key_ref
            .as_ref()
            .map(|named| (Kind::Secret, &named.name, &named.key, named.optional));
        let (kind, name, key, optional) = config_map.or(secret).ok_or_else(|| {
            Gap::Missing("farnode does not know this kind of valueFrom".to_owned())
        })?;
        match self
            .object(kind, name, optional)?
            .as_ref()
            .and_then(|content| content.data.get(key))
        {
            Some(value) => text(kind, name, key, value).map(Some).map_err(Gap::Missing),
            None if optional == Some(true) => Ok(None),
            None => Err(Gap::Missing(format!(
                "couldn't find key {key} in {kind:?} {}/{name}",
                self.pod.metadata.namespace.as_deref().unwrap_or_default()
            ))),
        }
    }

    fn service_links(&self) -> Result<Environment, Gap> {
        let (directory, namespace) = (
            self.lookup.services().ok_or(Gap::Loading)?,
            self.pod.metadata.namespace.clone().unwrap_or_default(),
        );
        let overridden = self.settings.api_server.clone().map(|(ip, port)| Service {
            ip,
            ports: vec![Port {
                name: Some("https".to_owned()),
                number: port.into(),
                protocol: "TCP".to_owned(),
            }],
        });
        let api = overridden
            .as_ref()
            .or(directory.get(&("default".to_owned(), "kubernetes".to_owned())));
        let neighbours = directory
            .range((namespace.clone(), String::new())..)
            .take_while(|((other, _), _)| *other == namespace);
        let neighbours = neighbours.filter(|(key, _)| {
            self.spec.enable_service_links != Some(false)
                && (&*key.0, &*key.1) != ("default", "kubernetes")
        });
        let services = api
            .map(|api| ("kubernetes", api))
            .into_iter()
            .chain(neighbours.map(|((_, name), service)| (name.as_str(), service)));
        Ok(services
            .flat_map(|(name, service)| links(name, service))
            .collect())
    }
}

fn text(kind: Kind, name: &str, key: &str, value: &[u8]) -> Result<String, String> {
    let text = String::from_utf8(value.to_vec())
        .ok()
        .filter(|text| !text.contains('\0'));
    text.ok_or_else(|| {
        format!("the key {key} of {kind:?} {name} is binary, and cannot be a variable's value")
    })
}

/// A Service's variables: Kubernetes' own, and those of Docker's links.
fn links(name: &str, Service { ip, ports }: &Service) -> Vec<(String, String)> {
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    let host = if ip.contains(':') {
        format!("[{ip}]")
    } else {
        ip.clone()
    };
    let mut links = vec![("SERVICE_HOST".to_owned(), ip.clone())];
    for (
        index,
        Port {
            name,
            number,
            protocol,
        },
    ) in ports.iter().enumerate()
    {
        let (url, prefix) = (
            format!("{}://{host}:{number}", protocol.to_lowercase()),
            format!("PORT_{number}_{protocol}"),
        );
        if index == 0 {
            links.extend([
                ("SERVICE_PORT".to_owned(), number.to_string()),
                ("PORT".to_owned(), url.clone()),
            ]);
        }
        links.extend(
            name.as_ref()
                .map(|name| (format!("SERVICE_PORT_{}", shout(name)), number.to_string())),
        );
        let details = [
            ("", url),
            ("_PROTO", protocol.to_lowercase()),
            ("_PORT", number.to_string()),
            ("_ADDR", ip.clone()),
        ];
        links.extend(details.map(|(suffix, value)| (format!("{prefix}{suffix}"), value)));
    }
    links
        .into_iter()
        .map(|(suffix, value)| (format!("{}_{suffix}", shout(name)), value))
        .collect()
}
