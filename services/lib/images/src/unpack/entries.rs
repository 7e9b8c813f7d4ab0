//! Reads a layer's tar entries.
//!
//! The tar crate decodes each header, but its iterator does not suit layers. It buffers extension
//! headers without a limit, loses those whose value has a line feed, as a file capability may, and
//! fails on an archive whose last entry is not padded, as umoci writes them.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::Timespec;
use tar::{EntryType, Header};

use super::attributes::Attributes;
use crate::limits::{MAX_EXTENSION_BYTES, MAX_PATH_BYTES};

const BLOCK: u64 = 512;

/// A tar entry, with its extension headers applied.
pub(super) struct TarEntry {
    pub kind: EntryType,
    pub path: PathBuf,
    pub link_target: PathBuf,
    /// How many bytes of content follow.
    pub size: u64,
    pub attributes: Attributes,
}

/// A key and its value from an extension header, which overrides a field of the next entry.
type PaxRecord = (String, Vec<u8>);

/// A tar stream. Reading it gives the content of the latest entry.
pub(super) struct TarReader<R> {
    stream: R,
    /// How many bytes of the latest entry's content have yet to be read.
    unread: u64,
    /// How many bytes after that content fill up its last block.
    padding: u64,
}

impl<R: Read> TarReader<R> {
    pub fn new(stream: R) -> Self {
        Self {
            stream,
            unread: 0,
            padding: 0,
        }
    }

    /// Skips what is left of the latest entry, and reads the next. `None` at the archive's end.
    pub fn next_entry(&mut self) -> io::Result<Option<TarEntry>> {
        let mut records = Vec::new();
        let mut extension_bytes: u64 = 0;
        while let Some(header) = self.next_header()? {
            let kind = header.entry_type();
            let is_extension = matches!(
                kind,
                EntryType::XHeader
                    | EntryType::XGlobalHeader
                    | EntryType::GNULongName
                    | EntryType::GNULongLink
            );
            if !is_extension {
                let entry = TarEntry::new(&header, records)?;
                self.expect_content(entry.size);
                return Ok(Some(entry));
            }

            let size = header.entry_size()?;
            extension_bytes = extension_bytes.saturating_add(size.max(BLOCK));
            if extension_bytes > MAX_EXTENSION_BYTES {
                return Err(io::Error::other(format!(
                    "a tar extension header is above the limit of {MAX_EXTENSION_BYTES} bytes"
                )));
            }

            self.expect_content(size);
            let mut content = Vec::new();
            self.read_to_end(&mut content)?;
            match kind {
                EntryType::XHeader => records.extend(pax_records(&content).ok_or_else(bad_pax)?),
                EntryType::GNULongName => records.push(("path".into(), until_nul(content))),
                EntryType::GNULongLink => records.push(("linkpath".into(), until_nul(content))),
                // Docker and containerd ignore global headers too.
                _ => {}
            }
        }
        Ok(None)
    }

    fn expect_content(&mut self, size: u64) {
        self.unread = size;
        self.padding = (BLOCK - size % BLOCK) % BLOCK;
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        // Skip the unread content of the latest entry, and its padding.
        io::copy(self, &mut io::sink())?;
        let mut padding = self.stream.by_ref().take(self.padding);
        io::copy(&mut padding, &mut io::sink())?;

        let mut block = Vec::with_capacity(BLOCK as usize);
        self.stream.by_ref().take(BLOCK).read_to_end(&mut block)?;
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        if block.len() < BLOCK as usize {
            return Err(truncated());
        }

        let mut header = Header::from_byte_slice(&block).clone();
        let stated = header.cksum().ok();
        header.set_cksum();
        if stated != header.cksum().ok() {
            return Err(io::Error::other(
                "it is not a tar archive, plain or compressed with gzip or zstd",
            ));
        }
        Ok(Some(header))
    }
}

impl<R: Read> Read for TarReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let count = self.stream.by_ref().take(self.unread).read(buffer)?;
        if count == 0 {
            return Err(truncated());
        }
        self.unread -= count as u64;
        Ok(count)
    }
}

impl TarEntry {
    fn new(header: &Header, records: Vec<PaxRecord>) -> io::Result<Self> {
        let fields = header.as_old();
        let mut entry = Self {
            kind: header.entry_type(),
            path: to_path(header.path_bytes().into_owned())?,
            link_target: to_path(header.link_name_bytes().unwrap_or_default().into_owned())?,
            size: zero_if_blank(&fields.size, header.entry_size())?,
            attributes: Attributes {
                mode: zero_if_blank(&fields.mode, header.mode())? & 0o7777,
                uid: zero_if_blank(&fields.uid, header.uid())?,
                gid: zero_if_blank(&fields.gid, header.gid())?,
                modified: Timespec {
                    tv_sec: zero_if_blank(&fields.mtime, header.mtime())?.cast_signed(),
                    tv_nsec: 0,
                },
                xattrs: Vec::new(),
            },
        };
        for (key, value) in records {
            entry.apply(&key, value)?;
        }

        let ends_in_slash = entry.path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if entry.kind.is_file() && ends_in_slash {
            // Old archives have no type for directories.
            entry.kind = EntryType::Directory;
        }
        if !matches!(entry.kind, EntryType::Regular | EntryType::Continuous) {
            // Go's tar, which wrote most layers, ignores the size of other types.
            entry.size = 0;
        }
        Ok(entry)
    }

    fn apply(&mut self, key: &str, value: Vec<u8>) -> io::Result<()> {
        if let Some(name) = key.strip_prefix("SCHILY.xattr.") {
            self.attributes.xattrs.push((name.to_owned(), value));
            return Ok(());
        }

        let text = str::from_utf8(&value).unwrap_or_default();
        let number = || text.parse().map_err(|_| bad_pax());
        match key {
            _ if value.is_empty() => {}
            "path" => self.path = to_path(value)?,
            "linkpath" => self.link_target = to_path(value)?,
            "size" => self.size = number()?,
            "uid" => self.attributes.uid = number()?,
            "gid" => self.attributes.gid = number()?,
            "mtime" => self.attributes.modified = pax_time(text).ok_or_else(bad_pax)?,
            _ if key.starts_with("GNU.sparse.") => self.kind = EntryType::GNUSparse,
            _ => {}
        }
        Ok(())
    }
}

/// Splits records of the form `LENGTH KEY=VALUE\n`, where the length counts the whole record.
fn pax_records(mut content: &[u8]) -> Option<Vec<PaxRecord>> {
    let mut records = Vec::new();
    while !content.is_empty() {
        let space = content.iter().position(|byte| *byte == b' ')?;
        let length: usize = str::from_utf8(&content[..space]).ok()?.parse().ok()?;
        let record = content.get(space + 1..length)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|byte| *byte == b'=')?;
        let key = String::from_utf8_lossy(&record[..equals]).into_owned();
        records.push((key, record[equals + 1..].to_vec()));
        content = &content[length..];
    }
    Some(records)
}

/// Reads `SECONDS[.FRACTION]`.
fn pax_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    // Pad the fraction with zeros, or cut it, to nine digits.
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec {
        tv_sec: seconds.parse().ok()?,
        tv_nsec: nanoseconds.into(),
    })
}

/// A header's number. A blank field, which the tar crate refuses, counts as zero.
fn zero_if_blank<T: Default>(field: &[u8], parsed: io::Result<T>) -> io::Result<T> {
    if field.iter().all(|byte| matches!(byte, 0 | b' ')) {
        return Ok(T::default());
    }
    parsed
}

fn until_nul(bytes: Vec<u8>) -> Vec<u8> {
    bytes.into_iter().take_while(|byte| *byte != 0).collect()
}

fn to_path(bytes: Vec<u8>) -> io::Result<PathBuf> {
    if bytes.len() > MAX_PATH_BYTES {
        return Err(io::Error::other(format!(
            "a path is longer than the limit of {MAX_PATH_BYTES} bytes"
        )));
    }
    Ok(OsString::from_vec(bytes).into())
}

fn bad_pax() -> io::Error {
    io::Error::other("a tar extension header is malformed")
}

fn truncated() -> io::Error {
    io::Error::other("its tar archive ends in the middle of an entry")
}
