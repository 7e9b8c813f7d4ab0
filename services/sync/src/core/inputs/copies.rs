//! The objects that a pod names, for a provider that keeps copies of them.

use std::collections::{BTreeMap, BTreeSet};

use farnode_core::names::is_dns_subdomain;
use farnode_proto::{
    object::{Key, Kind},
    provider::Capability,
};
use farnode_rules::references::{self, Reference};
use serde_json::{Value, json};

use super::{
    container::CONFIG_ERROR,
    context::PodContext,
    findings::{Blocker, Findings, Gap},
    known::{Known, SourceRef},
    volume_types::TypedVolume,
};
use crate::core::{claim::VolumeClaim, copy_plan::CopyProgress};

/// The most that a source's absence holds up.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum SourceUse {
    #[default]
    Optional,
    /// The containers whose variables it is behind.
    Variable,
    /// The whole pod.
    Volume,
}

/// Those of a pod's ConfigMaps, Secrets and claims whose kind its provider takes.
pub struct NamedObjects {
    sources: BTreeMap<(Kind, String), SourceUse>,
    /// For each claim, whether it is an ephemeral volume's.
    claims: BTreeMap<String, bool>,
}

impl NamedObjects {
    /// `None` for a provider that takes no copies.
    pub fn of(context: &PodContext, manifest: &Value, volumes: &[TypedVolume]) -> Option<Self> {
        if !context.info.takes_objects() {
            return None;
        }
        let mut spec = manifest["spec"].clone();
        if let Some(Value::Array(listed)) = spec.get_mut("volumes") {
            let sent: BTreeSet<&str> = volumes.iter().map(|sent| &*sent.spec.name).collect();
            listed.retain(|listed| sent.contains(listed["name"].as_str().unwrap_or_default()));
        }
        let ephemeral = references::name_ephemeral_claims(context.name(), &mut spec);
        let ephemeral = BTreeSet::from_iter(ephemeral);

        if !context.can(Capability::EphemeralContainers) {
            spec["ephemeralContainers"].take();
        }
        let used = references::used_volumes(&spec);
        let mut listed_volumes = spec["volumes"].take();

        let mut sources = BTreeMap::new();
        let mut claims = BTreeMap::new();
        let mut note = |reference: Reference, used_for: SourceUse| {
            if !context.can(reference.kind.capability()) {
                return;
            }
            let name = reference.name.clone();
            if reference.kind == Kind::PersistentVolumeClaim {
                let is_ephemeral = ephemeral.contains(&name);
                claims.insert(name, is_ephemeral);
            } else {
                let most: &mut SourceUse = sources.entry((reference.kind, name)).or_default();
                if !reference.optional {
                    *most = used_for.max(*most);
                }
            }
        };
        references::visit(&mut spec, |reference| note(reference, SourceUse::Variable));
        for volume in references::each(Some(&mut listed_volumes)) {
            let used_for = if used.contains(volume["name"].as_str().unwrap_or_default()) {
                SourceUse::Volume
            } else {
                SourceUse::Optional
            };
            let mut alone = json!({"volumes": [volume.take()]});
            references::visit(&mut alone, |reference| note(reference, used_for));
        }
        Some(Self { sources, claims })
    }

    pub fn sources(&self) -> impl Iterator<Item = SourceRef<'_>> {
        self.sources.iter().map(|((kind, name), used_for)| {
            SourceRef::new(*kind, name, Some(*used_for == SourceUse::Optional))
        })
    }

    pub fn claims(&self) -> impl Iterator<Item = &str> {
        self.claims.keys().map(String::as_str)
    }

    /// The keys of the objects to copy. What the cluster lacks is noted as a gap.
    pub fn keys(
        &self,
        context: &PodContext,
        known: &Known,
        findings: &mut Findings,
    ) -> Result<Vec<Key>, Blocker> {
        let mut keys = Vec::new();
        for (mut source, used_for) in self.sources().zip(self.sources.values()) {
            let mut reason = "FailedMount";
            if *used_for == SourceUse::Variable {
                // The provider finds the copy missing, and holds the containers that need it.
                source.optional = context.can(Capability::HeldContainers);
                reason = CONFIG_ERROR;
            }
            if let Err(gap) = known.source(source) {
                note_gap(findings, reason, gap)?;
            }
            // A missing source is listed too, so that its copy is made as soon as it appears.
            if is_dns_subdomain(source.name) {
                keys.push(Key::new(source.kind, context.namespace(), source.name));
            }
        }

        for (name, &is_ephemeral) in &self.claims {
            if !context.settings.bind_claims {
                return Err(Blocker::unsupported(format!(
                    "the claim {name} cannot be used: sync's --enable-controllers lacks \
                     PVControllers"
                )));
            }
            match bound_claim(context, known, name, is_ephemeral) {
                Ok(claim) if claim.is_bound_for(&context.node.provider) => {
                    keys.push(claim.key.clone());
                }
                Ok(claim) => return Err(out_of_reach(context, claim)),
                Err(gap) => note_gap(findings, "FailedMount", gap)?,
            }
        }
        Ok(keys)
    }

    /// Notes each copy that has not reached the provider, and returns the keys of the pod's claims.
    pub fn await_copies(
        &self,
        context: &PodContext,
        known: &Known,
        findings: &mut Findings,
    ) -> Result<Vec<String>, Blocker> {
        let keys = self.keys(context, known, findings)?;
        for key in &keys {
            let gap = match known.copies.get(key) {
                Some(CopyProgress::Done) => continue,
                None if findings.is_essentials_only => continue,
                Some(CopyProgress::Underway) | None => Gap::Loading,
                Some(CopyProgress::Blocked(why)) => {
                    Gap::Missing(format!("{} {}: {why}", key.kind, key.name))
                }
            };
            note_gap(findings, "FailedMirror", gap)?;
        }

        let claims = keys
            .iter()
            .filter(|key| key.kind == Kind::PersistentVolumeClaim);
        Ok(claims.map(Key::to_string).collect())
    }
}

fn note_gap(findings: &mut Findings, reason: &str, gap: Gap) -> Result<(), Blocker> {
    let noted = findings.note_gap(reason, gap);
    noted.map_err(|_| findings.over_budget_at("the objects that it names"))
}

/// The claim, once it is bound to some volume.
fn bound_claim<'a>(
    context: &PodContext,
    known: &'a Known,
    name: &str,
    is_ephemeral: bool,
) -> Result<&'a VolumeClaim, Gap> {
    let claims = known.claims.as_ref().ok_or(Gap::Loading)?;
    let why = match claims.get(name) {
        None => "not found",
        Some(claim) if is_ephemeral && claim.controller() != Some(context.uid()) => {
            "was not created for this pod"
        }
        Some(claim) if claim.volume().is_none() => "is not bound yet",
        Some(claim) => return Ok(claim),
    };
    Err(Gap::Missing(format!(
        "persistentvolumeclaim {name:?} {why}"
    )))
}

fn out_of_reach(context: &PodContext, claim: &VolumeClaim) -> Blocker {
    Blocker::unsupported(format!(
        "the claim {} is bound to the volume {}, whose data provider {} cannot reach; it can use \
         only claims of a farnode StorageClass that were first used on its own nodes",
        claim.key.name,
        claim.volume().unwrap_or_default(),
        context.node.provider,
    ))
}
