//! A container's capabilities. They hold in the node's user namespace, and give no power over the
//! machine.

use std::collections::BTreeSet;

use farnode_pod::manifest::Capabilities;

/// What container runtimes grant unless a pod says otherwise.
const DEFAULT: &[&str] = &[
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// What a pod may add. The others act only on the machine as a whole, and so would do nothing.
const FURTHER: &[&str] = &[
    "CHECKPOINT_RESTORE",
    "DAC_READ_SEARCH",
    "IPC_LOCK",
    "IPC_OWNER",
    "LEASE",
    "NET_ADMIN",
    "NET_BROADCAST",
    "SYS_ADMIN",
    "SYS_NICE",
    "SYS_PTRACE",
    "SYS_RESOURCE",
];

const ALL: &str = "ALL";

/// A name in the form of the lists above. People write `NET_ADMIN`, `CAP_NET_ADMIN` and
/// `net_admin`.
fn normalize(name: &str) -> String {
    name.trim()
        .to_ascii_uppercase()
        .trim_start_matches("CAP_")
        .to_owned()
}

/// Whether a pod may add this capability.
pub fn can_grant(name: &str) -> bool {
    let name = normalize(name);
    name == ALL || DEFAULT.iter().chain(FURTHER).any(|known| *known == name)
}

/// The capabilities of a container, as runc names them. `ALL` takes effect first, and then single
/// names; a drop wins over an add.
pub fn of(changes: &Capabilities) -> BTreeSet<String> {
    let added: Vec<_> = changes.add.iter().map(|name| normalize(name)).collect();
    let dropped: Vec<_> = changes.drop.iter().map(|name| normalize(name)).collect();
    let has = |list: &[String], name: &str| list.iter().any(|listed| listed == name);
    let is_granted = |name: &str| {
        if has(&dropped, name) {
            return false;
        }
        if has(&added, name) {
            return true;
        }
        !has(&dropped, ALL) && (DEFAULT.contains(&name) || has(&added, ALL))
    };
    DEFAULT
        .iter()
        .chain(FURTHER)
        .filter(|name| is_granted(name))
        .map(|name| format!("CAP_{name}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn granted(add: &[&str], drop: &[&str]) -> BTreeSet<String> {
        let owned = |names: &[&str]| names.iter().map(ToString::to_string).collect();
        of(&Capabilities {
            add: owned(add),
            drop: owned(drop),
        })
    }

    #[test]
    fn adds_and_drops_combine_as_under_containerd() {
        assert_eq!(granted(&[], &[]).len(), 14);
        assert_eq!(
            Vec::from_iter(granted(&["cap_net_admin"], &["all"])),
            ["CAP_NET_ADMIN"]
        );
        assert!(granted(&["ALL"], &["ALL"]).is_empty());
        let nearly_all = granted(&["ALL", "KILL"], &["KILL"]);
        assert!(nearly_all.contains("CAP_SYS_ADMIN") && !nearly_all.contains("CAP_KILL"));
    }
}
