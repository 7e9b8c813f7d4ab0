//! The bubblewrap command that gives a container its own view of the machine.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use rustix::io::{FdFlags, fcntl_setfd};
use tokio::process::Command;

use super::{Settings, mounts::Mounts};

/// What a container sees of the machine, read-only.
const SYSTEM: &[&str] = &[
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/nix", "/sys",
];

const INIT: &str = "/.farnode/init";
pub const HOME: &str = "/.farnode/home";

/// The path with the machine's links resolved, as far as it lies in what the container sees of the machine.
fn resolve(path: &Path, visible: &[PathBuf]) -> PathBuf {
    let known = path
        .ancestors()
        .filter(|part| visible.iter().any(|dir| part.starts_with(dir)))
        .find_map(|part| Some((part, part.canonicalize().ok()?)));
    known
        .and_then(|(part, real)| {
            Some(
                real.join(path.strip_prefix(part).ok()?)
                    .components()
                    .collect(),
            )
        })
        .unwrap_or_else(|| path.to_owned())
}

/// A command that runs the container's init. Spawn it before anything else, and then drop `mounts`: their
/// descriptors are left open for it to inherit.
pub fn command(
    program: &Path,
    settings: &Settings,
    hostname: &str,
    mounts: &Mounts,
    directory: &Path,
) -> io::Result<Command> {
    let mut command = Command::new(program);
    let mut add = |options: &str, paths: &[&dyn AsRef<OsStr>]| {
        command.args(options.split(' ')).args(paths);
    };
    add(
        "--die-with-parent --as-pid-1 --unshare-pid --unshare-ipc --unshare-uts --hostname",
        &[&hostname],
    );
    if settings.isolation.user.is_some() {
        // What the init needs to start processes as that user, who gets none of it.
        add(
            "--cap-drop ALL --cap-add CAP_SETUID --cap-add CAP_SETGID --cap-add CAP_KILL --cap-add CAP_DAC_OVERRIDE",
            &[],
        );
    }
    add(
        "--proc /proc --dev /dev --perms 1777 --tmpfs /dev/shm --perms 1777 --tmpfs /tmp --perms 1777 --dir /var/tmp",
        &[],
    );
    add("--chmod 755 /var --dir /run --symlink ../run /var/run", &[]);

    let visible: Vec<PathBuf> = SYSTEM
        .iter()
        .map(PathBuf::from)
        .filter(|dir| dir.exists())
        .chain(settings.isolation.shared.iter().cloned())
        .collect();
    let targets: Vec<_> = mounts
        .binds
        .iter()
        .map(|bind| resolve(&bind.target, &visible))
        .collect();
    let directory = resolve(directory, &visible);
    for dir in &visible {
        dir.parent()
            .into_iter()
            .for_each(|parent| add("--dir", &[&parent]));
        match dir.read_link() {
            Ok(target) => add("--symlink", &[&target, dir]),
            Err(_) => add("--ro-bind", &[dir, dir]),
        }
    }
    // An overlay lets a path be made in a directory that is read-only, but only at its top if that is another user's.
    let in_a_volume = |path: &Path| {
        targets
            .iter()
            .any(|target| path != target && path.starts_with(target))
    };
    let new_paths = targets.iter().chain([&directory]).filter(|path| {
        visible.iter().any(|dir| path.starts_with(dir)) && !path.exists() && !in_a_volume(path)
    });
    let overlaid: BTreeSet<_> = new_paths
        .filter_map(|path| path.ancestors().find(|parent| parent.exists()))
        .collect();
    overlaid
        .iter()
        .for_each(|dir| add("--overlay-src", &[dir, &"--tmp-overlay", dir]));

    // Each can be a link out of /etc, or a mount of its own that an overlay does not show.
    for (path, own) in [
        ("/etc/resolv.conf", None),
        ("/etc/hosts", Some(&mounts.hosts)),
    ] {
        if let Ok(file) = Path::new(path).canonicalize() {
            file.parent()
                .into_iter()
                .for_each(|parent| add("--dir", &[&parent]));
            add("--ro-bind", &[own.unwrap_or(&file), &file]);
        }
    }
    let exposed: Vec<_> = settings
        .isolation
        .hidden
        .iter()
        .filter(|path| path.exists() && visible.iter().any(|dir| path.starts_with(dir)))
        .collect();
    for path in exposed.iter().filter(|path| {
        !exposed
            .iter()
            .any(|outer| outer != *path && path.starts_with(outer))
    }) {
        add(
            if path.is_dir() {
                "--perms 000 --tmpfs"
            } else {
                "--ro-bind /dev/null"
            },
            &[path],
        );
    }

    add("--dir /.farnode --ro-bind", &[&settings.program, &INIT]);
    add("--bind", &[&mounts.home, &HOME]);
    for (bind, target) in mounts.binds.iter().zip(&targets) {
        // Parents that bubblewrap makes by itself can come out closed to other users.
        target
            .parent()
            .filter(|_| mounts.enclosing(&bind.target).is_none())
            .into_iter()
            .for_each(|parent| add("--dir", &[&parent]));
        fcntl_setfd(&bind.handle, FdFlags::empty())?;
        add(
            if bind.writable {
                "--bind-fd"
            } else {
                "--ro-bind-fd"
            },
            &[&bind.handle.as_raw_fd().to_string(), target],
        );
    }
    // As in a container, a working directory that does not exist is made.
    if mounts
        .binds
        .iter()
        .all(|bind| !directory.starts_with(&bind.target))
    {
        add("--dir", &[&directory.parent().unwrap_or(&directory)]);
        add("--perms 777 --dir", &[&directory]);
    }
    overlaid.iter().for_each(|dir| add("--remount-ro", &[dir]));
    add("--", &[&INIT]);
    Ok(command)
}
