//! Makes a layer's files.
//!
//! Nothing can be written outside the layer, because the kernel never follows a link for us. Each
//! file is made by its bare name in an open directory, and each directory is opened with
//! `RESOLVE_BENEATH` and `RESOLVE_NO_SYMLINKS`. [`Tree::open_parent`] follows the layer's own
//! links itself, as if the layer were the root, so it knows where each directory really is.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timestamps};
use rustix::io::Errno;

use super::attributes::Attributes;
use super::overlay::{self, file_type, stat_entry};
use crate::limits::{MAX_DIRECTORY_PATHS_BYTES, MAX_PATH_BYTES, MAX_PATH_DEPTH};
use crate::owners::Owners;
use crate::remove::{open_directory, remove_tree_at};

/// As many symbolic links as Linux follows in one path.
const MAX_LINKS_FOLLOWED: usize = 40;

/// A layer's directory while it is filled.
pub(super) struct Tree {
    root: OwnedFd,
    /// The roots of the layers below, the topmost first.
    below: Vec<OwnedFd>,
    owners: Owners,
    /// Directories get their modes and times last: filling one needs write access and changes its
    /// time.
    directories: BTreeMap<PathBuf, (Mode, Timestamps)>,
    directory_paths_bytes: usize,
    /// How many parents have been made that the archive left out.
    pub implied_directories: u64,
    /// Whether the root is opaque. overlayfs ignores that mark on a root, so the mount itself must
    /// leave out the layers below.
    pub hides_below: bool,
}

/// An open directory of the layer, and its path without symbolic links.
pub(super) struct LayerDirectory {
    fd: OwnedFd,
    path: PathBuf,
}

/// What to do about a directory that is not there.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfAbsent {
    Create,
    Fail,
}

impl Tree {
    /// Starts in an empty directory.
    pub fn new(root: &Path, below: &[PathBuf], owners: Owners) -> io::Result<Self> {
        let open = |path: &Path| File::open(path).map(OwnedFd::from);
        let below = below.iter().map(|path| open(path));
        let mut tree = Self {
            root: open(root)?,
            below: below.collect::<io::Result<_>>()?,
            owners,
            directories: BTreeMap::new(),
            directory_paths_bytes: 0,
            implied_directories: 0,
            hides_below: false,
        };
        let root = tree.open(Path::new(""))?;
        tree.set_directory_attributes(&root, &Attributes::of_plain_directory())?;
        Ok(tree)
    }

    /// Opens the directory at a path, following the layer's symbolic links within the layer.
    pub fn open_parent(&mut self, path: &Path, if_absent: IfAbsent) -> io::Result<LayerDirectory> {
        if let Ok(parent) = self.open(path) {
            return Ok(parent);
        }

        // The path has a link or a missing directory, so walk it one name at a time.
        let mut current = self.open(Path::new(""))?;
        let mut pending: Vec<OsString> = path.iter().rev().map(OsStr::to_owned).collect();
        let mut links_followed = 0;
        while let Some(name) = pending.pop() {
            current = match name.as_bytes() {
                b"." => current,
                b"/" => self.open(Path::new(""))?,
                b".." => self.open(current.path.parent().unwrap_or(Path::new("")))?,
                _ => match current.type_of(&name)? {
                    Some(FileType::Directory) => current.open_child(&name)?,
                    Some(FileType::Symlink) if links_followed < MAX_LINKS_FOLLOWED => {
                        links_followed += 1;
                        let target = fs::readlinkat(&current.fd, &name, Vec::new())?;
                        let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                        pending.extend(target.iter().rev().map(OsStr::to_owned));
                        current
                    }
                    Some(FileType::Symlink) => return Err(Errno::LOOP.into()),
                    // A character device is a whiteout, so it counts as absent.
                    None | Some(FileType::CharacterDevice) if if_absent == IfAbsent::Create => {
                        self.imply_directory(&current, &name)?
                    }
                    None => return Err(Errno::NOENT.into()),
                    Some(_) => return Err(Errno::NOTDIR.into()),
                },
            };
        }
        Ok(current)
    }

    /// Makes a directory, or gives new attributes to one that the layer has already.
    pub fn add_directory(
        &mut self,
        parent: &LayerDirectory,
        name: &OsStr,
        attributes: &Attributes,
    ) -> io::Result<LayerDirectory> {
        let existing = parent.type_of(name)?;
        if existing != Some(FileType::Directory) {
            self.clear(parent, name)?;
            fs::mkdirat(&parent.fd, name, Mode::RWXU)?;
        }

        let directory = parent.open_child(name)?;
        if existing.is_some_and(|kind| kind != FileType::Directory) {
            // The file or whiteout that was here had already deleted the lower directory.
            overlay::make_opaque(&directory.fd)?;
        }
        self.set_directory_attributes(&directory, attributes)?;
        Ok(directory)
    }

    /// Makes an empty file. [`Self::finish_file`] follows once it is written.
    pub fn create_file(&mut self, parent: &LayerDirectory, name: &OsStr) -> io::Result<File> {
        self.clear(parent, name)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(fs::openat(&parent.fd, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    pub fn finish_file(
        &self,
        parent: &LayerDirectory,
        name: &OsStr,
        file: &File,
        attributes: &Attributes,
    ) -> io::Result<()> {
        attributes.set_owner(&parent.fd, name, self.owners)?;
        attributes.set_xattrs(file)?;
        fs::fchmod(file, attributes.permissions())?;
        Ok(fs::futimens(file, &attributes.times())?)
    }

    pub fn add_symlink(
        &mut self,
        parent: &LayerDirectory,
        name: &OsStr,
        target: &Path,
        attributes: &Attributes,
    ) -> io::Result<()> {
        self.clear(parent, name)?;
        fs::symlinkat(target, &parent.fd, name)?;
        attributes.set_owner(&parent.fd, name, self.owners)?;
        parent.set_times(name, attributes)
    }

    pub fn add_fifo(
        &mut self,
        parent: &LayerDirectory,
        name: &OsStr,
        attributes: &Attributes,
    ) -> io::Result<()> {
        self.clear(parent, name)?;
        fs::mknodat(&parent.fd, name, FileType::Fifo, Mode::RUSR, 0)?;
        attributes.set_owner(&parent.fd, name, self.owners)?;
        fs::chmodat(&parent.fd, name, attributes.permissions(), AtFlags::empty())?;
        parent.set_times(name, attributes)
    }

    pub fn add_hard_link(
        &mut self,
        parent: &LayerDirectory,
        name: &OsStr,
        to: &Path,
    ) -> io::Result<()> {
        let not_here = || io::Error::other("it is a hard link to a file that is not in its layer");
        let target = inside_layer(to).map_err(|_| not_here())?;
        let target_name = target.file_name().ok_or_else(not_here)?;
        let directory = target.parent().ok_or_else(not_here)?;
        let directory = self
            .open_parent(directory, IfAbsent::Fail)
            .map_err(|_| not_here())?;
        let stat = stat_entry(&directory.fd, target_name)?;
        if stat.as_ref().is_none_or(overlay::is_whiteout) {
            return Err(not_here());
        }
        let is_link_to_itself = directory.path == parent.path && target_name == name;
        if is_link_to_itself {
            return Ok(());
        }

        self.clear(parent, name)?;
        let flags = AtFlags::empty();
        fs::linkat(&directory.fd, target_name, &parent.fd, name, flags)?;
        Ok(())
    }

    /// Deletes the lower layers' file of this name. This layer's own stays.
    pub fn add_whiteout(&mut self, parent: &LayerDirectory, name: &OsStr) -> io::Result<()> {
        match parent.type_of(name)? {
            Some(FileType::Directory) => self.make_opaque(&parent.open_child(name)?),
            Some(_) => Ok(()),
            // There is nothing to hide. Make no whiteout, since overlayfs lists one as a broken
            // entry in a directory that only one layer has.
            None if self.look_up(&parent.path.join(name))?.is_none() => Ok(()),
            None => Ok(overlay::make_whiteout(&parent.fd, name)?),
        }
    }

    /// Hides what the lower layers have in this directory.
    pub fn make_opaque(&mut self, directory: &LayerDirectory) -> io::Result<()> {
        if directory.path.as_os_str().is_empty() {
            self.hides_below = true;
            self.below.clear();
            return Ok(());
        }
        Ok(overlay::make_opaque(&directory.fd)?)
    }

    /// Gives the directories their modes and times, children first, and writes all to the disk.
    pub fn finish(&self) -> io::Result<()> {
        for (path, (mode, times)) in self.directories.iter().rev() {
            let directory = self.open(path)?;
            fs::fchmod(&directory.fd, *mode)?;
            fs::futimens(&directory.fd, times)?;
        }
        Ok(fs::syncfs(&self.root)?)
    }

    /// Opens a directory whose path has no symbolic link.
    fn open(&self, path: &Path) -> io::Result<LayerDirectory> {
        let is_root = path.as_os_str().is_empty();
        let relative = if is_root { Path::new(".") } else { path };
        Ok(LayerDirectory {
            fd: open_directory(&self.root, relative.as_os_str())?,
            path: path.to_owned(),
        })
    }

    fn look_up(&self, path: &Path) -> io::Result<Option<fs::Stat>> {
        let layers = std::iter::once(&self.root).chain(&self.below);
        Ok(overlay::look_up(layers, path)?)
    }

    /// Makes a parent that the archive left out. In the overlay its attributes replace those of
    /// the lower layers' directory, so it copies them.
    fn imply_directory(
        &mut self,
        parent: &LayerDirectory,
        name: &OsStr,
    ) -> io::Result<LayerDirectory> {
        let attributes = match self.look_up(&parent.path.join(name))? {
            Some(stat) if file_type(&stat) == FileType::Directory => Attributes::copied_from(&stat),
            _ => Attributes::of_plain_directory(),
        };
        self.implied_directories += 1;
        self.add_directory(parent, name, &attributes)
    }

    /// Sets a directory's owner and extended attributes, and notes its mode and times for
    /// [`Self::finish`].
    fn set_directory_attributes(
        &mut self,
        directory: &LayerDirectory,
        attributes: &Attributes,
    ) -> io::Result<()> {
        attributes.set_owner(&directory.fd, ".".as_ref(), self.owners)?;
        attributes.set_xattrs(&directory.fd)?;

        let deferred = (attributes.permissions(), attributes.times());
        let earlier = self.directories.insert(directory.path.clone(), deferred);
        if earlier.is_none() {
            self.directory_paths_bytes += directory.path.as_os_str().len();
        }
        if self.directory_paths_bytes > MAX_DIRECTORY_PATHS_BYTES {
            return Err(io::Error::other(format!(
                "the paths of the layer's directories are above the limit of \
                 {MAX_DIRECTORY_PATHS_BYTES} bytes"
            )));
        }
        Ok(())
    }

    /// Removes what an earlier entry made under this name, since the last entry wins.
    fn clear(&mut self, parent: &LayerDirectory, name: &OsStr) -> io::Result<()> {
        remove_tree_at(&parent.fd, name)?;

        let removed = parent.path.join(name);
        let removed_directories: Vec<PathBuf> = self
            .directories
            .range(removed.clone()..)
            .map(|(path, _)| path)
            .take_while(|path| path.starts_with(&removed))
            .cloned()
            .collect();
        for path in removed_directories {
            self.directories.remove(&path);
        }
        Ok(())
    }
}

impl LayerDirectory {
    /// The type of an entry, if there is one. A symbolic link is not followed.
    fn type_of(&self, name: &OsStr) -> io::Result<Option<FileType>> {
        Ok(stat_entry(&self.fd, name)?.as_ref().map(file_type))
    }

    fn open_child(&self, name: &OsStr) -> io::Result<Self> {
        let path = self.path.join(name);
        if path.as_os_str().len() > MAX_PATH_BYTES || path.iter().count() > MAX_PATH_DEPTH {
            return Err(io::Error::other(format!(
                "its path is above the limit of {MAX_PATH_DEPTH} directories \
                 or {MAX_PATH_BYTES} bytes"
            )));
        }
        let fd = open_directory(&self.fd, name)?;
        Ok(Self { fd, path })
    }

    fn set_times(&self, name: &OsStr, attributes: &Attributes) -> io::Result<()> {
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        Ok(fs::utimensat(&self.fd, name, &attributes.times(), flags)?)
    }
}

/// An archive's path, relative to its root and without `.` or `..`. It fails if `..` leads out.
pub(crate) fn inside_layer(path: &Path) -> io::Result<PathBuf> {
    let mut inside = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => inside.push(name),
            Component::ParentDir => {
                if !inside.pop() {
                    return Err(io::Error::other("its path leads outside the archive"));
                }
            }
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    Ok(inside)
}
