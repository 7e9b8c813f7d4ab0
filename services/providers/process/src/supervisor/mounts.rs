//! What one run of a container has at which path.
//!
//! A pod can plant links in its emptyDirs, so every path inside a volume is walked by descriptor, following none.

use std::{
    fs::File,
    io,
    os::fd::OwnedFd,
    path::{Component, Path, PathBuf},
};

use farnode_proto::provider::{Container, Mount, Pod};
use rustix::{
    fs::{AtFlags, Gid, Mode, OFlags, Uid, fchmod, fchown, mkdirat, openat, symlinkat, unlinkat},
    io::Errno,
};

use super::volumes::{is_scratch, make_dir, make_owned, make_passage, write_file, write_tree};
use crate::{
    isolation::User,
    state::{PodDir, remove_tree},
};

/// Something of the pod's that the container sees.
pub struct Bind {
    /// On the machine.
    pub source: PathBuf,
    pub handle: File,
    /// In the container, and absolute.
    pub target: PathBuf,
    pub writable: bool,
}

/// A run's own files, made anew for each run.
pub struct Mounts {
    /// Outer ones before those inside them.
    pub binds: Vec<Bind>,
    pub home: PathBuf,
    /// Without a sandbox, the links to the binds are below this.
    pub root: PathBuf,
    pub termination_log: PathBuf,
}

pub fn absolute(path: &str) -> PathBuf {
    Path::new("/").join(path).components().collect()
}

impl Mounts {
    pub fn prepare(dir: &PodDir, pod: &Pod, spec: &Container, user: Option<User>) -> io::Result<Self> {
        let (home, run) = (dir.0.join("work").join(&spec.name), dir.0.join("runs").join(&spec.name));
        remove_tree(&run)?;
        [&dir.0.join("work"), &dir.0.join("runs"), &run]
            .into_iter()
            .try_for_each(|passage| make_passage(passage, user))?;
        make_owned(&home, 0o700, user)?;
        let (root, termination_log) = (run.join("root"), run.join("termination-log"));
        make_dir(&root, 0o755, None, None)?;
        write_file(&termination_log, b"", 0o666, user)?;

        let mut binds = Vec::new();
        for (index, mount) in spec.mounts.iter().enumerate() {
            let explain = |error| {
                io::Error::other(format!("cannot mount the volume {} at {}: {error}", mount.volume, mount.path))
            };
            binds.push(bind(dir, pod, mount, &run.join(index.to_string()), user).map_err(explain)?);
        }
        if !spec.termination_message_path.is_empty() {
            let (handle, target) = (File::open(&termination_log)?, absolute(&spec.termination_message_path));
            binds.push(Bind { source: termination_log.clone(), handle, target, writable: true });
        }
        binds.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(Self { binds, home, root, termination_log })
    }

    /// The innermost bind that a path lies below, and the rest of the path.
    pub fn enclosing<'a>(&self, path: &'a Path) -> Option<(&Bind, &'a Path)> {
        self.binds
            .iter()
            .rev()
            .filter(|bind| bind.target != path)
            .find_map(|bind| Some((bind, path.strip_prefix(&bind.target).ok()?)))
    }

    /// For a sandbox: makes the mount points that lie inside volumes, where it could not, or not safely.
    pub fn make_mount_points(&self, user: Option<User>) -> io::Result<()> {
        for bind in &self.binds {
            if let Some((outer, rest)) = self.enclosing(&bind.target) {
                let owner = user.filter(|_| outer.writable);
                let made = open_below(&outer.handle, rest, bind.handle.metadata()?.is_dir(), owner);
                made.map_err(|error| {
                    io::Error::other(format!("cannot mount anything at {}: {error}", bind.target.display()))
                })?;
            }
        }
        Ok(())
    }

    /// For no sandbox: links to each bind from its path below the root.
    pub fn make_links(&self, user: Option<User>) -> io::Result<()> {
        let root = File::open(&self.root)?;
        for bind in &self.binds {
            let from_root = (&root, bind.target.strip_prefix("/").unwrap_or(&bind.target), None);
            let (base, rest, owner) = self
                .enclosing(&bind.target)
                .map_or(from_root, |(outer, rest)| (&outer.handle, rest, user.filter(|_| outer.writable)));
            let (parent, name) =
                (open_below(base, rest.parent().unwrap_or(rest), true, owner)?, rest.file_name().unwrap_or_default());
            // Only an earlier run's link makes way, never the pod's data.
            if rustix::fs::readlinkat(&parent, name, Vec::new()).is_ok() {
                unlinkat(&parent, name, AtFlags::empty())?;
            }
            symlinkat(&bind.source, &parent, name)
                .map_err(|error| io::Error::other(format!("cannot link {}: {error}", bind.target.display())))?;
        }
        Ok(())
    }
}

/// `copy` is a free path for this mount's own use.
fn bind(dir: &PodDir, pod: &Pod, mount: &Mount, copy: &Path, user: Option<User>) -> io::Result<Bind> {
    let volume = pod.volumes.iter().find(|volume| volume.name == mount.volume).ok_or(io::ErrorKind::NotFound)?;
    let sub_path: PathBuf = Path::new(&mount.sub_path).components().filter(|part| *part != Component::CurDir).collect();
    let (whole, target) = (dir.volumes().join(&volume.name), absolute(&mount.path));
    if is_scratch(volume) || sub_path.as_os_str().is_empty() {
        let handle = open_below(&File::open(&whole)?, &sub_path, true, user)?;
        let source = whole.join(sub_path).components().collect();
        return Ok(Bind { source, handle, target, writable: is_scratch(volume) && !mount.read_only });
    }
    // A copy, since a subPath keeps what it had when the container started.
    match volume.files.iter().find(|file| Path::new(&file.path) == sub_path) {
        Some(file) => write_file(copy, &file.content, file.mode, user)?,
        None => write_tree(
            copy,
            volume.files.iter().filter_map(|file| Some((Path::new(&file.path).strip_prefix(&sub_path).ok()?, file))),
            user,
        )?,
    }
    Ok(Bind { source: copy.to_owned(), handle: File::open(copy)?, target, writable: false })
}

/// Opens a path below a directory, following no link. What is missing is made: as directories, but for the last
/// part if `directory` is false.
fn open_below(base: &File, path: &Path, directory: bool, owner: Option<User>) -> io::Result<File> {
    let (mut current, parts) = (OwnedFd::from(base.try_clone()?), path.iter().count());
    for (index, name) in path.iter().enumerate() {
        let (flags, as_directory) =
            (OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, directory || index + 1 < parts);
        current = match openat(&current, name, flags, Mode::empty()) {
            Err(Errno::LOOP) => return Err(io::Error::other("a symbolic link is in the way")),
            Err(Errno::NOENT) => {
                if as_directory {
                    mkdirat(&current, name, Mode::RWXU)?;
                }
                let made = openat(
                    &current,
                    name,
                    flags | if as_directory { OFlags::DIRECTORY } else { OFlags::CREATE | OFlags::EXCL },
                    Mode::RWXU,
                )?;
                fchmod(&made, Mode::from_raw_mode(0o755))?;
                fchown(&made, owner.map(|user| Uid::from_raw(user.uid)), owner.map(|user| Gid::from_raw(user.gid)))?;
                made
            }
            opened => opened?,
        };
    }
    Ok(current.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_a_pod_planted_is_never_followed() {
        let (volume, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(outside.path(), volume.path().join("link")).unwrap();
        let base = File::open(volume.path()).unwrap();
        for path in ["link", "link/below"] {
            assert!(open_below(&base, Path::new(path), true, None).unwrap_err().to_string().contains("symbolic link"));
        }
        assert_eq!(std::fs::read_dir(outside.path()).unwrap().count(), 0);
        assert!(open_below(&base, Path::new("a/b"), false, None).unwrap().metadata().unwrap().is_file());
    }
}
