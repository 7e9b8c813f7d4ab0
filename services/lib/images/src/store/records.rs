//! The store's JSON files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use farnode_core::error::if_present;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::{Digest, ImageId};
use crate::error::{FileContext, ImageError};
use crate::keyring::{Keyring, RegistryCredentials};
use crate::limits::MAX_REMEMBERED_CREDENTIALS;
use crate::manifest::ImageConfig;

/// `images/*/image.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct ImageRecord {
    pub id: ImageId,
    pub config: ImageConfig,
    /// The names of the directories in `layers` to mount, the topmost first.
    pub layers: Vec<String>,
    pub size: u64,
    /// Random text that goes into the fingerprints of credentials.
    pub salt: String,
    /// The repositories that have been shown to hold the image.
    pub repositories: BTreeMap<String, Access>,
}

/// Who may use an image under one repository's name.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Access {
    /// The manifest or index that first led to the image.
    pub digest: Digest,
    pub imported: bool,
    pub anonymous: bool,
    /// The credentials that have pulled it, the latest last.
    pub credentials: Vec<KnownCredentials>,
}

/// Credentials that have pulled an image, as a hash.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct KnownCredentials {
    /// The repository that accepted them, which is a mirror's if one was used.
    pub accepted_by: String,
    pub fingerprint: Digest,
}

/// `names/*`.
#[derive(Serialize, Deserialize)]
pub(crate) struct NameRecord {
    pub name: String,
    pub id: ImageId,
    /// The manifest or index that the name resolved to.
    pub digest: Digest,
}

/// `layers/*/layer.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct LayerRecord {
    pub size: u64,
    /// Whether the layer's root is opaque, so that the layers below it are not mounted.
    pub hides_below: bool,
}

/// How an image was obtained.
#[derive(Clone, Copy)]
pub(crate) enum ImageOrigin<'a> {
    Imported,
    Anonymous,
    Authenticated {
        accepted_by: &'a str,
        credentials: &'a RegistryCredentials,
    },
}

impl ImageRecord {
    pub fn is_imported(&self) -> bool {
        self.repositories.values().any(|access| access.imported)
    }

    /// Whether a pod with this keyring may use the image without asking the registry.
    pub fn admits(&self, repository: &str, keyring: &Keyring) -> bool {
        let access = self.repositories.get(repository);
        access.is_some_and(|access| access.admits(keyring, &self.salt))
    }

    /// Remembers that the image was obtained from a repository, and how.
    pub fn grant(&mut self, repository: String, digest: &Digest, origin: ImageOrigin) {
        let access = self.repositories.entry(repository);
        access
            .or_insert_with(|| Access::new(digest))
            .grant(origin, &self.salt);
    }
}

impl<'a> ImageOrigin<'a> {
    /// That of a pull which the repository has answered.
    pub fn of_pull(repository: &'a str, credentials: Option<&'a RegistryCredentials>) -> Self {
        match credentials {
            None => Self::Anonymous,
            Some(credentials) => Self::Authenticated {
                accepted_by: repository,
                credentials,
            },
        }
    }
}

impl Access {
    /// Access for nobody yet.
    pub fn new(digest: &Digest) -> Self {
        Self {
            digest: digest.clone(),
            imported: false,
            anonymous: false,
            credentials: Vec::new(),
        }
    }

    pub fn admits(&self, keyring: &Keyring, salt: &str) -> bool {
        let is_held = |known: &KnownCredentials| {
            let mut held = keyring.matching(&known.accepted_by).into_iter();
            held.any(|credentials| credentials.fingerprint(salt) == known.fingerprint)
        };
        self.imported || self.anonymous || self.credentials.iter().any(is_held)
    }

    pub fn grant(&mut self, origin: ImageOrigin, salt: &str) {
        match origin {
            ImageOrigin::Imported => self.imported = true,
            ImageOrigin::Anonymous => self.anonymous = true,
            ImageOrigin::Authenticated {
                accepted_by,
                credentials,
            } => self.remember(KnownCredentials {
                accepted_by: accepted_by.to_owned(),
                fingerprint: credentials.fingerprint(salt),
            }),
        }
    }

    fn remember(&mut self, known: KnownCredentials) {
        if !self.credentials.contains(&known) {
            self.credentials.push(known);
        }
        if self.credentials.len() > MAX_REMEMBERED_CREDENTIALS {
            self.credentials.remove(0);
        }
    }
}

/// Reads a record. `None` means that there is none.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, ImageError> {
    let Some(bytes) = if_present(fs::read(path)).cannot("read", path)? else {
        return Ok(None);
    };
    serde_json::from_slice(&bytes).map_err(|error| {
        ImageError::new(format!(
            "{} is damaged: {error}; stop the pods that use it, and run `farnode images prune`",
            path.display()
        ))
    })
}

pub(super) fn encode(record: &impl Serialize) -> Result<Vec<u8>, ImageError> {
    serde_json::to_vec(record)
        .map_err(|error| ImageError::new(format!("cannot encode a record of the store: {error}")))
}
