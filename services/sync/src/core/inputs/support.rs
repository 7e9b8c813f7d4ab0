//! Refuses a pod that requires something that its provider has not declared.

use farnode_proto::provider::Capability;
use k8s_openapi::api::core::v1::Container;

use super::{context::PodContext, findings::Blocker, volume_types::TypedVolume};
use crate::core::{
    notice::Notice,
    spec::{ContainerKind, containers_with_kinds, has_unknown_rule},
};

/// Something that a container can use, and that not every provider can run.
struct ContainerFeature {
    /// As a refusal names it.
    name: &'static str,
    is_used: fn(&Container, ContainerKind) -> bool,
    is_supported: fn(&PodContext) -> bool,
}

const FEATURES: &[ContainerFeature] = &[
    ContainerFeature {
        name: "init containers",
        is_used: |_, kind| kind == ContainerKind::Init,
        is_supported: |context| context.can(Capability::InitContainers),
    },
    ContainerFeature {
        name: "sidecars",
        is_used: |_, kind| kind == ContainerKind::Sidecar,
        is_supported: |context| context.can(Capability::Sidecars),
    },
    ContainerFeature {
        name: "probes",
        is_used: |container, _| {
            container.startup_probe.is_some()
                || container.readiness_probe.is_some()
                || container.liveness_probe.is_some()
        },
        is_supported: |context| context.can(Capability::Probes),
    },
    ContainerFeature {
        name: "postStart and preStop hooks",
        is_used: |container, _| {
            let hooks = container.lifecycle.as_ref();
            hooks.is_some_and(|hooks| hooks.post_start.is_some() || hooks.pre_stop.is_some())
        },
        is_supported: |context| context.can(Capability::Hooks),
    },
    ContainerFeature {
        name: "environment variables",
        is_used: |container, _| container.env.is_some() || container.env_from.is_some(),
        is_supported: |context| {
            context.can(Capability::Environment) || context.can(Capability::OwnEnvironment)
        },
    },
    ContainerFeature {
        name: "fileKeyRef",
        is_used: |container, _| {
            let variables = container.env.iter().flatten();
            variables
                .filter_map(|variable| variable.value_from.as_ref())
                .any(|source| source.file_key_ref.is_some())
        },
        // sync cannot read a pod's files, so it can only leave this to the provider.
        is_supported: |context| {
            context.can(Capability::FileVariables) || !context.can(Capability::Environment)
        },
    },
    ContainerFeature {
        name: "restart policies of single containers",
        is_used: |container, kind| {
            container.restart_policy.is_some() && kind != ContainerKind::Sidecar
        },
        is_supported: |context| context.can(Capability::ContainerRestartRules),
    },
    ContainerFeature {
        name: "restartPolicyRules with any action but Restart",
        // A sidecar's rules have always been let through.
        is_used: |container, kind| kind != ContainerKind::Sidecar && has_unknown_rule(container),
        is_supported: |_| false,
    },
];

/// The error names everything that the provider lacks.
pub fn check(context: &PodContext, volumes: &[TypedVolume]) -> Result<(), Blocker> {
    let provider = &context.node.provider;
    if !context.can(Capability::Pods) {
        let why = format!("provider {provider} runs no pods");
        return Err(Blocker::Wait(Notice::new("ProviderUnsupported", why)));
    }

    let mut lacking = Vec::new();
    for feature in FEATURES {
        let mut containers = containers_with_kinds(context.pod);
        let is_used = containers.any(|(container, kind)| (feature.is_used)(container, kind));
        if is_used && !(feature.is_supported)(context) {
            lacking.push(feature.name.to_owned());
        }
    }
    for volume in volumes {
        if let Some(what) = lacking_for_volume(context, volume) {
            lacking.push(format!("{what} ({})", volume.spec.name));
        }
    }

    if lacking.is_empty() {
        return Ok(());
    }
    Err(Blocker::unsupported(format!(
        "provider {provider} does not support {}",
        lacking.join(", ")
    )))
}

fn lacking_for_volume(context: &PodContext, volume: &TypedVolume) -> Option<String> {
    if !volume.is_supported(context) {
        return Some(format!("{} volumes", volume.type_name));
    }
    if volume.is_injected() || !volume.is_sent_as_files(context) {
        return None;
    }

    let has_token = volume
        .projections()
        .any(|part| part.service_account_token.is_some());
    if has_token && context.settings.send_tokens && !context.can(Capability::Tokens) {
        return Some("service account tokens".to_owned());
    }
    let has_certificates = volume
        .projections()
        .any(|part| part.cluster_trust_bundle.is_some() || part.pod_certificate.is_some());
    has_certificates.then(|| "projected trust bundles and pod certificates".to_owned())
}
