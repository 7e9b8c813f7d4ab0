//! Lists what the store holds, and removes what nobody uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use super::directory::{IMAGE_LEASE, ImageStore, LAYER_RECORD};
use super::files::{entries_of, sync_directory};
use super::images::read_image;
use super::lock::Lock;
use super::records::{self, ImageRecord, LayerRecord, NameRecord};
use crate::digest::ImageId;
use crate::error::{FileContext, ImageError};

/// How long the layers of a failed pull wait for its next attempt, if the store has room for them.
const ORPHAN_GRACE: Duration = Duration::from_secs(60 * 60);

/// One stored image.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    /// Its names with tags, in order. If it has none, then its names with digests.
    pub names: Vec<String>,
    /// The digest of its configuration.
    pub id: ImageId,
    /// The bytes that it takes unpacked, with the layers that it shares.
    pub size: u64,
    /// When it was last pulled, imported, found or leased.
    pub last_used: Timestamp,
    /// Whether some process holds a lease on it.
    pub in_use: bool,
}

/// What a collection removed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Freed {
    /// How many images were removed.
    pub images: usize,
    /// The size of the complete layers that were removed. Half-unpacked ones are not counted.
    pub bytes: u64,
}

struct StoredImage {
    directory: PathBuf,
    record: ImageRecord,
    last_used: Timestamp,
}

impl ImageStore {
    /// Every image, the most recently used first.
    pub fn list(&self) -> Result<Vec<Listing>, ImageError> {
        // Testing a lease locks it for an instant. A collection would mistake that for a user of
        // the image, so keep collections out.
        let _records = self.lock_records()?;
        let name_records = self.names()?;

        let mut listings = Vec::new();
        for image in self.images()?.into_iter().rev() {
            listings.push(Listing {
                names: names_to_list(&image.record.id, &name_records),
                id: image.record.id,
                size: image.record.size,
                last_used: image.last_used,
                in_use: Lock::try_exclusive(&image.directory.join(IMAGE_LEASE))?.is_none(),
            });
        }
        Ok(listings)
    }

    /// The bytes that all layers take, by their records. A shared layer counts once.
    pub fn size(&self) -> Result<u64, ImageError> {
        Ok(self.layer_sizes()?.values().sum())
    }

    /// Removes every image without a lease, damaged ones too, and the debris of failed pulls. It
    /// needs no space.
    pub fn prune(&self) -> Result<Freed, ImageError> {
        self.sweep_after(self.discard_all())
    }

    /// Removes the debris of failed pulls, and then the least recently used images until the store
    /// is within the limit. It spares leased images, and imported ones, which cannot be fetched
    /// again, so the store may stay above the limit. Within the limit, the whole layers of a pull
    /// that failed in the last hour stay too.
    pub fn collect(&self, limit: u64) -> Result<Freed, ImageError> {
        self.sweep_after(self.discard_above(limit, ORPHAN_GRACE))
    }

    /// As [`Self::collect`], but nothing stays of a failed pull.
    pub(crate) fn make_room(&self, limit: u64) -> Result<Freed, ImageError> {
        self.sweep_after(self.discard_above(limit, Duration::ZERO))
    }

    /// Deletes what has been discarded, even if discarding then failed. Discarding only renames, so
    /// that the records are not locked during the slow deletion.
    fn sweep_after(&self, discarded: Result<Freed, ImageError>) -> Result<Freed, ImageError> {
        let swept = self.sweep();
        let freed = discarded?;
        swept?;
        Ok(freed)
    }

    /// Discards every image without a lease. It reads the records only of the images that stay, so
    /// a damaged record cannot keep its image from being removed.
    fn discard_all(&self) -> Result<Freed, ImageError> {
        let _records = self.lock_records()?;
        let mut freed = Freed::default();
        for directory in entries_of(&self.root.join("images"))? {
            if self.discard_image(&directory)? {
                freed.images += 1;
            }
        }

        let images = self.images()?;
        freed.bytes = self.discard_orphans(&mut self.layer_sizes()?, &images, Duration::ZERO)?;
        self.forget_names_but(&images)?;
        Ok(freed)
    }

    /// Discards orphaned layers, and then the least recently used images, down to the limit.
    fn discard_above(&self, limit: u64, orphan_grace: Duration) -> Result<Freed, ImageError> {
        let _records = self.lock_records()?;
        let mut images = self.images()?;
        let mut layers = self.layer_sizes()?;
        let is_too_full = |layers: &BTreeMap<PathBuf, u64>| layers.values().sum::<u64>() > limit;

        let grace = if is_too_full(&layers) {
            Duration::ZERO
        } else {
            orphan_grace
        };
        let mut freed = Freed {
            images: 0,
            bytes: self.discard_orphans(&mut layers, &images, grace)?,
        };

        let mut next = 0;
        while is_too_full(&layers)
            && let Some(image) = images.get(next)
        {
            if image.record.is_imported() || !self.discard_image(&image.directory)? {
                next += 1;
                continue;
            }
            images.remove(next);
            freed.images += 1;
            freed.bytes += self.discard_orphans(&mut layers, &images, Duration::ZERO)?;
        }

        self.forget_names_but(&images)?;
        Ok(freed)
    }

    /// Discards an image unless it is leased, and says whether it did.
    fn discard_image(&self, directory: &Path) -> Result<bool, ImageError> {
        let lease = directory.join(IMAGE_LEASE);
        if !lease.exists() {
            self.discard(directory)?;
        } else if !self.discard_unless_locked(directory, &lease)? {
            return Ok(false);
        }
        // The rename must reach the disk before the layers go, or a power cut could bring the image
        // back without them.
        sync_directory(&self.root.join("images"))?;
        Ok(true)
    }

    /// Deletes the name records that are damaged, or that point to none of these images.
    fn forget_names_but(&self, images: &[StoredImage]) -> Result<(), ImageError> {
        for path in entries_of(&self.root.join("names"))? {
            let bytes = fs::read(&path).cannot("read", &path)?;
            let is_current = serde_json::from_slice::<NameRecord>(&bytes)
                .is_ok_and(|named| images.iter().any(|image| image.record.id == named.id));
            if !is_current {
                fs::remove_file(&path).cannot("delete", &path)?;
            }
        }
        Ok(())
    }

    /// Discards the layers that no image has, no pull has pinned, and that are older than `grace`.
    /// It takes them out of `layers`, and returns their size.
    fn discard_orphans(
        &self,
        layers: &mut BTreeMap<PathBuf, u64>,
        images: &[StoredImage],
        grace: Duration,
    ) -> Result<u64, ImageError> {
        let keys = images.iter().flat_map(|image| &image.record.layers);
        let used: BTreeSet<PathBuf> = keys.map(|key| self.layer_directory(key)).collect();

        let mut discarded = Vec::new();
        for directory in layers.keys().filter(|layer| !used.contains(*layer)) {
            let age = modified(directory)?.elapsed().unwrap_or_default();
            if age >= grace && self.discard_unless_locked(directory, directory)? {
                discarded.push(directory.clone());
            }
        }

        if !discarded.is_empty() {
            // The renames must reach the disk before the files go, or a power cut could bring a
            // layer back half deleted.
            sync_directory(&self.root.join("layers"))?;
        }
        Ok(discarded
            .iter()
            .filter_map(|layer| layers.remove(layer))
            .sum())
    }

    fn discard_unless_locked(&self, directory: &Path, lock: &Path) -> Result<bool, ImageError> {
        let Some(_lock) = Lock::try_exclusive(lock)? else {
            return Ok(false);
        };
        self.discard(directory)?;
        Ok(true)
    }

    /// Every image, the least recently used first. The caller holds the records' lock.
    fn images(&self) -> Result<Vec<StoredImage>, ImageError> {
        let mut images = Vec::new();
        for directory in entries_of(&self.root.join("images"))? {
            let last_used = modified(&directory.join(IMAGE_LEASE))?;
            images.push(StoredImage {
                record: read_image(&directory)?,
                last_used: Timestamp::try_from(last_used).unwrap_or_default(),
                directory,
            });
        }
        images.sort_by_key(|image| image.last_used);
        Ok(images)
    }

    fn names(&self) -> Result<Vec<NameRecord>, ImageError> {
        let mut names = Vec::new();
        for path in entries_of(&self.root.join("names"))? {
            if let Some(named) = records::read(&path)? {
                names.push(named);
            }
        }
        Ok(names)
    }

    fn layer_sizes(&self) -> Result<BTreeMap<PathBuf, u64>, ImageError> {
        let mut sizes = BTreeMap::new();
        for directory in entries_of(&self.root.join("layers"))? {
            // A damaged layer must not keep itself from being collected.
            let record: Option<LayerRecord> =
                records::read(&directory.join(LAYER_RECORD)).unwrap_or_default();
            sizes.insert(directory, record.map_or(0, |record| record.size));
        }
        Ok(sizes)
    }
}

/// An image's names with tags, in order. If it has none, then its names with digests.
fn names_to_list(id: &ImageId, records: &[NameRecord]) -> Vec<String> {
    let mut names: Vec<String> = records
        .iter()
        .filter(|named| named.id == *id)
        .map(|named| named.name.clone())
        .collect();
    let is_tagged = |name: &String| !name.contains('@');
    if names.iter().any(is_tagged) {
        names.retain(is_tagged);
    }
    names.sort();
    names
}

fn modified(path: &Path) -> Result<SystemTime, ImageError> {
    fs::metadata(path)
        .and_then(|metadata| metadata.modified())
        .cannot("examine", path)
}
