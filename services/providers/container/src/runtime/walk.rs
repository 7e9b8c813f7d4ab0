//! Visits every file of a tree that pods write to, and follows no link.

use std::{
    fs::{File, Metadata},
    io,
};

use rustix::fs::{Dir, Mode, OFlags, openat};

/// Each level takes two descriptors and a stack frame.
const MAX_DEPTH: usize = 512;

/// Calls `visit` for each entry below a directory, with a handle that only names that entry.
/// Entries that go meanwhile, or cannot be opened, are left out. It fails on a tree that is too deep.
pub fn walk(
    dir: &File,
    visit: &mut impl FnMut(&File, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    walk_at(dir, 0, visit)
}

fn walk_at(
    dir: &File,
    depth: usize,
    visit: &mut impl FnMut(&File, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    if depth > MAX_DEPTH {
        let why = format!("it has more than {MAX_DEPTH} levels of directories");
        return Err(io::Error::other(why));
    }
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(entries) = openat(dir, c".", flags, Mode::empty()).and_then(Dir::new) else {
        return Ok(());
    };
    for entry in entries.map_while(Result::ok) {
        if matches!(entry.file_name().to_bytes(), b"." | b"..") {
            continue;
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(handle) = openat(dir, entry.file_name(), flags, Mode::empty()).map(File::from)
        else {
            continue;
        };
        let Ok(metadata) = handle.metadata() else {
            continue;
        };
        visit(&handle, &metadata)?;
        if metadata.is_dir() {
            walk_at(&handle, depth + 1, visit)?;
        }
    }
    Ok(())
}
