//! What the container provider adds to the pod runner's state directory.
//!
//! ```text
//! version                 "container-1"
//! ids.json                the node's id map, which decides who owns every file below
//! pasta.pid, pasta.log, pasta.netns
//! images/                 the image store, which has a version of its own
//! claims.v1/UID/          a PersistentVolumeClaim's storage
//!   claim.json            its key, and the digest that was last applied
//!   data/
//! node/
//!   pull.json             the flags and proxy variables that pulls use
//!   network.json          the flags that node-net uses
//!   namespaces.sock       where node-net hands out the node's namespaces
//!   services.sock         where it takes the cluster's Services
//!   dial.sock             where it hands out sockets of the node's network
//!   cdi.json              the devices on offer, as their CDI files had them when the provider started
//!   devices.v1.json       which pod has which device                              (by supervisors)
//!   devices.lock
//!   node-net.lock, node-net.log
//! pods/UID/
//!   namespaces.sock       where the supervisor hands them out
//!   work/                 the pod's /etc/hosts and /dev/shm, and each run's writable layer
//! ```

use std::{
    fs, io,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
};

use farnode_core::error::if_present;
use farnode_pod_runner::{
    files::{private_dir, replace},
    state::{self, PodDir},
    volumes::User,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::error::ActionContext;

pub const STATE_VERSION: &str = "container-1";

/// The directories that this provider adds to the pod runner's.
pub const OWN_DIRS: [&str; 3] = ["images", "node", CLAIMS_DIR];

/// Its name has its format.
const CLAIMS_DIR: &str = "claims.v1";

pub const CLAIM_DATA: &str = "data";

const NAMESPACES_SOCKET: &str = "namespaces.sock";

/// The paths of one state directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout(pub PathBuf);

impl Layout {
    /// Makes the directories that the node's root works in. `node_root` is that user's id on the
    /// machine, if it is not the caller's.
    pub fn create(&self, node_root: Option<User>) -> io::Result<()> {
        for dir in [self.images(), self.node()] {
            private_dir(&dir)?;
            if let Some(user) = node_root {
                chown(&dir, Some(user.uid), Some(user.gid))?;
            }
        }
        if node_root.is_some() {
            fs::set_permissions(&self.0, fs::Permissions::from_mode(0o711))?;
        }
        Ok(())
    }

    pub fn ids(&self) -> PathBuf {
        self.0.join("ids.json")
    }

    pub fn images(&self) -> PathBuf {
        self.0.join("images")
    }

    pub fn node(&self) -> PathBuf {
        self.0.join("node")
    }

    pub fn pull_settings(&self) -> PathBuf {
        self.node().join("pull.json")
    }

    pub fn network_settings(&self) -> PathBuf {
        self.node().join("network.json")
    }

    pub fn claims(&self) -> PathBuf {
        self.0.join(CLAIMS_DIR)
    }

    /// `uid` is from a claim's key, which is safe in a path.
    pub fn claim_data(&self, uid: &str) -> PathBuf {
        self.claims().join(uid).join(CLAIM_DATA)
    }

    pub fn offered_devices(&self) -> PathBuf {
        self.node().join("cdi.json")
    }

    pub fn device_holders(&self) -> PathBuf {
        self.node().join("devices.v1.json")
    }

    pub fn devices_lock(&self) -> PathBuf {
        self.node().join("devices.lock")
    }

    pub fn services_socket(&self) -> PathBuf {
        self.node().join("services.sock")
    }

    pub fn dial_socket(&self) -> PathBuf {
        self.node().join("dial.sock")
    }

    pub fn node_net_lock(&self) -> PathBuf {
        self.node().join("node-net.lock")
    }

    pub fn node_net_socket(&self) -> PathBuf {
        self.node().join(NAMESPACES_SOCKET)
    }
}

/// An error unless the directory is a state directory, or is free to become one. `--wipe` deletes
/// files by their names, so none may be there before.
pub fn refuse_foreign(dir: &Path) -> io::Result<()> {
    let under_dev = dir.join("containers");
    if !dir.join("version").exists() && state::require(&under_dev, STATE_VERSION).is_ok() {
        let hint = format!("it is not one, but {} is", under_dev.display());
        return Err(io::Error::other(hint));
    }
    // A new file system has `lost+found`. `version.new` is there while the directory is created.
    state::refuse_foreign(dir, |name| name != "lost+found" && name != "version.new")
}

pub fn namespaces_socket(pod: &PodDir) -> PathBuf {
    pod.0.join(NAMESPACES_SOCKET)
}

/// Reads a JSON file. `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let reading = format!("read {}", path.display());
    let Some(bytes) = if_present(fs::read(path)).cannot(&reading)? else {
        return Ok(None);
    };
    serde_json::from_slice(&bytes).cannot(&reading)
}

/// Whether the file has exactly this content.
pub fn holds_json(path: &Path, value: &impl Serialize) -> bool {
    let Ok(stored) = fs::read(path) else {
        return false;
    };
    serde_json::to_vec(value).is_ok_and(|wanted| wanted == stored)
}

/// Replaces a private file unless it has this content, so that a provider can restart on a full
/// disk.
pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    if holds_json(path, value) {
        return Ok(());
    }
    replace(path, &serde_json::to_vec(value)?).cannot(format_args!("write {}", path.display()))
}
