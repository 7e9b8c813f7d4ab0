//! Serves a run's log from its files, in bounded memory.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use farnode_core::error::if_present;
use farnode_proto::provider::{ContainerStatus, LogsRequest, PodStatus};
use farnode_provider_kit::{
    Reporter, Status,
    logs::{Renderer, run_of},
    streams::Outgoing,
};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt, Take},
};

use super::file::{entries, rotations};
use crate::state::PodDir;

const CHUNK_BYTES: u64 = 64 << 10;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

/// The line that a reader gets in place of a whole file that it has missed.
const GAP: &str = "[farnode: output was rotated away here before it was read]";

/// Reads a run's log from its start, across rotations.
struct RunLogReader {
    path: PathBuf,
    /// The open files, the oldest first. Each is dropped once it has been read, except for the
    /// newest, which may grow.
    files: Vec<Take<File>>,
    /// Whether output that comes after the opening is read too. If not, each file ends where it
    /// did then, or the reader might never catch up with a container that prints without pause.
    follows: bool,
    /// The start of an entry whose end has not been read.
    partial: Vec<u8>,
    /// The number of rotations before the file that is being read. `None` until the first read.
    rotations: Option<u64>,
}

fn unreadable(error: io::Error) -> Status {
    Status::unavailable(format!("cannot read the log: {error}"))
}

/// Opens the rotated file and the current one, as far as they exist, and returns them in that
/// order. With `newer_than`, it leaves out the file with that inode and any older one.
async fn open_files(path: &Path, newer_than: Option<u64>) -> io::Result<Vec<Take<File>>> {
    let mut files = Vec::new();
    let mut seen = Vec::new();
    // The current file is opened first. If it is rotated between the two opens, it shows up as
    // both, and is kept once.
    for path in [path, &path.with_extension("log.1")] {
        let Some(file) = if_present(File::open(path).await)? else {
            continue;
        };
        let inode = file.metadata().await?.ino();
        if Some(inode) == newer_than {
            break;
        }
        if !seen.contains(&inode) {
            seen.push(inode);
            files.insert(0, file.take(u64::MAX));
        }
    }
    Ok(files)
}

/// Appends a chunk of the file to `partial`, and takes the whole lines out of that. `None` at the
/// end of the file.
async fn read_lines(file: &mut Take<File>, partial: &mut Vec<u8>) -> io::Result<Option<Vec<u8>>> {
    if file.take(CHUNK_BYTES).read_to_end(partial).await? == 0 {
        return Ok(None);
    }
    let last_newline = partial.iter().rposition(|byte| *byte == b'\n');
    let rest = partial.split_off(last_newline.map_or(0, |at| at + 1));
    Ok(Some(std::mem::replace(partial, rest)))
}

impl RunLogReader {
    async fn open(path: PathBuf, follows: bool) -> io::Result<Self> {
        let mut files = open_files(&path, None).await?;
        if !follows {
            for file in &mut files {
                let length = file.get_ref().metadata().await?.len();
                file.set_limit(length);
            }
        }
        Ok(Self {
            files,
            follows,
            path,
            partial: Vec::new(),
            rotations: None,
        })
    }

    /// The next whole entries. `None` if there are no more for now.
    async fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(file) = self.files.first_mut()
                && let Some(mut lines) = read_lines(file, &mut self.partial).await?
            {
                self.mark_gap(&mut lines);
                return Ok(Some(lines));
            }
            if self.files.len() > 1 {
                self.files.drain(..1);
                self.partial.clear();
                continue;
            }
            if !self.follows {
                return Ok(None);
            }

            // After a rotation the old file is read once more, for what was written just before it.
            let reading = match self.files.first() {
                Some(file) => Some(file.get_ref().metadata().await?.ino()),
                None => None,
            };
            let newer = open_files(&self.path, reading).await?;
            if newer.is_empty() {
                return Ok(None);
            }
            self.files.extend(newer);
        }
    }

    /// Puts [`GAP`] before the lines, if they begin a file that does not follow the last one read.
    fn mark_gap(&mut self, lines: &mut Vec<u8>) {
        let current = rotations(lines).or(self.rotations).unwrap_or_default();
        let previous = self.rotations.replace(current);
        if previous.is_some_and(|previous| current > previous + 1) {
            let gap = format!("{} stderr F {GAP}\n", Timestamp::now());
            lines.splice(..0, gap.into_bytes());
        }
    }

    /// How many lines there are now, an unfinished one included. It rewinds the files.
    async fn count_lines(&mut self) -> io::Result<u64> {
        let mut finished = 0;
        let mut is_mid_line = false;
        for file in &mut self.files {
            let limit = file.limit();
            let mut partial = Vec::new();
            while let Some(lines) = read_lines(file, &mut partial).await? {
                for entry in entries(&lines) {
                    finished += u64::from(entry.ends_line);
                    is_mid_line = !entry.ends_line;
                }
            }
            file.get_mut().rewind().await?;
            file.set_limit(limit);
        }
        Ok(finished + u64::from(is_mid_line))
    }
}

/// The answer to one Logs call.
struct RunLogStream {
    reader: RunLogReader,
    renderer: Renderer,
    reporter: Reporter,
    request: LogsRequest,
    run: u32,
}

impl RunLogStream {
    /// The next output for the caller. `None` at the end of the log.
    async fn next_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut output = Vec::new();
        while output.is_empty() {
            // The supervisor reports the end of a run only once all its output is in the file. So
            // this is asked before the read, and the last read misses nothing.
            let more_may_come =
                self.request.follow && self.reporter.read(|pod| self.is_running(pod));
            match self.reader.read().await? {
                Some(lines) => {
                    for entry in entries(&lines) {
                        self.renderer.render(&entry, &mut output);
                    }
                }
                None if more_may_come => tokio::time::sleep(FOLLOW_INTERVAL).await,
                None => return Ok(None),
            }
        }
        Ok(Some(output))
    }

    /// Whether the run that this log belongs to goes on.
    fn is_running(&self, pod: &PodStatus) -> bool {
        let is_in_this_run = |container: &ContainerStatus| {
            container.name == self.request.container
                && container.restart_count == self.run
                && container.running().is_some()
        };
        !pod.stopped && pod.containers.iter().any(is_in_this_run)
    }
}

/// Answers a Logs call. Fails if there is no such run, or if its files cannot be read.
pub async fn serve(
    dir: &PodDir,
    reporter: Reporter,
    request: LogsRequest,
) -> Result<Outgoing<Vec<u8>>, Status> {
    let run = run_of(&reporter.status(), &request)?;
    let path = dir.logs(&request.container).join(format!("{run}.log"));
    let mut reader = RunLogReader::open(path, request.follow)
        .await
        .map_err(unreadable)?;
    let line_count = if request.tail_lines.is_some() {
        reader.count_lines().await.map_err(unreadable)?
    } else {
        0
    };

    let log = RunLogStream {
        reader,
        renderer: Renderer::new(&request, line_count),
        reporter,
        request,
        run,
    };
    let chunks = stream::try_unfold(log, |mut log| async move {
        let chunk = log.next_chunk().await.map_err(unreadable)?;
        Ok(chunk.map(|chunk| (chunk, log)))
    });
    Ok(chunks.boxed())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::logs::RunLog;

    /// Reads the first line, lets so many files be filled, and returns how the lines of each begin.
    async fn falling_behind(files: u8) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let log = RunLog::create(dir.path(), 0).unwrap();
        log.append("stdout", b"first\n").unwrap();
        let mut reader = RunLogReader::open(dir.path().join("0.log"), true)
            .await
            .unwrap();
        assert_eq!(entries(&reader.read().await.unwrap().unwrap()).count(), 1);

        for index in 0..files {
            let mut line = vec![b'a' + index; 1 << 16];
            line.push(b'\n');
            log.append("stdout", &line.repeat(96)).unwrap();
        }

        let mut seen = Vec::new();
        while let Some(lines) = reader.read().await.unwrap() {
            seen.extend(
                entries(&lines).map(|entry| String::from_utf8_lossy(&entry.text[..3]).into_owned()),
            );
        }
        seen.dedup();
        seen
    }

    #[tokio::test]
    async fn a_follower_gets_every_file_that_is_left_and_is_told_of_any_that_is_not() {
        assert_eq!(falling_behind(3).await, ["aaa", "bbb", "ccc"]);
        assert_eq!(falling_behind(4).await, ["aaa", "[fa", "ccc", "ddd"]);
    }

    #[tokio::test]
    async fn a_reader_that_does_not_follow_ends_where_the_log_did_when_it_began() {
        let dir = tempfile::tempdir().unwrap();
        let log = RunLog::create(dir.path(), 0).unwrap();
        log.append("stdout", b"one\ntwo\n").unwrap();
        let mut reader = RunLogReader::open(dir.path().join("0.log"), false)
            .await
            .unwrap();

        log.append("stdout", b"later\n").unwrap();
        assert_eq!(reader.count_lines().await.unwrap(), 2);
        log.append("stdout", &vec![b'x'; 11 << 20]).unwrap();
        assert_eq!(entries(&reader.read().await.unwrap().unwrap()).count(), 2);
        assert_eq!(reader.read().await.unwrap(), None);
    }
}
