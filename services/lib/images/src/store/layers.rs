//! Adds an image's layers to the store, from the lowest up.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::directory::{ImageStore, LAYER_FILES, LAYER_RECORD};
use super::files::{rename_synced, sync_directory, write_synced};
use super::lock::Lock;
use super::records::{self, LayerRecord};
use super::scratch::Scratch;
use crate::digest::Digest;
use crate::error::{FileContext, ImageError};
use crate::unpack::{self, Destination, SizeBudget};

/// The layers of an image so far. They are kept from collection while this lives.
pub(crate) struct LayerStack {
    store: ImageStore,
    /// The lowest comes first.
    layers: Vec<PinnedLayer>,
    budget: SizeBudget,
}

/// A stored layer that cannot be collected.
pub(crate) struct PinnedLayer {
    key: String,
    directory: PathBuf,
    record: LayerRecord,
    _pin: Lock,
}

/// The next layer of a [`LayerStack`]. It borrows nothing, so that another thread can unpack it.
pub(crate) struct NextLayer {
    store: ImageStore,
    key: String,
    diff_id: Digest,
    below: Vec<PathBuf>,
    budget: SizeBudget,
}

/// A layer whose content has been seen to match its `diff_id`.
pub(crate) enum VerifiedLayer {
    /// The store had the layer already.
    Stored(PinnedLayer),
    /// The layer is unpacked in `scratch`, and has yet to be moved into place.
    Staged { key: String, scratch: Scratch },
}

impl LayerStack {
    pub fn new(store: &ImageStore, limit: u64) -> Self {
        Self {
            store: store.clone(),
            layers: Vec::new(),
            budget: SizeBudget { limit, used: 0 },
        }
    }

    pub fn next_layer(&self, diff_id: &Digest) -> NextLayer {
        let parent = match self.layers.last() {
            Some(layer) => &layer.key,
            None => self.store.owners.label(),
        };
        let below = self
            .visible()
            .map(|layer| layer.directory.join(LAYER_FILES));
        NextLayer {
            store: self.store.clone(),
            key: Digest::of(format!("{parent} {diff_id}")).hex().to_owned(),
            diff_id: diff_id.clone(),
            below: below.collect(),
            budget: self.budget,
        }
    }

    /// Puts a layer on top. It fails if the image is then above its size limit.
    pub fn push(&mut self, layer: PinnedLayer) -> Result<(), ImageError> {
        self.budget.spend(layer.record.size)?;
        self.layers.push(layer);
        Ok(())
    }

    /// The keys of the layers to mount, the topmost first.
    pub(super) fn keys(&self) -> Vec<String> {
        self.visible().map(|layer| layer.key.clone()).collect()
    }

    pub(super) fn size(&self) -> u64 {
        self.visible().map(|layer| layer.record.size).sum()
    }

    /// The layers that no layer above hides entirely, the topmost first.
    fn visible(&self) -> impl Iterator<Item = &PinnedLayer> {
        let lowest = self
            .layers
            .iter()
            .rposition(|layer| layer.record.hides_below);
        self.layers[lowest.unwrap_or(0)..].iter().rev()
    }
}

impl NextLayer {
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The stored layer, if this repository has sent it before. A manifest that merely names a
    /// layer proves nothing, and must not obtain one that came from elsewhere.
    pub fn stored_from(&self, repository: &str) -> Result<Option<PinnedLayer>, ImageError> {
        let layer = self.store.pin_layer(&self.key)?;
        Ok(layer.filter(|layer| layer.source_mark(repository).exists()))
    }

    /// Checks the blob, and unpacks it unless the store has the layer already.
    pub fn read(self, blob: impl Read) -> Result<VerifiedLayer, ImageError> {
        if let Some(layer) = self.store.pin_layer(&self.key)? {
            unpack::verify(blob, &self.diff_id, self.budget)?;
            return Ok(VerifiedLayer::Stored(layer));
        }

        let scratch = self.store.scratch()?;
        let staged = scratch.join("layer");
        let files = staged.join(LAYER_FILES);
        fs::create_dir_all(&files).cannot("create", &files)?;
        let destination = Destination {
            directory: &files,
            below: &self.below,
            owners: self.store.owners,
        };
        let unpacked = unpack::unpack(blob, &self.diff_id, self.budget, &destination)?;

        let record = records::encode(&LayerRecord {
            size: unpacked.size,
            hides_below: unpacked.hides_below,
        })?;
        write_synced(&staged.join(LAYER_RECORD), &record)?;
        sync_directory(&staged)?;
        Ok(VerifiedLayer::Staged {
            key: self.key,
            scratch,
        })
    }
}

impl PinnedLayer {
    /// Notes that the repository has sent this layer's content.
    pub fn add_source(&self, repository: &str) -> Result<(), ImageError> {
        let mark = self.source_mark(repository);
        fs::write(&mark, "").cannot("create", &mark)
    }

    fn source_mark(&self, repository: &str) -> PathBuf {
        let name = format!("from-{}", Digest::of(repository).hex());
        self.directory.join(name)
    }
}

impl ImageStore {
    /// Moves a staged layer into place. If another process was first, its layer serves.
    pub(crate) fn add_layer(&self, layer: VerifiedLayer) -> Result<PinnedLayer, ImageError> {
        let (key, scratch) = match layer {
            VerifiedLayer::Stored(layer) => return Ok(layer),
            VerifiedLayer::Staged { key, scratch } => (key, scratch),
        };

        let directory = self.layer_directory(&key);
        let _records = self.lock_records()?;
        if !directory.exists() {
            rename_synced(&scratch.join("layer"), &directory)?;
        }
        self.pin_layer(&key)?.ok_or_else(|| incomplete(&directory))
    }

    fn pin_layer(&self, key: &str) -> Result<Option<PinnedLayer>, ImageError> {
        let directory = self.layer_directory(key);
        let Some(pin) = Lock::shared(&directory)? else {
            return Ok(None);
        };
        let record = records::read(&directory.join(LAYER_RECORD))?;
        Ok(Some(PinnedLayer {
            key: key.to_owned(),
            record: record.ok_or_else(|| incomplete(&directory))?,
            directory,
            _pin: pin,
        }))
    }
}

pub(super) fn incomplete(directory: &Path) -> ImageError {
    ImageError::new(format!(
        "{} is incomplete; remove it with `farnode images prune`",
        directory.display()
    ))
}
