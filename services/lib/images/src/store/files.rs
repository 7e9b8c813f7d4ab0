//! File operations whose errors name the file. Those called `synced` survive a power cut.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::error::{FileContext, ImageError};
use crate::remove::remove_tree_at;

pub(super) fn entries_of(directory: &Path) -> Result<Vec<PathBuf>, ImageError> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory).cannot("list", directory)? {
        paths.push(entry.cannot("list", directory)?.path());
    }
    Ok(paths)
}

/// Deletes a file, or a directory with all that is in it.
pub(super) fn delete(path: &Path) -> Result<(), ImageError> {
    let parent = open_parent(path)?;
    let name = path.file_name().unwrap_or_default();
    remove_tree_at(&parent.into(), name).cannot("delete", path)
}

pub(super) fn write_synced(path: &Path, content: &[u8]) -> Result<(), ImageError> {
    let mut file = File::create(path).cannot("create", path)?;
    file.write_all(content).cannot("write", path)?;
    file.sync_all().cannot("write", path)
}

pub(super) fn rename_synced(from: &Path, to: &Path) -> Result<(), ImageError> {
    fs::rename(from, to).cannot("create", to)?;
    open_parent(to)?.sync_all().cannot("write", to)
}

pub(super) fn sync_directory(path: &Path) -> Result<(), ImageError> {
    let directory = File::open(path).cannot("open", path)?;
    directory.sync_all().cannot("write", path)
}

fn open_parent(path: &Path) -> Result<File, ImageError> {
    let parent = path.parent().unwrap_or(path);
    File::open(parent).cannot("open", parent)
}
