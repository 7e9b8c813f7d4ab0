//! What one run of a container has at which path.
//!
//! A pod can plant links in its emptyDirs, so every path inside a volume is walked by descriptor,
//! following none.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
};

use farnode_proto::provider::{Container, Mount, Pod, Volume};
use rustix::{fs::AtFlags, io::Errno};

pub use crate::open_below::{MissingParts, open_below};
use crate::{
    files::remove_tree,
    ownership::{FileOwner, Ownership, User},
    state::PodDir,
    volumes::{self, is_empty_dir, make_traversable_dir, write_file, write_tree},
};

/// A bind mount: a file or directory of the pod's, and where the container sees it.
pub struct Bind {
    /// Its path on the machine.
    pub source: PathBuf,
    /// The source, opened. A pod can make the path lead elsewhere, but not this.
    pub handle: File,
    /// Its absolute path in the container.
    pub target: PathBuf,
    /// The container may write to it.
    pub writable: bool,
    /// Others decide what is in it, as in an emptyDir, so links in it are not to be trusted.
    pub is_untrusted: bool,
    /// Not even a mount point may be made in it.
    is_sealed: bool,
}

/// A volume that lies outside the pod's directory: a claim's storage, or a path of the machine.
pub struct AttachedVolume {
    /// Its path on the machine.
    pub path: PathBuf,
    /// It, opened.
    pub handle: File,
    /// Nothing may be written to it, or made in it.
    pub read_only: bool,
}

/// A pod's attached volumes, by name.
pub type AttachedVolumes = HashMap<String, AttachedVolume>;

/// A run's own files, made anew for each run.
pub struct Mounts {
    /// The binds, sorted so that each comes before those inside it.
    pub binds: Vec<Bind>,
    /// The machine's path of the file for the container's termination message.
    pub termination_log: PathBuf,
}

/// A path of a container's spec, from the container's root.
pub fn absolute(path: &str) -> PathBuf {
    Path::new("/").join(path).components().collect()
}

impl Mounts {
    /// Empties the run's directory, brings the volumes up to date, and opens what is mounted. If a
    /// volume is at fault, the error names it.
    pub fn prepare(
        dir: &PodDir,
        pod: &Pod,
        spec: &Container,
        ownership: &Ownership,
        attached: &AttachedVolumes,
    ) -> io::Result<Self> {
        volumes::write_all(&dir.volumes(), &pod.volumes, ownership)?;

        let run = dir.run(&spec.name);
        remove_tree(&run)?;
        make_traversable_dir(run.parent().unwrap_or(&run), ownership.user)?;
        make_traversable_dir(&run, ownership.user)?;
        let termination_log = run.join("termination-log");
        write_file(&termination_log, b"", 0o666, ownership.user.into())?;

        let mut binds = Vec::new();
        for (index, mount) in spec.mounts.iter().enumerate() {
            let copy = run.join(index.to_string());
            let bind = match attached.get(&mount.volume) {
                Some(volume) => volume.bind(mount),
                None => open_bind(dir, pod, mount, &copy, ownership),
            };
            let bind = bind.map_err(|error| {
                io::Error::other(format!(
                    "cannot mount the volume {} at {}: {error}",
                    mount.volume, mount.path
                ))
            })?;
            binds.push(bind);
        }
        if !spec.termination_message_path.is_empty() {
            binds.push(Bind {
                source: termination_log.clone(),
                handle: File::open(&termination_log)?,
                target: absolute(&spec.termination_message_path),
                writable: true,
                is_untrusted: false,
                is_sealed: false,
            });
        }
        binds.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(Self {
            binds,
            termination_log,
        })
    }

    /// Adds something that the runtime gives every container, such as /etc/hosts. A volume at the
    /// same path takes its place, but one around it does not hide it.
    pub fn add_default(
        &mut self,
        source: PathBuf,
        target: PathBuf,
        writable: bool,
    ) -> io::Result<()> {
        let search = self.binds.binary_search_by(|bind| bind.target.cmp(&target));
        if let Err(position) = search {
            let bind = Bind {
                handle: File::open(&source)?,
                source,
                target,
                writable,
                is_untrusted: true,
                is_sealed: false,
            };
            self.binds.insert(position, bind);
        }
        Ok(())
    }

    /// Moves the binds below /var/run to /run. Call it for a root in which the one is a link to the
    /// other, as in most images, so that binds inside each other are recognized as such.
    pub fn follow_var_run(&mut self) {
        for bind in &mut self.binds {
            bind.target = through_var_run(&bind.target);
        }
        self.binds.sort_by(|a, b| a.target.cmp(&b.target));
    }

    /// The innermost bind that a path lies below, and the rest of the path.
    pub fn enclosing<'a>(&self, path: &'a Path) -> Option<(&Bind, &'a Path)> {
        let mut others = self.binds.iter().rev().filter(|bind| bind.target != path);
        others.find_map(|bind| Some((bind, path.strip_prefix(&bind.target).ok()?)))
    }

    /// Makes a working directory that lies in an emptyDir.
    pub fn make_working_dir(&self, path: &Path, user: Option<User>) -> io::Result<()> {
        let Some((outer, rest)) = self.enclosing(path) else {
            return Ok(());
        };
        if !outer.is_untrusted || self.binds.iter().any(|bind| bind.target == path) {
            return Ok(());
        }
        // A link of the pod's own is fine here: the init follows it, inside the sandbox.
        let existing = rustix::fs::statat(&outer.handle, rest, AtFlags::SYMLINK_NOFOLLOW);
        if let Err(Errno::NOENT) = existing {
            open_below(&outer.handle, rest, MissingParts::directories(user))?;
        }
        Ok(())
    }

    /// Makes the mount points that lie inside volumes, where a sandbox could not, or not safely.
    pub fn make_mount_points(&mut self, user: Option<User>) -> io::Result<()> {
        for index in 0..self.binds.len() {
            let bind = &self.binds[index];
            let Some((outer, rest)) = self.enclosing(&bind.target) else {
                continue;
            };
            // The links in a volume of files are our own, so they are safe to follow. A mount over
            // one of its keys goes where that key's link leads.
            if !outer.is_untrusted
                && let Ok(real) = outer.source.join(rest).canonicalize()
            {
                let inside = real.strip_prefix(&outer.source).map_err(io::Error::other)?;
                self.binds[index].target = outer.target.join(inside);
                continue;
            }

            let owner = if outer.is_untrusted { user } else { None };
            let missing = MissingParts {
                is_dir: bind.handle.metadata()?.is_dir(),
                ..MissingParts::directories(owner)
            };
            let missing = (!outer.is_sealed).then_some(missing);
            open_below(&outer.handle, rest, missing).map_err(|error| {
                io::Error::other(format!(
                    "cannot mount anything at {}: {error}",
                    bind.target.display()
                ))
            })?;
        }
        Ok(())
    }
}

/// Where a path leads if /var/run is a link to /run.
pub fn through_var_run(path: &Path) -> PathBuf {
    match path.strip_prefix("/var/run") {
        Ok(rest) => Path::new("/run").join(rest).components().collect(),
        Err(_) => path.to_owned(),
    }
}

fn sub_path(mount: &Mount) -> PathBuf {
    let parts = Path::new(&mount.sub_path).components();
    parts.filter(|part| *part != Component::CurDir).collect()
}

impl AttachedVolume {
    /// Opens what a container mounts of it.
    pub fn bind(&self, mount: &Mount) -> io::Result<Bind> {
        let sub_path = sub_path(mount);
        // As under a kubelet, a subPath that is missing is made with the mode of its volume.
        let missing = MissingParts {
            mode: self.handle.metadata()?.permissions().mode() & 0o7777,
            ..MissingParts::directories(None)
        };
        let missing = (!self.read_only).then_some(missing);
        Ok(Bind {
            handle: open_below(&self.handle, &sub_path, missing)?,
            source: self.path.join(sub_path).components().collect(),
            target: absolute(&mount.path),
            writable: !self.read_only && !mount.read_only,
            is_untrusted: true,
            is_sealed: self.read_only,
        })
    }
}

/// Opens the source of one of a container's mounts. `copy` is a free path, for files that have to
/// be copied.
fn open_bind(
    dir: &PodDir,
    pod: &Pod,
    mount: &Mount,
    copy: &Path,
    ownership: &Ownership,
) -> io::Result<Bind> {
    let volume = pod
        .volumes
        .iter()
        .find(|volume| volume.name == mount.volume)
        .ok_or(io::ErrorKind::NotFound)?;
    let sub_path = sub_path(mount);
    let target = absolute(&mount.path);
    let is_empty_dir = is_empty_dir(volume);

    if is_empty_dir || sub_path.as_os_str().is_empty() {
        let whole = dir.volumes().join(&volume.name);
        // Whichever user the container runs as can write there, as it can in the volume itself.
        let missing = MissingParts {
            mode: ownership.empty_dir_mode(),
            ..MissingParts::directories(ownership.user)
        };
        return Ok(Bind {
            handle: open_below(&File::open(&whole)?, &sub_path, missing)?,
            source: whole.join(sub_path).components().collect(),
            target,
            writable: is_empty_dir && !mount.read_only,
            is_untrusted: is_empty_dir,
            is_sealed: false,
        });
    }

    // A subPath of a volume of files keeps what it had when the container started, so it is a copy.
    copy_sub_path(volume, &sub_path, copy, ownership.of_files(volume))?;
    Ok(Bind {
        source: copy.to_owned(),
        handle: File::open(copy)?,
        target,
        writable: false,
        is_untrusted: false,
        is_sealed: false,
    })
}

/// Writes the volume's file at `sub_path` to `copy`, or else a directory of its files below that.
fn copy_sub_path(
    volume: &Volume,
    sub_path: &Path,
    copy: &Path,
    owner: FileOwner,
) -> io::Result<()> {
    let files = &volume.files;
    if let Some(file) = files.iter().find(|file| Path::new(&file.path) == sub_path) {
        return write_file(copy, &file.content, file.mode, owner);
    }
    let below = files.iter().filter_map(|file| {
        let rest = Path::new(&file.path).strip_prefix(sub_path).ok()?;
        Some((rest, file))
    });
    write_tree(copy, below, owner)
}
