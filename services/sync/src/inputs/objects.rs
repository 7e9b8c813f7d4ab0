//! The objects that a pod names, for a provider that takes copies of them.

use std::collections::BTreeMap;

use farnode_kube::{names::is_dns_subdomain, references};
use farnode_proto::provider as proto;
use kube::ResourceExt;
use serde_json::Value;

use super::{Findings, Gap, Hold, Resolver};
use crate::{
    mirror::Copied,
    sources::{Key, Kind},
    status::Notice,
};

impl Resolver<'_> {
    /// Notes whatever has not arrived as a gap, and returns the keys of the pod's claims.
    pub(super) fn objects(
        &self,
        manifest: &Value,
        volumes: &[proto::Volume],
        found: &mut Findings,
    ) -> Result<Vec<String>, Hold> {
        if !self.info.takes_objects() {
            return Ok(Vec::new());
        }
        let (mut spec, mut named) = (manifest["spec"].clone(), BTreeMap::new());
        if let Some(Value::Array(listed)) = spec.get_mut("volumes") {
            listed.retain(|listed| volumes.iter().any(|volume| listed["name"] == *volume.name));
        }
        let ephemeral = references::name_ephemeral_claims(&self.pod.name_any(), &mut spec);
        references::visit(&mut spec, |reference| {
            if self.info.can(reference.kind.capability()) {
                *named
                    .entry((reference.kind, reference.name.clone()))
                    .or_insert(true) &= reference.optional;
            }
        });

        let (namespace, mut keys) = (self.pod.namespace().unwrap_or_default(), Vec::new());
        let mount_failed = |why| Notice::new("FailedMount", why);
        for ((kind, name), optional) in named {
            if kind == Kind::PersistentVolumeClaim {
                keys.extend(
                    found.take(self.claim(&name, ephemeral.contains(&name))?, mount_failed),
                );
            } else {
                found.take(self.object(kind, &name, Some(optional)), mount_failed);
                keys.extend(is_dns_subdomain(&name).then(|| Key::new(kind, &namespace, &name)));
            }
        }
        for (key, copied) in keys.iter().zip(self.lookup.copies(&keys)) {
            match copied {
                Copied::Yes => {}
                Copied::Soon => found.loading = true,
                Copied::No(why) => found.gaps.push(Notice::new(
                    "FailedMirror",
                    format!("{} {}: {why}", key.kind, key.name),
                )),
            }
        }
        Ok(keys
            .iter()
            .filter(|key| key.kind == Kind::PersistentVolumeClaim)
            .map(Key::to_string)
            .collect())
    }

    fn claim(&self, name: &str, ephemeral: bool) -> Result<Result<Key, Gap>, Hold> {
        let refuse = |why: String| Err(Hold::Refuse(Notice::new("ProviderUnsupported", why)));
        let missing = |why: &str| {
            Ok(Err(Gap::Missing(format!(
                "persistentvolumeclaim {name:?} {why}"
            ))))
        };
        if !self.settings.bind_claims {
            return refuse(format!(
                "the claim {name} cannot be used: sync's --enable-controllers lacks PVControllers"
            ));
        }
        let Some(claim) = self.lookup.claim(name) else {
            return Ok(Err(Gap::Loading));
        };
        match claim {
            None => missing("not found"),
            Some(claim) if ephemeral && claim.controller() != self.pod.metadata.uid.as_deref() => {
                missing("was not created for this pod")
            }
            Some(claim) if claim.volume().is_none() => missing("is not bound yet"),
            Some(claim) if claim.is_bound_for(&self.node.provider) => Ok(Ok(claim.key.clone())),
            Some(claim) => refuse(format!(
                "the claim {name} is bound to the volume {}, whose data provider {} cannot reach; it can use only claims of a farnode StorageClass that were first used on its own nodes",
                claim.volume().unwrap_or_default(),
                self.node.provider,
            )),
        }
    }
}
