//! The image `none`: the machine's system directories, read-only, in a root that is otherwise
//! empty.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use farnode_pod_runner::volumes::{FileOwner, make_dir};

/// The image's name in a pod's spec.
pub const NAME: &str = "none";

const SYSTEM: &[&str] = &[
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/nix",
];

/// Lays out the image in an empty `root`, and returns the machine's paths that are to be mounted
/// there. `own` are the paths at which the container mounts or makes something.
pub fn lay_out(root: &Path, own: &[PathBuf], hidden: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    make_writable_dirs(root)?;

    // Nothing can be made in a read-only mount, and nothing left out of one. So a directory in
    // which either is needed becomes the container's own, and is filled entry by entry.
    let new_paths = own
        .iter()
        .filter(|path| path.symlink_metadata().is_err())
        .map(|path| through_links(path));
    let exceptions: Vec<_> = new_paths.chain(hidden.iter().cloned()).collect();

    let mut mounted = Vec::new();
    let mut unvisited: Vec<_> = SYSTEM.iter().map(PathBuf::from).collect();
    while let Some(path) = unvisited.pop() {
        let Ok(entry) = path.symlink_metadata() else {
            continue;
        };
        if hidden.contains(&path) {
            continue;
        }

        let inside = root.join(path.strip_prefix("/").unwrap_or(&path));
        let has_exception = exceptions
            .iter()
            .any(|exception| exception.starts_with(&path));
        if entry.is_symlink() {
            symlink(path.read_link()?, inside)?;
        } else if entry.is_dir() && has_exception {
            make_dir(&inside, 0o755, FileOwner::default())?;
            // A directory that the node's root may not read shows as empty.
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            unvisited.extend(entries.map(|entry| entry.path()));
        } else {
            mounted.push(path);
        }
    }
    Ok(mounted)
}

/// Makes the directories that programs expect to write to.
fn make_writable_dirs(root: &Path) -> io::Result<()> {
    for (dir, mode) in [
        ("tmp", 0o1777),
        ("var", 0o755),
        ("var/tmp", 0o1777),
        ("run", 0o755),
        ("root", 0o700),
        ("home", 0o755),
    ] {
        make_dir(&root.join(dir), mode, FileOwner::default())?;
    }
    symlink("../run", root.join("var/run"))
}

/// A path that does not exist, with the links resolved in the part that does.
fn through_links(path: &Path) -> PathBuf {
    let resolve = |ancestor: &Path| {
        let resolved = ancestor.canonicalize().ok()?;
        let rest = path.strip_prefix(ancestor).ok()?;
        Some(resolved.join(rest))
    };
    path.ancestors()
        .find_map(resolve)
        .unwrap_or_else(|| path.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mounted(own: &[&str], hidden: &[&str]) -> Vec<PathBuf> {
        let paths = |texts: &[&str]| texts.iter().map(PathBuf::from).collect::<Vec<_>>();
        lay_out(
            tempfile::tempdir().unwrap().path(),
            &paths(own),
            &paths(hidden),
        )
        .unwrap()
    }

    #[test]
    fn only_a_directory_with_a_new_or_hidden_entry_is_split() {
        let has = |paths: &[PathBuf], path: &str| paths.contains(&path.into());
        assert!(has(
            &mounted(&["/etc/passwd", "/data"], &["/home/state"]),
            "/etc"
        ));

        let with_new = mounted(&["/etc/farnode-test/config"], &[]);
        assert!(!has(&with_new, "/etc") && has(&with_new, "/etc/passwd") && has(&with_new, "/usr"));

        let with_hidden = mounted(&[], &["/etc/passwd"]);
        assert!(
            !has(&with_hidden, "/etc")
                && !has(&with_hidden, "/etc/passwd")
                && has(&with_hidden, "/etc/group")
        );
    }
}
