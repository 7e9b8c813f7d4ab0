//! A container's configuration, in the OCI runtime specification's JSON.

use std::{collections::BTreeMap, fs::File, os::fd::AsRawFd, path::PathBuf};

use farnode_pod::{identity::Identity, manifest::SecurityContext};
use serde_json::{Value, json};

use super::{
    capabilities,
    seccomp::{self, SeccompNeeds},
};
use crate::devices::cdi::{CdiHook, ContainerEdits};

/// Paths that a container cannot read, since they reveal details of the machine.
const MASKED_PATHS: &[&str] = &[
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];

const READ_ONLY_PATHS: &[&str] = &[
    "/proc/bus",
    "/proc/fs",
    "/proc/irq",
    "/proc/sys",
    "/proc/sysrq-trigger",
];

/// Everything about a container but its command.
pub struct OciConfig {
    pub identity: Identity,
    pub security: SecurityContext,
    pub has_id_range: bool,
    pub env: BTreeMap<String, String>,
    pub working_dir: PathBuf,
    /// The supervisor's descriptor of the pod's network.
    pub network: i32,
    /// The PID namespace that it joins, if it gets none of its own.
    pub joined_processes: Option<File>,
    /// The bind mounts, in the order in which they are mounted.
    pub binds: Vec<BindMount>,
    /// The programs that the drivers of its devices have runc run.
    pub hooks: Vec<CdiHook>,
}

pub struct BindMount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

impl OciConfig {
    /// Adds all that its devices need but their mounts. A group that the node lacks is left out.
    pub fn add_devices(&mut self, edits: ContainerEdits, highest_id: u32) {
        for (name, value) in edits.env.iter().filter_map(|entry| entry.split_once('=')) {
            self.env.insert(name.to_owned(), value.to_owned());
        }
        // CDI has the group 0 ignored.
        let groups = edits.additional_gids.into_iter();
        self.identity
            .groups
            .extend(groups.filter(|gid| (1..=highest_id).contains(gid)));
        self.hooks = edits.hooks;
    }

    /// Whether the default seccomp profile applies.
    pub fn is_confined(&self) -> bool {
        let profile = self.security.seccomp_profile.as_ref();
        profile.is_none_or(|profile| !profile.is_unconfined())
    }

    /// The whole of `config.json`. It names no user namespace, since runc is in the node's already,
    /// and no cgroup.
    pub fn container(&self, command: &[String], terminal: bool) -> Value {
        let mut mounts = vec![
            kernel_mount("/proc", "proc", "nosuid,noexec,nodev"),
            kernel_mount("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
            kernel_mount(
                "/dev/pts",
                "devpts",
                "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620",
            ),
            kernel_mount("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
            kernel_mount("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
        ];
        for bind in &self.binds {
            let access = if bind.writable { "rw" } else { "rro" };
            mounts.push(json!({
                "destination": bind.target.to_string_lossy(),
                "type": "bind",
                "source": bind.source.to_string_lossy(),
                "options": ["rbind", "rprivate", access],
            }));
        }

        let mut hooks: BTreeMap<&str, Vec<Value>> = BTreeMap::new();
        for hook in &self.hooks {
            hooks.entry(&hook.hook_name).or_default().push(json!({
                "path": hook.path.to_string_lossy(),
                "args": hook.args,
                "env": hook.env,
                "timeout": hook.timeout,
            }));
        }

        let mut processes = json!({"type": "pid"});
        if let Some(joined) = &self.joined_processes {
            processes["path"] = format!("/proc/1/fd/{}", joined.as_raw_fd()).into();
        }

        let capabilities = capabilities::of(&self.security.capabilities);
        let needs = SeccompNeeds {
            is_confined: self.is_confined(),
            has_id_range: self.has_id_range,
        };
        json!({
            "ociVersion": "1.1.0",
            "root": {"path": "rootfs", "readonly": self.security.read_only_root_filesystem},
            "process": self.process(command, terminal),
            "mounts": mounts,
            "hooks": hooks,
            "linux": {
                // The pod's shared namespaces are held by the supervisor, which runc sees as PID 1.
                "namespaces": [
                    processes,
                    {"type": "mount"},
                    {"type": "cgroup"},
                    {"type": "ipc", "path": "/proc/1/ns/ipc"},
                    {"type": "uts", "path": "/proc/1/ns/uts"},
                    {"type": "network", "path": format!("/proc/1/fd/{}", self.network)},
                ],
                "maskedPaths": MASKED_PATHS,
                "readonlyPaths": READ_ONLY_PATHS,
                "seccomp": seccomp::profile(needs, &capabilities),
            },
        })
    }

    /// The part of `config.json` that describes a process, which an exec needs too.
    pub fn process(&self, command: &[String], terminal: bool) -> Value {
        let mut env = self.env.clone();
        if terminal {
            env.entry("TERM".to_owned()).or_insert("xterm".to_owned());
        }
        let env: Vec<_> = env
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let capabilities = capabilities::of(&self.security.capabilities);
        json!({
            "terminal": terminal,
            "args": command,
            "env": env,
            "cwd": self.working_dir.to_string_lossy(),
            "user": {
                "uid": self.identity.uid,
                "gid": self.identity.gid,
                "additionalGids": self.identity.groups,
            },
            "capabilities": {
                "bounding": capabilities,
                "effective": capabilities,
                "permitted": capabilities,
            },
            "noNewPrivileges": self.security.allow_privilege_escalation == Some(false),
        })
    }
}

/// The mount of a virtual file system, such as proc or tmpfs.
fn kernel_mount(target: &str, kind: &str, options: &str) -> Value {
    let options: Vec<_> = options.split(',').collect();
    json!({"destination": target, "type": kind, "source": kind, "options": options})
}
