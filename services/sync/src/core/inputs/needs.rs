//! What must be fetched before a pod can be resolved. Only this is watched, so a pod whose provider
//! resolves nothing costs no watch.

use std::collections::BTreeSet;

use farnode_proto::{object::Kind, provider::Capability};

use super::{
    context::PodContext, copies::NamedObjects, dns, env, known::SourceRef, pull_secrets,
    volume_types::TypedVolume, volumes,
};
use crate::core::spec::all_containers;

/// All names are in the pod's namespace.
#[derive(Default)]
pub struct Needs {
    /// ConfigMaps and Secrets, by kind and name.
    pub sources: BTreeSet<(Kind, String)>,
    pub claims: Vec<String>,
    /// Whether it needs the cluster's Services.
    pub services: bool,
}

impl Needs {
    pub(super) fn of(
        context: &PodContext,
        volumes: &[TypedVolume],
        objects: Option<&NamedObjects>,
    ) -> Self {
        let mut needs = Self::default();
        if context.can(Capability::Environment) {
            needs.services = true;
            needs.add_sources(all_containers(context.spec).flat_map(env::sources));
        }
        for volume in volumes {
            needs.add_sources(volumes::sources(context, volume));
        }
        needs.add_sources(pull_secrets::sources(context));
        if context.can(Capability::Dns) && dns::needs_services(context) {
            needs.services = true;
        }
        if let Some(objects) = objects {
            needs.add_sources(objects.sources());
            needs.claims.extend(objects.claims().map(str::to_owned));
        }
        needs
    }

    fn add_sources<'a>(&mut self, sources: impl IntoIterator<Item = SourceRef<'a>>) {
        for source in sources {
            self.sources.insert((source.kind, source.name.to_owned()));
        }
    }
}
