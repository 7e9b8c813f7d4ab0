//! Makes files and directories that only their owner can read.

use std::{
    fs::{self, DirBuilder, File},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use crate::error::{DevError, Explain};

/// Creates the directory and its parents, and returns its path. One that exists keeps its mode.
pub fn private_dir(path: &Path) -> Result<PathBuf, DevError> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .explain(format_args!("cannot create {}", path.display()))?;
    Ok(path.to_owned())
}

/// Writes a draft and renames it, so that no reader sees half a file.
pub fn write_private(path: &Path, text: &str) -> Result<(), DevError> {
    let draft = path.with_added_extension("new");
    let write = || {
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&draft)?;
        file.write_all(text.as_bytes())?;
        fs::rename(&draft, path)
    };
    write().explain(format_args!("cannot write {}", path.display()))
}
