//! Mounts a file system in memory.

use std::{ffi::CString, io, path::Path};

use farnode_pod_runner::files::private_dir;
use rustix::mount::{MountFlags, mount};

use crate::error::ActionContext;

/// Makes a directory, and mounts a tmpfs on it.
pub fn mount_tmpfs(dir: &Path, options: &str) -> io::Result<()> {
    private_dir(dir)?;
    let options = CString::new(options)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("tmpfs", dir, "tmpfs", flags, &*options).cannot("mount a tmpfs")
}
