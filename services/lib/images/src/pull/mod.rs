//! Pulls an image into the store.
//!
//! Layers come one after another, each unpacked by a second thread while it downloads, so no blob
//! is ever stored. Each repository has download locks of its own, so a registry that stalls can
//! hold up only its own images, even if it names the layers of others.

mod blob;
mod chunks;
mod download_lock;
mod failure;
mod flags;
mod gate;
mod layout;
mod registry;
mod route;
mod settings;

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use tokio::sync::mpsc;

use self::blob::BlobDownload;
use self::download_lock::DownloadLock;
pub use self::flags::{PullArgs, byte_amount};
pub use self::layout::{DownloadedImage, ImageDownload};
use self::registry::Registry;
use self::route::Route;
pub use self::settings::{PullSettings, RegistryMirror, check_authorities, proxy_variables};
use crate::digest::ImageId;
use crate::error::{ImageError, ImageErrorKind};
use crate::keyring::{Keyring, RegistryCredentials};
use crate::manifest::{ConfigBlob, Descriptor, ImageManifest};
use crate::name::ImageName;
use crate::store::{
    Image, ImageOrigin, ImageStore, LayerStack, NextLayer, PinnedLayer, ResolvedName,
};

/// How far a pull has come, in compressed bytes. Layers that were already stored count as done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PullProgress {
    /// The bytes that have come, to this process or to one that it waits for.
    pub done: u64,
    /// The bytes in all of the image's layers.
    pub total: u64,
}

impl ImageStore {
    /// Asks the registry for the name's manifest, fetches what the store lacks, and then collects
    /// garbage down to the store's limit. It tries the keyring's matching credentials in order,
    /// until the registry accepts one. If none match, it pulls anonymously.
    ///
    /// `progress` is called often, and not at all if there is nothing to fetch. After an error, the
    /// layers that were complete stay for the next attempt, if there is room. The call blocks its
    /// thread while it writes records and deletes, so give it a runtime of its own.
    pub async fn pull(
        &self,
        name: &ImageName,
        keyring: &Keyring,
        settings: &PullSettings,
        progress: &(dyn Fn(PullProgress) + Send + Sync),
    ) -> Result<Image, ImageError> {
        // What cannot be deleted is no reason to fail a pull. `prune` and `collect` report it.
        let _ = self.sweep();

        let route = Route::new(name, settings).await?;
        let pull = Pull {
            store: self,
            name,
            route: &route,
            progress,
        };
        let attempt = |credentials| pull.with_credentials(credentials);
        let outcome = keyring.try_each(&route.repository(), attempt).await;

        // The layers of a failed pull stay for its next attempt, unless the image does not fit.
        let _ = if outcome.as_ref().is_err_and(is_out_of_room) {
            self.make_room(settings.store_limit)
        } else {
            self.collect(settings.store_limit)
        };
        outcome
    }
}

/// One pull in progress.
struct Pull<'a> {
    store: &'a ImageStore,
    name: &'a ImageName,
    route: &'a Route<'a>,
    progress: &'a (dyn Fn(PullProgress) + Send + Sync),
}

impl Pull<'_> {
    async fn with_credentials(
        &self,
        credentials: Option<&RegistryCredentials>,
    ) -> Result<Image, ImageError> {
        let registry = Registry::connect(self.route, credentials).await?;
        let repository = self.route.repository();
        let origin = ImageOrigin::of_pull(&repository, credentials);
        if let Some(image) = self.unchanged_image(&registry, origin).await? {
            return Ok(image);
        }

        let (digest, manifest) = registry.resolve(self.name).await?;
        let resolved = ResolvedName {
            name: self.name,
            digest: &digest,
            origin,
        };
        let id = ImageId(manifest.config.digest.clone());
        match self.store.reuse_image(&id, &resolved)? {
            Some(image) => Ok(image),
            None => self.fetch(&registry, &id, &manifest, &resolved).await,
        }
    }

    /// The stored image of the name, if the registry says that the name still stands for it.
    async fn unchanged_image(
        &self,
        registry: &Registry<'_>,
        origin: ImageOrigin<'_>,
    ) -> Result<Option<Image>, ImageError> {
        let Some(known) = self.store.read_name(self.name)? else {
            return Ok(None);
        };
        if !registry.still_has(self.name, &known.digest).await? {
            return Ok(None);
        }
        let resolved = ResolvedName {
            name: self.name,
            digest: &known.digest,
            origin,
        };
        self.store.reuse_image(&known.id, &resolved)
    }

    /// Downloads and records an image, unless another process does so first.
    async fn fetch(
        &self,
        registry: &Registry<'_>,
        id: &ImageId,
        manifest: &ImageManifest,
        resolved: &ResolvedName<'_>,
    ) -> Result<Image, ImageError> {
        let limit = self.route.settings.image_size_limit;
        let sizes = manifest.layers.iter().map(|layer| layer.size);
        let total = sizes.fold(0, u64::saturating_add);
        if total > limit {
            return Err(ImageError::too_large(limit));
        }

        // Taking over from a process that died starts a layer again, but progress never goes back.
        let furthest = AtomicU64::new(0);
        let report = |done: u64| {
            let done = furthest.fetch_max(done, Ordering::Relaxed).max(done);
            let done = done.min(total);
            (self.progress)(PullProgress { done, total });
        };
        report(0);

        let lock = self.lock_download(id.0.as_str(), &report).await?;
        if let Some(image) = self.store.reuse_image(id, resolved)? {
            report(total);
            return Ok(image);
        }

        let config = registry
            .small_blob(&manifest.config)
            .await
            .map_err(|error| error.about(format!("configuration {id}")))?;
        let blob = ConfigBlob::parse(&config, manifest.layers.len(), manifest.platform_check)?;

        let mut stack = LayerStack::new(self.store, limit);
        let mut done = 0;
        for (descriptor, diff_id) in manifest.layers.iter().zip(&blob.rootfs.diff_ids) {
            let report_layer = |count: u64| {
                let of_image = done + count.min(descriptor.size);
                lock.publish_progress(of_image);
                report(of_image);
            };
            let next = stack.next_layer(diff_id);
            let layer = self
                .fetch_layer(registry, descriptor, next, &report_layer)
                .await
                .map_err(|error| error.about(format!("layer {}", descriptor.digest)))?;
            stack.push(layer)?;
            report_layer(descriptor.size);
            done += descriptor.size;
        }
        self.store.add_image(id, &blob.config, &stack, resolved)
    }

    /// Downloads and stores one layer, unless this repository has sent it before.
    async fn fetch_layer(
        &self,
        registry: &Registry<'_>,
        descriptor: &Descriptor,
        next: NextLayer,
        report: &(dyn Fn(u64) + Sync),
    ) -> Result<PinnedLayer, ImageError> {
        let repository = self.name.repository();
        let lock = self.lock_download(next.key(), report).await?;
        if let Some(layer) = next.stored_from(&repository)? {
            return Ok(layer);
        }

        let report_received = |count: u64| {
            lock.publish_progress(count);
            report(count);
        };
        let mut blob = registry.blob(descriptor).await?;
        let (sender, reader) = chunks::channel();
        let unpacking = tokio::task::spawn_blocking(|| next.read(reader));
        let download = send_chunks(&mut blob, sender, &report_received).await;
        let unpacked = unpacking
            .await
            .map_err(|_| ImageError::new("unpacking crashed; please report this"))?;

        let download = download?;
        if download == Download::Abandoned && !unpacked.as_ref().is_err_and(is_out_of_room) {
            // A blob that cannot be unpacked is most likely corrupt. Read the rest of it, so that
            // the check of its digest can say so.
            while blob.next_chunk().await?.is_some() {
                report_received(blob.received);
            }
        }

        let layer = self.store.add_layer(unpacked?)?;
        layer.add_source(&repository)?;
        Ok(layer)
    }

    /// Waits until no other process downloads `key`, an image or a layer, from this repository.
    async fn lock_download(
        &self,
        key: &str,
        report: impl Fn(u64),
    ) -> Result<DownloadLock, ImageError> {
        let path = self.store.download_file(&self.name.repository(), key);
        DownloadLock::acquire(path, self.route.settings.stall_timeout, report).await
    }
}

/// How a download ended, if it did not fail.
#[derive(PartialEq)]
enum Download {
    Complete,
    /// The thread that unpacks has stopped reading.
    Abandoned,
}

/// Sends a blob to the thread that unpacks it. Returning drops `sender`, which ends that thread's
/// stream.
async fn send_chunks(
    blob: &mut BlobDownload<'_>,
    sender: mpsc::Sender<Bytes>,
    report: &(dyn Fn(u64) + Sync),
) -> Result<Download, ImageError> {
    while let Some(chunk) = blob.next_chunk().await? {
        report(blob.received);
        if sender.send(chunk).await.is_err() {
            return Ok(Download::Abandoned);
        }
    }
    Ok(Download::Complete)
}

/// Whether the image does not fit: the disk is full, or the image is above the size limit.
fn is_out_of_room(error: &ImageError) -> bool {
    matches!(
        error.kind(),
        ImageErrorKind::DiskFull | ImageErrorKind::TooLarge
    )
}
