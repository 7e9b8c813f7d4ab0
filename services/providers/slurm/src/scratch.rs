//! Temporary directories on one machine, which do not pile up when their owners are killed.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use farnode_pod_runner::files::remove_tree;

/// A directory that is younger may not have been locked yet.
const LOCKED_WITHIN: Duration = Duration::from_secs(60);

/// A private directory, which is deleted when this is dropped. Until then it is locked.
pub struct ScratchDir {
    pub path: PathBuf,
    _handle: File,
}

impl ScratchDir {
    /// Makes one in `parent`, and deletes those that the account's killed processes have left
    /// there.
    pub fn new(parent: &Path) -> io::Result<Self> {
        // `parent` may be shared between machines, and their locks may not be.
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let prefix = format!("farnode-slurm@{host}@");
        let made = tempfile::Builder::new()
            .prefix(&prefix)
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent);
        let path = made
            .map_err(|error| io::Error::other(format!("cannot use {}: {error}", parent.display())))?
            .keep();
        let handle = File::open(&path)?;
        // Where nothing can be locked, nothing is known to be abandoned.
        if handle.try_lock().is_ok() {
            for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
                if entry.file_name().to_string_lossy().starts_with(&prefix) {
                    let _ = remove_if_abandoned(&entry.path());
                }
            }
        }
        Ok(Self {
            path,
            _handle: handle,
        })
    }
}

fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    let is_ours = metadata.is_dir() && metadata.uid() == rustix::process::geteuid().as_raw();
    let age = metadata.modified()?.elapsed().unwrap_or_default();
    if is_ours && age > LOCKED_WITHIN && File::open(path)?.try_lock().is_ok() {
        remove_tree(path)?;
    }
    Ok(())
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        let _ = remove_tree(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_new_directory_clears_away_only_those_that_are_old_and_have_no_owner() {
        let parent = tempfile::tempdir().unwrap();
        let held = ScratchDir::new(parent.path()).unwrap();
        let abandoned = held.path.with_added_extension("abandoned");
        let young = held.path.with_added_extension("young");
        let foreign = parent.path().join("farnode-other");
        for path in [&abandoned, &young, &foreign] {
            fs::create_dir_all(path.join("files")).unwrap();
        }
        for path in [&held.path, &abandoned, &foreign] {
            File::open(path)
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH)
                .unwrap();
        }

        let own = ScratchDir::new(parent.path()).unwrap().path.clone();
        let left = [&held.path, &young, &foreign, &abandoned, &own].map(|path| path.exists());
        assert_eq!(left, [true, true, true, false, false]);
    }
}
