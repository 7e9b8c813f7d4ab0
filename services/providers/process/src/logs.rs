//! A run's log file, in the CRI format: `TIME STREAM F|P TEXT`, where P marks a line that is not finished.
//!
//! A file that follows a rotation begins with `# N`, the number of rotations, so that a reader can tell if it has
//! missed one.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use farnode_provider_kit::logs::{Entry, Renderer};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::state::private_dir;

/// At this size `RUN.log` becomes `RUN.log.1`, in place of the last one.
const ROTATE_BYTES: usize = 10 << 20;

/// The entries in some whole lines of a log file.
pub fn entries(lines: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    lines.split(|byte| *byte == b'\n').filter_map(|line| {
        let mut fields = line.splitn(4, |byte| *byte == b' ');
        let (time, tag) = (
            str::from_utf8(fields.next()?).ok()?.parse().ok()?,
            fields.nth(1)?,
        );
        Some(Entry {
            time,
            ends_line: tag == b"F",
            text: fields.next()?,
        })
    })
}

/// The number of rotations before a file that begins with these lines.
pub fn rotations(lines: &[u8]) -> Option<u64> {
    str::from_utf8(
        lines
            .strip_prefix(b"# ")?
            .split(|byte| *byte == b'\n')
            .next()?,
    )
    .ok()?
    .parse()
    .ok()
}

pub struct Log {
    path: PathBuf,
    /// The open file, its size, and the number of rotations.
    file: Mutex<(File, usize, u64)>,
}

impl Log {
    /// Starts the log of a run. Only the run before it keeps its own.
    pub fn create(dir: &Path, run: u32) -> io::Result<Self> {
        private_dir(dir)?;
        if let Some(old) = run.checked_sub(2) {
            ["log", "log.1"]
                .iter()
                .for_each(|suffix| drop(fs::remove_file(dir.join(format!("{old}.{suffix}")))));
        }
        let path = dir.join(format!("{run}.log"));
        Ok(Self {
            file: Mutex::new((File::create(&path)?, 0, 0)),
            path,
        })
    }

    /// Logs a stream until it ends, and passes each piece on to `also`. Output that cannot be written is dropped, so
    /// that a full disk stalls no pod.
    pub async fn copy(
        &self,
        stream: &str,
        source: Option<impl AsyncRead + Unpin>,
        also: impl AsyncFn(&[u8]),
    ) {
        let (Some(mut source), mut buffer) = (source, vec![0; 16 << 10]) else {
            return;
        };
        while let Ok(length @ 1..) = source.read(&mut buffer).await {
            let _ = self.append(stream, &buffer[..length]);
            also(&buffer[..length]).await;
        }
    }

    /// The end of what was printed: 80 lines or 2,048 bytes, whichever is less.
    pub fn tail(&self) -> Vec<u8> {
        let (mut renderer, mut text) = (Renderer::new(&Default::default(), 0), Vec::new());
        let file = fs::read(&self.path).unwrap_or_default();
        entries(&file).for_each(|entry| renderer.render(&entry, &mut text));
        let lines: usize = text
            .split_inclusive(|byte| *byte == b'\n')
            .rev()
            .take(80)
            .map(<[u8]>::len)
            .sum();
        text.split_off(text.len() - lines.min(2048))
    }

    pub fn append(&self, stream: &str, output: &[u8]) -> io::Result<()> {
        let (mut entries, now) = (Vec::new(), format!("{:.9}", Timestamp::now()));
        for line in output.split_inclusive(|byte| *byte == b'\n') {
            let (tag, text) = line
                .strip_suffix(b"\n")
                .map_or(('P', line), |text| ('F', text));
            write!(entries, "{now} {stream} {tag} ")?;
            entries.extend_from_slice(text);
            entries.push(b'\n');
        }
        let (file, size, rotations) = &mut *self.file.lock();
        if *size + entries.len() > ROTATE_BYTES {
            fs::rename(&self.path, self.path.with_extension("log.1"))?;
            (*file, *size, *rotations) = (File::create(&self.path)?, 0, *rotations + 1);
            entries.splice(..0, format!("# {rotations}\n").into_bytes());
        }
        *size += entries.len();
        file.write_all(&entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_tagged_and_files_stay_bounded() {
        let dir = tempfile::tempdir().unwrap();
        Log::create(dir.path(), 0)
            .unwrap()
            .append("stdout", b"one\n\ntw")
            .unwrap();
        let text = fs::read_to_string(dir.path().join("0.log")).unwrap();
        let entries: Vec<_> = text
            .lines()
            .map(|line| line.split_once(' ').unwrap().1)
            .collect();
        assert_eq!(entries, ["stdout F one", "stdout F ", "stdout P tw"]);

        let (_, log) = (
            Log::create(dir.path(), 1),
            Log::create(dir.path(), 2).unwrap(),
        );
        (0..25).for_each(|_| log.append("stderr", &vec![b'x'; 1 << 20]).unwrap());
        let mut files: Vec<_> = fs::read_dir(dir.path())
            .unwrap()
            .map(Result::unwrap)
            .collect();
        files.sort_by_key(fs::DirEntry::file_name);
        assert_eq!(
            files
                .iter()
                .map(fs::DirEntry::file_name)
                .collect::<Vec<_>>(),
            ["1.log", "2.log", "2.log.1"]
        );
        assert!(
            files
                .iter()
                .all(|file| file.metadata().unwrap().len() <= ROTATE_BYTES as u64)
        );
    }
}
