//! Which of the machine's user and group ids a node's containers get.
//!
//! Root in a container is never the machine's. For an ordinary user it is that user, and the ids
//! from 1 up are the user's subordinate range. For root, all come from a range.

use std::{fs, io, path::Path, process::Command};

use farnode_pod_runner::{machine, volumes::User};
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};

use super::id_range::{IdRange, ROOTS_RANGE, SubordinateIds, given_range};
use crate::{error::ActionContext, subprocess::run_to_end};

/// A node's id map. It is stored, so fields may only be added.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdMap {
    /// Who runs the provider.
    provider_uid: u32,
    /// Id 0, as the machine knows it.
    root: User,
    /// The ids from 1 up.
    others: Option<SubordinateIds>,
}

/// Whether processes may be running under the recorded map, which then cannot change.
#[derive(Clone, Copy)]
pub enum IdMapUse {
    InUse,
    Unused,
}

/// Where the range that the caller would get comes from.
#[derive(Clone, Copy, PartialEq)]
enum RangeSource {
    Flag,
    Machine,
}

/// The result of [`IdMap::choose`].
pub struct ChosenIdMap {
    pub map: IdMap,
    /// How to get a range, if the map has none.
    pub advice: Option<String>,
}

/// Fails, saying what to install, if the caller lacks the programs that map a range.
fn check_mapping_programs() -> Result<(), String> {
    if geteuid().is_root() || machine::find_program(Path::new("newuidmap")).is_ok() {
        return Ok(());
    }
    Err("install newuidmap and newgidmap, which Debian and Ubuntu call uidmap".to_owned())
}

impl IdMap {
    /// Chooses the map to use. A recorded map stays, since it decides who owns the state
    /// directory's files. It can only gain a range, and only while it is unused.
    ///
    /// It fails if the recorded map is another user's, or if the flag contradicts it.
    pub fn choose(
        recorded: Option<Self>,
        flag: Option<IdRange>,
        usage: IdMapUse,
    ) -> Result<ChosenIdMap, String> {
        let mut range = given_range(flag);
        // A new node can do without a range that it cannot map. One that has a range already
        // cannot, so for that node `apply` reports the missing programs as an error.
        let has_recorded_range = recorded.is_some_and(|recorded| recorded.others.is_some());
        if !has_recorded_range
            && range.is_ok()
            && let Err(advice) = check_mapping_programs()
        {
            range = Err(advice);
        }

        let caller = User {
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
        };
        let wanted = Self::new(caller, range.as_ref().ok().copied());
        let source = match flag {
            Some(_) => RangeSource::Flag,
            None => RangeSource::Machine,
        };
        let map = match recorded {
            Some(recorded) => recorded.successor(wanted, source, usage)?,
            None => wanted,
        };

        if map.others.is_some() {
            return Ok(ChosenIdMap { map, advice: None });
        }
        let advice = match range {
            Ok(_) => "one is there now; stop the provider, run it with --halt, and start it again"
                .to_owned(),
            Err(advice) => advice,
        };
        Ok(ChosenIdMap {
            map,
            advice: Some(advice),
        })
    }

    /// The map of a new node.
    fn new(caller: User, range: Option<SubordinateIds>) -> Self {
        if caller.uid != 0 {
            return Self {
                provider_uid: caller.uid,
                root: caller,
                others: range,
            };
        }

        // The node's root must not be the machine's, so it takes the range's first id.
        let SubordinateIds { uid, gid, .. } = range.unwrap_or(ROOTS_RANGE);
        let others = range.map(|range| SubordinateIds {
            uid: uid + 1,
            gid: gid + 1,
            count: range.count - 1,
        });
        Self {
            provider_uid: 0,
            root: User { uid, gid },
            others,
        }
    }

    /// The map that follows this recorded one, when `wanted` is what a new node would get.
    fn successor(self, wanted: Self, source: RangeSource, usage: IdMapUse) -> Result<Self, String> {
        self.check_user(wanted.provider_uid)?;
        let may_gain_range = self.others.is_none() && wanted.root == self.root;
        if may_gain_range {
            return Ok(match usage {
                IdMapUse::InUse => self,
                IdMapUse::Unused => wanted,
            });
        }
        if source == RangeSource::Flag && wanted != self {
            return Err(
                "the state directory's files have their owners from another --id-range, \
                 which ids.json there records; leave the flag out, or choose a new directory"
                    .to_owned(),
            );
        }
        Ok(self)
    }

    /// An error unless this is the user whose map it is.
    pub fn check_user(&self, uid: u32) -> Result<(), String> {
        if uid == self.provider_uid {
            return Ok(());
        }
        Err(format!(
            "the state directory belongs to the user {}; run this as that user",
            self.provider_uid
        ))
    }

    /// The highest id that exists in the node. 0 if there is no range.
    pub fn highest(&self) -> u32 {
        self.others.map_or(0, |range| range.count)
    }

    /// Who the node's root is on the machine, if not the provider's own user.
    pub fn other_user(&self) -> Option<User> {
        if self.provider_uid == 0 {
            Some(self.root)
        } else {
            None
        }
    }

    /// Gives this map to the new user namespace of a process. The error says what to try.
    pub fn apply(&self, pid: u32) -> Result<(), String> {
        if self.others.is_some() {
            check_mapping_programs()
                .map_err(|advice| format!("the state directory has a range of ids; {advice}"))?;
        }
        self.write_maps(pid).map_err(|error| {
            format!(
                "{error}. Check --id-range against /etc/subuid and /etc/subgid, or pass \
                 --id-range none to do without"
            )
        })
    }

    fn write_maps(&self, pid: u32) -> io::Result<()> {
        if self.others.is_none() {
            // The kernel asks this of a user who maps only their own group.
            fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
        }

        let mut uid_map = format!("0 {} 1\n", self.root.uid);
        let mut gid_map = format!("0 {} 1\n", self.root.gid);
        if let Some(SubordinateIds { uid, gid, count }) = self.others {
            uid_map += &format!("1 {uid} {count}\n");
            gid_map += &format!("1 {gid} {count}\n");
        }
        self.write_map(pid, "uid", &uid_map)?;
        self.write_map(pid, "gid", &gid_map)
    }

    /// Writes the map of one `kind` of id, `uid` or `gid`. An ordinary user may map only their own
    /// id directly, and needs a setuid program for a range.
    fn write_map(&self, pid: u32, kind: &str, map: &str) -> io::Result<()> {
        if self.provider_uid == 0 || self.others.is_none() {
            return fs::write(format!("/proc/{pid}/{kind}_map"), map)
                .cannot(format_args!("write the {kind} map"));
        }

        let program = format!("new{kind}map");
        let mut command = Command::new(&program);
        command.arg(pid.to_string()).args(map.split_whitespace());
        run_to_end(&mut command).cannot(format_args!("run {program}"))
    }
}

#[cfg(test)]
mod tests {
    use super::{
        IdMapUse::{InUse, Unused},
        RangeSource::{Flag, Machine},
        *,
    };

    const USER: User = User {
        uid: 1000,
        gid: 100,
    };

    fn range(text: &str) -> Option<SubordinateIds> {
        text.parse::<IdRange>().unwrap().0
    }

    #[test]
    fn a_range_never_holds_the_machines_root() {
        for bad in [
            "0:65536",
            "100000",
            "100000:1",
            "4294967290:10",
            "-5:10",
            "",
        ] {
            assert!(bad.parse::<IdRange>().is_err(), "{bad}");
        }
        assert_eq!(range(" None "), None);
        let as_root = IdMap::new(User { uid: 0, gid: 0 }, range("100000 : 65536"));
        assert_eq!((as_root.root.uid, as_root.highest()), (100_000, 65_535));
        assert_ne!(IdMap::new(User { uid: 0, gid: 0 }, None).root.uid, 0);
    }

    #[test]
    fn a_recorded_map_changes_only_by_gaining_a_range_while_unused() {
        let bare = IdMap::new(USER, None);
        let full = IdMap::new(USER, range("100000:65536"));
        let moved = IdMap::new(USER, range("200000:65536"));
        assert_eq!(bare.successor(full, Machine, Unused), Ok(full));
        assert_eq!(bare.successor(full, Machine, InUse), Ok(bare));
        assert_eq!(full.successor(moved, Machine, Unused), Ok(full));
        assert_eq!(full.successor(bare, Machine, Unused), Ok(full));
        assert!(
            full.successor(moved, Flag, Unused)
                .unwrap_err()
                .contains("another --id-range")
        );
        let roots = IdMap::new(User { uid: 0, gid: 0 }, None);
        assert!(
            full.successor(roots, Machine, Unused)
                .unwrap_err()
                .contains("the user 1000")
        );
    }

    /// Every later release must open this.
    #[test]
    fn the_stored_form_of_version_1_opens() {
        let stored = r#"{"provider_uid":1000,"root":{"uid":1000,"gid":100},
            "others":{"uid":100000,"gid":100000,"count":65536}}"#;
        assert_eq!(
            serde_json::from_str::<IdMap>(stored).unwrap(),
            IdMap::new(USER, range("100000:65536"))
        );
    }
}
