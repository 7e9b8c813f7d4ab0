//! `flock` on files that others may rename or delete.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use farnode_core::error::if_present;

use crate::error::{FileContext, ImageError};

/// A lock on a file or directory. It ends when it is dropped, or with its process.
#[derive(Debug)]
pub(crate) struct Lock(File);

impl Lock {
    /// Waits for a shared lock. `None` means that the file is gone.
    pub fn shared(path: &Path) -> Result<Option<Self>, ImageError> {
        Self::wait(path, File::lock_shared)
    }

    /// Waits for an exclusive lock. `None` means that the file is gone.
    pub fn exclusive(path: &Path) -> Result<Option<Self>, ImageError> {
        Self::wait(path, File::lock)
    }

    /// Takes an exclusive lock at once. `None` means that another has one, or the file is gone.
    pub fn try_exclusive(path: &Path) -> Result<Option<Self>, ImageError> {
        match if_present(File::open(path)).cannot("open", path)? {
            Some(file) => Self::try_exclusive_on(file, path),
            None => Ok(None),
        }
    }

    /// As [`Self::try_exclusive`], on a file that was just opened at this path.
    pub fn try_exclusive_on(file: File, path: &Path) -> Result<Option<Self>, ImageError> {
        match file.try_lock() {
            Ok(()) => Self(file).if_still_at(path),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).cannot("lock", path),
        }
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    fn wait(path: &Path, lock: fn(&File) -> io::Result<()>) -> Result<Option<Self>, ImageError> {
        let Some(file) = if_present(File::open(path)).cannot("open", path)? else {
            return Ok(None);
        };
        while let Err(error) = lock(&file) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error).cannot("lock", path);
            }
        }
        Self(file).if_still_at(path)
    }

    /// Keeps the lock only if its file is still at `path`. The previous holder may have renamed or
    /// deleted the file between our opening and our locking it.
    fn if_still_at(self, path: &Path) -> Result<Option<Self>, ImageError> {
        let locked = self.0.metadata().cannot("examine", path)?;
        match if_present(fs::metadata(path)).cannot("examine", path)? {
            Some(current) if current.ino() == locked.ino() => Ok(Some(self)),
            _ => Ok(None),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that has yet to exec shares the descriptor.
        let _ = self.0.unlock();
    }
}
