//! overlayfs's marks for deleted files, and what a stack of layers shows through them.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, Stat, XattrFlags};
use rustix::io::{Errno, Result};

use crate::remove::open_directory;

/// The attributes that steer a mount with `userxattr`. A layer must not set them itself.
pub(super) const XATTR_PREFIX: &str = "user.overlay.";

const OPAQUE: &str = "user.overlay.opaque";

/// Hides the lower layers' file of this name.
pub(super) fn make_whiteout(parent: &OwnedFd, name: &OsStr) -> Result<()> {
    fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)
}

/// Hides what the lower layers have in this directory.
pub(super) fn make_opaque(directory: &OwnedFd) -> Result<()> {
    fs::fsetxattr(directory, OPAQUE, b"y", XattrFlags::empty())
}

/// A layer's devices are never made, so every device in it is a whiteout.
pub(super) fn is_whiteout(stat: &Stat) -> bool {
    file_type(stat) == FileType::CharacterDevice
}

pub(super) fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// The status of a directory's entry, if there is one. A symbolic link is not followed.
pub(super) fn stat_entry(parent: &OwnedFd, name: &OsStr) -> Result<Option<Stat>> {
    match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(stat) => Ok(Some(stat)),
        Err(Errno::NOENT) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The file that these layers, the topmost first, show at a path that has no symbolic links.
pub(super) fn look_up<'a>(
    layers: impl IntoIterator<Item = &'a OwnedFd>,
    path: &Path,
) -> Result<Option<Stat>> {
    for root in layers {
        match look_up_in(root, path)? {
            LayerLookup::File(stat) => return Ok(Some(stat)),
            LayerLookup::Hidden => break,
            LayerLookup::Transparent => {}
        }
    }
    Ok(None)
}

/// What one layer has at a path.
enum LayerLookup {
    File(Stat),
    /// The layer has no file there, and hides those of the layers below.
    Hidden,
    /// The layer has no file there, so the layers below decide.
    Transparent,
}

fn look_up_in(root: &OwnedFd, path: &Path) -> Result<LayerLookup> {
    let mut directory = open_directory(root, ".".as_ref())?;
    let mut if_absent = LayerLookup::Transparent;
    let mut names = path.iter().peekable();
    while let Some(name) = names.next() {
        if fs::fgetxattr(&directory, OPAQUE, &mut [0_u8; 1]).is_ok() {
            if_absent = LayerLookup::Hidden;
        }
        let Some(stat) = stat_entry(&directory, name)? else {
            break;
        };
        if names.peek().is_none() && !is_whiteout(&stat) {
            return Ok(LayerLookup::File(stat));
        }
        if file_type(&stat) != FileType::Directory {
            return Ok(LayerLookup::Hidden);
        }
        directory = open_directory(&directory, name)?;
    }
    Ok(if_absent)
}
