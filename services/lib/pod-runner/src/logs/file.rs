//! A run's log file, in the CRI format: `TIME STREAM F|P TEXT`, where P marks a line that is not
//! finished.
//!
//! A file that follows a rotation begins with `# N`, the number of rotations, so that a reader can
//! tell if it has missed one.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use farnode_provider_kit::logs::{Renderer, TimedLogEntry};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::files::private_dir;

/// At this size `RUN.log` becomes `RUN.log.1`, in place of the last one.
const ROTATE_BYTES: usize = 10 << 20;

/// The most that a termination message takes from the log, as under a kubelet.
const TAIL_LINES: usize = 80;
const TAIL_BYTES: usize = 2048;

/// How much of a container's output is read at once.
const READ_BYTES: usize = 16 << 10;

/// The entries in some whole lines of a log file. Other lines are skipped.
pub fn entries(lines: &[u8]) -> impl Iterator<Item = TimedLogEntry<'_>> {
    lines.split(|byte| *byte == b'\n').filter_map(parse_entry)
}

fn parse_entry(line: &[u8]) -> Option<TimedLogEntry<'_>> {
    let mut fields = line.splitn(4, |byte| *byte == b' ');
    let time = str::from_utf8(fields.next()?).ok()?;
    let _stream = fields.next()?;
    let tag = fields.next()?;
    Some(TimedLogEntry {
        time: time.parse().ok()?,
        ends_line: tag == b"F",
        text: fields.next()?,
    })
}

/// The number of rotations that the first of these lines gives, if it is a `# N` line.
pub fn rotations(lines: &[u8]) -> Option<u64> {
    let after_mark = lines.strip_prefix(b"# ")?;
    let number = after_mark.split(|byte| *byte == b'\n').next()?;
    str::from_utf8(number).ok()?.parse().ok()
}

/// Writes the log of one run. Its standard output and error share it.
pub struct RunLog {
    path: PathBuf,
    current: Mutex<OpenLogFile>,
}

struct OpenLogFile {
    file: File,
    size: usize,
    /// How many files of this run came before it.
    rotations: u64,
}

impl RunLog {
    /// Starts the log of a run. Of the earlier runs, only the last keeps its log.
    pub fn create(dir: &Path, run: u32) -> io::Result<Self> {
        private_dir(dir)?;
        if let Some(old) = run.checked_sub(2) {
            let _ = fs::remove_file(dir.join(format!("{old}.log")));
            let _ = fs::remove_file(dir.join(format!("{old}.log.1")));
        }

        let path = dir.join(format!("{run}.log"));
        let current = Mutex::new(OpenLogFile {
            file: File::create(&path)?,
            size: 0,
            rotations: 0,
        });
        Ok(Self { path, current })
    }

    /// Logs a stream until it ends, and passes each piece on to `forward` too. Output that cannot
    /// be written is dropped, so that a full disk stalls no pod.
    pub async fn copy(
        &self,
        stream: &str,
        source: Option<impl AsyncRead + Unpin>,
        forward: impl AsyncFn(&[u8]),
    ) {
        let Some(mut source) = source else {
            return;
        };
        let mut buffer = vec![0; READ_BYTES];
        while let Ok(length @ 1..) = source.read(&mut buffer).await {
            let _ = self.append(stream, &buffer[..length]);
            forward(&buffer[..length]).await;
        }
    }

    /// The end of what was printed: [`TAIL_LINES`] or [`TAIL_BYTES`], whichever is less.
    pub fn tail(&self) -> Vec<u8> {
        let file = fs::read(&self.path).unwrap_or_default();
        let mut renderer = Renderer::new(&Default::default(), 0);
        let mut text = Vec::new();
        for entry in entries(&file) {
            renderer.render(&entry, &mut text);
        }

        let lines = text.split_inclusive(|byte| *byte == b'\n');
        let length: usize = lines.rev().take(TAIL_LINES).map(<[u8]>::len).sum();
        text.split_off(text.len() - length.min(TAIL_BYTES))
    }

    /// Logs a piece of output, in a new file if the current one has no room for it.
    pub fn append(&self, stream: &str, output: &[u8]) -> io::Result<()> {
        let now = format!("{:.9}", Timestamp::now());
        let mut entries = Vec::new();
        for line in output.split_inclusive(|byte| *byte == b'\n') {
            let (tag, text) = match line.strip_suffix(b"\n") {
                Some(text) => ('F', text),
                None => ('P', line),
            };
            write!(entries, "{now} {stream} {tag} ")?;
            entries.extend_from_slice(text);
            entries.push(b'\n');
        }

        let mut current = self.current.lock();
        if current.size + entries.len() > ROTATE_BYTES {
            fs::rename(&self.path, self.path.with_extension("log.1"))?;
            current.file = File::create(&self.path)?;
            current.size = 0;
            current.rotations += 1;
            entries.splice(..0, format!("# {}\n", current.rotations).into_bytes());
        }
        current.size += entries.len();
        current.file.write_all(&entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_tagged_and_files_stay_bounded() {
        let dir = tempfile::tempdir().unwrap();
        RunLog::create(dir.path(), 0)
            .unwrap()
            .append("stdout", b"one\n\ntw")
            .unwrap();
        let text = fs::read_to_string(dir.path().join("0.log")).unwrap();
        let entries: Vec<_> = text
            .lines()
            .map(|line| line.split_once(' ').unwrap().1)
            .collect();
        assert_eq!(entries, ["stdout F one", "stdout F ", "stdout P tw"]);

        RunLog::create(dir.path(), 1).unwrap();
        let log = RunLog::create(dir.path(), 2).unwrap();
        for _ in 0..25 {
            log.append("stderr", &vec![b'x'; 1 << 20]).unwrap();
        }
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
