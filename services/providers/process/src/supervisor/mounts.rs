//! What one run of a container has at which path.
//!
//! A pod can plant links in its emptyDirs, so every path inside a volume is walked by descriptor, following none.

use std::{
    fs::{self, File},
    io,
    os::fd::OwnedFd,
    path::{Component, Path, PathBuf},
};

use farnode_proto::provider::{Container, Mount, Pod};
use rustix::{
    fs::{AtFlags, Gid, Mode, OFlags, Uid, fchmod, fchown, mkdirat, openat, symlinkat, unlinkat},
    io::Errno,
};

use super::{
    Settings,
    volumes::{is_scratch, make_dir, make_owned, make_passage, write_file, write_tree},
};
use crate::{
    isolation::User,
    state::{PodDir, remove_tree},
};
use farnode_server::text::one_line;

/// Something of the pod's that the container sees.
pub struct Bind {
    /// On the machine.
    pub source: PathBuf,
    pub handle: File,
    /// In the container, and absolute.
    pub target: PathBuf,
    pub writable: bool,
    /// It is of an emptyDir, so pods decide what is in it.
    scratch: bool,
}

/// A run's own files, made anew for each run.
pub struct Mounts {
    /// Outer ones before those inside them.
    pub binds: Vec<Bind>,
    pub home: PathBuf,
    /// Without a sandbox, the links to the binds are below this.
    pub root: PathBuf,
    pub termination_log: PathBuf,
    /// For /etc/hosts in a sandbox.
    pub hosts: PathBuf,
}

pub fn absolute(path: &str) -> PathBuf {
    Path::new("/").join(path).components().collect()
}

/// As in most images, /var/run is a link to /run in a sandbox.
pub fn through_links(path: &Path) -> PathBuf {
    path.strip_prefix("/var/run").map_or_else(
        |_| path.to_owned(),
        |rest| Path::new("/run").join(rest).components().collect(),
    )
}

/// The machine's hosts file, with the pod's own name and aliases.
fn hosts(pod: &Pod, ips: &[String]) -> String {
    let own = format!(
        "{} {}",
        ips.first().map_or("127.0.0.1", String::as_str),
        pod.hostname
    );
    let added = [&own]
        .into_iter()
        .chain(&pod.host_aliases)
        .map(|line| format!("\n{}", one_line(line)));
    format!(
        "{}{}\n",
        fs::read_to_string("/etc/hosts")
            .unwrap_or_default()
            .trim_end(),
        added.collect::<String>()
    )
}

impl Mounts {
    pub fn prepare(
        dir: &PodDir,
        pod: &Pod,
        spec: &Container,
        settings: &Settings,
    ) -> io::Result<Self> {
        let user = settings.isolation.user;
        let (home, run) = (
            dir.0.join("work").join(&spec.name),
            dir.0.join("runs").join(&spec.name),
        );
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
                io::Error::other(format!(
                    "cannot mount the volume {} at {}: {error}",
                    mount.volume, mount.path
                ))
            };
            binds.push(bind(dir, pod, mount, &run.join(index.to_string()), user).map_err(explain)?);
        }
        if !spec.termination_message_path.is_empty() {
            let (handle, target) = (
                File::open(&termination_log)?,
                absolute(&spec.termination_message_path),
            );
            binds.push(Bind {
                source: termination_log.clone(),
                handle,
                target,
                writable: true,
                scratch: false,
            });
        }
        let hosts_file = run.join("hosts");
        if settings.isolation.bubblewrap.is_some() {
            write_file(
                &hosts_file,
                hosts(pod, &settings.ips).as_bytes(),
                0o644,
                None,
            )?;
            binds
                .iter_mut()
                .for_each(|bind| bind.target = through_links(&bind.target));
        }
        binds.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(Self {
            binds,
            home,
            root,
            termination_log,
            hosts: hosts_file,
        })
    }

    /// Makes a working directory that lies in an emptyDir.
    pub fn make_working_dir(&self, path: &Path, user: Option<User>) -> io::Result<()> {
        let Some((outer, rest)) = self.enclosing(path).filter(|(outer, _)| {
            outer.scratch && self.binds.iter().all(|bind| bind.target != path)
        }) else {
            return Ok(());
        };
        // A link of the pod's own is fine here: the init follows it, inside the sandbox.
        match rustix::fs::statat(&outer.handle, rest, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => open_below(&outer.handle, rest, true, user).map(drop),
            _ => Ok(()),
        }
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
    pub fn make_mount_points(&mut self, user: Option<User>) -> io::Result<()> {
        for index in 0..self.binds.len() {
            let bind = &self.binds[index];
            let Some((outer, rest)) = self.enclosing(&bind.target) else {
                continue;
            };
            // The links in a volume of files are our own, and a mount over one of its keys goes where that leads.
            if let Some(real) = outer
                .source
                .join(rest)
                .canonicalize()
                .ok()
                .filter(|_| !outer.scratch)
            {
                self.binds[index].target = outer
                    .target
                    .join(real.strip_prefix(&outer.source).map_err(io::Error::other)?);
                continue;
            }
            let made = open_below(
                &outer.handle,
                rest,
                bind.handle.metadata()?.is_dir(),
                user.filter(|_| outer.scratch),
            );
            made.map_err(|error| {
                io::Error::other(format!(
                    "cannot mount anything at {}: {error}",
                    bind.target.display()
                ))
            })?;
        }
        Ok(())
    }

    /// For no sandbox: links to each bind from its path below the root.
    pub fn make_links(&self, user: Option<User>) -> io::Result<()> {
        let root = File::open(&self.root)?;
        let link = |source: &Path, target: &Path| {
            let in_scratch = self
                .binds
                .iter()
                .rev()
                .filter(|outer| outer.scratch && outer.target != target);
            let in_scratch = in_scratch
                .filter_map(|outer| {
                    Some((
                        &outer.handle,
                        target.strip_prefix(&outer.target).ok()?,
                        user,
                    ))
                })
                .next();
            let (base, rest, owner) =
                in_scratch.unwrap_or((&root, target.strip_prefix("/").unwrap_or(target), None));
            let (parent, name) = (
                open_below(base, rest.parent().unwrap_or(rest), true, owner)?,
                rest.file_name().unwrap_or_default(),
            );
            // An earlier run's link and an empty directory make way, but never the pod's data.
            let is_link = rustix::fs::readlinkat(&parent, name, Vec::new()).is_ok();
            let _ = unlinkat(
                &parent,
                name,
                if is_link {
                    AtFlags::empty()
                } else {
                    AtFlags::REMOVEDIR
                },
            );
            symlinkat(source, &parent, name).map_err(|error| {
                io::Error::other(format!("cannot link {}: {error}", target.display()))
            })
        };
        let holds_a_mount =
            |path: &Path| self.binds.iter().any(|bind| bind.target.starts_with(path));
        for bind in &self.binds {
            if bind.scratch
                || self.binds.iter().all(|inner| {
                    inner.target == bind.target || !inner.target.starts_with(&bind.target)
                })
            {
                link(&bind.source, &bind.target)?;
                continue;
            }
            // Entry by entry, since a link put into the volume itself would show in every container that has it.
            for name in fs::read_dir(&bind.source)?
                .map(|entry| entry.map(|entry| entry.file_name()))
                .collect::<io::Result<Vec<_>>>()?
            {
                if !holds_a_mount(&bind.target.join(&name)) {
                    link(&bind.source.join(&name), &bind.target.join(&name))?;
                }
            }
        }
        Ok(())
    }
}

/// `copy` is a free path for this mount's own use.
fn bind(
    dir: &PodDir,
    pod: &Pod,
    mount: &Mount,
    copy: &Path,
    user: Option<User>,
) -> io::Result<Bind> {
    let volume = pod
        .volumes
        .iter()
        .find(|volume| volume.name == mount.volume)
        .ok_or(io::ErrorKind::NotFound)?;
    let sub_path: PathBuf = Path::new(&mount.sub_path)
        .components()
        .filter(|part| *part != Component::CurDir)
        .collect();
    let (whole, target) = (dir.volumes().join(&volume.name), absolute(&mount.path));
    if is_scratch(volume) || sub_path.as_os_str().is_empty() {
        let handle = open_below(&File::open(&whole)?, &sub_path, true, user)?;
        let source = whole.join(sub_path).components().collect();
        return Ok(Bind {
            source,
            handle,
            target,
            writable: is_scratch(volume) && !mount.read_only,
            scratch: is_scratch(volume),
        });
    }
    // A copy, since a subPath keeps what it had when the container started.
    match volume
        .files
        .iter()
        .find(|file| Path::new(&file.path) == sub_path)
    {
        Some(file) => write_file(copy, &file.content, file.mode, user)?,
        None => write_tree(
            copy,
            volume.files.iter().filter_map(|file| {
                Some((Path::new(&file.path).strip_prefix(&sub_path).ok()?, file))
            }),
            user,
        )?,
    }
    Ok(Bind {
        source: copy.to_owned(),
        handle: File::open(copy)?,
        target,
        writable: false,
        scratch: false,
    })
}

/// Opens a path below a directory, following no link. What is missing is made: as directories, but for the last
/// part if `directory` is false.
fn open_below(base: &File, path: &Path, directory: bool, owner: Option<User>) -> io::Result<File> {
    let (mut current, parts) = (OwnedFd::from(base.try_clone()?), path.iter().count());
    for (index, name) in path.iter().enumerate() {
        let (flags, as_directory) = (
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
            directory || index + 1 < parts,
        );
        current = match openat(&current, name, flags, Mode::empty()) {
            Err(Errno::LOOP) => return Err(io::Error::other("a symbolic link is in the way")),
            Err(Errno::NOENT) => {
                if as_directory {
                    mkdirat(&current, name, Mode::RWXU)?;
                }
                let made = openat(
                    &current,
                    name,
                    flags
                        | if as_directory {
                            OFlags::DIRECTORY
                        } else {
                            OFlags::CREATE | OFlags::EXCL
                        },
                    Mode::RWXU,
                )?;
                fchmod(&made, Mode::from_raw_mode(0o755))?;
                fchown(
                    &made,
                    owner.map(|user| Uid::from_raw(user.uid)),
                    owner.map(|user| Gid::from_raw(user.gid)),
                )?;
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
            assert!(
                open_below(&base, Path::new(path), true, None)
                    .unwrap_err()
                    .to_string()
                    .contains("symbolic link")
            );
        }
        assert_eq!(std::fs::read_dir(outside.path()).unwrap().count(), 0);
        assert!(
            open_below(&base, Path::new("a/b"), false, None)
                .unwrap()
                .metadata()
                .unwrap()
                .is_file()
        );
    }
}
