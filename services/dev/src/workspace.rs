//! The directory that `farnode dev` works in.

use std::{
    fs::{File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use farnode_server::Address;
use rustix::process::geteuid;

use crate::{
    error::{DevError, Explain},
    janitor::{Janitor, JanitorChore},
    local_provider::LocalProvider,
    private_files::private_dir,
};

/// A directory that no other `farnode dev` can open while this lives.
pub struct Workspace {
    pub root: PathBuf,
    pub logs: PathBuf,
    sockets: PathBuf,
    _lock: File,
}

impl Workspace {
    /// Opens and locks `dir`, or else a temporary directory, which the janitor deletes.
    pub fn open(
        dir: Option<&Path>,
        provider: LocalProvider,
        janitor: &Janitor,
    ) -> Result<Self, DevError> {
        let root = match dir {
            Some(dir) => private_dir(dir)?
                .canonicalize()
                .explain(format_args!("cannot use {}", dir.display()))?,
            // Unsandboxed pods that run as another user must be able to pass through the directory.
            // Everything in it has a private mode of its own.
            None => temporary_dir(&provider.temporary_parent(), 0o711, janitor)?,
        };
        let lock = lock(&root, provider)?;
        Ok(Self {
            sockets: sockets_dir(&root, janitor)?,
            logs: private_dir(&root.join("logs"))?,
            root,
            _lock: lock,
        })
    }

    /// The address of the process of that name.
    pub fn socket(&self, service: &str) -> Address {
        Address::Unix(self.socket_path(service))
    }

    pub fn socket_path(&self, service: &str) -> PathBuf {
        self.sockets.join(format!("{service}.sock"))
    }
}

/// Takes the workspace's lock. The lock's file stays afterwards, and marks the directory as dev's.
fn lock(root: &Path, provider: LocalProvider) -> Result<File, DevError> {
    let path = root.join("farnode-dev.lock");
    match path.metadata() {
        Ok(earlier) => refuse_other_user(root, earlier.uid(), provider)?,
        Err(_) => refuse_foreign(root, provider)?,
    }

    let lock = File::create(&path).explain(format_args!("cannot write to {}", root.display()))?;
    lock.try_lock()
        .map_err(|_| DevError(format!("another farnode dev is using {}", root.display())))?;
    Ok(lock)
}

/// Fails if a directory that dev has never used holds something that dev would take for its own.
fn refuse_foreign(root: &Path, provider: LocalProvider) -> Result<(), DevError> {
    let mut ours = vec!["kubeconfig", "bin", "etcd", "pki", "remote", "run"];
    if !provider.has_only_images(root) {
        ours.push(provider.state_dir());
    }
    let mut paths = ours.into_iter().map(|name| root.join(name));
    match paths.find(|path| path.exists()) {
        Some(foreign) => Err(DevError(format!(
            "{} is not from farnode dev; give --dir an empty directory",
            foreign.display()
        ))),
        None => Ok(()),
    }
}

/// Fails if containers would run in another user's workspace. The container provider would refuse
/// that too, but by then root has left files there that the owner cannot replace.
fn refuse_other_user(root: &Path, owner: u32, provider: LocalProvider) -> Result<(), DevError> {
    if provider == LocalProvider::Container && owner != geteuid().as_raw() {
        return Err(DevError(format!(
            "{} belongs to the user {owner}; run this as that user",
            root.display()
        )));
    }
    Ok(())
}

/// The directory for the sockets: `run`, unless the workspace's path is unfit for addresses.
fn sockets_dir(root: &Path, janitor: &Janitor) -> Result<PathBuf, DevError> {
    let longest_fits = Address::unix(root.join("run/remote-node-controller.sock")).is_ok();
    // The services' flags take lists of addresses, which commas separate.
    let has_comma = root.to_string_lossy().contains(',');
    if longest_fits && !has_comma {
        return private_dir(&root.join("run"));
    }
    temporary_dir(Path::new("/tmp"), 0o700, janitor)
}

fn temporary_dir(parent: &Path, mode: u32, janitor: &Janitor) -> Result<PathBuf, DevError> {
    let dir = tempfile::Builder::new()
        .prefix("farnode-")
        .permissions(Permissions::from_mode(mode))
        .tempdir_in(parent)
        .explain("cannot make a temporary directory")?
        .keep();
    janitor.add(JanitorChore::Delete(dir.clone()));
    Ok(dir)
}
