//! One run's directory, with its root file system.
//!
//! ```text
//! upper/, work/     the writable layer, on disk
//! bundle/           a tmpfs, so that secrets in runc's files reach no disk
//!   rootfs/         the overlay
//!   mounts/N        what the container mounts
//! ```

use std::{
    ffi::CString,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use farnode_pod_runner::files::{descriptor_path, private_dir, remove_tree};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, XattrFlags, openat2, setxattr},
    io::Errno,
    mount::{MountFlags, UnmountFlags, mount, mount_bind_recursive, unmount},
};

use super::tmpfs::mount_tmpfs;
use crate::{error::ActionContext, layout::Layout, node::switch::unshare_mounts};

/// The most that is read of an image's /etc/passwd or /etc/group.
const MAX_USER_FILE_BYTES: u64 = 1 << 20;

/// An OCI bundle, and the run's writable layer. Dropping it unmounts and deletes both.
pub struct Bundle {
    dir: PathBuf,
    is_released: AtomicBool,
}

impl Bundle {
    /// Makes `dir`, with a root of these layers, the topmost first.
    pub fn create(dir: PathBuf, layers: &[PathBuf]) -> io::Result<Self> {
        private_dir(&dir)?;
        let bundle = Self {
            dir,
            is_released: AtomicBool::new(false),
        };
        mount_tmpfs(&bundle.path(), "mode=700")?;

        let upper = bundle.dir.join("upper");
        let work = bundle.dir.join("work");
        let empty = bundle.dir.join("empty");
        let root = bundle.root();
        let mounts = bundle.path().join("mounts");
        for dir in [&upper, &work, &empty, &root, &mounts] {
            fs::create_dir(dir)?;
        }

        // An overlay needs a lower directory, even for an image that has no layer.
        let lower = if layers.is_empty() { &[empty] } else { layers };
        mount_overlay(&root, lower, &upper, &work)?;
        Ok(bundle)
    }

    /// The directory that runc works in.
    pub fn path(&self) -> PathBuf {
        self.dir.join("bundle")
    }

    pub fn root(&self) -> PathBuf {
        self.path().join("rootfs")
    }

    /// Mounts an open file or directory in the bundle, and returns that path for runc to mount. A
    /// pod could replace the original path with a link before runc gets to it, but not this one.
    pub fn pin(&self, index: usize, handle: &File) -> io::Result<PathBuf> {
        let path = self.path().join("mounts").join(index.to_string());
        if handle.metadata()?.is_dir() {
            fs::create_dir(&path)?;
        } else {
            File::create(&path)?;
        }
        // A user namespace may not leave out the mounts below a path of the machine.
        mount_bind_recursive(descriptor_path(handle), &path)?;
        Ok(path)
    }

    /// What is mounted for a `VOLUME`: the image's directory, or an empty one if it has none. It is
    /// writable even under a read-only root.
    pub fn image_volume(&self, index: usize, path: &Path) -> io::Result<PathBuf> {
        let handle = match open_in_root(&self.root(), path, OFlags::DIRECTORY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let empty = self.dir.join(format!("volume-{index}"));
                fs::create_dir(&empty)?;
                File::open(empty)?
            }
            opened => opened?,
        };
        self.pin(index, &handle)
    }

    /// Unmounts it, and deletes it in the background: that can take long, and the run's exit code
    /// is not to wait for it. What is left goes with the pod.
    pub fn release(&self) {
        if self.is_released.swap(true, Ordering::Relaxed) {
            return;
        }

        // Never delete through the mounts, which lead into the pod's volumes.
        let unmounted = unmount(self.path(), UnmountFlags::DETACH);
        let has_no_mounts = matches!(unmounted, Ok(()) | Err(Errno::INVAL | Errno::NOENT));
        if has_no_mounts {
            let dir = self.dir.clone();
            tokio::task::spawn_blocking(move || remove_tree(&dir));
        }
    }
}

impl Drop for Bundle {
    fn drop(&mut self) {
        self.release();
    }
}

/// Mounts an overlay of the `lower` directories, the topmost first.
fn mount_overlay(target: &Path, lower: &[PathBuf], upper: &Path, work: &Path) -> io::Result<()> {
    // The options name each directory by a descriptor, since they must fit in one page, and cannot
    // hold every character that a path can.
    let lower = lower
        .iter()
        .map(File::open)
        .collect::<io::Result<Vec<_>>>()?;
    let upper = File::open(upper)?;
    let work = File::open(work)?;
    let name = |dir: &File| descriptor_path(dir).display().to_string();
    let lower_names: Vec<_> = lower.iter().map(name).collect();
    let options = CString::new(format!(
        "lowerdir={},upperdir={},workdir={},userxattr,volatile",
        lower_names.join(":"),
        name(&upper),
        name(&work)
    ))?;
    mount("overlay", target, "overlay", MountFlags::empty(), &*options).cannot("mount an overlay")
}

/// Opens a path for reading as a container with this root would see it.
fn open_in_root(root: &Path, path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::RDONLY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    Ok(openat2(File::open(root)?, path, flags, Mode::empty(), resolve)?.into())
}

/// The text of a small file in a container's root, whose links stay inside that. Empty if there is
/// no such regular file.
pub fn read_in_root(root: &Path, path: &str) -> String {
    let read = || {
        let file = open_in_root(root, path.as_ref(), OFlags::NONBLOCK)?;
        let mut bytes = Vec::new();
        if file.metadata()?.is_file() {
            file.take(MAX_USER_FILE_BYTES).read_to_end(&mut bytes)?;
        }
        io::Result::Ok(bytes)
    };
    String::from_utf8_lossy(&read().unwrap_or_default()).into_owned()
}

/// Fails, saying what to try, unless containers' root file systems can be made in this state
/// directory.
pub fn try_mounts(layout: &Layout) -> io::Result<()> {
    unshare_mounts().cannot("make a mount namespace in the node's user namespace")?;
    let dir = layout.node().join("trial");
    remove_tree(&dir)?;

    let trial = || {
        let bundle = Bundle::create(dir, &[])?;
        // An overlay mounts even without extended attributes, and only some images then fail.
        match setxattr(&bundle.dir, "user.farnode", b"", XattrFlags::empty()) {
            Err(Errno::NOTSUP) => Err(io::Error::other(
                "the state directory has no extended attributes",
            )),
            _ => Ok(()),
        }
    };
    match trial() {
        Ok(()) => Ok(()),
        // The provider must start even on a full disk, to remove the pods that have filled it.
        Err(error) if error.kind() == io::ErrorKind::StorageFull => Ok(()),
        Err(error) => Err(io::Error::other(format!(
            "{error}. Containers need Linux 5.12 or newer, and a state directory on a local file \
             system such as ext4, xfs or btrfs, not on NFS or another overlay. Or use plain \
             `farnode dev`, whose pods are processes"
        ))),
    }
}
