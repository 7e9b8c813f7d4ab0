//! Volumes as files.

use std::collections::BTreeMap;

use farnode_proto::provider::{self as proto, Capability};
use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, KeyToPath, PodSpec, Volume, VolumeProjection,
};
use serde_json::Value;

use super::{Findings, Gap, Resolver};
use crate::{
    sources::Kind,
    status::Notice,
    tokens::{Claim, Slot},
};

/// The life that Kubernetes gives the injected token. Asking for exactly that yields one that is good for a year.
const INJECTED_SECONDS: i64 = 3607;

pub struct TypedVolume<'a> {
    pub spec: &'a Volume,
    /// From the manifest, since it may be newer than our types.
    pub kind: &'a str,
}

pub fn with_types<'a>(spec: &'a PodSpec, manifest: &'a Value) -> Vec<TypedVolume<'a>> {
    let kind = |index: usize| {
        manifest["spec"]["volumes"][index]
            .as_object()?
            .keys()
            .find(|key| *key != "name")
    };
    spec.volumes
        .iter()
        .flatten()
        .enumerate()
        .map(|(index, spec)| TypedVolume {
            spec,
            kind: kind(index).map_or("emptyDir", String::as_str),
        })
        .collect()
}

impl TypedVolume<'_> {
    /// The one that Kubernetes adds to every pod.
    pub fn is_injected(&self) -> bool {
        self.kind == "projected" && self.spec.name.starts_with("kube-api-access-")
    }
}

/// A volume's files so far. A later one replaces an earlier one at the same path.
struct Files {
    default_mode: i32,
    by_path: BTreeMap<String, proto::File>,
}

impl Files {
    fn add(&mut self, path: &str, content: Vec<u8>, mode: Option<i32>) -> String {
        let path = path
            .split('/')
            .filter(|part| !["", "."].contains(part))
            .collect::<Vec<_>>()
            .join("/");
        let mode = mode.unwrap_or(self.default_mode).unsigned_abs() & 0o777;
        self.by_path.insert(
            path.clone(),
            proto::File {
                path: path.clone(),
                content,
                mode,
            },
        );
        path
    }
}

impl Resolver<'_> {
    pub(super) fn sends_files(&self, volume: &TypedVolume) -> bool {
        self.info.can(Capability::VolumeFiles)
            && ["configMap", "secret", "downwardAPI", "projected"].contains(&volume.kind)
    }

    pub(super) fn sets_up(&self, volume: &TypedVolume) -> bool {
        self.info
            .volume_types
            .iter()
            .any(|kind| kind == "*" || kind.eq_ignore_ascii_case(volume.kind))
    }

    fn sends_tokens(&self) -> bool {
        self.settings.send_tokens && self.info.can(Capability::Tokens)
    }

    pub(super) fn volumes(
        &self,
        volumes: &[TypedVolume],
        found: &mut Findings,
    ) -> Vec<proto::Volume> {
        let travels = |volume: &&TypedVolume| {
            !volume.is_injected()
                || (self.sends_tokens() && (self.sends_files(volume) || self.sets_up(volume)))
        };
        let resolved = volumes.iter().filter(travels).map(|volume| {
            let (name, mut tokens) = (volume.spec.name.clone(), Vec::new());
            let files = self.files(volume, &mut tokens, &mut found.warnings);
            let files = found.take(files, |why| {
                Notice::new(
                    "FailedMount",
                    format!("MountVolume.SetUp failed for volume {name:?} : {why}"),
                )
            });
            found
                .tokens
                .extend(tokens.into_iter().filter(|_| files.is_some()));
            proto::Volume {
                name,
                r#type: volume.kind.to_owned(),
                unresolved: files.is_none(),
                files: files.unwrap_or_default(),
            }
        });
        resolved.collect()
    }

    fn files(
        &self,
        volume: &TypedVolume,
        tokens: &mut Vec<Slot>,
        warnings: &mut Vec<Notice>,
    ) -> Result<Vec<proto::File>, Gap> {
        let Volume {
            name,
            config_map,
            secret,
            downward_api,
            projected,
            ..
        } = volume.spec;
        let modes = [
            config_map.as_ref().and_then(|source| source.default_mode),
            secret.as_ref().and_then(|source| source.default_mode),
            downward_api.as_ref().and_then(|source| source.default_mode),
            projected.as_ref().and_then(|source| source.default_mode),
        ];
        let (mut files, wanted) = (
            Files {
                default_mode: modes.into_iter().flatten().next().unwrap_or(0o644),
                by_path: BTreeMap::new(),
            },
            self.sends_files(volume),
        );
        if let Some(source) = config_map.as_ref().filter(|_| wanted) {
            self.keys(
                &mut files,
                Kind::ConfigMap,
                &source.name,
                &source.items,
                source.optional,
            )?;
        }
        if let Some(source) = secret.as_ref().filter(|_| wanted) {
            self.keys(
                &mut files,
                Kind::Secret,
                source.secret_name.as_deref().unwrap_or_default(),
                &source.items,
                source.optional,
            )?;
        }
        if let Some(source) = downward_api.as_ref().filter(|_| wanted) {
            self.own_fields(&mut files, &source.items)?;
        }
        for source in projected
            .iter()
            .flat_map(|projected| projected.sources.iter().flatten())
        {
            match &source.service_account_token {
                Some(token) if self.sends_tokens() => {
                    let seconds =
                        token.expiration_seconds.filter(|seconds| *seconds != INJECTED_SECONDS).unwrap_or(3600);
                    let claim =
                        Claim { audience: token.audience.clone().filter(|audience| !audience.is_empty()), seconds };
                    tokens.push(Slot { volume: name.clone(), path: files.add(&token.path, Vec::new(), None), claim });
                }
                Some(_) if wanted => warnings.push(Notice::new(
                    "TokenNotSent",
                    format!("the volume {name} has no token, since sync has --enable-serviceaccount=false"),
                )),
                None if wanted => self.projection(&mut files, source)?,
                _ => {}
            }
        }
        Ok(files.by_path.into_values().collect())
    }

    fn projection(&self, files: &mut Files, source: &VolumeProjection) -> Result<(), Gap> {
        if let Some(source) = &source.config_map {
            self.keys(
                files,
                Kind::ConfigMap,
                &source.name,
                &source.items,
                source.optional,
            )?;
        }
        if let Some(source) = &source.secret {
            self.keys(
                files,
                Kind::Secret,
                &source.name,
                &source.items,
                source.optional,
            )?;
        }
        source
            .downward_api
            .iter()
            .try_for_each(|source| self.own_fields(files, &source.items))
    }

    fn keys(
        &self,
        files: &mut Files,
        kind: Kind,
        name: &str,
        items: &Option<Vec<KeyToPath>>,
        optional: Option<bool>,
    ) -> Result<(), Gap> {
        let Some(content) = self.object(kind, name, optional)? else {
            return Ok(());
        };
        let Some(items @ [_, ..]) = items.as_deref() else {
            content
                .data
                .iter()
                .chain(&content.binary)
                .for_each(|(key, value)| drop(files.add(key, value.clone(), None)));
            return Ok(());
        };
        for item in items {
            match content
                .data
                .get(&item.key)
                .or(content.binary.get(&item.key))
            {
                Some(value) => drop(files.add(&item.path, value.clone(), item.mode)),
                None if optional == Some(true) => {}
                None if kind == Kind::Secret => {
                    return Err(Gap::Missing(format!(
                        "references non-existent secret key: {}",
                        item.key
                    )));
                }
                None => {
                    return Err(Gap::Missing(format!(
                        "configmap references non-existent config key: {}",
                        item.key
                    )));
                }
            }
        }
        Ok(())
    }

    fn own_fields(
        &self,
        files: &mut Files,
        items: &Option<Vec<DownwardAPIVolumeFile>>,
    ) -> Result<(), Gap> {
        for item in items.iter().flatten() {
            let field = item
                .field_ref
                .as_ref()
                .map(|field| self.field(&field.field_path));
            let text = field
                .or(item
                    .resource_field_ref
                    .as_ref()
                    .map(|resource| self.resource(resource, None)))
                .transpose()?;
            files.add(&item.path, text.unwrap_or_default().into_bytes(), item.mode);
        }
        Ok(())
    }
}
