//! Opens paths inside a directory whose content a pod controls.

use std::{
    ffi::OsStr,
    fs::{File, Permissions},
    io,
    os::unix::fs::{PermissionsExt, fchown},
    path::Path,
};

use rustix::{
    fs::{Mode, OFlags, mkdirat, openat},
    io::Errno,
};

use crate::ownership::User;

/// NONBLOCK keeps a FIFO that a pod has planted from holding up the open.
const FLAGS: OFlags = OFlags::RDONLY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK)
    .union(OFlags::CLOEXEC);

/// How [`open_below`] makes the parts of a path that do not exist.
#[derive(Clone, Copy)]
pub struct MissingParts {
    /// The last part is made as a directory. Otherwise it is an empty file.
    pub is_dir: bool,
    /// The mode of each.
    pub mode: u32,
    /// Their owner, if not the caller.
    pub owner: Option<User>,
}

impl MissingParts {
    /// Directories that only their owner may change.
    pub fn directories(owner: Option<User>) -> Self {
        Self {
            is_dir: true,
            mode: 0o755,
            owner,
        }
    }
}

/// Opens a path below a directory, and makes what is missing of it unless `missing` is `None`. A
/// symbolic link anywhere in the path is an error. The caller has checked that the path is relative
/// and has no `..`.
pub fn open_below(
    base: &File,
    path: &Path,
    missing: impl Into<Option<MissingParts>>,
) -> io::Result<File> {
    let missing = missing.into();
    // `openat2` would refuse links in one call, but it makes no directories, and only Linux has it.
    let mut current = base.try_clone()?;
    let mut names = path.iter().peekable();
    while let Some(name) = names.next() {
        current = match openat(&current, name, FLAGS, Mode::empty()) {
            Ok(opened) => opened.into(),
            Err(Errno::LOOP) => return Err(io::Error::other("a symbolic link is in the way")),
            Err(Errno::NOENT) => {
                let missing = missing.ok_or(Errno::NOENT)?;
                let is_dir = missing.is_dir || names.peek().is_some();
                create(&current, name, MissingParts { is_dir, ..missing })?
            }
            Err(error) => return Err(error.into()),
        };
    }
    Ok(current)
}

/// Makes one part of a path, and opens it.
fn create(parent: &File, name: &OsStr, part: MissingParts) -> io::Result<File> {
    let created = if part.is_dir {
        mkdirat(parent, name, Mode::RWXU)?;
        openat(parent, name, FLAGS | OFlags::DIRECTORY, Mode::empty())?
    } else {
        let flags = FLAGS | OFlags::CREATE | OFlags::EXCL;
        openat(parent, name, flags, Mode::RWXU)?
    };

    let created = File::from(created);
    if let Some(owner) = part.owner {
        fchown(&created, Some(owner.uid), Some(owner.gid))?;
    }
    created.set_permissions(Permissions::from_mode(part.mode))?;
    Ok(created)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_a_pod_planted_is_never_followed() {
        let volume = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(outside.path(), volume.path().join("link")).unwrap();
        let base = File::open(volume.path()).unwrap();
        let directories = MissingParts::directories(None);
        for path in ["link", "link/below"] {
            let error = open_below(&base, Path::new(path), directories).unwrap_err();
            assert!(error.to_string().contains("symbolic link"));
        }
        assert_eq!(std::fs::read_dir(outside.path()).unwrap().count(), 0);
        let file = open_below(
            &base,
            Path::new("a/b"),
            MissingParts {
                is_dir: false,
                ..directories
            },
        );
        assert!(file.unwrap().metadata().unwrap().is_file());
    }
}
