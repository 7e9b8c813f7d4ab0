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

use farnode_core::error::if_present;
use rustix::fs::OFlags;

use crate::files;

/// One block on most file systems, which is all that a small file is sure to have once it has
/// taken the place of its spare.
const SPARE_BYTES: usize = 4096;

fn spare_of(path: &Path) -> PathBuf {
    path.with_extension("spare")
}

/// Sets room aside for later calls of [`exchange`], and one of [`use_up`].
pub fn set_aside(path: &Path) -> io::Result<()> {
    files::create_private(&spare_of(path))?.write_all(&[0; SPARE_BYTES])
}

/// Replaces a file that exists, atomically. The old one becomes the next spare.
pub fn exchange(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old = path.with_extension("old");
    if_present(fs::remove_file(&old))?;
    fs::hard_link(path, &old)?;
    use_up(path, bytes)?;
    fs::rename(old, spare_of(path))
}

/// Writes or replaces the file atomically, and leaves no spare.
pub fn use_up(path: &Path, bytes: &[u8]) -> io::Result<()> {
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
