//! The bubblewrap command that gives a container its own view of the machine.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use farnode_pod_runner::mounts::Mounts;
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::process::Command;

use super::pid_namespace::JoinedNamespaces;
use crate::settings::ProcessSettings;

/// What a container sees of the machine, read-only.
const SYSTEM: &[&str] = &[
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/nix", "/sys",
];

/// Where a container sees the farnode program.
const INIT: &str = "/.farnode/init";

/// Where it sees its home directory.
pub const HOME: &str = "/.farnode/home";

/// What a container has of its own, besides its volumes.
pub struct SandboxParts<'a> {
    pub hostname: &'a str,
    /// Whose processes it is among, if not only its own.
    pub joined: Option<&'a JoinedNamespaces>,
    /// The machine's path of its home directory.
    pub home: PathBuf,
    /// The file that it sees as /etc/hosts.
    pub hosts: PathBuf,
    /// The file that it sees as /etc/hostname.
    pub hostname_file: PathBuf,
}

/// A command that runs the container's init. Spawn it before anything else, and then drop `mounts`
/// and the joined namespaces: their descriptors are left open for it to inherit.
pub fn command(
    program: &Path,
    settings: &ProcessSettings,
    mounts: &Mounts,
    own: &SandboxParts,
    working_dir: &Path,
) -> io::Result<Command> {
    let isolation = &settings.isolation;
    let mut sandbox = BubblewrapCommand::new(program, &isolation.shared);
    let binds = mounts.binds.iter();
    let targets: Vec<_> = binds.map(|bind| sandbox.resolve(&bind.target)).collect();
    let working_dir = sandbox.resolve(working_dir);
    let overlaid = sandbox.dirs_to_overlay(&targets, &working_dir);

    // bubblewrap carries out its options in order, so each of these steps mounts over the last.
    sandbox.unshare(own.hostname, own.joined)?;
    if isolation.user.is_some() {
        sandbox.keep_only_inits_capabilities();
    }
    sandbox.make_private_dirs();
    sandbox.show_machine();
    for dir in &overlaid {
        sandbox.make_writable(dir)?;
    }
    sandbox.mount_resolver_files(own);
    sandbox.hide(&isolation.hidden);
    sandbox.add("--dir /.farnode --ro-bind", &[&settings.program, &INIT]);
    sandbox.add("--bind", &[&own.home, &HOME]);
    sandbox.mount_volumes(mounts, &targets)?;
    sandbox.make_working_dir(mounts, &working_dir);
    for dir in &overlaid {
        sandbox.add("--remount-ro", &[dir]);
    }

    sandbox.add("--", &[&INIT]);
    Ok(sandbox.command)
}

/// The command, while its options are being added.
struct BubblewrapCommand {
    command: Command,
    /// The machine's paths that the container sees.
    visible: Vec<PathBuf>,
}

impl BubblewrapCommand {
    fn new(program: &Path, shared: &[PathBuf]) -> Self {
        let system = SYSTEM.iter().map(PathBuf::from);
        let mut visible: Vec<_> = system.filter(|dir| dir.exists()).collect();
        visible.extend_from_slice(shared);
        Self {
            command: Command::new(program),
            visible,
        }
    }

    /// Adds options, which are split at spaces, and then values, which are not.
    fn add(&mut self, options: &str, values: &[&dyn AsRef<OsStr>]) {
        self.command.args(options.split(' ')).args(values);
    }

    fn make_parent(&mut self, path: &Path) {
        if let Some(parent) = path.parent() {
            self.add("--dir", &[&parent]);
        }
    }

    fn is_visible(&self, path: &Path) -> bool {
        self.visible.iter().any(|dir| path.starts_with(dir))
    }

    /// The path with the machine's links resolved, as far as it exists in what the container sees
    /// of the machine.
    fn resolve(&self, path: &Path) -> PathBuf {
        for ancestor in path.ancestors() {
            if self.is_visible(ancestor)
                && let Ok(real) = ancestor.canonicalize()
                && let Ok(rest) = path.strip_prefix(ancestor)
            {
                return real.join(rest).components().collect();
            }
        }
        path.to_owned()
    }

    /// The machine's directories in which a mount point or the working directory has to be made.
    ///
    /// They are read-only, so each needs an overlay. In another user's directory, an overlay lets
    /// a path be made only at its top. So it goes on the deepest directory that exists.
    fn dirs_to_overlay(&self, targets: &[PathBuf], working_dir: &Path) -> BTreeSet<PathBuf> {
        let mut dirs = BTreeSet::new();
        for path in targets.iter().map(PathBuf::as_path).chain([working_dir]) {
            let is_in_a_volume = targets.iter().any(|target| is_below(path, target));
            if !self.is_visible(path) || path.exists() || is_in_a_volume {
                continue;
            }
            if let Some(deepest) = path.ancestors().find(|parent| parent.exists()) {
                dirs.insert(deepest.to_owned());
            }
        }
        dirs
    }

    /// Lets mount points be made in a directory of the machine's, without changing that.
    fn make_writable(&mut self, dir: &Path) -> io::Result<()> {
        if rustix::process::geteuid().is_root() || !has_mounts_below(dir) {
            self.add("--overlay-src", &[&dir, &"--tmp-overlay", &dir]);
            return Ok(());
        }
        // An overlay would hide those mounts, which the kernel allows only root. So the directory
        // is made anew, entry by entry.
        self.add("--perms 755 --tmpfs", &[&dir]);
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            match path.read_link() {
                Ok(target) => self.add("--symlink", &[&target, &path]),
                Err(_) => self.add("--ro-bind-try", &[&path, &path]),
            }
        }
        Ok(())
    }

    /// Gives the container its own IPC and host name, and its own processes unless it joins others.
    fn unshare(&mut self, hostname: &str, joined: Option<&JoinedNamespaces>) -> io::Result<()> {
        self.add("--die-with-parent --unshare-ipc --unshare-uts", &[]);
        self.add("--hostname", &[&hostname]);
        let Some(joined) = joined else {
            self.add("--unshare-pid --as-pid-1", &[]);
            return Ok(());
        };
        self.add("--pidns", &[&inherited(&joined.processes)?]);
        if let Some(users) = &joined.users {
            self.add("--userns", &[&inherited(&users.for_setup)?]);
            self.add("--userns2", &[&inherited(&users.for_running)?]);
        }
        Ok(())
    }

    /// Keeps what the init needs to run processes as the pod's user, who gets none of it.
    fn keep_only_inits_capabilities(&mut self) {
        self.add("--cap-drop ALL", &[]);
        for capability in ["CAP_SETUID", "CAP_SETGID", "CAP_KILL", "CAP_DAC_OVERRIDE"] {
            self.add("--cap-add", &[&capability]);
        }
    }

    fn make_private_dirs(&mut self) {
        self.add("--proc /proc --dev /dev", &[]);
        self.add("--perms 1777 --tmpfs /dev/shm", &[]);
        self.add("--perms 1777 --tmpfs /tmp", &[]);
        self.add("--perms 1777 --dir /var/tmp", &[]);
        self.add("--chmod 755 /var --dir /run --symlink ../run /var/run", &[]);
    }

    /// Mounts the visible paths, read-only. One that is a link, as /bin often is, stays a link.
    fn show_machine(&mut self) {
        for dir in self.visible.clone() {
            self.make_parent(&dir);
            match dir.read_link() {
                Ok(target) => self.add("--symlink", &[&target, &dir]),
                Err(_) => self.add("--ro-bind", &[&dir, &dir]),
            }
        }
    }

    /// Mounts the machine's resolv.conf and the container's own names. They are mounted by
    /// themselves since each can be a link out of /etc, or a mount that an overlay does not show.
    fn mount_resolver_files(&mut self, own: &SandboxParts) {
        if let Ok(file) = Path::new("/etc/resolv.conf").canonicalize() {
            self.make_parent(&file);
            self.add("--ro-bind", &[&file, &file]);
        }
        for (own_file, path) in [
            (&own.hosts, "/etc/hosts"),
            (&own.hostname_file, "/etc/hostname"),
        ] {
            if let Ok(file) = Path::new(path).canonicalize() {
                self.make_parent(&file);
                self.add("--ro-bind", &[own_file, &file]);
            }
        }
    }

    /// Mounts something empty over those of the paths that the container would otherwise see.
    fn hide(&mut self, hidden: &[PathBuf]) {
        let exposed: Vec<_> = hidden
            .iter()
            .filter(|path| path.exists() && self.is_visible(path))
            .collect();
        for path in &exposed {
            if exposed.iter().any(|outer| is_below(path, outer)) {
                continue;
            }
            if path.is_dir() {
                self.add("--perms 000 --tmpfs", &[path]);
            } else {
                self.add("--ro-bind /dev/null", &[path]);
            }
        }
    }

    /// Mounts each bind, by its descriptor, at the path that `targets` has for it.
    fn mount_volumes(&mut self, mounts: &Mounts, targets: &[PathBuf]) -> io::Result<()> {
        for (bind, target) in mounts.binds.iter().zip(targets) {
            // Parents that bubblewrap makes by itself can come out closed to other users.
            if mounts.enclosing(&bind.target).is_none() {
                self.make_parent(target);
            }
            let option = if bind.writable {
                "--bind-fd"
            } else {
                "--ro-bind-fd"
            };
            self.add(option, &[&inherited(&bind.handle)?, target]);
        }
        Ok(())
    }

    /// Makes the working directory, as a container runtime would, unless it lies in a volume.
    fn make_working_dir(&mut self, mounts: &Mounts, dir: &Path) {
        if mounts
            .binds
            .iter()
            .any(|bind| dir.starts_with(&bind.target))
        {
            return;
        }
        self.add("--dir", &[&dir.parent().unwrap_or(dir)]);
        self.add("--perms 777 --dir", &[&dir]);
    }
}

/// Lets bubblewrap inherit the descriptor, and returns its number.
fn inherited(file: &File) -> io::Result<String> {
    fcntl_setfd(file, FdFlags::empty())?;
    Ok(file.as_raw_fd().to_string())
}

fn has_mounts_below(dir: &Path) -> bool {
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let mut mount_points = table.lines().filter_map(|line| line.split(' ').nth(1));
    mount_points.any(|point| is_below(point.as_ref(), dir))
}

/// Whether `path` lies inside `outer`, and is not `outer` itself.
fn is_below(path: &Path, outer: &Path) -> bool {
    path != outer && path.starts_with(outer)
}
