//! What a pod needs that its provider has not declared.

use farnode_kube::pods::is_sidecar;
use farnode_proto::provider::Capability;
use k8s_openapi::api::core::v1::Container;

use super::{Resolver, volumes::TypedVolume};

impl Resolver<'_> {
    pub(super) fn lacking(&self, volumes: &[TypedVolume]) -> Vec<String> {
        let inits = || self.spec.init_containers.iter().flatten();
        let any = |has: &dyn Fn(&Container) -> bool| inits().chain(&self.spec.containers).any(has);
        let can = |capability| self.info.can(capability);
        let has_hooks = |container: &Container| {
            container
                .lifecycle
                .as_ref()
                .is_some_and(|hooks| hooks.post_start.is_some() || hooks.pre_stop.is_some())
        };
        let from_file = |container: &Container| {
            container.env.iter().flatten().any(|variable| {
                variable
                    .value_from
                    .as_ref()
                    .is_some_and(|from| from.file_key_ref.is_some())
            })
        };
        let own_policy = self
            .spec
            .containers
            .iter()
            .chain(inits().filter(|init| !is_sidecar(init)))
            .any(|container| container.restart_policy.is_some());
        let features = [
            (
                "init containers",
                inits().any(|init| !is_sidecar(init)),
                can(Capability::InitContainers),
            ),
            (
                "sidecars",
                inits().any(is_sidecar),
                can(Capability::Sidecars),
            ),
            (
                "probes",
                any(&|c| {
                    c.startup_probe.is_some()
                        || c.readiness_probe.is_some()
                        || c.liveness_probe.is_some()
                }),
                can(Capability::Probes),
            ),
            (
                "postStart and preStop hooks",
                any(&has_hooks),
                can(Capability::Hooks),
            ),
            (
                "environment variables",
                any(&|c| c.env.is_some() || c.env_from.is_some()),
                can(Capability::Environment) || can(Capability::OwnEnvironment),
            ),
            ("fileKeyRef", any(&from_file), !can(Capability::Environment)),
            ("restart policies of single containers", own_policy, false),
        ];
        let features = features
            .into_iter()
            .filter(|(_, needed, declared)| *needed && !declared)
            .map(|(name, ..)| name.to_owned());
        features
            .chain(volumes.iter().filter_map(|volume| self.lacking_for(volume)))
            .collect()
    }

    fn lacking_for(&self, volume: &TypedVolume) -> Option<String> {
        let sources = || {
            volume
                .spec
                .projected
                .iter()
                .flat_map(|projected| projected.sources.iter().flatten())
        };
        let name = &volume.spec.name;
        if volume.is_injected() {
            None
        } else if !self.sends_files(volume) && !self.sets_up(volume) {
            Some(format!("{} volumes ({name})", volume.kind))
        } else if !self.sends_files(volume) {
            None
        } else if sources().any(|source| source.service_account_token.is_some())
            && self.settings.send_tokens
            && !self.info.can(Capability::Tokens)
        {
            Some(format!("service account tokens ({name})"))
        } else {
            let foreign = sources().any(|source| {
                source.cluster_trust_bundle.is_some() || source.pod_certificate.is_some()
            });
            foreign.then(|| format!("projected trust bundles and pod certificates ({name})"))
        }
    }
}
