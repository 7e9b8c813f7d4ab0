//! What a pod requires that a provider has not declared.

use farnode_proto::provider::{Capability, GetInfoResponse};
use k8s_openapi::api::core::v1::{Container, Pod};

use crate::{
    pods::{ContainerKind, containers_with_kinds, has_unknown_rule},
    volumes::TypedVolume,
};

/// Something that a container can use, and that not every provider can run.
struct ContainerFeature {
    /// As a refusal names it.
    name: &'static str,
    is_used: fn(&Container, ContainerKind) -> bool,
    is_supported: fn(&GetInfoResponse) -> bool,
}

const FEATURES: &[ContainerFeature] = &[
    ContainerFeature {
        name: "init containers",
        is_used: |_, kind| kind == ContainerKind::Init,
        is_supported: |info| info.can(Capability::InitContainers),
    },
    ContainerFeature {
        name: "sidecars",
        is_used: |_, kind| kind == ContainerKind::Sidecar,
        is_supported: |info| info.can(Capability::Sidecars),
    },
    ContainerFeature {
        name: "probes",
        is_used: |container, _| {
            container.startup_probe.is_some()
                || container.readiness_probe.is_some()
                || container.liveness_probe.is_some()
        },
        is_supported: |info| info.can(Capability::Probes),
    },
    ContainerFeature {
        name: "postStart and preStop hooks",
        is_used: |container, _| {
            let hooks = container.lifecycle.as_ref();
            hooks.is_some_and(|hooks| hooks.post_start.is_some() || hooks.pre_stop.is_some())
        },
        is_supported: |info| info.can(Capability::Hooks),
    },
    ContainerFeature {
        name: "environment variables",
        is_used: |container, _| container.env.is_some() || container.env_from.is_some(),
        is_supported: |info| {
            info.can(Capability::Environment) || info.can(Capability::OwnEnvironment)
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
        is_supported: |info| {
            info.can(Capability::FileVariables) || !info.can(Capability::Environment)
        },
    },
    ContainerFeature {
        name: "restart policies of single containers",
        is_used: |container, kind| {
            container.restart_policy.is_some() && kind != ContainerKind::Sidecar
        },
        is_supported: |info| info.can(Capability::ContainerRestartRules),
    },
    ContainerFeature {
        name: "restartPolicyRules with any action but Restart",
        // A sidecar's rules have always been let through.
        is_used: |container, kind| kind != ContainerKind::Sidecar && has_unknown_rule(container),
        is_supported: |_| false,
    },
];

/// Names everything that the provider lacks for the pod, which has these volumes. `sends_tokens`
/// says whether the operator lets providers have service account tokens.
pub fn lacking(
    pod: &Pod,
    volumes: &[TypedVolume],
    info: &GetInfoResponse,
    sends_tokens: bool,
) -> Vec<String> {
    let mut lacking = Vec::new();
    for feature in FEATURES {
        let mut containers = containers_with_kinds(pod);
        let is_used = containers.any(|(container, kind)| (feature.is_used)(container, kind));
        if is_used && !(feature.is_supported)(info) {
            lacking.push(feature.name.to_owned());
        }
    }
    // A pod runs without the injected volume, if its provider has no use for that.
    for volume in volumes.iter().filter(|volume| !volume.is_injected()) {
        if let Some(what) = lacking_for_volume(volume, info, sends_tokens) {
            lacking.push(format!("{what} ({})", volume.spec.name));
        }
    }
    lacking
}

fn lacking_for_volume(
    volume: &TypedVolume,
    info: &GetInfoResponse,
    sends_tokens: bool,
) -> Option<String> {
    if !volume.is_supported(info) {
        return Some(format!("{} volumes", volume.type_name));
    }
    if !volume.is_sent_as_files(info) {
        return None;
    }

    let has_token = volume
        .projections()
        .any(|part| part.service_account_token.is_some());
    if has_token && sends_tokens && !info.can(Capability::Tokens) {
        return Some("service account tokens".to_owned());
    }
    let has_certificates = volume
        .projections()
        .any(|part| part.cluster_trust_bundle.is_some() || part.pod_certificate.is_some());
    has_certificates.then(|| "projected trust bundles and pod certificates".to_owned())
}
