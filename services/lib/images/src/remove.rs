//! Deletes what a layer made, whatever its modes, without following a link.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

/// Opens a directory below another. No symbolic link is followed, and `..` cannot lead out.
pub(crate) fn open_directory(parent: impl AsFd, path: &OsStr) -> Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    fs::openat2(parent, path, flags, Mode::empty(), resolve)
}

/// Deletes an entry of a directory with all that is in it. An absent one is no error.
///
/// It takes an open directory and a bare name, so that no link in a layer can redirect it. It
/// recurses, which is safe because a layer is at most `MAX_PATH_DEPTH` directories deep.
pub(crate) fn remove_tree_at(parent: &OwnedFd, name: &OsStr) -> Result<()> {
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::ISDIR) => {}
        Err(error) => return Err(error),
    }

    // Without privileges, a read-only directory cannot be emptied.
    fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
    let directory = open_directory(parent, name)?;
    let entries: Vec<_> = Dir::read_from(&directory)?.collect::<Result<_>>()?;
    for entry in entries {
        let child = OsStr::from_bytes(entry.file_name().to_bytes());
        if child != "." && child != ".." {
            remove_tree_at(&directory, child)?;
        }
    }
    fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
}
