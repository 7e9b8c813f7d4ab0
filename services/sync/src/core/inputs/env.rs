//! A container's environment, in a kubelet's order: `envFrom`, then `env`, and then service links
//! for the names that are still unset.

use std::collections::BTreeMap;

use farnode_proto::{
    object::Kind,
    provider::{self as proto, Capability},
};
use k8s_openapi::api::core::v1::{Container, EnvFromSource, EnvVar, EnvVarSource, FileKeySelector};

use super::{
    budget::InputBudget,
    context::PodContext,
    expansion::expand,
    fields,
    findings::{Findings, Gap},
    known::{Known, SourceRef},
    service_links,
};

pub type Environment = BTreeMap<String, String>;

/// Every source that [`resolve`] may read for the container.
pub fn sources(container: &Container) -> impl Iterator<Item = SourceRef<'_>> {
    let whole = container.env_from.iter().flatten().filter_map(whole_source);
    let variables = container.env.iter().flatten();
    let keyed = variables.filter_map(|variable| keyed_source(value_source(variable)?));
    whole.chain(keyed.map(|(source, _)| source))
}

/// A variable whose value is in one of the pod's files gets a placeholder, and an entry in `files`.
pub fn resolve(
    context: &PodContext,
    known: &Known,
    container: &Container,
    files: &mut Vec<proto::FileVariable>,
    findings: &mut Findings,
) -> Result<Environment, Gap> {
    if findings.is_essentials_only {
        return Err(Gap::Missing("the pod is too large".to_owned()));
    }
    let services = known.services.as_ref().ok_or(Gap::Loading)?;
    let mut links = service_links::inline(context, findings.links, services, &mut findings.budget)?;

    let mut env = Environment::new();
    for from in container.env_from.iter().flatten() {
        add_whole_source(&mut env, known, from, findings)?;
    }
    let budget = &mut findings.budget;
    for variable in container.env.iter().flatten() {
        let value = match value_source(variable) {
            Some(EnvVarSource {
                file_key_ref: Some(file),
                ..
            }) if context.can(Capability::FileVariables) => {
                let placeholder = fields::placeholder(context, &format!("file{}", files.len()));
                let earlier = env.get(&variable.name).or(links.get(&variable.name));
                budget.spend_on_entry(2 * placeholder.len() + earlier.map_or(0, String::len))?;
                files.push(file_variable(&variable.name, file, &placeholder, earlier));
                Some(placeholder)
            }
            Some(source) => value_from(context, known, source, container, budget)?,
            None => {
                let literal = variable.value.as_deref().unwrap_or_default();
                let value_of = |name: &str| env.get(name).or(links.get(name));
                Some(expand(literal, budget, value_of)?)
            }
        };
        if let Some(value) = value {
            env.insert(variable.name.clone(), value);
        }
    }

    links.extend(env);
    Ok(links)
}

fn file_variable(
    name: &str,
    file: &FileKeySelector,
    placeholder: &str,
    earlier_value: Option<&String>,
) -> proto::FileVariable {
    proto::FileVariable {
        placeholder: placeholder.to_owned(),
        name: name.to_owned(),
        volume: file.volume_name.clone(),
        path: file.path.clone(),
        key: file.key.clone(),
        optional: file.optional == Some(true),
        fallback: earlier_value.map(|value| proto::EnvVar {
            name: name.to_owned(),
            value: value.clone(),
        }),
    }
}

/// The source of an `envFrom`.
fn whole_source(from: &EnvFromSource) -> Option<SourceRef<'_>> {
    if let Some(map) = &from.config_map_ref {
        return Some(SourceRef::new(Kind::ConfigMap, &map.name, map.optional));
    }
    let secret = from.secret_ref.as_ref()?;
    Some(SourceRef::new(Kind::Secret, &secret.name, secret.optional))
}

/// A variable's `valueFrom`. A literal value comes before it.
fn value_source(variable: &EnvVar) -> Option<&EnvVarSource> {
    match variable.value.as_deref() {
        None | Some("") => variable.value_from.as_ref(),
        Some(_) => None,
    }
}

/// The source and the key of a `configMapKeyRef` or a `secretKeyRef`.
fn keyed_source(from: &EnvVarSource) -> Option<(SourceRef<'_>, &str)> {
    if let Some(map) = &from.config_map_key_ref {
        let source = SourceRef::new(Kind::ConfigMap, &map.name, map.optional);
        return Some((source, &map.key));
    }
    let secret = from.secret_key_ref.as_ref()?;
    let source = SourceRef::new(Kind::Secret, &secret.name, secret.optional);
    Some((source, &secret.key))
}

fn add_whole_source(
    env: &mut Environment,
    known: &Known,
    from: &EnvFromSource,
    findings: &mut Findings,
) -> Result<(), Gap> {
    let Some(source) = whole_source(from) else {
        return Ok(());
    };
    let Some(content) = known.source(source)? else {
        return Ok(());
    };
    let prefix = from.prefix.as_deref().unwrap_or_default();
    for (key, bytes) in &content.data {
        let size = prefix.len() + key.len() + bytes.len();
        findings.budget.spend_on_entry(size)?;
        match as_text(source, key, bytes) {
            Ok(value) => {
                env.insert(format!("{prefix}{key}"), value);
            }
            Err(why) => {
                let message = format!("{why}, so it is left out");
                findings.warn("InvalidEnvironmentVariable", message);
            }
        }
    }
    Ok(())
}

/// `None` for an optional key that is missing.
fn value_from(
    context: &PodContext,
    known: &Known,
    from: &EnvVarSource,
    container: &Container,
    budget: &mut InputBudget,
) -> Result<Option<String>, Gap> {
    if let Some(field) = &from.field_ref {
        return fields::field(context, &field.field_path, budget).map(Some);
    }
    if let Some(resource) = &from.resource_field_ref {
        return fields::resource(context, resource, Some(container), budget).map(Some);
    }
    let Some((source, key)) = keyed_source(from) else {
        let why = "farnode does not know this kind of valueFrom";
        return Err(Gap::Missing(why.to_owned()));
    };

    let content = known.source(source)?;
    match content.and_then(|content| content.data.get(key)) {
        Some(bytes) => {
            budget.spend_on_entry(bytes.len())?;
            as_text(source, key, bytes).map(Some).map_err(Gap::Missing)
        }
        None if source.optional => Ok(None),
        None => Err(Gap::Missing(format!(
            "couldn't find key {key} in {} {}/{}",
            source.kind,
            context.namespace(),
            source.name
        ))),
    }
}

fn as_text(source: SourceRef, key: &str, bytes: &[u8]) -> Result<String, String> {
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text.to_owned()),
        _ => Err(format!(
            "the key {key} of {} {} is binary, and cannot be a variable's value",
            source.kind, source.name
        )),
    }
}
