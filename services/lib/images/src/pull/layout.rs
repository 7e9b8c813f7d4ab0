//! Downloads an image as an OCI layout, for a runtime that unpacks images itself.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use oci_client::manifest as media;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::registry::Registry;
use super::route::Route;
use super::settings::PullSettings;
use crate::digest::Digest;
use crate::error::{FileContext, ImageError};
use crate::keyring::{Keyring, RegistryCredentials};
use crate::manifest::{ConfigBlob, Descriptor, ImageConfig, ImageManifest};
use crate::name::ImageName;
use crate::platform::Platform;
use crate::store::{Access, ImageOrigin, random_name};

/// What a name stood for at its last download, and who may use that. Callers store this as JSON, so
/// fields may only be added.
#[derive(Clone, Serialize, Deserialize)]
pub struct DownloadedImage {
    /// A file name for the image's content. It covers the repository, since a manifest that merely
    /// names another's image must not obtain it.
    pub key: String,
    /// The kubelet's `imageID`: `REPOSITORY@DIGEST` of what the name resolved to.
    pub reference: String,
    /// How it is to be run.
    pub config: ImageConfig,
    access: Access,
    /// Random text that goes into the fingerprints of credentials.
    salt: String,
}

impl DownloadedImage {
    /// Whether a pod with this keyring may use the image without asking the registry.
    pub fn admits(&self, keyring: &Keyring) -> bool {
        self.access.admits(keyring, &self.salt)
    }
}

/// One download, which has yet to be run.
pub struct ImageDownload<'a> {
    /// The image.
    pub name: &'a ImageName,
    /// The result of its last download, if there was one.
    pub earlier: Option<&'a DownloadedImage>,
    /// Says whether the caller has the content with this key already.
    pub is_stored: &'a (dyn Fn(&str) -> bool + Sync),
    /// The directory that gets the layout, if the caller lacks the content.
    pub directory: &'a Path,
}

impl ImageDownload<'_> {
    /// Asks the registry what the name stands for, and saves that unless the caller has it.
    ///
    /// The layout has the image's files and none of its defaults, which are in the result. The size
    /// limit counts compressed bytes. The call blocks its thread while it writes.
    pub async fn run(
        &self,
        keyring: &Keyring,
        settings: &PullSettings,
    ) -> Result<DownloadedImage, ImageError> {
        let route = Route::new(self.name, settings).await?;
        let attempt = |credentials| self.with_credentials(&route, credentials);
        keyring.try_each(&route.repository(), attempt).await
    }

    async fn with_credentials(
        &self,
        route: &Route<'_>,
        credentials: Option<&RegistryCredentials>,
    ) -> Result<DownloadedImage, ImageError> {
        let registry = Registry::connect(route, credentials).await?;
        let mut image = match self.earlier.filter(|image| (self.is_stored)(&image.key)) {
            Some(image) if registry.still_has(self.name, &image.access.digest).await? => {
                image.clone()
            }
            _ => {
                self.fetch(&registry, route.settings.image_size_limit)
                    .await?
            }
        };
        let repository = route.repository();
        let origin = ImageOrigin::of_pull(&repository, credentials);
        image.access.grant(origin, &image.salt);
        Ok(image)
    }

    async fn fetch(
        &self,
        registry: &Registry<'_>,
        limit: u64,
    ) -> Result<DownloadedImage, ImageError> {
        let (digest, manifest) = registry.resolve(self.name).await?;
        let sizes = manifest.layers.iter().map(|layer| layer.size);
        if sizes.fold(0, u64::saturating_add) > limit {
            return Err(ImageError::too_large(limit));
        }
        let bytes = registry.small_blob(&manifest.config).await?;
        let blob = ConfigBlob::parse(&bytes, manifest.layers.len(), manifest.platform_check)?;

        // Nothing checks the layers against the configuration here, so the key covers them too.
        let mut content = self.name.repository();
        for layer in &manifest.layers {
            content = format!("{content} {}", layer.digest);
        }
        let key = Digest::of(content).hex().to_owned();
        if !(self.is_stored)(&key) {
            for layer in &manifest.layers {
                let saved = self.save_layer(registry, layer).await;
                saved.map_err(|error| error.about(format!("layer {}", layer.digest)))?;
            }
            self.save_documents(&manifest, &blob)?;
        }
        Ok(DownloadedImage {
            key,
            reference: self.name.pinned(&digest),
            config: blob.config,
            access: Access::new(&digest),
            salt: random_name()?,
        })
    }

    async fn save_layer(
        &self,
        registry: &Registry<'_>,
        layer: &Descriptor,
    ) -> Result<(), ImageError> {
        let path = self.blob_path(&layer.digest)?;
        let mut file = File::create(&path).cannot("create", &path)?;
        let mut blob = registry.blob(layer).await?;
        while let Some(chunk) = blob.next_chunk().await? {
            file.write_all(&chunk).cannot("write", &path)?;
        }
        Ok(())
    }

    /// Writes the configuration, the manifest and the index that lead to the layers.
    fn save_documents(
        &self,
        manifest: &ImageManifest,
        blob: &ConfigBlob,
    ) -> Result<(), ImageError> {
        let platform = Platform::of_this_machine();
        let config = json!({
            "os": platform.os,
            "architecture": platform.architecture,
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": blob.rootfs.diff_ids},
        });
        let layers = manifest.layers.iter().map(|layer| {
            json!({"mediaType": layer_type(layer), "digest": layer.digest, "size": layer.size})
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": media::OCI_IMAGE_MEDIA_TYPE,
            "config": self.save_document(media::IMAGE_CONFIG_MEDIA_TYPE, &config)?,
            "layers": Value::from_iter(layers),
        });
        let index = json!({
            "schemaVersion": 2,
            "manifests": [self.save_document(media::OCI_IMAGE_MEDIA_TYPE, &manifest)?],
        });
        let marker = json!({"imageLayoutVersion": "1.0.0"});
        for (name, document) in [("index.json", index), ("oci-layout", marker)] {
            let path = self.directory.join(name);
            fs::write(&path, document.to_string()).cannot("write", &path)?;
        }
        Ok(())
    }

    /// Writes a document as a blob, and returns its descriptor.
    fn save_document(&self, media_type: &str, document: &Value) -> Result<Value, ImageError> {
        let text = document.to_string();
        let digest = Digest::of(&text);
        let path = self.blob_path(&digest)?;
        fs::write(&path, &text).cannot("write", &path)?;
        Ok(json!({"mediaType": media_type, "digest": digest, "size": text.len()}))
    }

    fn blob_path(&self, digest: &Digest) -> Result<PathBuf, ImageError> {
        let parent = self.directory.join("blobs").join(digest.algorithm());
        fs::create_dir_all(&parent).cannot("create", &parent)?;
        Ok(parent.join(digest.hex()))
    }
}

/// OCI's name for a layer's type, which a registry may give as Docker's.
fn layer_type(layer: &Descriptor) -> &'static str {
    if layer.media_type.ends_with("zstd") {
        "application/vnd.oci.image.layer.v1.tar+zstd"
    } else if layer.media_type.ends_with("tar") {
        media::IMAGE_LAYER_MEDIA_TYPE
    } else {
        media::IMAGE_LAYER_GZIP_MEDIA_TYPE
    }
}
