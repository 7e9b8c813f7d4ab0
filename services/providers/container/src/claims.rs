//! The storage of PersistentVolumeClaims: a directory for each, which goes only when sync says so.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use farnode_core::error::if_present;
use farnode_pod_runner::{files::remove_tree, state::pods_in, volumes::make_dir};
use farnode_proto::{
    object::Key,
    provider::{ApplyObjectRequest, ObjectStatus},
};
use farnode_provider_kit::{Ledger, Status};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    layout::{CLAIM_DATA, read_json, write_json},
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
    /// The keys that the ledger has, by their directory. It is held while either changes.
    listed: Mutex<HashMap<PathBuf, String>>,
}

impl ClaimStore {
    /// Lists the claims that are there in the ledger. A record that cannot be read is an error:
    /// leaving its claim out would tell the cluster that the data is lost.
    pub fn open(node: Arc<Node>, ledger: Ledger) -> io::Result<Self> {
        let store = Self {
            node,
            ledger,
            listed: Mutex::default(),
        };
        store.scan()?;
        Ok(store)
    }

    /// Brings the ledger in line with the disk, where somebody may have deleted or restored data.
    pub fn scan(&self) -> io::Result<()> {
        let mut listed = self.listed.lock();
        let mut present = HashSet::new();
        for entry in if_present(fs::read_dir(self.node.layout.claims()))?
            .into_iter()
            .flatten()
        {
            let dir = entry?.path();
            if !dir.is_dir() || !fs::exists(dir.join(CLAIM_DATA))? {
                continue;
            }
            if !listed.contains_key(&dir)
                && let Some(record) = read_json(&dir.join(RECORD))?
            {
                listed.insert(dir.clone(), self.show(record));
            }
            present.insert(dir);
        }
        for (_, key) in listed.extract_if(|dir, _| !present.contains(dir)) {
            self.ledger.forget_object(&key);
        }
        Ok(())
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
        let mut listed = self.listed.lock();
        if !fs::exists(dir.join(CLAIM_DATA)).map_err(unavailable)? {
            if claim.must_exist {
                return Err(Status::failed_precondition("its storage is gone"));
            }
            self.create(&dir).map_err(unavailable)?;
        }
        // Until it has its record it is not listed, so a crash before that shows nothing.
        write_json(&dir.join(RECORD), &record).map_err(unavailable)?;
        listed.insert(dir, self.show(record));
        Ok(())
    }

    pub fn delete(&self, key: &Key) -> Result<(), Status> {
        // A pod that was deleted by force is gone from the cluster, and may still be writing.
        if self.is_in_use(key).map_err(unavailable)? {
            return Err(Status::unavailable(
                "a pod that uses it has not stopped yet",
            ));
        }
        // After the rename, a crash leaves no half of it on record. The provider empties tmp when it
        // starts.
        let dir = self.dir(key);
        let retired = self
            .node
            .layout
            .0
            .join("tmp")
            .join(format!("claim-{}", key.uid));
        {
            let mut listed = self.listed.lock();
            if_present(fs::rename(&dir, &retired)).map_err(unavailable)?;
            listed.remove(&dir);
            self.ledger.forget_object(&key.to_string());
        }
        self.node.remove_tree(&retired).map_err(unavailable)
    }

    /// Makes what is missing of a claim's directories.
    fn create(&self, dir: &Path) -> io::Result<()> {
        let all = self.node.layout.claims();
        let owner = self.node.ids.other_user().into();
        make_dir(&all, 0o700, owner)?;
        make_dir(dir, 0o700, owner)?;
        // Any user that a pod runs as can write there, as in an emptyDir. It gets its name last, so
        // that it never has that with another mode.
        let draft = dir.join("data.new");
        remove_tree(&draft)?;
        make_dir(&draft, 0o777, owner)?;
        fs::rename(draft, dir.join(CLAIM_DATA))?;
        sync_dir(&all)?;
        sync_dir(&self.node.layout.0)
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

    /// Returns its key.
    fn show(&self, record: ClaimRecord) -> String {
        self.ledger.show_object(ObjectStatus {
            key: record.key.clone(),
            digest: record.digest,
            state: "Bound".to_owned(),
            ..Default::default()
        });
        record.key
    }

    fn dir(&self, key: &Key) -> PathBuf {
        self.node.layout.claims().join(&key.uid)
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
