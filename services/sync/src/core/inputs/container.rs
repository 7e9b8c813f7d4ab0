//! A container, with its environment, command line and mounts.

use std::collections::{BTreeMap, BTreeSet};

use farnode_core::text::one_line;
use farnode_proto::provider::{self as proto, Capability};
use farnode_rules::pods::restart_rules;
use k8s_openapi::{
    api::core::v1::{Container, Probe, VolumeMount},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{
    actions,
    budget::{InputBudget, OverBudget},
    context::PodContext,
    env::{self, Environment},
    expansion::expand,
    findings::{Findings, Gap},
    known::Known,
};
use crate::core::{
    spec::{ContainerKind, own_policy},
    status,
};

/// The reason of a container whose environment cannot be built.
pub const CONFIG_ERROR: &str = "CreateContainerConfigError";

/// The parts of a container that depend on its environment. They are sent all, or not at all.
#[derive(Default)]
struct ExpandedParts {
    command: Vec<String>,
    args: Vec<String>,
    mounts: Vec<proto::Mount>,
    env: Environment,
    file_variables: Vec<proto::FileVariable>,
}

/// `volumes` names those that the pod is sent with. Mounts of any other are left out.
pub fn resolve(
    context: &PodContext,
    known: &Known,
    spec: &Container,
    kind: ContainerKind,
    volumes: &BTreeSet<&str>,
    findings: &mut Findings,
) -> Result<proto::Container, OverBudget> {
    let expanded = expand_parts(context, known, spec, volumes, findings);
    let unresolved = expanded.is_err();
    let (parts, unresolved_message) = match expanded {
        Ok(parts) => (parts, String::new()),
        Err(gap) => (
            ExpandedParts::default(),
            hold(context, spec, gap, findings)?,
        ),
    };
    let env = parts.env.into_iter();

    let resources = spec.resources.as_ref();
    let hooks = spec.lifecycle.as_ref();
    let mut probe = |probe: &Option<Probe>| match probe {
        Some(probe) => actions::probe(context.pod, spec, probe, &mut findings.budget).map(Some),
        None => Ok(None),
    };
    let message_policy = spec.termination_message_policy.as_deref();
    Ok(proto::Container {
        name: spec.name.clone(),
        image: spec.image.clone().unwrap_or_default(),
        command: parts.command,
        args: parts.args,
        env: env
            .map(|(name, value)| proto::EnvVar { name, value })
            .collect(),
        mounts: parts.mounts,
        unresolved,
        working_dir: spec.working_dir.clone().unwrap_or_default(),
        requests: quantities(resources.and_then(|resources| resources.requests.as_ref())),
        limits: quantities(resources.and_then(|resources| resources.limits.as_ref())),
        sidecar: kind == ContainerKind::Sidecar,
        startup_probe: probe(&spec.startup_probe)?,
        readiness_probe: probe(&spec.readiness_probe)?,
        liveness_probe: probe(&spec.liveness_probe)?,
        post_start: hooks.and_then(|hooks| actions::hook(spec, hooks.post_start.as_ref()?)),
        pre_stop: hooks.and_then(|hooks| actions::hook(spec, hooks.pre_stop.as_ref()?)),
        termination_message_path: spec.termination_message_path.clone().unwrap_or_default(),
        termination_message_from_logs: message_policy == Some("FallbackToLogsOnError"),
        stdin: spec.stdin == Some(true),
        stdin_once: spec.stdin_once == Some(true),
        tty: spec.tty == Some(true),
        target: String::new(),
        restart_policy: own_policy(spec, kind).into(),
        restart_rules: match kind {
            ContainerKind::Init | ContainerKind::App => restart_rules(spec).collect(),
            ContainerKind::Sidecar | ContainerKind::Ephemeral => Vec::new(),
        },
        restart_on_resize: restart_on_resize(context, spec),
        unresolved_message,
        file_variables: parts.file_variables,
    })
}

/// Has the gap hold only this container if the provider can do that, and else the whole pod.
/// Returns what the provider is to say of the container.
fn hold(
    context: &PodContext,
    spec: &Container,
    gap: Gap,
    findings: &mut Findings,
) -> Result<String, OverBudget> {
    let can_hold = context.can(Capability::HeldContainers) && !findings.is_essentials_only;
    match gap {
        Gap::Missing(why) if can_hold => {
            // One that has run keeps its old values, so its status will not show the gap.
            let mut statuses = status::all_statuses(context.pod);
            if statuses.any(|status| status.name == spec.name && status::has_run(status)) {
                findings.warn(CONFIG_ERROR, &why);
            }
            Ok(one_line(&why))
        }
        gap => findings.note_gap(CONFIG_ERROR, gap).map(|()| String::new()),
    }
}

fn restart_on_resize(context: &PodContext, spec: &Container) -> Vec<String> {
    if !context.can(Capability::Resize) {
        return Vec::new();
    }
    let policies = spec.resize_policy.iter().flatten();
    policies
        .filter(|policy| policy.restart_policy == "RestartContainer")
        .map(|policy| policy.resource_name.clone())
        .collect()
}

fn expand_parts(
    context: &PodContext,
    known: &Known,
    spec: &Container,
    volumes: &BTreeSet<&str>,
    findings: &mut Findings,
) -> Result<ExpandedParts, Gap> {
    // A provider that builds the environment itself gets every `$(NAME)` as it was written.
    let mut file_variables = Vec::new();
    let env = if context.can(Capability::Environment) {
        Some(env::resolve(
            context,
            known,
            spec,
            &mut file_variables,
            findings,
        )?)
    } else {
        None
    };

    let budget = &mut findings.budget;
    let mut mounts = Vec::new();
    for given in spec.volume_mounts.iter().flatten() {
        if volumes.contains(given.name.as_str()) {
            mounts.push(mount(given, env.as_ref(), budget)?);
        }
    }
    Ok(ExpandedParts {
        command: expand_words(spec.command.as_deref(), env.as_ref(), budget)?,
        args: expand_words(spec.args.as_deref(), env.as_ref(), budget)?,
        mounts,
        env: env.unwrap_or_default(),
        file_variables,
    })
}

fn expand_words(
    words: Option<&[String]>,
    env: Option<&Environment>,
    budget: &mut InputBudget,
) -> Result<Vec<String>, OverBudget> {
    let words = words.unwrap_or_default();
    let Some(env) = env else {
        return Ok(words.to_vec());
    };
    words
        .iter()
        .map(|word| expand(word, budget, |name| env.get(name)))
        .collect()
}

fn quantities(list: Option<&BTreeMap<String, Quantity>>) -> BTreeMap<String, String> {
    list.into_iter()
        .flatten()
        .map(|(name, amount)| (name.clone(), amount.0.clone()))
        .collect()
}

fn mount(
    given: &VolumeMount,
    env: Option<&Environment>,
    budget: &mut InputBudget,
) -> Result<proto::Mount, Gap> {
    let written = given.sub_path.as_ref().or(given.sub_path_expr.as_ref());
    let mut sub_path = written.cloned().unwrap_or_default();
    if given.sub_path_expr.is_some()
        && let Some(env) = env
    {
        sub_path = expand_sub_path(&sub_path, env, &given.name, budget)?;
    }
    // The message does not quote the path, since that may come from a Secret.
    if sub_path.starts_with('/') || sub_path.split('/').any(|part| part == "..") {
        return Err(Gap::Missing(format!(
            "the subPath of the mount {} must be relative, with no '..' in it",
            given.name
        )));
    }
    Ok(proto::Mount {
        volume: given.name.clone(),
        path: given.mount_path.clone(),
        sub_path,
        read_only: given.read_only == Some(true),
    })
}

/// Unlike in a command line, a variable that is unset or empty is an error here.
fn expand_sub_path(
    expression: &str,
    env: &Environment,
    mount: &str,
    budget: &mut InputBudget,
) -> Result<String, Gap> {
    let mut unset = None;
    let path = expand(expression, budget, |name| {
        let value = env.get(name).filter(|value| !value.is_empty());
        if value.is_none() {
            unset = Some(name.to_owned());
        }
        value
    })?;
    match unset {
        None => Ok(path),
        Some(name) => Err(Gap::Missing(format!(
            "missing value for {name} in the subPathExpr of the mount {mount}"
        ))),
    }
}
