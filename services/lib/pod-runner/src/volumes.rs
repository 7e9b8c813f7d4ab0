//! A pod's volumes on disk.

use std::{
    collections::HashSet,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, chown, fchown, symlink},
    path::Path,
};

use farnode_core::error::if_present;
use farnode_proto::provider::{self as proto, Volume};

use crate::files::remove_tree;
pub use crate::ownership::{FileOwner, Ownership, User};

/// Whether the pod decides what is in the volume.
pub(crate) fn is_empty_dir(volume: &Volume) -> bool {
    volume.r#type == "emptyDir"
}

/// The types of volume that lie outside the pod's directory, so that its runtime has to attach them.
pub const ATTACHED_TYPES: &[&str] = &["persistentVolumeClaim", "ephemeral", "hostPath", "image"];

pub(crate) fn is_attached(volume: &Volume) -> bool {
    ATTACHED_TYPES.contains(&volume.r#type.as_str())
}

/// Makes a directory with exactly this mode, whatever the umask. One that exists is left as it is.
pub fn make_dir(path: &Path, mode: u32, owner: FileOwner) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
        created => created?,
    }
    chown(path, owner.uid, owner.gid)?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

/// Makes a directory that the pod's user can pass through and not change, and that is closed to
/// all others.
pub fn make_traversable_dir(path: &Path, user: Option<User>) -> io::Result<()> {
    let Some(user) = user else {
        return make_dir(path, 0o700, FileOwner::default());
    };
    let owner = FileOwner {
        gid: Some(user.gid),
        ..Default::default()
    };
    make_dir(path, 0o710, owner)
}

/// Writes a new file, and fails if there is one. Whatever the umask, it gets this mode, plus the
/// read permission that an `fsGroup` adds.
pub fn write_file(path: &Path, content: &[u8], mode: u32, owner: FileOwner) -> io::Result<()> {
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    file.write_all(content)?;
    file.set_permissions(fs::Permissions::from_mode(mode & 0o777 | owner.added_mode))?;
    fchown(&file, owner.uid, owner.gid)
}

/// Writes files, each at its path below a new directory.
pub(crate) fn write_tree<'a>(
    dir: &Path,
    files: impl Iterator<Item = (&'a Path, &'a proto::File)>,
    owner: FileOwner,
) -> io::Result<()> {
    make_dir(dir, 0o755, FileOwner::default())?;
    for (path, file) in files {
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        for parent in parents.iter().rev() {
            make_dir(&dir.join(parent), 0o755, FileOwner::default())?;
        }
        write_file(&dir.join(path), &file.content, file.mode, owner)?;
    }
    Ok(())
}

/// Brings every volume under `root` up to date.
pub(crate) fn write_all(root: &Path, volumes: &[Volume], ownership: &Ownership) -> io::Result<()> {
    make_traversable_dir(root, ownership.user)?;
    for volume in volumes.iter().filter(|volume| !is_attached(volume)) {
        let dir = root.join(&volume.name);
        let owner = ownership.of_files(volume);
        let written = if is_empty_dir(volume) {
            make_dir(&dir, ownership.empty_dir_mode(), owner)
        } else {
            update(&dir, &volume.files, owner)
        };
        written.map_err(|error| {
            io::Error::other(format!("cannot write the volume {}: {error}", volume.name))
        })?;
    }
    Ok(())
}

/// Replaces a volume's files as a kubelet does, which is what programs that watch them expect: each
/// version is a directory, `..data` links to the current one, and each name links through that.
fn update(dir: &Path, files: &[proto::File], owner: FileOwner) -> io::Result<()> {
    make_dir(dir, 0o755, FileOwner::default())?;
    let version = version_name(files);
    let current = if_present(fs::read_link(dir.join("..data")))?;
    if current.as_deref() != Some(Path::new(&version)) {
        switch_to_version(dir, &version, files, owner)?;
    }
    update_links(dir, &version, files)
}

/// The name of the directory that holds exactly these files.
fn version_name(files: &[proto::File]) -> String {
    let mut hasher = DefaultHasher::new();
    files.hash(&mut hasher);
    format!("..{:016x}", hasher.finish())
}

/// Writes a version's directory, and then points `..data` at it in one step.
fn switch_to_version(
    dir: &Path,
    version: &str,
    files: &[proto::File],
    owner: FileOwner,
) -> io::Result<()> {
    let version_dir = dir.join(version);
    remove_tree(&version_dir)?;
    let with_paths = files.iter().map(|file| (Path::new(&file.path), file));
    write_tree(&version_dir, with_paths, owner)?;

    let next = dir.join("..next");
    if_present(fs::remove_file(&next))?;
    symlink(version, &next)?;
    fs::rename(&next, dir.join("..data"))
}

/// Gives each top-level name of the files its link, and deletes older versions and their links.
/// Anything else, such as a mount point, stays.
fn update_links(dir: &Path, version: &str, files: &[proto::File]) -> io::Result<()> {
    let mut unlinked: HashSet<_> = files
        .iter()
        .filter_map(|file| Path::new(&file.path).iter().next())
        .collect();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name();
        let is_wanted_link = unlinked.remove(&*name);
        if is_wanted_link || name == "..data" || name == version {
            continue;
        }
        if name.as_encoded_bytes().starts_with(b"..") {
            remove_tree(&entry.path())?;
        } else if fs::read_link(entry.path()).is_ok_and(|target| target.starts_with("..data")) {
            fs::remove_file(entry.path())?;
        }
    }

    for name in unlinked {
        symlink(Path::new("..data").join(name), dir.join(name))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(paths: &[&str], content: &str) -> Vec<proto::File> {
        paths
            .iter()
            .map(|path| proto::File {
                path: path.to_string(),
                content: content.into(),
                mode: 0o440,
            })
            .collect()
    }

    #[test]
    fn an_update_leaves_exactly_the_new_files() {
        let dir = tempfile::tempdir().unwrap();
        update(
            dir.path(),
            &files(&["old", "d/kept"], "1"),
            FileOwner::default(),
        )
        .unwrap();
        fs::create_dir(dir.path().join("mount-point")).unwrap();
        update(
            dir.path(),
            &files(&["new", "d/kept"], "2"),
            FileOwner::default(),
        )
        .unwrap();
        let mut names: Vec<_> = fs::read_dir(dir.path())
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect();
        let version = fs::read_link(dir.path().join("..data")).unwrap();
        names.retain(|name| *name != version);
        names.sort();
        assert_eq!(names, ["..data", "d", "mount-point", "new"]);
        assert_eq!(fs::read_to_string(dir.path().join("d/kept")).unwrap(), "2");
        let metadata = dir.path().join("new").metadata().unwrap();
        assert_eq!(metadata.permissions().mode() & 0o777, 0o440);
    }

    #[test]
    fn a_reader_never_sees_part_of_a_file() {
        let dir = tempfile::tempdir().unwrap();
        let write = |round: u32| {
            update(
                dir.path(),
                &files(&["a"], &round.to_string().repeat(50_000)),
                FileOwner::default(),
            )
            .unwrap()
        };
        write(100);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (101..300).for_each(write));
            while !writer.is_finished() {
                // As with a kubelet, a read that straddles the removal of the old version finds
                // nothing.
                let content = if_present(fs::read(dir.path().join("a"))).unwrap();
                assert!(content.is_none_or(|content| content.len() == 150_000));
            }
        });
    }
}
