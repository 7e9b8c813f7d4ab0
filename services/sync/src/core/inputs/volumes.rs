//! A volume's content, as files.

use std::collections::BTreeMap;

use farnode_proto::{object::Kind, provider as proto};
use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, KeyToPath, ServiceAccountTokenProjection, Volume,
};

use super::{
    budget::{InputBudget, OverBudget},
    context::PodContext,
    fields,
    findings::{Findings, Gap, TokenSlot, TokenSpec},
    known::{Known, SourceRef},
    volume_types::TypedVolume,
};

/// The life that Kubernetes gives the injected token. Asking for exactly that yields a token that
/// is good for a year, so sync asks for the default.
const INJECTED_TOKEN_SECONDS: i64 = 3607;

const DEFAULT_TOKEN_SECONDS: i64 = 3600;

/// Where some of a volume's files come from. Only a projected volume has several parts.
enum VolumePart<'a> {
    /// A ConfigMap or a Secret, with the keys to take. None means all.
    Source(SourceRef<'a>, &'a [KeyToPath]),
    Fields(&'a [DownwardAPIVolumeFile]),
    Token(&'a ServiceAccountTokenProjection),
}

impl<'a> VolumePart<'a> {
    fn source(
        kind: Kind,
        name: &'a str,
        optional: Option<bool>,
        items: &'a Option<Vec<KeyToPath>>,
    ) -> Self {
        let source = SourceRef::new(kind, name, optional);
        Self::Source(source, items.as_deref().unwrap_or_default())
    }
}

/// The parts that sync is to resolve, in their order.
fn parts<'a>(context: &PodContext, volume: &TypedVolume<'a>) -> Vec<VolumePart<'a>> {
    let mut parts = Vec::new();
    if let Some(map) = &volume.spec.config_map {
        let part = VolumePart::source(Kind::ConfigMap, &map.name, map.optional, &map.items);
        parts.push(part);
    }
    if let Some(secret) = &volume.spec.secret {
        let name = secret.secret_name.as_deref().unwrap_or_default();
        let part = VolumePart::source(Kind::Secret, name, secret.optional, &secret.items);
        parts.push(part);
    }
    if let Some(api) = &volume.spec.downward_api {
        parts.push(VolumePart::Fields(api.items.as_deref().unwrap_or_default()));
    }

    for projection in volume.projections() {
        if let Some(token) = &projection.service_account_token {
            parts.push(VolumePart::Token(token));
        }
        if let Some(map) = &projection.config_map {
            let part = VolumePart::source(Kind::ConfigMap, &map.name, map.optional, &map.items);
            parts.push(part);
        }
        if let Some(secret) = &projection.secret {
            let name = &secret.name;
            let part = VolumePart::source(Kind::Secret, name, secret.optional, &secret.items);
            parts.push(part);
        }
        if let Some(api) = &projection.downward_api {
            parts.push(VolumePart::Fields(api.items.as_deref().unwrap_or_default()));
        }
    }

    // A provider that sets up the volume itself still cannot issue our cluster's tokens.
    if !volume.is_sent_as_files(context.info) {
        parts.retain(|part| matches!(part, VolumePart::Token(_)) && context.sends_tokens());
    }
    parts
}

/// Every source that [`resolve`] may read for the volume.
pub fn sources<'a>(context: &PodContext, volume: &TypedVolume<'a>) -> Vec<SourceRef<'a>> {
    let parts = parts(context, volume).into_iter();
    parts
        .filter_map(|part| match part {
            VolumePart::Source(source, _) => Some(source),
            VolumePart::Fields(_) | VolumePart::Token(_) => None,
        })
        .collect()
}

/// A volume with a gap has no files. It is marked as unresolved, unless nothing uses it.
pub fn resolve(
    context: &PodContext,
    known: &Known,
    volume: &TypedVolume,
    findings: &mut Findings,
) -> Result<proto::Volume, OverBudget> {
    let name = &volume.spec.name;
    let mut resolved = proto::Volume {
        name: name.clone(),
        r#type: volume.type_name.to_owned(),
        ..Default::default()
    };
    match files(context, known, volume, findings) {
        Ok(files) => {
            resolved.files = files.by_path.into_values().collect();
            findings.tokens.extend(files.tokens);
        }
        Err(Gap::Missing(_)) if !volume.is_used => {}
        Err(mut gap) => {
            if let Gap::Missing(why) = &mut gap {
                *why = format!("MountVolume.SetUp failed for volume {name:?} : {why}");
            }
            findings.note_gap("FailedMount", gap)?;
            resolved.unresolved = true;
        }
    }
    Ok(resolved)
}

fn files(
    context: &PodContext,
    known: &Known,
    volume: &TypedVolume,
    findings: &mut Findings,
) -> Result<VolumeFiles, Gap> {
    let name = &volume.spec.name;
    let mut files = VolumeFiles {
        default_mode: default_mode(volume.spec).unwrap_or(0o644),
        by_path: BTreeMap::new(),
        tokens: Vec::new(),
    };
    for part in parts(context, volume) {
        let budget = &mut findings.budget;
        match part {
            VolumePart::Source(source, items) => files.add_source(known, source, items, budget)?,
            VolumePart::Fields(items) => files.add_fields(context, items, budget)?,
            VolumePart::Token(token) if context.sends_tokens() => {
                files.add_token(name, token, budget)?
            }
            VolumePart::Token(_) => {
                let message = format!(
                    "the volume {name} has no token, since sync has --enable-serviceaccount=false"
                );
                findings.warn("TokenNotSent", message);
            }
        }
    }
    Ok(files)
}

fn default_mode(volume: &Volume) -> Option<i32> {
    if let Some(map) = &volume.config_map {
        map.default_mode
    } else if let Some(secret) = &volume.secret {
        secret.default_mode
    } else if let Some(api) = &volume.downward_api {
        api.default_mode
    } else {
        volume.projected.as_ref()?.default_mode
    }
}

/// A volume's files so far. A later one replaces an earlier one at the same path.
struct VolumeFiles {
    default_mode: i32,
    by_path: BTreeMap<String, proto::File>,
    tokens: Vec<TokenSlot>,
}

impl VolumeFiles {
    fn add(&mut self, path: &str, content: Vec<u8>, mode: Option<i32>) {
        let file = proto::File {
            path: clean_path(path),
            content,
            mode: mode.unwrap_or(self.default_mode).unsigned_abs() & 0o777,
        };
        self.by_path.insert(file.path.clone(), file);
    }

    fn add_source(
        &mut self,
        known: &Known,
        source: SourceRef,
        items: &[KeyToPath],
        budget: &mut InputBudget,
    ) -> Result<(), Gap> {
        let Some(content) = known.source(source)? else {
            return Ok(());
        };
        if items.is_empty() {
            for (key, value) in content.data.iter().chain(&content.binary) {
                budget.spend_on_entry(key.len() + value.len())?;
                self.add(key, value.clone(), None);
            }
        }
        for item in items {
            let key = &item.key;
            match content.data.get(key).or(content.binary.get(key)) {
                Some(value) => {
                    budget.spend_on_entry(value.len())?;
                    self.add(&item.path, value.clone(), item.mode);
                }
                None if source.optional => {}
                None => return Err(missing_key(source.kind, key)),
            }
        }
        Ok(())
    }

    fn add_fields(
        &mut self,
        context: &PodContext,
        items: &[DownwardAPIVolumeFile],
        budget: &mut InputBudget,
    ) -> Result<(), Gap> {
        for item in items {
            let text = if let Some(field) = &item.field_ref {
                fields::field(context, &field.field_path, budget)?
            } else if let Some(resource) = &item.resource_field_ref {
                fields::resource(context, resource, None, budget)?
            } else {
                String::new()
            };
            self.add(&item.path, text.into_bytes(), item.mode);
        }
        Ok(())
    }

    /// Adds an empty file, which gets its token just before the pod is sent.
    fn add_token(
        &mut self,
        volume: &str,
        token: &ServiceAccountTokenProjection,
        budget: &mut InputBudget,
    ) -> Result<(), OverBudget> {
        budget.spend_on_parts(1)?;
        let seconds = match token.expiration_seconds {
            None | Some(INJECTED_TOKEN_SECONDS) => DEFAULT_TOKEN_SECONDS,
            Some(seconds) => seconds,
        };
        let audience = token.audience.clone().filter(|name| !name.is_empty());
        self.add(&token.path, Vec::new(), None);
        self.tokens.push(TokenSlot {
            volume: volume.to_owned(),
            path: clean_path(&token.path),
            spec: TokenSpec { audience, seconds },
        });
        Ok(())
    }
}

/// The path without its empty and `.` components.
fn clean_path(path: &str) -> String {
    let parts: Vec<&str> = path
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect();
    parts.join("/")
}

/// In a kubelet's words.
fn missing_key(kind: Kind, key: &str) -> Gap {
    Gap::Missing(match kind {
        Kind::Secret => format!("references non-existent secret key: {key}"),
        _ => format!("configmap references non-existent config key: {key}"),
    })
}
