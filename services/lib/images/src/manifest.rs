//! Indexes, manifests and configurations: the fields that we use, as real images have them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::error::ImageError;
use crate::json::{null_as_default, parse_json};
use crate::limits::{
    MAX_CONFIG_BYTES, MAX_LAYERS, MAX_MANIFEST_BYTES, MAX_NESTED_INDEXES, check_size,
};
use crate::platform::Platform;

/// An image's defaults for running it. A field that the image leaves out is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    /// The program and its first arguments.
    #[serde(deserialize_with = "null_as_default")]
    pub entrypoint: Vec<String>,
    /// The arguments after the entry point.
    #[serde(deserialize_with = "null_as_default")]
    pub cmd: Vec<String>,
    /// Variables, as `NAME=VALUE`.
    #[serde(deserialize_with = "null_as_default")]
    pub env: Vec<String>,
    /// `USER` or `USER:GROUP`, each a name or a number.
    #[serde(deserialize_with = "null_as_default")]
    pub user: String,
    /// The directory that the program starts in.
    #[serde(deserialize_with = "null_as_default")]
    pub working_dir: String,
    /// The name or number of the signal that asks the program to stop.
    #[serde(deserialize_with = "null_as_default")]
    pub stop_signal: String,
    /// Its keys are the directories that the program expects to write to.
    #[serde(deserialize_with = "null_as_default")]
    pub volumes: BTreeMap<String, serde_json::Value>,
}

/// A pointer to a blob or a manifest.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    #[serde(default, deserialize_with = "null_as_default")]
    pub media_type: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub platform: Platform,
    #[serde(default, deserialize_with = "null_as_default")]
    pub annotations: BTreeMap<String, String>,
}

impl Descriptor {
    /// Fails unless the bytes are the ones that this points to.
    pub fn verify(&self, bytes: &[u8]) -> Result<(), ImageError> {
        self.digest.verify(bytes)?;
        self.verify_size(bytes.len() as u64)
    }

    pub fn verify_size(&self, size: u64) -> Result<(), ImageError> {
        if size == self.size {
            return Ok(());
        }
        Err(ImageError::new(format!(
            "the content is corrupt: its size is not the {} bytes stated with its digest; \
             push or save the image again",
            self.size
        )))
    }

    /// Whether this entry of an index is a build's provenance or bill of materials, not an image.
    pub fn is_attestation(&self) -> bool {
        self.platform.os == "unknown" || self.annotations.contains_key("vnd.docker.reference.type")
    }
}

/// An index or a manifest. Only its fields tell which, since `mediaType` is optional.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Document {
    schema_version: Option<u32>,
    config: Option<Descriptor>,
    #[serde(default, deserialize_with = "null_as_default")]
    layers: Vec<Descriptor>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub manifests: Vec<Descriptor>,
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self, ImageError> {
        check_size("manifest", bytes.len() as u64, MAX_MANIFEST_BYTES)?;
        let document: Self = parse_json("manifest", bytes)?;
        if document.schema_version == Some(1) {
            return Err(ImageError::new(
                "the manifest has Docker's retired schema 1; push the image with a newer tool",
            ));
        }
        Ok(document)
    }
}

/// One platform's image.
pub(crate) struct ImageManifest {
    pub config: Descriptor,
    /// The lowest comes first.
    pub layers: Vec<Descriptor>,
    pub platform_check: PlatformCheck,
}

/// Whether the platform in an image's configuration has to be checked.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PlatformCheck {
    #[default]
    Needed,
    /// An index has said that the image runs here. That overrides the configuration, which in a
    /// cross-built image often names the wrong platform.
    DoneByIndex,
}

/// Follows a name's first document, through any indexes, to this machine's manifest. The caller
/// fetches each document.
#[derive(Default)]
pub(crate) struct ManifestResolver {
    indexes: usize,
    platform_check: PlatformCheck,
}

/// What a document turned out to be.
pub(crate) enum ManifestStep {
    /// An index, whose entry for this machine is to be read next.
    Index(Descriptor),
    /// This machine's manifest.
    Image(ImageManifest),
}

impl ManifestResolver {
    /// Reads the next document. It fails on an artifact that is no container image, and on an index
    /// with no entry for this machine.
    pub fn step(&mut self, bytes: &[u8]) -> Result<ManifestStep, ImageError> {
        let document = Document::parse(bytes)?;
        let Some(config) = document.config else {
            return self.choose(&document.manifests).map(ManifestStep::Index);
        };

        let is_image = matches!(
            config.media_type.as_str(),
            "" | "application/octet-stream"
                | "application/vnd.oci.image.config.v1+json"
                | "application/vnd.docker.container.image.v1+json"
        );
        if !is_image {
            return Err(ImageError::new(format!(
                "this is not a container image but an artifact of the type {}",
                config.media_type
            )));
        }
        check_size("configuration", config.size, MAX_CONFIG_BYTES)?;
        Ok(ManifestStep::Image(ImageManifest {
            config,
            layers: document.layers,
            platform_check: self.platform_check,
        }))
    }

    /// The entry of an index that suits this machine best.
    pub fn choose(&mut self, entries: &[Descriptor]) -> Result<Descriptor, ImageError> {
        self.indexes += 1;
        if self.indexes > MAX_NESTED_INDEXES {
            return Err(ImageError::new(format!(
                "the image has more than {MAX_NESTED_INDEXES} indexes inside each other"
            )));
        }

        let images = entries.iter().filter(|entry| !entry.is_attestation());
        let runnable = images
            .clone()
            .filter(|entry| entry.platform.rank().is_some());
        let Some(best) = runnable.min_by_key(|entry| entry.platform.rank()) else {
            return Err(wrong_platform(images.map(|entry| &entry.platform)));
        };
        check_size("manifest", best.size, MAX_MANIFEST_BYTES)?;

        self.platform_check = if best.platform.is_stated() {
            PlatformCheck::DoneByIndex
        } else {
            PlatformCheck::Needed
        };
        Ok(best.clone())
    }
}

/// The blob whose digest is an image's id.
#[derive(Deserialize)]
pub(crate) struct ConfigBlob {
    #[serde(flatten)]
    platform: Platform,
    #[serde(default, deserialize_with = "null_as_default")]
    pub config: ImageConfig,
    #[serde(default, deserialize_with = "null_as_default")]
    pub rootfs: RootFs,
}

#[derive(Default, Deserialize)]
pub(crate) struct RootFs {
    /// The digests of the layers when decompressed, the lowest first.
    #[serde(default, deserialize_with = "null_as_default")]
    pub diff_ids: Vec<Digest>,
}

impl ConfigBlob {
    /// Reads the configuration of an image whose manifest lists `layers` layers. It fails if the
    /// image cannot run here, or if the two disagree on that number.
    pub fn parse(bytes: &[u8], layers: usize, check: PlatformCheck) -> Result<Self, ImageError> {
        let blob: Self = parse_json("configuration", bytes)?;
        if check == PlatformCheck::Needed && !blob.platform.may_run_here() {
            return Err(wrong_platform([&blob.platform]));
        }
        if layers > MAX_LAYERS {
            return Err(ImageError::new(format!(
                "the image has {layers} layers, and at most {MAX_LAYERS} can be mounted; \
                 build it with fewer"
            )));
        }
        let listed = blob.rootfs.diff_ids.len();
        if listed != layers {
            return Err(ImageError::new(format!(
                "the manifest has {layers} layers but the configuration has {listed}; \
                 build the image again"
            )));
        }
        Ok(blob)
    }
}

fn wrong_platform<'a>(offered: impl IntoIterator<Item = &'a Platform>) -> ImageError {
    let offered: BTreeSet<String> = offered.into_iter().map(Platform::to_string).collect();
    if offered.is_empty() {
        return ImageError::new("the manifest lists no image; push or save the image again");
    }
    ImageError::new(format!(
        "the image is not built for this machine's platform, {}, but only for {}",
        Platform::of_this_machine(),
        Vec::from_iter(offered).join(", ")
    ))
}
