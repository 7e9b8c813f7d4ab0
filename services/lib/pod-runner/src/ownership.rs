//! Whom a pod's files belong to.

use farnode_proto::provider::Volume;
use serde::{Deserialize, Serialize};

const SET_GROUP_ID: u32 = 0o2000;

/// A user and a group, by number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    /// The user.
    pub uid: u32,
    /// The group.
    pub gid: u32,
}

impl std::str::FromStr for User {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (uid, gid) = text.split_once(':').unwrap_or((text, text));
        Ok(Self {
            uid: parse_id(uid)?,
            gid: parse_id(gid)?,
        })
    }
}

fn parse_id(text: &str) -> Result<u32, &'static str> {
    match text.trim().parse() {
        // To system calls, the highest ID means "leave it as it is".
        Ok(id) if id != u32::MAX => Ok(id),
        _ => Err("expected a numeric UID or UID:GID, as `id` prints them"),
    }
}

/// Whom a pod's volumes belong to. By default, the supervisor's user.
#[derive(Clone, Debug, Default)]
pub struct Ownership {
    /// The one user that the whole pod runs as, if the supervisor is another.
    pub user: Option<User>,
    /// The pod's `fsGroup`, which may read every file and owns what is made in an emptyDir.
    pub fs_group: Option<u32>,
    /// The user that must be able to read tokens, whatever their mode.
    pub token_user: Option<u32>,
    /// The volumes that hold tokens.
    pub token_volumes: Vec<String>,
}

/// Whom one volume's files belong to.
#[derive(Clone, Copy, Default)]
pub struct FileOwner {
    /// `None` leaves them the supervisor's, and so does a `gid` of `None`.
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    /// Permissions that each file gets besides those that the pod asks for.
    pub(crate) added_mode: u32,
}

impl From<Option<User>> for FileOwner {
    fn from(user: Option<User>) -> Self {
        Self {
            uid: user.map(|user| user.uid),
            gid: user.map(|user| user.gid),
            added_mode: 0,
        }
    }
}

impl Ownership {
    pub(crate) fn of_files(&self, volume: &Volume) -> FileOwner {
        let mut owner = FileOwner::from(self.user);
        if self.token_volumes.contains(&volume.name) {
            owner.uid = self.token_user.or(owner.uid);
        }
        if self.fs_group.is_some() {
            owner.gid = self.fs_group;
            owner.added_mode = 0o440;
        }
        owner
    }

    /// The mode of an emptyDir.
    pub fn empty_dir_mode(&self) -> u32 {
        if self.fs_group.is_some() {
            0o777 | SET_GROUP_ID
        } else {
            0o777
        }
    }
}
