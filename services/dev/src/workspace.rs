//! The directory that `farnode dev` works in.

use std::{
    fs::{self, DirBuilder, File},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use farnode_server::Address;

use crate::{
    Error, Explain,
    janitor::{Chore, Janitor},
};

pub struct Workspace {
    pub root: PathBuf,
    pub logs: PathBuf,
    sockets: PathBuf,
    _lock: File,
}

impl Workspace {
    /// Opens `dir`, or else a temporary directory, which the janitor deletes.
    pub fn open(dir: Option<&Path>, janitor: &Janitor) -> Result<Self, Error> {
        let root = match dir {
            Some(dir) => private_dir(dir)?
                .canonicalize()
                .explain(format_args!("cannot use {}", dir.display()))?,
            // Unsandboxed pods of another user pass through it. All that is in it is private by itself.
            None => temporary(&std::env::temp_dir(), 0o711, janitor)?,
        };
        let marker = root.join("farnode-dev.lock");
        let ours = ["kubeconfig", "bin", "etcd", "pki", "remote", "run", "state"]
            .map(|name| root.join(name));
        if let Some(foreign) = ours.iter().find(|path| path.exists() && !marker.exists()) {
            return Err(Error(format!(
                "{} is not from farnode dev; give --dir an empty directory",
                foreign.display()
            )));
        }
        let lock =
            File::create(&marker).explain(format_args!("cannot write to {}", root.display()))?;
        lock.try_lock()
            .map_err(|_| Error(format!("another farnode dev is using {}", root.display())))?;
        let sockets = match Address::unix(root.join("run/remote-node-controller.sock")) {
            Ok(_) => private_dir(&root.join("run"))?,
            Err(_) => temporary(Path::new("/tmp"), 0o700, janitor)?,
        };
        Ok(Self {
            logs: private_dir(&root.join("logs"))?,
            root,
            sockets,
            _lock: lock,
        })
    }

    pub fn socket(&self, service: &str) -> Address {
        Address::Unix(self.sockets.join(format!("{service}.sock")))
    }
}

fn temporary(parent: &Path, mode: u32, janitor: &Janitor) -> Result<PathBuf, Error> {
    let mut builder = tempfile::Builder::new();
    builder
        .prefix("farnode-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(mode));
    let dir = builder
        .tempdir_in(parent)
        .explain("cannot make a temporary directory")?
        .keep();
    janitor.add(Chore::Delete(dir.clone()));
    Ok(dir)
}

pub fn private_dir(path: &Path) -> Result<PathBuf, Error> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .explain(format_args!("cannot create {}", path.display()))?;
    Ok(path.to_owned())
}

/// Writes a file that only its owner can read, so that it appears whole.
pub fn write_private(path: &Path, text: &str) -> Result<(), Error> {
    let draft = path.with_added_extension("new");
    let opened = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft);
    let written = opened
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .and_then(|()| fs::rename(&draft, path));
    written.explain(format_args!("cannot write {}", path.display()))
}
