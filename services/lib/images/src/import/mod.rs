//! Imports images from files, for machines with no registry.

mod catalog;
mod source;

use std::io;
use std::path::{Path, PathBuf};

use self::catalog::{CatalogContent, CatalogImage, SavedImage};
use self::source::ImportSource;
use crate::digest::{Digest, ImageId, Verifier};
use crate::error::{FileContext, ImageError, short_path};
use crate::limits::{MAX_CONFIG_BYTES, MAX_MANIFEST_BYTES};
use crate::manifest::{ConfigBlob, Descriptor, ManifestResolver, ManifestStep, PlatformCheck};
use crate::name::ImageName;
use crate::store::{ImageOrigin, ImageStore, LayerStack, ResolvedName};

/// An image whose layers are ready to be read.
struct LocatedImage {
    id: ImageId,
    /// The digest of its manifest or index. An old `docker save` has none, so the id stands in.
    digest: Digest,
    blob: ConfigBlob,
    /// The layers' files in the source, the lowest first.
    layers: Vec<PathBuf>,
}

impl ImageStore {
    /// Imports an OCI layout, as a directory or a tar archive, or an archive from `docker save`. An
    /// archive may be compressed. It returns the names that were imported.
    ///
    /// Without `name`, every image that the archive names is imported, and it must name one. With
    /// `name`, the archive's only image gets that name; of several, the one that already has it is
    /// chosen. Any pod may use an imported image, and only [`Self::prune`] removes it.
    ///
    /// It fails at the first image that is corrupt, is for another platform, or unpacks to more
    /// than `size_limit` bytes. The images before that one stay imported.
    pub fn import(
        &self,
        path: &Path,
        name: Option<&ImageName>,
        size_limit: u64,
    ) -> Result<Vec<ImageName>, ImageError> {
        // What cannot be deleted is no reason to fail an import. `prune` and `collect` report it.
        let _ = self.sweep();

        let about_file =
            |error: ImageError| error.about(format!("cannot import {}", short_path(path)));
        let source = ImportSource::open(path, self, size_limit).map_err(about_file)?;
        let mut imported = Vec::new();
        for item in catalog::select(&source, name).map_err(about_file)? {
            if let Err(error) = self.import_item(&source, &item, size_limit) {
                // With no limit, this removes only orphaned layers, such as the failed image's.
                let _ = self.make_room(u64::MAX);
                return Err(about_file(error));
            }
            imported.extend(item.names);
        }
        Ok(imported)
    }

    fn import_item(
        &self,
        source: &ImportSource,
        item: &CatalogImage,
        size_limit: u64,
    ) -> Result<(), ImageError> {
        let image = match &item.content {
            CatalogContent::Layout(entries) => locate_in_layout(source, entries)?,
            CatalogContent::Saved(saved) => locate_saved(source, saved)?,
        };

        let mut stated = item.names.iter().filter_map(|name| name.digest.as_ref());
        if let Some(other) = stated.find(|digest| **digest != image.digest) {
            return Err(ImageError::new(format!(
                "the image's digest is {}, but its name has {other}; name it by a tag",
                image.digest
            )));
        }

        let mut stack = LayerStack::new(self, size_limit);
        for (file, diff_id) in image.layers.iter().zip(&image.blob.rootfs.diff_ids) {
            let layer = stack
                .next_layer(diff_id)
                .read(source.open_file(file)?)
                .map_err(|error| error.about(format!("layer {}", short_path(file))))?;
            stack.push(self.add_layer(layer)?)?;
        }

        for name in &item.names {
            let resolved = ResolvedName {
                name,
                digest: &image.digest,
                origin: ImageOrigin::Imported,
            };
            self.add_image(&image.id, &image.blob.config, &stack, &resolved)?;
        }
        Ok(())
    }
}

/// Follows entries of `index.json` to this machine's image, and verifies all of its blobs.
fn locate_in_layout(
    source: &ImportSource,
    entries: &[Descriptor],
) -> Result<LocatedImage, ImageError> {
    let mut resolver = ManifestResolver::default();
    let mut entry = resolver.choose(entries)?;
    let digest = entry.digest.clone();
    let manifest = loop {
        match resolver.step(&read_blob(source, &entry, MAX_MANIFEST_BYTES)?)? {
            ManifestStep::Index(next) => entry = next,
            ManifestStep::Image(manifest) => break manifest,
        }
    };

    let config = read_blob(source, &manifest.config, MAX_CONFIG_BYTES)?;
    let blob = ConfigBlob::parse(&config, manifest.layers.len(), manifest.platform_check)?;
    for layer in &manifest.layers {
        verify_blob(source, layer)
            .map_err(|error| error.about(format!("layer {}", layer.digest)))?;
    }
    Ok(LocatedImage {
        id: ImageId(manifest.config.digest),
        digest,
        blob,
        layers: manifest.layers.iter().map(blob_file).collect(),
    })
}

/// Reads the configuration of an image from `docker save`. Its layers have no stated digests, and
/// are verified only against their `diff_id`s, when they are unpacked.
fn locate_saved(source: &ImportSource, saved: &SavedImage) -> Result<LocatedImage, ImageError> {
    let config = source.read(&saved.config, MAX_CONFIG_BYTES)?;
    // Only the file's name states its digest: HEX.json, blobs/sha256/HEX or sha256:HEX.
    let stem = saved.config.file_stem().unwrap_or_default().display();
    let stated = format!("sha256:{}", stem.to_string().trim_start_matches("sha256:"));
    if let Ok(stated) = stated.parse::<Digest>() {
        stated
            .verify(&config)
            .map_err(|error| error.about(short_path(&saved.config)))?;
    }

    let digest = Digest::of(&config);
    Ok(LocatedImage {
        id: ImageId(digest.clone()),
        digest,
        blob: ConfigBlob::parse(&config, saved.layers.len(), PlatformCheck::Needed)?,
        layers: saved.layers.clone(),
    })
}

/// Reads and verifies a blob of at most `limit` bytes.
fn read_blob(
    source: &ImportSource,
    descriptor: &Descriptor,
    limit: u64,
) -> Result<Vec<u8>, ImageError> {
    let file = blob_file(descriptor);
    let bytes = source.read(&file, limit)?;
    descriptor
        .verify(&bytes)
        .map_err(|error| error.about(short_path(&file)))?;
    Ok(bytes)
}

/// Verifies a blob without holding it in memory.
fn verify_blob(source: &ImportSource, descriptor: &Descriptor) -> Result<(), ImageError> {
    let file = blob_file(descriptor);
    let mut content = Verifier::new(source.open_file(&file)?, &descriptor.digest);
    let size = io::copy(&mut content, &mut io::sink()).cannot("read", &file)?;
    content.finish()?;
    descriptor.verify_size(size)
}

fn blob_file(descriptor: &Descriptor) -> PathBuf {
    let digest = &descriptor.digest;
    PathBuf::from_iter(["blobs", digest.algorithm(), digest.hex()])
}
