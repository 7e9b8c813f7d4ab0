//! The storage of PersistentVolumeClaims: a directory for each, which goes only when sync says so.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::chown,
    path::{Path, PathBuf},
    sync::Arc,
};

use farnode_core::error::if_present;
use farnode_pod_runner::{
    files::{private_dir, remove_tree},
    state::pods_in,
    volumes::make_dir,
};
use farnode_proto::{
    object::Key,
    provider::{ApplyObjectRequest, ObjectStatus},
};
use farnode_provider_kit::{Ledger, Status};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    layout::{read_json, write_json},
    node::Node,
};

const RECORD: &str = "claim.json";

/// It is stored, so fields may only be added.
#[derive(Serialize, Deserialize)]
struct ClaimRecord {
    key: String,
    digest: String,
}

pub struct ClaimStore {
    node: Arc<Node>,
    ledger: Ledger,
}

impl ClaimStore {
    /// Lists the claims that are there in the ledger. A record that cannot be read is an error:
    /// leaving its claim out would tell the cluster that the data is lost.
    pub fn open(node: Arc<Node>, ledger: Ledger) -> io::Result<Self> {
        let store = Self { node, ledger };
        for entry in fs::read_dir(store.node.layout.claims())? {
            let dir = entry?.path();
            if dir.is_dir()
                && let Some(record) = read_json(&dir.join(RECORD))?
            {
                store.show(record);
            }
        }
        Ok(store)
    }

    pub fn apply(&self, key: &Key, claim: &ApplyObjectRequest) -> Result<(), Status> {
        let manifest: Value = serde_json::from_str(&claim.manifest_json)
            .map_err(|_| Status::invalid_argument("the claim's manifest is not JSON"))?;
        if manifest["spec"]["volumeMode"] == "Block" {
            let why = "the container provider does not support volumeMode Block";
            return Err(Status::invalid_argument(why));
        }

        let record = ClaimRecord {
            key: key.to_string(),
            digest: claim.digest.clone(),
        };
        let dir = self.dir(key);
        let written = if fs::exists(&dir).map_err(unavailable)? {
            write_json(&dir.join(RECORD), &record)
        } else if claim.must_exist {
            return Err(Status::failed_precondition("its storage is gone"));
        } else {
            self.create(key, &record)
        };
        written.map_err(unavailable)?;
        self.show(record);
        Ok(())
    }

    pub fn delete(&self, key: &Key) -> Result<(), Status> {
        // A pod that was deleted by force is gone from the cluster, and may still be writing.
        if self.is_in_use(key).map_err(unavailable)? {
            return Err(Status::unavailable(
                "a pod that uses it has not stopped yet",
            ));
        }
        // After the rename, a crash leaves no half of it on record.
        let retired = self.scratch(key);
        if_present(fs::rename(self.dir(key), &retired)).map_err(unavailable)?;
        self.ledger.forget_object(&key.to_string());
        self.node.remove_tree(&retired).map_err(unavailable)
    }

    /// Makes the directory whole or not at all.
    fn create(&self, key: &Key, record: &ClaimRecord) -> io::Result<()> {
        let draft = self.scratch(key);
        remove_tree(&draft)?;
        private_dir(&draft)?;
        let node_root = self.node.ids.other_user();
        if let Some(user) = node_root {
            chown(&draft, Some(user.uid), Some(user.gid))?;
        }
        // Any user that a pod runs as can write there, as in an emptyDir.
        make_dir(&draft.join("data"), 0o777, node_root.into())?;
        write_json(&draft.join(RECORD), record)?;

        fs::rename(&draft, self.dir(key))?;
        sync_dir(&self.node.layout.claims())
    }

    fn is_in_use(&self, key: &Key) -> io::Result<bool> {
        let key = key.to_string();
        let mut pods = pods_in(&self.node.layout.0)?.into_iter();
        Ok(pods.any(|dir| {
            dir.may_run()
                && dir
                    .read_pod()
                    .is_ok_and(|(pod, _)| pod.claims.contains(&key))
        }))
    }

    fn show(&self, record: ClaimRecord) {
        self.ledger.show_object(ObjectStatus {
            key: record.key,
            digest: record.digest,
            state: "Bound".to_owned(),
        });
    }

    fn dir(&self, key: &Key) -> PathBuf {
        self.node.layout.claims().join(&key.uid)
    }

    /// A path that is emptied when the provider starts.
    fn scratch(&self, key: &Key) -> PathBuf {
        self.node
            .layout
            .0
            .join("tmp")
            .join(format!("claim-{}", key.uid))
    }
}

fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

fn unavailable(error: io::Error) -> Status {
    Status::unavailable(format!("cannot write to the state directory: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must open this.
    #[test]
    fn the_stored_form_of_version_1_opens() {
        let stored = r#"{"key":"PersistentVolumeClaim/ns/data/1-2","digest":"d"}"#;
        let record: ClaimRecord = serde_json::from_str(stored).unwrap();
        assert_eq!(record.key.parse(), Ok(Key::claim("ns", "data", "1-2")));
        assert_eq!(record.digest, "d");
    }
}
