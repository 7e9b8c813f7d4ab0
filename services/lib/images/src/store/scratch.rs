//! The directories in `tmp`, where everything is made before it is renamed into place.

use std::fs;
use std::path::{Path, PathBuf};

use super::files::delete;
use super::lock::Lock;
use crate::error::{FileContext, ImageError};

/// A directory that is deleted when dropped, or by a later sweep if its process is killed.
pub(crate) struct Scratch {
    path: PathBuf,
    _lock: Lock,
}

impl Scratch {
    /// Makes an empty directory in `parent`, and locks it so that no sweep deletes it.
    pub(super) fn create_in(parent: &Path) -> Result<Self, ImageError> {
        loop {
            let path = parent.join(random_name()?);
            fs::create_dir(&path).cannot("create", &path)?;
            // A sweep may take the directory for debris before it is locked. Then make another.
            if let Some(lock) = Lock::try_exclusive(&path)? {
                return Ok(Self { path, _lock: lock });
            }
        }
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // The next sweep tries again, and reports the error.
        let _ = delete(&self.path);
    }
}

/// 128 random bits, in hexadecimal.
pub(crate) fn random_name() -> Result<String, ImageError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| ImageError::new(format!("cannot get random numbers: {error}")))?;
    Ok(hex::encode(bytes))
}
