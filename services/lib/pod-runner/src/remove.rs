//! Deletes a directory tree whose shape and permissions a pod has chosen.
//!
//! `fs::remove_dir_all` takes a stack frame and a descriptor for each level, and a pod can make a
//! million levels. Here, what lies too deep is moved to the top, and deleted from there.

use std::{
    ffi::CString,
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use farnode_core::error::if_present;
use jiff::Timestamp;
use rustix::{
    fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, chmodat, openat, renameat, statat, unlinkat},
    path::Arg,
};

const MAX_DEPTH: u32 = 64;

/// Deletes a tree, however deep, and even if it has read-only directories. Links are not followed,
/// and a tree that does not exist is no error.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let Some(kind) = if_present(unlock(CWD, path))? else {
        return Ok(());
    };
    if !kind.is_dir() {
        return fs::remove_file(path);
    }
    let top = open_dir(CWD, path)?;
    let mut has_entries = true;
    while has_entries {
        has_entries = clear(&top, &top, 0)?;
    }
    fs::remove_dir(path)
}

/// Deletes what is in `dir`, and says whether some of it was moved to `top` instead.
fn clear(dir: &OwnedFd, top: &OwnedFd, depth: u32) -> io::Result<bool> {
    let mut has_moved = false;
    for name in names(dir)? {
        if !unlock(dir, &*name)?.is_dir() {
            unlinkat(dir, &name, AtFlags::empty())?;
        } else if depth < MAX_DEPTH {
            has_moved |= clear(&open_dir(dir, &name)?, top, depth + 1)?;
            unlinkat(dir, &name, AtFlags::REMOVEDIR)?;
        } else {
            let unused_name = format!("deep-{}", Timestamp::now().as_nanosecond());
            renameat(dir, &name, top, unused_name)?;
            has_moved = true;
        }
    }
    Ok(has_moved)
}

/// The type of an entry. If it is a directory that its owner cannot change, the owner is given that
/// permission.
fn unlock(parent: impl AsFd, name: impl Arg + Copy) -> io::Result<FileType> {
    let mode = statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
    let kind = FileType::from_raw_mode(mode);
    let is_locked = kind.is_dir() && !Mode::from_raw_mode(mode).contains(Mode::RWXU);
    // Root needs no permission. It must not call chmod either, since the pod could have swapped
    // the directory for a link, which chmod would follow.
    if is_locked && !rustix::process::geteuid().is_root() {
        chmodat(&parent, name, Mode::RWXU, AtFlags::empty())?;
    }
    Ok(kind)
}

fn open_dir(parent: impl AsFd, name: impl Arg) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?)
}

fn names(dir: &OwnedFd) -> io::Result<Vec<CString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(dir)? {
        let name = entry?.file_name().to_owned();
        if !matches!(name.as_bytes(), b"." | b"..") {
            names.push(name);
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use rustix::fs::{fchmod, mkdirat};

    use super::*;

    #[test]
    fn a_deep_and_read_only_tree_goes_and_what_its_links_lead_to_stays() {
        let root = tempfile::tempdir().unwrap();
        let tree = root.path().join("tree");
        let outside = root.path().join("outside/precious");
        fs::create_dir_all(&outside).unwrap();
        fs::create_dir(&tree).unwrap();
        symlink("../outside", tree.join("link")).unwrap();
        let mut dir = open_dir(CWD, &tree).unwrap();
        for _ in 0..30_000 {
            mkdirat(&dir, "d", Mode::RWXU).unwrap();
            fchmod(&dir, Mode::RUSR | Mode::XUSR).unwrap();
            dir = open_dir(&dir, "d").unwrap();
        }
        drop(dir);

        remove_tree(&tree).unwrap();
        assert!(!tree.exists() && outside.exists());
        remove_tree(&tree).unwrap();
    }
}
