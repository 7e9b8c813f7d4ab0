//! A pod's volumes on disk.

use std::{
    collections::HashSet,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, chown, fchown, symlink},
    path::Path,
};

use farnode_proto::provider::{self as proto, Volume};

use crate::{
    isolation::User,
    state::{optional, remove_tree},
};

pub fn is_scratch(volume: &Volume) -> bool {
    volume.r#type == "emptyDir"
}

/// Makes a directory with exactly this mode, whatever the umask. One that exists is left as it is.
pub fn make_dir(path: &Path, mode: u32, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created
            .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode)))
            .and_then(|()| chown(path, uid, gid)),
    }
}

/// Makes a directory that the pod's user can pass through and not change, and that is closed to all others.
pub fn make_passage(path: &Path, user: Option<User>) -> io::Result<()> {
    make_dir(
        path,
        if user.is_some() { 0o710 } else { 0o700 },
        None,
        user.map(|user| user.gid),
    )
}

/// Makes a directory that is the pod's own.
pub fn make_owned(path: &Path, mode: u32, user: Option<User>) -> io::Result<()> {
    make_dir(
        path,
        mode,
        user.map(|user| user.uid),
        user.map(|user| user.gid),
    )
}

/// Writes a new file, owned by the pod's user so that any mode lets it read.
pub fn write_file(path: &Path, content: &[u8], mode: u32, user: Option<User>) -> io::Result<()> {
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    file.write_all(content)?;
    file.set_permissions(fs::Permissions::from_mode(mode & 0o777))?;
    fchown(&file, user.map(|user| user.uid), user.map(|user| user.gid))
}

/// Writes files, each at its path below a new directory.
pub fn write_tree<'a>(
    dir: &Path,
    files: impl Iterator<Item = (&'a Path, &'a proto::File)>,
    user: Option<User>,
) -> io::Result<()> {
    make_dir(dir, 0o755, None, None)?;
    for (path, file) in files {
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        parents
            .iter()
            .rev()
            .try_for_each(|parent| make_dir(&dir.join(parent), 0o755, None, None))?;
        write_file(&dir.join(path), &file.content, file.mode, user)?;
    }
    Ok(())
}

/// Brings every volume under `root` up to date.
pub fn write_all(root: &Path, volumes: &[Volume], user: Option<User>) -> io::Result<()> {
    make_passage(root, user)?;
    volumes.iter().try_for_each(|volume| {
        let dir = root.join(&volume.name);
        let written = if is_scratch(volume) {
            make_owned(&dir, 0o777, user)
        } else {
            update(&dir, &volume.files, user)
        };
        written.map_err(|error| {
            io::Error::other(format!("cannot write the volume {}: {error}", volume.name))
        })
    })
}

/// Replaces a volume's files as a kubelet does, which is what programs that watch them expect: each version is a
/// directory, `..data` links to the current one, and each name links through that.
fn update(dir: &Path, files: &[proto::File], user: Option<User>) -> io::Result<()> {
    make_dir(dir, 0o755, None, None)?;
    let mut hasher = DefaultHasher::new();
    files.hash(&mut hasher);
    let version = format!("..{:016x}", hasher.finish());
    if optional(fs::read_link(dir.join("..data")))?
        .is_none_or(|current| current != Path::new(&version))
    {
        remove_tree(&dir.join(&version))?;
        write_tree(
            &dir.join(&version),
            files.iter().map(|file| (Path::new(&file.path), file)),
            user,
        )?;
        optional(fs::remove_file(dir.join("..next")))?;
        symlink(&version, dir.join("..next"))?;
        fs::rename(dir.join("..next"), dir.join("..data"))?;
    }

    let mut names: HashSet<_> = files
        .iter()
        .filter_map(|file| Path::new(&file.path).iter().next())
        .collect();
    for entry in fs::read_dir(dir)? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        if names.remove(&*name) || name == "..data" || name == *version {
            continue;
        } else if name.as_encoded_bytes().starts_with(b"..") {
            remove_tree(&path)?;
        } else if fs::read_link(&path).is_ok_and(|target| target.starts_with("..data")) {
            fs::remove_file(&path)?;
        }
    }
    names
        .into_iter()
        .try_for_each(|name| symlink(Path::new("..data").join(name), dir.join(name)))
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
        update(dir.path(), &files(&["old", "d/kept"], "1"), None).unwrap();
        fs::create_dir(dir.path().join("mount-point")).unwrap();
        update(dir.path(), &files(&["new", "d/kept"], "2"), None).unwrap();
        let mut names: Vec<_> = fs::read_dir(dir.path())
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect();
        let version = fs::read_link(dir.path().join("..data")).unwrap();
        names.retain(|name| *name != version);
        names.sort();
        assert_eq!(names, ["..data", "d", "mount-point", "new"]);
        assert_eq!(fs::read_to_string(dir.path().join("d/kept")).unwrap(), "2");
        assert_eq!(
            dir.path()
                .join("new")
                .metadata()
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o440
        );
    }

    #[test]
    fn a_reader_never_sees_part_of_a_file() {
        let dir = tempfile::tempdir().unwrap();
        let write = |round: u32| {
            update(
                dir.path(),
                &files(&["a"], &round.to_string().repeat(50_000)),
                None,
            )
            .unwrap()
        };
        write(100);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (101..300).for_each(write));
            while !writer.is_finished() {
                // As with a kubelet, a read that straddles the removal of the old version finds nothing.
                assert!(
                    optional(fs::read(dir.path().join("a")))
                        .unwrap()
                        .is_none_or(|content| content.len() == 150_000)
                );
            }
        });
    }
}
