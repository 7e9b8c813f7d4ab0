//! The store's directory: its paths, its lock, and the changes to it that a crash cannot tear.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use farnode_core::error::if_present;
use farnode_core::text::clip;

use super::files::{delete, entries_of, rename_synced, write_synced};
use super::lock::Lock;
use super::scratch::{Scratch, random_name};
use crate::digest::{Digest, ImageId};
use crate::error::{FileContext, ImageError};
use crate::owners::Owners;

const VERSION: &str = "images-1";

pub(super) const IMAGE_RECORD: &str = "image.json";
pub(super) const IMAGE_LEASE: &str = "lease";
pub(super) const LAYER_RECORD: &str = "layer.json";
pub(super) const LAYER_FILES: &str = "fs";

/// A directory of unpacked images, which any number of processes may use at once.
///
/// Every method fails if a file that it needs cannot be read or written, or is damaged. No failure
/// leaves an image half made.
#[derive(Clone, Debug)]
pub struct ImageStore {
    pub(super) root: PathBuf,
    pub(super) owners: Owners,
}

impl ImageStore {
    /// Opens the store, creating it if need be, and refuses one of an unknown version. Opening one
    /// that exists writes nothing.
    ///
    /// A pulled image counts as absent if it was unpacked with the other kind of [`Owners`].
    pub fn open(root: &Path, owners: Owners) -> Result<Self, ImageError> {
        let root = std::path::absolute(root).cannot("find", root)?;
        let store = Self { root, owners };

        let path = store.root.join("version");
        match if_present(fs::read_to_string(&path)).cannot("read", &path)? {
            None => store.create(&path)?,
            Some(version) if version.trim() == VERSION => {}
            Some(version) => {
                return Err(ImageError::new(format!(
                    "the image store {} has the format \"{}\", and this farnode knows only \
                     \"{VERSION}\"; use the farnode that made it, or another state directory",
                    store.root.display(),
                    clip(version.trim(), 40)
                )));
            }
        }
        Ok(store)
    }

    fn create(&self, version_file: &Path) -> Result<(), ImageError> {
        for name in ["names", "images", "layers", "downloads", "tmp"] {
            let path = self.root.join(name);
            // Other users of the machine must not reach private images or setuid programs.
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)
                .cannot("create", &path)?;
        }
        self.replace_file(version_file, format!("{VERSION}\n").as_bytes())
    }

    /// The lock file of one repository's download of `key`, an image or a layer.
    pub(crate) fn download_file(&self, repository: &str, key: &str) -> PathBuf {
        let name = Digest::of(format!("{repository} {key}"));
        self.root.join("downloads").join(name.hex())
    }

    pub(super) fn name_file(&self, name: &str) -> PathBuf {
        self.root.join("names").join(Digest::of(name).hex())
    }

    pub(super) fn image_directory(&self, id: &ImageId, owners: Owners) -> PathBuf {
        let name = format!("{}.{}", id.0.hex(), owners.label());
        self.root.join("images").join(name)
    }

    pub(super) fn layer_directory(&self, key: &str) -> PathBuf {
        self.root.join("layers").join(key)
    }

    /// Waits for the lock that every change to `names`, `images` or `layers` needs.
    pub(super) fn lock_records(&self) -> Result<Lock, ImageError> {
        let path = self.root.join("images");
        let lock = Lock::exclusive(&path)?;
        lock.ok_or_else(|| ImageError::new(format!("{} has been deleted", path.display())))
    }

    pub(crate) fn scratch(&self) -> Result<Scratch, ImageError> {
        Scratch::create_in(&self.root.join("tmp"))
    }

    /// Replaces a file, so that a crash leaves the old content or the new. If the file has this
    /// content already, nothing is written.
    pub(super) fn replace_file(&self, path: &Path, content: &[u8]) -> Result<(), ImageError> {
        let old = if_present(fs::read(path)).cannot("read", path)?;
        if old.as_deref() == Some(content) {
            return Ok(());
        }

        let scratch = self.scratch()?;
        let new = scratch.join("file");
        write_synced(&new, content)?;
        rename_synced(&new, path)
    }

    /// Takes a directory out of use at once, for [`Self::sweep`] to delete. It needs no space.
    pub(super) fn discard(&self, path: &Path) -> Result<(), ImageError> {
        let debris = self.root.join("tmp").join(random_name()?);
        fs::rename(path, debris).cannot("remove", path)
    }

    /// Deletes what was discarded, and what killed processes left. It goes on past an entry that
    /// cannot be deleted, and returns the first such error.
    pub(crate) fn sweep(&self) -> Result<(), ImageError> {
        let mut outcome = Ok(());
        for directory in ["tmp", "downloads"] {
            for path in entries_of(&self.root.join(directory))? {
                outcome = outcome.and(delete_unless_locked(&path));
            }
        }
        outcome
    }
}

fn delete_unless_locked(path: &Path) -> Result<(), ImageError> {
    match Lock::try_exclusive(path)? {
        Some(_lock) => delete(path),
        None => Ok(()),
    }
}
