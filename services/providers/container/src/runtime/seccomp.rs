//! The default seccomp profile.
//!
//! It denies the calls that lead to the parts of the kernel which namespaces do not divide, or
//! which have the worst record of flaws. It allows the rest.

use std::collections::BTreeSet;

use rustix::{io::Errno, thread::UnshareFlags};
use serde_json::{Value, json};

const DENIED: &[&str] = &[
    // The machine as a whole.
    "acct",
    "clock_settime",
    "clock_settime64",
    "delete_module",
    "finit_module",
    "init_module",
    "ioperm",
    "iopl",
    "kexec_file_load",
    "kexec_load",
    "lookup_dcookie",
    "open_by_handle_at",
    "quotactl",
    "quotactl_fd",
    "reboot",
    "settimeofday",
    "stime",
    "swapoff",
    "swapon",
    "syslog",
    "vhangup",
    // Keyrings belong to a user, and containers share users.
    "add_key",
    "keyctl",
    "request_key",
    // Large surfaces that applications do without.
    "bpf",
    "io_uring_enter",
    "io_uring_register",
    "io_uring_setup",
    "perf_event_open",
    "userfaultfd",
    // Obsolete.
    "sysfs",
    "uselib",
    "ustat",
    "vm86",
    "vm86old",
];

/// Calls that only a container with the capability may make.
const GUARDED: &[(&str, &[&str])] = &[
    (
        "CAP_SYS_ADMIN",
        &[
            "fanotify_init",
            "fsconfig",
            "fsmount",
            "fsopen",
            "fspick",
            "mount",
            "mount_setattr",
            "move_mount",
            "open_tree",
            "pivot_root",
            "setdomainname",
            "sethostname",
            "setns",
            "umount",
            "umount2",
            "unshare",
        ],
    ),
    (
        "CAP_SYS_PTRACE",
        &["kcmp", "pidfd_getfd", "process_madvise"],
    ),
    ("CAP_SYS_NICE", &["migrate_pages", "move_pages"]),
];

/// Without a range of ids these calls would fail, and most servers with them. So there the filter
/// makes them succeed and do nothing.
const FAKED: &[&str] = &[
    "chown",
    "chown32",
    "fchown",
    "fchown32",
    "fchownat",
    "lchown",
    "lchown32",
    "setfsgid",
    "setfsuid",
    "setgid",
    "setgid32",
    "setgroups",
    "setgroups32",
    "setregid",
    "setregid32",
    "setresgid",
    "setresgid32",
    "setresuid",
    "setresuid32",
    "setreuid",
    "setreuid32",
    "setuid",
    "setuid32",
];

/// `AF_ALG`, the kernel's crypto interface, and `AF_VSOCK`, which leads to a virtual machine's
/// host. No namespace confines either.
const DENIED_SOCKET_FAMILIES: [u32; 2] = [38, 40];

/// What decides which rules a container gets, besides its capabilities.
pub struct SeccompNeeds {
    /// Whether the default profile applies.
    pub is_confined: bool,
    /// Whether the node has subordinate ids. If not, changes of user and owner are faked.
    pub has_id_range: bool,
}

/// The seccomp part of a container's configuration. `None` if it needs no filter.
pub fn profile(needs: SeccompNeeds, capabilities: &BTreeSet<String>) -> Option<Value> {
    let mut rules = if needs.is_confined {
        confining_rules(capabilities)
    } else {
        Vec::new()
    };
    if !needs.has_id_range {
        rules.push(json!({"names": FAKED, "action": "SCMP_ACT_ERRNO", "errnoRet": 0}));
    }
    if rules.is_empty() {
        return None;
    }

    // A 32-bit program gets the same rules. Otherwise its first call would kill it.
    let architectures: &[&str] = match std::env::consts::ARCH {
        "x86_64" => &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"],
        "aarch64" => &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
        _ => &[],
    };
    Some(json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": architectures,
        "syscalls": rules,
    }))
}

fn confining_rules(capabilities: &BTreeSet<String>) -> Vec<Value> {
    let mut rules = vec![deny(DENIED, Errno::PERM)];
    for family in DENIED_SOCKET_FAMILIES {
        rules.push(deny_where("socket", u32::MAX, family));
    }
    for (capability, calls) in GUARDED {
        if !capabilities.contains(*capability) {
            rules.push(deny(calls, Errno::PERM));
        }
    }
    if !capabilities.contains("CAP_SYS_ADMIN") {
        // A new user namespace would bring every capability. The other kinds of namespace need
        // CAP_SYS_ADMIN anyway.
        let new_user = UnshareFlags::NEWUSER.bits();
        rules.push(deny_where("clone", new_user, new_user));
        // A filter cannot read this call's flags. Told that it does not exist, libc uses clone.
        rules.push(deny(&["clone3"], Errno::NOSYS));
    }
    rules
}

fn deny(calls: &[&str], error: Errno) -> Value {
    json!({"names": calls, "action": "SCMP_ACT_ERRNO", "errnoRet": error.raw_os_error()})
}

/// Denies a call whose first argument, under the mask, has this value.
fn deny_where(call: &str, mask: u32, value: u32) -> Value {
    let mut rule = deny(&[call], Errno::PERM);
    rule["args"] =
        json!([{"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}]);
    rule
}
