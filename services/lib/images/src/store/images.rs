//! Finds, leases and records images.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::directory::{IMAGE_LEASE, IMAGE_RECORD, ImageStore, LAYER_FILES};
use super::files::{rename_synced, sync_directory, write_synced};
use super::layers::{LayerStack, incomplete};
use super::lock::Lock;
use super::records::{self, ImageOrigin, ImageRecord, NameRecord};
use super::scratch::random_name;
use crate::digest::{Digest, ImageId};
use crate::error::{FileContext, ImageError};
use crate::keyring::Keyring;
use crate::manifest::ImageConfig;
use crate::name::ImageName;
use crate::owners::Owners;

/// A stored image, and a lease that keeps it from collection until this is dropped.
#[derive(Debug)]
pub struct Image {
    /// The digest of its configuration.
    pub id: ImageId,
    /// The kubelet's `imageID`: `REPOSITORY@DIGEST` of what the name resolved to.
    pub reference: String,
    /// The bytes that it takes unpacked.
    pub size: u64,
    /// The absolute lower directories of its overlay, the topmost first. There are no duplicates,
    /// at most 127, and perhaps none. The first has the mode and owner of the image's root.
    pub layers: Vec<PathBuf>,
    /// How it is to be run.
    pub config: ImageConfig,
    _lease: Lock,
}

/// An image's record, and a lease that keeps the image from collection.
struct LeasedRecord {
    directory: PathBuf,
    record: ImageRecord,
    lease: Lock,
}

/// What a name has been resolved to, and how the image was obtained.
pub(crate) struct ResolvedName<'a> {
    pub name: &'a ImageName,
    /// The digest of the manifest or index.
    pub digest: &'a Digest,
    pub origin: ImageOrigin<'a>,
}

impl ImageStore {
    /// The image of this name, which is marked as used. It is `None` if the image is absent, or if
    /// it is private and the keyring has no credentials that are known to have fetched it.
    ///
    /// It uses no network, needs no free space, and waits for no download or deletion.
    pub fn find(&self, name: &ImageName, keyring: &Keyring) -> Result<Option<Image>, ImageError> {
        let Some(named) = self.read_name(name)? else {
            return Ok(None);
        };
        let repository = name.repository();
        let leased = self.lease_if(&named.id, |record| record.admits(&repository, keyring))?;
        Ok(leased.map(|leased| self.hand_out(leased, name, &named.digest)))
    }

    /// As [`Self::find`], but by id and with no check of access. The name gives the `reference`.
    pub fn lease(&self, id: &ImageId, name: &ImageName) -> Result<Option<Image>, ImageError> {
        let Some(leased) = self.lease_if(id, |_| true)? else {
            return Ok(None);
        };
        let digest = match self.read_name(name)? {
            Some(named) if named.id == *id => named.digest,
            // The tag has moved on since the image was pulled.
            _ => match leased.record.repositories.get(&name.repository()) {
                Some(access) => access.digest.clone(),
                None => id.0.clone(),
            },
        };
        Ok(Some(self.hand_out(leased, name, &digest)))
    }

    /// Records a pull that needs no download, because this repository has sent the image before.
    pub(crate) fn reuse_image(
        &self,
        id: &ImageId,
        resolved: &ResolvedName,
    ) -> Result<Option<Image>, ImageError> {
        let Some(leased) = lease_record(self.image_directory(id, self.owners))? else {
            return Ok(None);
        };
        let repository = resolved.name.repository();
        if !leased.record.repositories.contains_key(&repository) {
            return Ok(None);
        }

        let _records = self.lock_records()?;
        self.name_image(leased, resolved).map(Some)
    }

    /// Records an image whose configuration and layers have all been verified.
    pub(crate) fn add_image(
        &self,
        id: &ImageId,
        config: &ImageConfig,
        stack: &LayerStack,
        resolved: &ResolvedName,
    ) -> Result<Image, ImageError> {
        let directory = self.image_directory(id, self.owners);
        let _records = self.lock_records()?;
        if !directory.exists() {
            let record = ImageRecord {
                id: id.clone(),
                config: config.clone(),
                layers: stack.keys(),
                size: stack.size(),
                salt: random_name()?,
                repositories: BTreeMap::new(),
            };
            self.create_image(&directory, &record)?;
        }

        let leased = lease_record(directory.clone())?.ok_or_else(|| incomplete(&directory))?;
        self.name_image(leased, resolved)
    }

    /// Makes an image's directory, which appears whole or not at all.
    fn create_image(&self, directory: &Path, record: &ImageRecord) -> Result<(), ImageError> {
        let encoded = records::encode(record)?;
        let scratch = self.scratch()?;
        let staged = scratch.join("image");
        fs::create_dir(&staged).cannot("create", &staged)?;
        write_synced(&staged.join(IMAGE_RECORD), &encoded)?;
        write_synced(&staged.join(IMAGE_LEASE), b"")?;
        sync_directory(&staged)?;
        rename_synced(&staged, directory)
    }

    /// Grants access and points the name at the image. The caller holds the records' lock.
    fn name_image(
        &self,
        mut leased: LeasedRecord,
        resolved: &ResolvedName,
    ) -> Result<Image, ImageError> {
        let ResolvedName { name, digest, .. } = *resolved;
        // Another process may have granted access between our lease and our lock.
        leased.record = read_image(&leased.directory)?;
        let record = &mut leased.record;
        record.grant(name.repository(), digest, resolved.origin);
        let path = leased.directory.join(IMAGE_RECORD);
        self.replace_file(&path, &records::encode(record)?)?;

        for key in [name.key(), name.pinned(digest)] {
            let path = self.name_file(&key);
            let named = NameRecord {
                name: key,
                id: record.id.clone(),
                digest: digest.clone(),
            };
            self.replace_file(&path, &records::encode(&named)?)?;
        }
        Ok(self.hand_out(leased, name, digest))
    }

    pub(crate) fn read_name(&self, name: &ImageName) -> Result<Option<NameRecord>, ImageError> {
        records::read(&self.name_file(&name.key()))
    }

    /// Leases the image if its record is `wanted`. A copy that was unpacked with the other kind of
    /// owners serves only if it was imported, since it then cannot be pulled again.
    fn lease_if(
        &self,
        id: &ImageId,
        wanted: impl Fn(&ImageRecord) -> bool,
    ) -> Result<Option<LeasedRecord>, ImageError> {
        let own = lease_record(self.image_directory(id, self.owners))?;
        if let Some(leased) = own.filter(|leased| wanted(&leased.record)) {
            return Ok(Some(leased));
        }

        let other_owners = match self.owners {
            Owners::Mapped { .. } => Owners::Flattened,
            Owners::Flattened => Owners::Mapped { highest: 0 },
        };
        let other = lease_record(self.image_directory(id, other_owners))?;
        Ok(other.filter(|leased| leased.record.is_imported() && wanted(&leased.record)))
    }

    /// Marks the image as used, and passes its lease to the caller.
    fn hand_out(&self, leased: LeasedRecord, name: &ImageName, digest: &Digest) -> Image {
        let LeasedRecord { record, lease, .. } = leased;
        // The time only orders collection, so a failure to set it must not stop a container.
        let _ = lease.file().set_modified(SystemTime::now());
        let files = |key: &String| self.layer_directory(key).join(LAYER_FILES);
        Image {
            id: record.id,
            reference: name.pinned(digest),
            size: record.size,
            layers: record.layers.iter().map(files).collect(),
            config: record.config,
            _lease: lease,
        }
    }
}

fn lease_record(directory: PathBuf) -> Result<Option<LeasedRecord>, ImageError> {
    let Some(lease) = Lock::shared(&directory.join(IMAGE_LEASE))? else {
        return Ok(None);
    };
    Ok(Some(LeasedRecord {
        record: read_image(&directory)?,
        directory,
        lease,
    }))
}

pub(super) fn read_image(directory: &Path) -> Result<ImageRecord, ImageError> {
    records::read(&directory.join(IMAGE_RECORD))?.ok_or_else(|| incomplete(directory))
}
