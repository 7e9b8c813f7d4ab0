//! What must be fetched before a pod can be resolved. Only this is watched, so a pod whose provider
//! resolves nothing costs no watch.

use std::collections::BTreeSet;

use farnode_proto::{object::Kind, provider::Capability};

use super::{
    api_server, context::PodContext, copies::NamedObjects, dns, env, ephemeral::DebugContainer,
    known::SourceRef, pull_secrets, service_links::LinkDelivery, volume_types::TypedVolume,
    volumes,
};
use crate::core::spec::all_containers;

/// All names are in the pod's namespace.
#[derive(Default)]
pub struct Needs {
    /// ConfigMaps and Secrets, by kind and name.
    pub sources: BTreeSet<(Kind, String)>,
    /// Those of the sources that a running pod is sent even if it has outgrown its budget: its pull
    /// secrets, and what shares a volume with a token.
    pub essential_sources: BTreeSet<(Kind, String)>,
    pub claims: Vec<String>,
    /// Whether it needs the cluster's Services.
    pub services: bool,
    pub links: LinkDelivery,
}

impl Needs {
    pub(super) fn of(
        context: &PodContext,
        volumes: &[TypedVolume],
        ephemeral: &[DebugContainer],
        objects: Option<&NamedObjects>,
    ) -> Self {
        let mut needs = Self {
            links: LinkDelivery::of(context),
            ..Default::default()
        };
        if context.can(Capability::Environment) {
            needs.services = true;
            needs.add_sources(all_containers(context.spec).flat_map(env::sources));
            needs.add_sources(ephemeral.iter().flat_map(|debug| env::sources(&debug.spec)));
        }
        for volume in volumes {
            let sources = volumes::sources(context, volume);
            if volume
                .projections()
                .any(|part| part.service_account_token.is_some())
            {
                needs.add_essential_sources(sources);
            } else {
                needs.add_sources(sources);
            }
        }
        needs.add_essential_sources(pull_secrets::sources(context));
        if context.can(Capability::Dns) && dns::needs_services(context) {
            needs.services = true;
        }
        if api_server::needs_services(context) {
            needs.services = true;
        }
        if let Some(objects) = objects {
            needs.add_sources(objects.sources());
            needs.claims.extend(objects.claims().map(str::to_owned));
        }
        needs
    }

    /// Each source once, the essential ones first.
    pub fn sources_in_order(&self) -> impl Iterator<Item = &(Kind, String)> {
        let others = self.sources.difference(&self.essential_sources);
        self.essential_sources.iter().chain(others)
    }

    fn add_essential_sources(&mut self, sources: Vec<SourceRef>) {
        let names = sources
            .iter()
            .map(|source| (source.kind, source.name.to_owned()));
        self.essential_sources.extend(names);
        self.add_sources(sources);
    }

    fn add_sources<'a>(&mut self, sources: impl IntoIterator<Item = SourceRef<'a>>) {
        for source in sources {
            self.sources.insert((source.kind, source.name.to_owned()));
        }
    }
}
