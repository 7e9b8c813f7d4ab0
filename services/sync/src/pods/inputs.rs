//! Fetches what a pod needs from the index, and has the core build its inputs from that.
//!
//! Building is most of a pod's CPU time, so a turn keeps the result. Each step still fetches
//! everything again, and uses that result only if it was built from the very same answers.

use std::sync::{Arc, Weak};

use farnode_clients::provider::ProviderSession;
use farnode_core::names::PodUid;
use farnode_proto::{object::Key, provider::PodStatus};

use crate::{
    core::{
        inputs::{Blocker, BoundPod, Draft, InputSettings, Known, Needs, PodContext, PodInputs},
        node::NodeFacts,
        service::ServiceDirectory,
        source::SourceState,
    },
    index::{Index, sources::Freshness},
    objects::{self, table::CopyTable},
};

/// How many of a pod's sources are asked for at once. Their size is known only once they are here.
const MAX_LOADING_SOURCES: usize = 16;

/// A pod's inputs, or why it has none.
pub type BuiltInputs = Arc<Result<PodInputs, Blocker>>;

pub struct InputFetcher {
    pub index: Arc<Index>,
    pub copies: Arc<CopyTable>,
    pub settings: InputSettings,
}

/// What has been built for one pod in one turn.
#[derive(Default)]
pub struct InputMemo(Option<DraftMemo>);

/// A draft, and what it was made from.
struct DraftMemo {
    resource_version: Option<String>,
    session: u64,
    node: Arc<NodeFacts>,
    may_share_links: bool,
    draft: Result<Draft, Blocker>,
    resolved: Option<(FetchedAnswers, BuiltInputs)>,
}

/// A [`Known`] in a form that is cheap to keep and to compare.
struct FetchedAnswers {
    without_services: Known,
    /// Any change gives the directory another address. A strong reference would show that too, but
    /// would make the index copy the whole directory in order to change it.
    services: Weak<ServiceDirectory>,
}

impl InputFetcher {
    /// From here on, the pod is woken whenever something that it needs changes.
    pub fn build(
        &self,
        memo: &mut InputMemo,
        uid: &PodUid,
        pod: &BoundPod,
        node: &Arc<NodeFacts>,
        session: &ProviderSession,
        report: Option<&PodStatus>,
    ) -> BuiltInputs {
        let Some(context) = PodContext::new(pod, node, &session.info, &self.settings) else {
            return Arc::new(Err(Blocker::Loading));
        };
        let (context, freshness) = match report {
            Some(report) => (context.listed_as(report), Freshness::LastKnown),
            None => (context, Freshness::Current),
        };
        let resource_version = &pod.typed.metadata.resource_version;
        memo.0.take_if(|memo| {
            memo.resource_version != *resource_version
                || memo.session != session.id
                || !Arc::ptr_eq(&memo.node, node)
                || memo.may_share_links != context.may_share_links
        });
        let memo = memo.0.get_or_insert_with(|| DraftMemo {
            resource_version: resource_version.clone(),
            session: session.id,
            node: node.clone(),
            may_share_links: context.may_share_links,
            draft: Draft::new(&context),
            resolved: None,
        });
        let draft = match &memo.draft {
            Ok(draft) => draft,
            Err(blocker) => return Arc::new(Err(blocker.clone())),
        };

        let known = self.fetch(uid, draft, &context, freshness);
        // Resolving after each source has come would take time by the square of their number.
        let is_loading = known
            .sources
            .values()
            .any(|state| *state == SourceState::Loading);
        if is_loading && !known.has_too_large_sources() {
            return Arc::new(Err(Blocker::Loading));
        }
        if let Some((answers, inputs)) = &memo.resolved
            && answers.are_same_as(&known)
        {
            return inputs.clone();
        }
        let inputs = Arc::new(match report {
            Some(_) => draft.resolve_held(&context, &known),
            None => draft.resolve(&context, &known),
        });
        memo.resolved = Some((FetchedAnswers::new(known), inputs.clone()));
        inputs
    }

    /// Ends the watches and the copies that were kept for the pod.
    pub fn release(&self, uid: &PodUid, namespace: &str) {
        let provider = &self.copies.provider;
        self.copies.release(uid);
        self.index.sources.release(provider, uid);
        self.index.services.release(provider, uid, namespace);
    }

    fn fetch(
        &self,
        uid: &PodUid,
        draft: &Draft,
        context: &PodContext,
        freshness: Freshness,
    ) -> Known {
        let needs = draft.needs();
        let namespace = context.namespace();
        let provider = &self.copies.provider;

        let mut known = self.fetch_sources(uid, needs, namespace, freshness);
        if !needs.claims.is_empty() {
            known.claims = self.index.claims.get_all(namespace, &needs.claims);
        }
        if needs.services {
            let services = &self.index.services;
            known.services = services.subscribe(provider, uid, namespace, needs.links);
        }
        if let Some(keys) = draft.copies(context, &known) {
            known.copies = objects::need_copies(&self.copies, uid, namespace, keys);
        }
        known
    }

    /// Fetches the sources a few at a time, and lets go of those beyond the pod's limit.
    fn fetch_sources(
        &self,
        uid: &PodUid,
        needs: &Needs,
        namespace: &str,
        freshness: Freshness,
    ) -> Known {
        let provider = &self.copies.provider;
        let sources = &self.index.sources;
        let mut known = Known::default();
        let mut loading = 0;
        for (kind, name) in needs.sources_in_order() {
            let key = Key::new(*kind, namespace, name);
            let mut state = SourceState::Loading;
            if known.has_too_large_sources() {
                sources.unsubscribe(provider, uid, &key);
            } else if loading < MAX_LOADING_SOURCES {
                state = sources.subscribe(provider, uid, key, freshness);
            }
            loading += usize::from(state == SourceState::Loading);
            known.add_source((*kind, name.clone()), state);
        }
        known
    }
}

impl InputMemo {
    /// Our own write has taken the pod from one version to the next. It changed only the status,
    /// and that changes no input: what those read of it stays as it is within a turn.
    pub fn note_status_written(&mut self, old_version: &str, new_version: String) {
        if let Some(memo) = &mut self.0
            && memo.resource_version.as_deref() == Some(old_version)
        {
            memo.resource_version = Some(new_version);
        }
    }
}

impl FetchedAnswers {
    fn new(mut known: Known) -> Self {
        let services = known.services.take();
        Self {
            services: services.as_ref().map(Arc::downgrade).unwrap_or_default(),
            without_services: known,
        }
    }

    fn are_same_as(&self, known: &Known) -> bool {
        // Every field is named, so that a new one cannot be left out of the comparison.
        let Known {
            sources,
            source_bytes: _,
            claims,
            services,
            copies,
        } = known;
        let services = services.as_ref().map(Arc::downgrade).unwrap_or_default();
        let old = &self.without_services;
        self.services.ptr_eq(&services)
            && old.sources == *sources
            && old.claims == *claims
            && old.copies == *copies
    }
}

#[cfg(test)]
mod tests {
    use farnode_proto::object::Kind;

    use super::*;
    use crate::core::{copy_plan::CopyProgress, service::ServiceAddress};

    #[test]
    fn inputs_are_built_again_after_any_answer_has_changed() {
        let mut directory = Arc::new(ServiceDirectory::new());
        let known = |directory: &Arc<ServiceDirectory>| Known {
            services: Some(directory.clone()),
            ..Default::default()
        };
        let answers = FetchedAnswers::new(known(&directory));
        assert!(answers.are_same_as(&known(&directory)));

        let changes: [fn(&mut Known); 4] = [
            |known| known.sources = [((Kind::Secret, "s".into()), SourceState::Missing)].into(),
            |known| known.claims = Some(Default::default()),
            |known| known.copies = [(Key::new(Kind::Secret, "n", "s"), CopyProgress::Done)].into(),
            |known| known.services = None,
        ];
        for change in changes {
            let mut changed = known(&directory);
            change(&mut changed);
            assert!(!answers.are_same_as(&changed));
        }

        // This is how the index changes its directory.
        let address = ServiceAddress {
            ip: "10.0.0.1".into(),
            ports: Vec::new(),
        };
        Arc::make_mut(&mut directory).insert(("n".into(), "s".into()), address);
        assert!(!answers.are_same_as(&known(&directory)));
    }
}
