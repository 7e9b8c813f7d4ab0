//! How a helper process becomes root of a node's user namespace.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
};

use farnode_pod_runner::files::descriptor_path;
use rustix::{
    fs::{Mode, OFlags, open},
    mount::{MountFlags, mount, mount_bind_recursive},
    process::{Gid, Uid},
    thread::{self, LinkNameSpaceType},
};
use serde::{Deserialize, Serialize};

use super::{namespaces::Namespaces, switch::unshare_mounts};
use crate::{error::ActionContext, layout::Layout};

/// What a process needs to become a node's root. On a command line it is JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeAccess {
    pub layout: Layout,
    pub highest_id: u32,
    /// The user namespace, as a descriptor in /proc of the process that made this value.
    user: PathBuf,
    /// The network namespace, likewise.
    network: PathBuf,
    /// What the node's root must be able to reach.
    needed_paths: Vec<PathBuf>,
}

impl std::str::FromStr for NodeAccess {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text)
    }
}

impl NodeAccess {
    /// The result is valid while this process keeps `namespaces` open.
    pub(super) fn new(
        namespaces: &Namespaces,
        layout: Layout,
        highest_id: u32,
        needed_paths: Vec<PathBuf>,
    ) -> Self {
        let pid = std::process::id();
        let path = |file: &File| format!("/proc/{pid}/fd/{}", file.as_raw_fd()).into();
        Self {
            layout,
            highest_id,
            user: path(&namespaces.user),
            network: path(&namespaces.network),
            needed_paths,
        }
    }

    /// Makes this process root of the node's user namespace, for good. It stays in the machine's
    /// network. It must have only one thread.
    pub fn enter(&self) -> io::Result<Namespaces> {
        let open = |path| File::open(path).cannot("open the node's namespaces");
        let namespaces = Namespaces {
            user: open(&self.user)?,
            network: open(&self.network)?,
        };

        rustix::process::umask(Mode::from_raw_mode(0o022));
        if rustix::process::geteuid().is_root() {
            expose_paths(&self.needed_paths)
                .cannot("make a way to the state directory and runc")?;
            thread::set_thread_groups(&[])?;
        }

        thread::move_into_link_name_space(namespaces.user.as_fd(), Some(LinkNameSpaceType::User))
            .cannot("enter the node's user namespace")?;
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        Ok(namespaces)
    }
}

/// Lets another user reach these paths although they lie in closed directories, such as /root. In a
/// mount namespace of this process's own, each such directory is covered by one that holds only
/// them.
fn expose_paths(paths: &[PathBuf]) -> io::Result<()> {
    // A path that has gone fails the pods that need it, and no others.
    let blocked: Vec<_> = paths
        .iter()
        .filter(|path| path.exists())
        .filter_map(|path| Some((path, outermost_closed(path)?)))
        .collect();
    if blocked.is_empty() {
        return Ok(());
    }

    unshare_mounts()?;
    // Open the paths while they can still be seen.
    let handles = blocked
        .iter()
        .map(|(path, _)| {
            Ok(File::from(open(
                *path,
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?))
        })
        .collect::<io::Result<Vec<_>>>()?;
    let covered: BTreeSet<_> = blocked.iter().map(|(_, closed)| closed).collect();
    for dir in covered {
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        mount("tmpfs", *dir, "tmpfs", flags, c"mode=755")?;
    }

    for ((path, _), handle) in blocked.iter().zip(handles) {
        if handle.metadata()?.is_dir() {
            fs::create_dir_all(path)?;
        } else if !path.exists() {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            File::create(path)?;
        }
        mount_bind_recursive(descriptor_path(&handle), *path)?;
    }
    Ok(())
}

/// The outermost directory above `path` that other users may not pass through.
fn outermost_closed(path: &Path) -> Option<&Path> {
    let is_closed = |dir: &&Path| {
        dir.metadata()
            .is_ok_and(|dir| dir.permissions().mode() & 0o001 == 0)
    };
    path.ancestors().skip(1).filter(is_closed).last()
}
