//! Finds the range of subordinate ids that `--id-range` or the machine gives the caller.

use std::{fs, process::Command, str::FromStr};

use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

/// Root's range if /etc/subuid gives it none: above what useradd and systemd hand out.
pub(super) const ROOTS_RANGE: SubordinateIds = SubordinateIds {
    uid: 1_900_000_000,
    gid: 1_900_000_000,
    count: 65_537,
};

/// The value of `--id-range`. It holds `None` for `none`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IdRange(pub(super) Option<SubordinateIds>);

/// Consecutive user ids, and as many group ids.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SubordinateIds {
    /// The first user id.
    pub uid: u32,
    /// The first group id.
    pub gid: u32,
    pub count: u32,
}

impl FromStr for IdRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        let (first, count) =
            parse_range(text).ok_or("expected FIRST:COUNT, as in 100000:65536, or none")?;
        Ok(Self(Some(SubordinateIds {
            uid: first,
            gid: first,
            count,
        })))
    }
}

/// `FIRST:COUNT`, if that is at least two ids and leaves out the machine's root.
fn parse_range(text: &str) -> Option<(u32, u32)> {
    let (first, count) = text.split_once(':')?;
    let first: u32 = first.trim().parse().ok()?;
    let count: u32 = count.trim().parse().ok()?;
    first.checked_add(count)?;
    if first == 0 || count < 2 {
        return None;
    }
    Some((first, count))
}

/// The first range in the text of /etc/subuid or /etc/subgid that belongs to one of these names.
fn range_in(text: &str, names: &[&str]) -> Option<(u32, u32)> {
    let entries = text.lines().filter_map(|line| line.trim().split_once(':'));
    entries
        .filter(|(owner, _)| names.contains(owner))
        .find_map(|(_, range)| parse_range(range))
}

/// The caller's range in /etc/subuid and /etc/subgid. The error says how to get one.
fn own_range() -> Result<SubordinateIds, String> {
    // `id` also knows the users of a directory service.
    let output = Command::new("id")
        .arg("-un")
        .output()
        .map(|output| output.stdout)
        .unwrap_or_default();
    let name = String::from_utf8_lossy(&output);
    let names = [name.trim(), &geteuid().to_string()];

    let listed = |file| range_in(&fs::read_to_string(file).ok()?, &names);
    if let Some((uid, uid_count)) = listed("/etc/subuid")
        && let Some((gid, gid_count)) = listed("/etc/subgid")
    {
        let count = uid_count.min(gid_count);
        return Ok(SubordinateIds { uid, gid, count });
    }
    if geteuid().is_root() {
        return Ok(ROOTS_RANGE);
    }
    Err("have root install uidmap, and give you a range with \
         `usermod --add-subuids 100000-165535 --add-subgids 100000-165535 USER`"
        .to_owned())
}

/// The range that the flag or the machine gives the caller. The error says how to get one.
pub(super) fn given_range(flag: Option<IdRange>) -> Result<SubordinateIds, String> {
    match flag {
        Some(IdRange(Some(range))) => Ok(range),
        Some(IdRange(None)) => Err("--id-range is none".to_owned()),
        None => own_range(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_name_or_number() {
        let text = "# ranges\nann:100000:65536\nanna:165536:65536\r\n1002:231072:1000\n";
        assert_eq!(range_in(text, &["anna", "1001"]), Some((165_536, 65_536)));
        assert_eq!(range_in(text, &["bob", "1002"]), Some((231_072, 1000)));
        assert_eq!(range_in(text, &["an", "1003"]), None);
    }
}
