//! Room that is set aside for a file, so that it can still be written once the disk is full.
//!
//! Space that is freed for the purpose would go to whoever is filling the disk. So the room is a
//! *spare* file, which is overwritten where it lies and then renamed. That takes no new block or
//! inode, except on a file system that copies on write.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;

use crate::files;

fn spare_of(path: &Path) -> PathBuf {
    path.with_extension("spare")
}

/// Sets aside so many bytes for one later [`replace`] of the file.
pub fn set_aside(path: &Path, bytes: usize) -> io::Result<()> {
    files::create_private(&spare_of(path))?.write_all(&vec![0; bytes])
}

/// Replaces the file atomically, and thereby uses up its spare.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let spare = spare_of(path);
    overwrite(&spare, bytes)?;
    fs::rename(spare, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Writes over a file's old content.
pub fn overwrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A pod may be able to put a link or a pipe here, and the caller may be root.
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let mut file = File::options()
        .write(true)
        .custom_flags(flags.bits().cast_signed())
        .open(path)?;
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)?;
    file.sync_data()
}
