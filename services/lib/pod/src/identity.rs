//! The user and the groups that a container runs as.

use std::collections::BTreeSet;

use crate::{manifest::SecurityContext, prepare::PrepareError};

/// Who a container's processes are.
#[derive(Debug, Default, PartialEq)]
pub struct Identity {
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// Every group, the primary one included.
    pub groups: BTreeSet<u32>,
}

/// What an image says about users.
pub struct ImageUsers<'a> {
    /// Its default, as `USER[:GROUP]`, each a name or a number. Empty means root.
    pub user: &'a str,
    /// The text of its /etc/passwd.
    pub passwd: &'a str,
    /// The text of its /etc/group.
    pub group: &'a str,
}

/// A line of /etc/passwd.
struct PasswdEntry<'a> {
    name: &'a str,
    uid: u32,
    gid: u32,
}

/// A line of /etc/group.
struct GroupEntry<'a> {
    name: &'a str,
    gid: u32,
    /// User names, separated by commas.
    members: &'a str,
}

impl Identity {
    /// Decides as a kubelet and containerd do between them: the security context wins, and the
    /// image fills in the rest. Fails if `runAsNonRoot` cannot be shown to hold, or if the image
    /// names a user or group that its files lack.
    pub fn resolve(security: &SecurityContext, image: &ImageUsers) -> Result<Self, PrepareError> {
        let (image_user, image_group) = match security.run_as_user {
            // The image's group goes with the image's user.
            Some(_) => ("", ""),
            None => image.user.split_once(':').unwrap_or((image.user, "")),
        };
        let numeric_user = match image_user {
            "" => Some(security.run_as_user.unwrap_or(0)),
            user => user.parse().ok(),
        };
        if security.run_as_non_root == Some(true) {
            check_non_root(security, numeric_user, image_user)?;
        }

        let account = image.accounts().find(|account| match numeric_user {
            Some(uid) => account.uid == uid,
            None => account.name == image_user,
        });
        let Some(uid) = numeric_user.or(account.as_ref().map(|account| account.uid)) else {
            return Err(unknown("user", image_user, "/etc/passwd"));
        };
        let gid = match security.run_as_group {
            Some(gid) => gid,
            None if image_group.is_empty() => account.as_ref().map_or(0, |account| account.gid),
            None => image.group_id(image_group)?,
        };

        let mut groups = BTreeSet::from([gid]);
        groups.extend(security.fs_group);
        groups.extend(&security.supplemental_groups);
        if let Some(account) = account
            && security.supplemental_groups_policy != "Strict"
        {
            for group in image.groups() {
                if group.members.split(',').any(|name| name == account.name) {
                    groups.insert(group.gid);
                }
            }
        }
        Ok(Self { uid, gid, groups })
    }
}

fn check_non_root(
    security: &SecurityContext,
    uid: Option<u32>,
    image_user: &str,
) -> Result<(), PrepareError> {
    let problem = match uid {
        Some(1..) => return Ok(()),
        Some(0) if security.run_as_user.is_some() => {
            "container's runAsUser breaks non-root policy".to_owned()
        }
        Some(0) => "container has runAsNonRoot and image will run as root".to_owned(),
        None => format!(
            "container has runAsNonRoot and image has non-numeric user ({image_user}), \
             cannot verify user is non-root"
        ),
    };
    Err(PrepareError::Config(problem))
}

fn unknown(kind: &str, name: &str, file: &str) -> PrepareError {
    PrepareError::Create(format!(
        "the image's {kind} {name:?} is not in its {file}; set runAsUser"
    ))
}

impl ImageUsers<'_> {
    fn accounts(&self) -> impl Iterator<Item = PasswdEntry<'_>> {
        self.passwd.lines().filter_map(|line| {
            let mut fields = line.trim().split(':');
            Some(PasswdEntry {
                name: fields.next()?,
                uid: fields.nth(1)?.parse().ok()?,
                gid: fields.next()?.parse().ok()?,
            })
        })
    }

    fn groups(&self) -> impl Iterator<Item = GroupEntry<'_>> {
        self.group.lines().filter_map(|line| {
            let mut fields = line.trim().split(':');
            Some(GroupEntry {
                name: fields.next()?,
                gid: fields.nth(1)?.parse().ok()?,
                members: fields.next().unwrap_or_default(),
            })
        })
    }

    fn group_id(&self, name: &str) -> Result<u32, PrepareError> {
        if let Ok(gid) = name.parse() {
            return Ok(gid);
        }
        match self.groups().find(|group| group.name == name) {
            Some(group) => Ok(group.gid),
            None => Err(unknown("group", name, "/etc/group")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// As `UID:GID GROUPS`, or the error.
    fn resolve(user: &str, security: Value) -> String {
        let image = ImageUsers {
            user,
            passwd: "# comment\nroot:x:0:0::/root:/bin/sh\nweb:x:101:102::/:/bin/false\n",
            group: "root:x:0:\nweb:x:102:\nlogs:x:7:other,web\n",
        };
        match Identity::resolve(&serde_json::from_value(security).unwrap(), &image) {
            Ok(Identity { uid, gid, groups }) => format!("{uid}:{gid} {groups:?}"),
            Err(error) => format!("{}: {error}", error.reason()),
        }
    }

    #[test]
    fn the_pod_overrides_the_image_whose_files_fill_in_the_rest() {
        for (user, security, expected) in [
            ("", json!({}), "0:0 {0}"),
            ("web", json!({}), "101:102 {7, 102}"),
            ("101", json!({}), "101:102 {7, 102}"),
            ("5", json!({}), "5:0 {0}"),
            ("5:logs", json!({"runAsNonRoot": true}), "5:7 {7}"),
            ("web:9", json!({"runAsUser": 5}), "5:0 {0}"),
            ("ghost", json!({"runAsUser": 101}), "101:102 {7, 102}"),
            (
                "web",
                json!({"runAsGroup": 3, "fsGroup": 4}),
                "101:3 {3, 4, 7}",
            ),
            (
                "web",
                json!({"supplementalGroups": [5], "supplementalGroupsPolicy": "Strict"}),
                "101:102 {5, 102}",
            ),
        ] {
            assert_eq!(resolve(user, security), expected, "{user}");
        }
    }

    #[test]
    fn what_cannot_hold_has_the_kubelets_reason() {
        let non_root = || json!({"runAsNonRoot": true});
        for (user, security, expected) in [
            (
                "",
                non_root(),
                "ConfigError: container has runAsNonRoot and image will run as root",
            ),
            ("0:5", non_root(), "will run as root"),
            ("web", non_root(), "non-numeric user (web)"),
            (
                "5",
                json!({"runAsNonRoot": true, "runAsUser": 0}),
                "breaks non-root policy",
            ),
            (
                "ghost",
                json!({}),
                "CreateContainerError: the image's user \"ghost\"",
            ),
            (
                "5:ghost",
                json!({}),
                "CreateContainerError: the image's group \"ghost\"",
            ),
        ] {
            let outcome = resolve(user, security);
            assert!(outcome.contains(expected), "{outcome}");
        }
    }
}
