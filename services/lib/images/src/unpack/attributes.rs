//! Gives a new file its owner, extended attributes, mode and time.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::overlay;
use crate::owners::Owners;

/// What a file has besides its name and content.
pub(super) struct Attributes {
    pub mode: u32,
    pub uid: u64,
    pub gid: u64,
    pub modified: Timespec,
    pub xattrs: Vec<(String, Vec<u8>)>,
}

impl Attributes {
    /// The attributes of a directory that no layer describes.
    pub fn of_plain_directory() -> Self {
        Self {
            mode: 0o755,
            uid: 0,
            gid: 0,
            modified: Timespec::default(),
            xattrs: Vec::new(),
        }
    }

    /// The attributes of a lower layer's directory, without its extended ones.
    pub fn copied_from(stat: &Stat) -> Self {
        Self {
            mode: stat.st_mode & 0o7777,
            uid: stat.st_uid.into(),
            gid: stat.st_gid.into(),
            modified: Timespec {
                tv_sec: stat.st_mtime as _,
                tv_nsec: stat.st_mtime_nsec as _,
            },
            xattrs: Vec::new(),
        }
    }

    /// Sets the owner. Call it before setting the mode and the extended attributes, since a change
    /// of owner clears the setuid bit and the capabilities.
    pub fn set_owner(&self, parent: &OwnedFd, name: &OsStr, owners: Owners) -> io::Result<()> {
        let Owners::Mapped { highest } = owners else {
            return Ok(());
        };

        let mapped = |id: u64| match u32::try_from(id) {
            Ok(id) if id <= highest && id != u32::MAX => Ok(id),
            _ => Err(io::Error::other(format!(
                "it belongs to the id {id}, and only ids up to {highest} are mapped; \
                 give a larger range of subordinate ids"
            ))),
        };
        let uid = Uid::from_raw(mapped(self.uid)?);
        let gid = Gid::from_raw(mapped(self.gid)?);
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        Ok(fs::chownat(parent, name, Some(uid), Some(gid), flags)?)
    }

    /// Sets capabilities and `user.` attributes. Any others are dropped, since they describe
    /// the machine that built the image.
    pub fn set_xattrs(&self, file: impl AsFd) -> io::Result<()> {
        for (name, value) in &self.xattrs {
            let is_user_attribute =
                name.starts_with("user.") && !name.starts_with(overlay::XATTR_PREFIX);
            if !is_user_attribute && name != "security.capability" {
                continue;
            }
            match fs::fsetxattr(&file, name, value, XattrFlags::empty()) {
                // As with containerd, an image still runs where its attributes cannot be set.
                Ok(()) | Err(Errno::PERM | Errno::NOTSUP) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    pub fn permissions(&self) -> Mode {
        Mode::from_raw_mode(self.mode)
    }

    pub fn times(&self) -> Timestamps {
        Timestamps {
            last_access: self.modified,
            last_modification: self.modified,
        }
    }
}
