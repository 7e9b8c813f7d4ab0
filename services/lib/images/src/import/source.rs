//! Reads the files of an import, whether they are in a directory or in a tar archive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use farnode_core::error::if_present;
use tar::EntryType;

use crate::error::{FileContext, ImageError, short_path};
use crate::limits::check_size;
use crate::store::{ImageStore, Scratch};
use crate::unpack::{Compression, decompress, inside_layer};

/// The directory or archive that is being imported.
pub(super) enum ImportSource {
    Directory(PathBuf),
    Archive {
        /// A plain tar file.
        path: PathBuf,
        members: BTreeMap<PathBuf, ArchiveMember>,
        /// Where a compressed archive has been copied to.
        _scratch: Option<Scratch>,
    },
}

/// Where an archive keeps a file's content.
pub(super) enum ArchiveMember {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` stores a repeated layer as a link to the first.
    Link(PathBuf),
}

impl ImportSource {
    /// Opens a directory or an archive. Members are read by seeking, so a compressed archive or a
    /// pipe is first copied into the store, up to the size limit.
    pub fn open(path: &Path, store: &ImageStore, size_limit: u64) -> Result<Self, ImageError> {
        if path.is_dir() {
            return Ok(Self::Directory(path.to_owned()));
        }

        let file = File::open(path).cannot("open", path)?;
        let mut start = [0; 4];
        let is_seekable = file.read_exact_at(&mut start, 0).is_ok();
        if is_seekable && Compression::of(&start) == Compression::None {
            return Self::archive(path.to_owned(), None);
        }

        let scratch = store.scratch()?;
        let copy_path = scratch.join("archive.tar");
        let mut copy = File::create(&copy_path).cannot("create", &copy_path)?;
        let mut plain = decompress(file).cannot("read", path)?.take(size_limit);
        io::copy(&mut plain, &mut copy).cannot("decompress", path)?;
        if plain.limit() == 0 {
            return Err(ImageError::too_large(size_limit));
        }
        Self::archive(copy_path, Some(scratch))
    }

    fn archive(path: PathBuf, scratch: Option<Scratch>) -> Result<Self, ImageError> {
        let file = File::open(&path).cannot("open", &path)?;
        let members = list_members(file).map_err(|_| {
            ImageError::new(
                "this is not a whole tar archive; give an OCI layout or a `docker save`",
            )
        })?;
        Ok(Self::Archive {
            path,
            members,
            _scratch: scratch,
        })
    }

    /// A file's content, whose `limit` is its size. `None` means that there is no such file.
    pub fn find(&self, name: &Path) -> Result<Option<io::Take<File>>, ImageError> {
        let name = inside_layer(name).cannot("read", name)?;
        match self {
            Self::Directory(root) => {
                let path = root.join(name);
                let Some(file) = if_present(File::open(&path)).cannot("open", &path)? else {
                    return Ok(None);
                };
                let size = file.metadata().cannot("examine", &path)?.len();
                Ok(Some(file.take(size)))
            }
            Self::Archive { path, members, .. } => {
                let member = match members.get(&name) {
                    Some(ArchiveMember::Link(target)) => members.get(target),
                    other => other,
                };
                let Some(ArchiveMember::File { offset, size }) = member else {
                    return Ok(None);
                };
                let mut file = File::open(path).cannot("open", path)?;
                file.seek(SeekFrom::Start(*offset)).cannot("read", path)?;
                Ok(Some(file.take(*size)))
            }
        }
    }

    pub fn open_file(&self, name: &Path) -> Result<io::Take<File>, ImageError> {
        let missing = || {
            ImageError::new(format!(
                "{} is missing; save the image again",
                short_path(name)
            ))
        };
        self.find(name)?.ok_or_else(missing)
    }

    /// The whole of a file that has at most so many bytes.
    pub fn read(&self, name: &Path, limit: u64) -> Result<Vec<u8>, ImageError> {
        let mut file = self.open_file(name)?;
        check_size(&format!("file {}", short_path(name)), file.limit(), limit)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).cannot("read", name)?;
        Ok(bytes)
    }
}

fn list_members(file: File) -> io::Result<BTreeMap<PathBuf, ArchiveMember>> {
    let length = file.metadata()?.len();
    let mut members = BTreeMap::new();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        // The reader seeks past the end of a cut archive, and takes that for its proper end.
        if entry.raw_file_position().saturating_add(entry.size()) > length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let name = inside_layer(&entry.path()?)?;
        let target = entry.link_name()?.unwrap_or_default();
        let member = match entry.header().entry_type() {
            EntryType::Regular => ArchiveMember::File {
                offset: entry.raw_file_position(),
                size: entry.size(),
            },
            EntryType::Link => ArchiveMember::Link(inside_layer(&target)?),
            EntryType::Symlink => {
                ArchiveMember::Link(inside_layer(&name.with_file_name(&*target))?)
            }
            _ => continue,
        };
        members.insert(name, member);
    }
    Ok(members)
}
