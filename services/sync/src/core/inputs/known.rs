//! The other objects of the cluster, as far as one pod needs them.

use std::{collections::BTreeMap, sync::Arc};

use farnode_proto::object::{Key, Kind};

use super::findings::Gap;
use crate::core::{
    claim::VolumeClaim,
    copy_plan::CopyProgress,
    limits::MAX_INPUT_BYTES,
    service::ServiceDirectory,
    source::{SourceContent, SourceState},
};

/// A reference to a ConfigMap or a Secret in the pod's namespace.
#[derive(Clone, Copy)]
pub struct SourceRef<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub optional: bool,
}

impl<'a> SourceRef<'a> {
    pub fn new(kind: Kind, name: &'a str, optional: Option<bool>) -> Self {
        Self {
            kind,
            name,
            optional: optional == Some(true),
        }
    }
}

/// The answers to a pod's needs. Equal answers give equal inputs.
#[derive(Clone, Default)]
pub struct Known {
    /// Each source that the pod needs, by kind and name.
    pub sources: BTreeMap<(Kind, String), SourceState>,
    /// The size of the sources, as [`Known::add_source`] counts it.
    pub source_bytes: usize,
    /// Those of the pod's claims that exist, by name. `None` while the cluster's claims load.
    pub claims: Option<BTreeMap<String, Arc<VolumeClaim>>>,
    /// `None` while they load, or if the pod does not need them.
    pub services: Option<Arc<ServiceDirectory>>,
    /// How far each copy has come that the pod needs at its provider.
    pub copies: BTreeMap<Key, CopyProgress>,
}

impl Known {
    pub fn add_source(&mut self, source: (Kind, String), state: SourceState) {
        if let SourceState::Present(content) = &state {
            self.source_bytes += content.size();
        }
        self.sources.insert(source, state);
    }

    /// Whether the sources so far pass the limit, so that no more are to be fetched.
    pub fn has_too_large_sources(&self) -> bool {
        self.source_bytes > MAX_INPUT_BYTES
    }

    pub(super) fn is_stale(&self, source: SourceRef) -> bool {
        let state = self.sources.get(&(source.kind, source.name.to_owned()));
        matches!(state, Some(SourceState::Stale(_)))
    }

    /// `None` for an optional source that is missing.
    pub(super) fn source(&self, source: SourceRef) -> Result<Option<&SourceContent>, Gap> {
        let described = || {
            let kind = source.kind.to_string().to_lowercase();
            format!("{kind} {:?}", source.name)
        };
        let why = match self.sources.get(&(source.kind, source.name.to_owned())) {
            Some(SourceState::Present(content)) => return Ok(Some(content)),
            Some(SourceState::Loading) => return Err(Gap::Loading),
            Some(SourceState::Missing) if source.optional => return Ok(None),
            Some(SourceState::Missing) => format!("{} not found", described()),
            Some(SourceState::Failed(error)) => format!("cannot read {}: {error}", described()),
            Some(SourceState::Stale(error)) => {
                format!("cannot read {}: its watch is failing: {error}", described())
            }
            // `Needs::of` has overlooked it. Were it taken for loading, the pod would wait in
            // silence.
            None => format!("sync did not load {}, which is a bug", described()),
        };
        Err(Gap::Missing(why))
    }
}
