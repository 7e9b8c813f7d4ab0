//! hostPath volumes, which must lie below a path that the operator has listed.

use std::{
    fs::{self, File, FileType},
    io,
    os::unix::fs::FileTypeExt,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use farnode_pod::manifest::HostPath;
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, StatVfsMountFlags, fstatvfs, open, openat2},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use crate::{
    files::descriptor_path,
    mounts::{AttachedVolume, MissingParts, absolute, open_below},
};

/// Opens anything, a socket or a device too, and does nothing to it.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A value of `--host-path`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedPath {
    /// As the operator wrote it, but absolute.
    written: PathBuf,
    /// With its links resolved.
    pub real: PathBuf,
    read_only: bool,
}

impl FromStr for ListedPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let path = text
            .strip_suffix(":ro")
            .or(text.strip_suffix(":rw"))
            .unwrap_or(text);
        let unusable = |error| format!("cannot use {path:?}: {error}");
        Ok(Self {
            real: fs::canonicalize(path).map_err(unusable)?,
            written: std::path::absolute(path).map_err(unusable)?,
            read_only: text.ends_with(":ro"),
        })
    }
}

/// The innermost listed path that a pod's path lies below, and the rest of the pod's.
pub fn find<'a>(listed: &'a [ListedPath], path: &str) -> Option<(&'a ListedPath, PathBuf)> {
    let path = absolute(path);
    if path.components().any(|part| part == Component::ParentDir) {
        return None;
    }
    let below = |root: &'a ListedPath| {
        let rest = path
            .strip_prefix(&root.written)
            .or(path.strip_prefix(&root.real));
        Some((root, rest.ok()?.to_owned()))
    };
    listed
        .iter()
        .filter_map(below)
        .min_by_key(|(_, rest)| rest.components().count())
}

/// Opens the volume, or makes it if its type says so. It never shows anything of `hidden`.
pub fn attach(
    volume: &HostPath,
    listed: &[ListedPath],
    hidden: &[PathBuf],
) -> io::Result<AttachedVolume> {
    let (root, rest) = find(listed, &volume.path)
        .ok_or_else(|| io::Error::other("the provider's --host-path does not list it"))?;
    // The path is checked as it is written, before anything is made there, and again as it is.
    check_not_hidden(&root.real.join(&rest), hidden)?;
    let handle = open_or_make(root, &rest, &volume.r#type)?;
    let path = fs::read_link(descriptor_path(&handle))?;
    check_not_hidden(&path, hidden)?;
    check_type(handle.metadata()?.file_type(), &volume.r#type)?;

    // A path that is listed as read-only stays so, by whatever link or parent it is reached.
    let is_protected = listed.iter().any(|other| {
        let overlaps = path.starts_with(&other.real) || other.real.starts_with(&path);
        other.read_only && overlaps && other.real.starts_with(&root.real)
    });
    let is_read_only_mount = fstatvfs(&handle)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY);
    Ok(AttachedVolume {
        path,
        handle,
        read_only: is_protected || is_read_only_mount,
    })
}

fn open_or_make(root: &ListedPath, rest: &Path, kind: &str) -> io::Result<File> {
    let base = File::from(open(&root.real, HANDLE, Mode::empty())?);
    if rest.as_os_str().is_empty() {
        return Ok(base);
    }
    let inside = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    let missing = match openat2(&base, rest, HANDLE, Mode::empty(), inside) {
        Err(Errno::XDEV) => {
            let why = "a symbolic link in it is absolute, or leads out of the listed path";
            return Err(io::Error::other(why));
        }
        Err(Errno::NOENT) if !root.read_only => match kind {
            "" | "DirectoryOrCreate" => MissingParts::directories(None),
            // As under a kubelet, the file's directory must exist.
            "FileOrCreate" if root.real.join(rest).parent().is_some_and(Path::exists) => {
                MissingParts {
                    is_dir: false,
                    mode: 0o644,
                    owner: None,
                }
            }
            _ => return Err(Errno::NOENT.into()),
        },
        opened => return Ok(opened?.into()),
    };
    open_below(&base, rest, missing)
}

fn check_not_hidden(path: &Path, hidden: &[PathBuf]) -> io::Result<()> {
    let overlaps = |secret: &PathBuf| secret.starts_with(path) || path.starts_with(secret);
    if hidden.iter().any(overlaps) {
        let why = "it would show the provider's state directory, or another path that it hides";
        return Err(io::Error::other(why));
    }
    Ok(())
}

fn check_type(found: FileType, kind: &str) -> io::Result<()> {
    let fits = match kind {
        "" => true,
        "Directory" | "DirectoryOrCreate" => found.is_dir(),
        "File" | "FileOrCreate" => found.is_file(),
        "Socket" => found.is_socket(),
        "CharDevice" => found.is_char_device(),
        "BlockDevice" => found.is_block_device(),
        _ => false,
    };
    if fits {
        return Ok(());
    }
    Err(io::Error::other(format!("it is not of the type {kind}")))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_volume_is_what_its_type_says_and_stays_inside_what_is_listed() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        for dir in [
            "open/dir",
            "open/fixed",
            "open/private/state",
            "opened",
            "read/write",
        ] {
            fs::create_dir_all(top.join(dir)).unwrap();
        }
        for (link, target) in [
            ("in", "dir"),
            ("out", "../opened"),
            ("sly", "private/state"),
            ("via", "fixed"),
        ] {
            symlink(target, top.join("open").join(link)).unwrap();
        }
        let listed = ["open/", "open/fixed:ro", "read:ro", "read/write:rw"]
            .map(|path| format!("{}/{path}", top.display()).parse().unwrap());

        for (path, kind, expected) in [
            ("open/dir", "Directory", "writable"),
            ("open//in/", "", "writable"),
            ("open/new/deep", "DirectoryOrCreate", "writable"),
            ("open/file", "FileOrCreate", "writable"),
            ("open/file", "Directory", "not of the type Directory"),
            ("open/absent", "File", "No such file"),
            ("open/absent/file", "FileOrCreate", "No such file"),
            ("opened", "", "does not list it"),
            ("open/../opened", "", "does not list it"),
            ("open/out", "", "leads out"),
            ("open/private", "", "state directory"),
            ("open/private/state/new", "", "state directory"),
            ("open/sly", "", "state directory"),
            ("open/fixed", "", "read-only"),
            ("open/via", "", "read-only"),
            ("read/new", "DirectoryOrCreate", "No such file"),
            ("read", "", "read-only"),
            ("read/write", "", "writable"),
        ] {
            let volume = HostPath {
                path: format!("{}/{path}", top.display()),
                r#type: kind.to_owned(),
            };
            let outcome = match attach(&volume, &listed, &[top.join("open/private/state")]) {
                Ok(attached) if attached.read_only => "read-only".to_owned(),
                Ok(_) => "writable".to_owned(),
                Err(error) => error.to_string(),
            };
            assert!(outcome.contains(expected), "{path}: {outcome}");
        }
        assert!(!top.join("open/private/state/new").exists());
    }
}
