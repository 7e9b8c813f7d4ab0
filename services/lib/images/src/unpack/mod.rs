//! Turns a layer's blob into a directory that overlayfs can mount with `userxattr`.

mod attributes;
mod compression;
mod entries;
mod overlay;
mod tree;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tar::EntryType;

pub(crate) use self::compression::{Compression, decompress};
use self::entries::{TarEntry, TarReader};
pub(crate) use self::tree::inside_layer;
use self::tree::{IfAbsent, Tree};
use crate::digest::{Digest, Verifier};
use crate::error::{FileContext, ImageError};
use crate::limits::MAX_LAYER_ENTRIES;
use crate::owners::Owners;

/// Sizes are counted as a disk would: in blocks, with a little for each entry that takes none.
const DISK_BLOCK: u64 = 4096;
const INODE: u64 = 512;

/// How much of an image's size limit its lower layers have used.
#[derive(Clone, Copy)]
pub(crate) struct SizeBudget {
    pub limit: u64,
    pub used: u64,
}

impl SizeBudget {
    pub fn spend(&mut self, bytes: u64) -> Result<(), ImageError> {
        self.used = self.used.saturating_add(bytes);
        if self.used > self.limit {
            return Err(ImageError::too_large(self.limit));
        }
        Ok(())
    }

    /// The most bytes to read of a layer's tar stream. Its headers and padding take no room on the
    /// disk, so the size limit alone would let an endless stream of them through.
    fn stream_limit(self) -> u64 {
        let left = self.limit.saturating_sub(self.used);
        left.saturating_mul(4).saturating_add(2 << 20)
    }
}

/// What is known of a layer once it is unpacked.
pub(crate) struct UnpackedLayer {
    pub size: u64,
    pub hides_below: bool,
}

/// Where a layer is to go.
pub(crate) struct Destination<'a> {
    /// An empty directory, which the caller deletes after an error.
    pub directory: &'a Path,
    /// The layers below, the topmost first.
    pub below: &'a [PathBuf],
    pub owners: Owners,
}

/// Unpacks a blob, checks it against its `diff_id`, and writes it through to the disk.
pub(crate) fn unpack(
    blob: impl Read,
    diff_id: &Digest,
    budget: SizeBudget,
    to: &Destination,
) -> Result<UnpackedLayer, ImageError> {
    let mut tree = Tree::new(to.directory, to.below, to.owners).cannot("prepare", to.directory)?;
    let size = read_verified(blob, diff_id, budget, |tar| fill(&mut tree, tar, budget))?;
    tree.finish().cannot("write", to.directory)?;
    Ok(UnpackedLayer {
        size,
        hides_below: tree.hides_below,
    })
}

/// Only checks a blob against its `diff_id`.
pub(crate) fn verify(
    blob: impl Read,
    diff_id: &Digest,
    budget: SizeBudget,
) -> Result<(), ImageError> {
    read_verified(blob, diff_id, budget, |_| Ok(()))
}

/// Passes the decompressed blob to `read`, and then checks all of it against its `diff_id`.
fn read_verified<T>(
    blob: impl Read,
    diff_id: &Digest,
    budget: SizeBudget,
    read: impl FnOnce(&mut dyn Read) -> Result<T, ImageError>,
) -> Result<T, ImageError> {
    let tar = decompress(blob).map_err(unreadable)?;
    let mut tar = Verifier::new(tar, diff_id).take(budget.stream_limit());
    let outcome = read(&mut tar).and_then(|value| {
        // The digest also covers the padding after the last entry.
        io::copy(&mut tar, &mut io::sink()).map_err(unreadable)?;
        Ok(value)
    });

    // A stream that the limit cut off makes `read` fail too, with a misleading error.
    if tar.limit() == 0 {
        return Err(ImageError::too_large(budget.limit));
    }
    let value = outcome?;
    tar.into_inner()
        .finish()
        .map_err(|error| error.about("checking its diff_id"))?;
    Ok(value)
}

/// Makes every entry, and returns the size of them all.
fn fill(tree: &mut Tree, tar: &mut dyn Read, mut budget: SizeBudget) -> Result<u64, ImageError> {
    let used_before = budget.used;
    let mut entries = TarReader::new(tar);
    let mut buffer = vec![0; 128 << 10];
    let mut count = 0;
    while let Some(entry) = entries.next_entry().map_err(unreadable)? {
        budget.spend(size_on_disk(&entry))?;
        let write = |file: &mut File| copy(&mut entries, file, &mut buffer);
        add(tree, &entry, write).cannot("unpack", &entry.path)?;

        let implied = std::mem::take(&mut tree.implied_directories);
        budget.spend(implied * DISK_BLOCK)?;
        count += 1 + implied;
        if count > MAX_LAYER_ENTRIES {
            return Err(ImageError::new(format!(
                "it has more entries than the limit of {MAX_LAYER_ENTRIES}; split it"
            )));
        }
    }
    Ok(budget.used - used_before)
}

/// Makes one entry. If it is a regular file, `write` fills it.
fn add(
    tree: &mut Tree,
    entry: &TarEntry,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let attributes = &entry.attributes;
    let path = inside_layer(&entry.path)?;
    let Some((directory, name)) = path.parent().zip(path.file_name()) else {
        if entry.kind != EntryType::Directory {
            return Err(io::Error::other("the layer's root must be a directory"));
        }
        // As under containerd, the layer does not set the mode and owner of /. An archive from
        // `tar -C DIR -c .` has DIR's there, which its author did not choose.
        return Ok(());
    };

    let parent = tree.open_parent(directory, IfAbsent::Create)?;
    if let Some(deleted) = name.as_bytes().strip_prefix(b".wh.") {
        return match deleted {
            b".wh..opq" => tree.make_opaque(&parent),
            b"" | b"." | b".." => Err(io::Error::other("it is a whiteout that names no file")),
            _ => tree.add_whiteout(&parent, OsStr::from_bytes(deleted)),
        };
    }

    match entry.kind {
        EntryType::Regular | EntryType::Continuous => {
            let mut file = tree.create_file(&parent, name)?;
            write(&mut file)?;
            tree.finish_file(&parent, name, &file, attributes)
        }
        EntryType::Directory => {
            tree.add_directory(&parent, name, attributes)?;
            Ok(())
        }
        EntryType::Symlink => tree.add_symlink(&parent, name, &entry.link_target, attributes),
        EntryType::Link => tree.add_hard_link(&parent, name, &entry.link_target),
        EntryType::Fifo => tree.add_fifo(&parent, name, attributes),
        // A user namespace cannot make devices, and a container gets its own /dev.
        EntryType::Char | EntryType::Block => Ok(()),
        EntryType::GNUSparse => Err(io::Error::other(
            "sparse tar entries are not supported; build the layer without tar's --sparse",
        )),
        other => Err(io::Error::other(format!(
            "its tar type '{}' is unknown",
            other.as_byte().escape_ascii()
        ))),
    }
}

/// As `io::copy`, whose own buffer is so small that system calls would take most of the time.
fn copy(content: &mut impl Read, file: &mut File, buffer: &mut [u8]) -> io::Result<()> {
    loop {
        match content.read(buffer)? {
            0 => return Ok(()),
            count => file.write_all(&buffer[..count])?,
        }
    }
}

fn size_on_disk(entry: &TarEntry) -> u64 {
    if entry.kind == EntryType::Directory {
        return DISK_BLOCK;
    }
    let blocks = entry.size.div_ceil(DISK_BLOCK);
    blocks.saturating_mul(DISK_BLOCK).max(INODE)
}

fn unreadable(error: io::Error) -> ImageError {
    ImageError::new(format!("cannot be read: {error}; build the image again"))
}
