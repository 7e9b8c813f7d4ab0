//! Serves a run's log from its files, in bounded memory.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use farnode_proto::provider::LogsRequest;
use farnode_provider_kit::{
    Reporter, Status,
    logs::{Renderer, run_of},
    streams::Outgoing,
};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt},
};

use crate::{
    logs::{entries, rotations},
    state::{PodDir, optional},
};

const CHUNK_BYTES: u64 = 64 << 10;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

/// Stands where a reader that fell behind has missed a whole file.
const GAP: &str = "[farnode: output was rotated away here before it was read]";

struct Reader {
    path: PathBuf,
    /// The rotated file, if any, then the current one. Those that are read to their end are dropped, but the last.
    files: Vec<File>,
    /// The start of an entry whose end has not been read.
    partial: Vec<u8>,
    /// Those before the file being read, once any of it has been.
    rotations: Option<u64>,
}

fn unreadable(error: io::Error) -> Status {
    Status::unavailable(format!("cannot read the log: {error}"))
}

/// The rotated file and the current one, as far as they exist and are not the file with this inode.
async fn open_files(path: &Path, except: Option<u64>) -> io::Result<Vec<File>> {
    let (mut files, mut seen) = (Vec::new(), Vec::from_iter(except));
    // The current one first: if it is rotated between the two, it shows up as both, and is kept once.
    for path in [path, &path.with_extension("log.1")] {
        let Some(file) = optional(File::open(path).await)? else {
            continue;
        };
        let inode = file.metadata().await?.ino();
        if Some(inode) == except {
            break;
        } else if !seen.contains(&inode) {
            seen.push(inode);
            files.insert(0, file);
        }
    }
    Ok(files)
}

impl Reader {
    async fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            files: open_files(&path, None).await?,
            path,
            partial: Vec::new(),
            rotations: None,
        })
    }

    /// The next whole entries. `None` if there are no more for now.
    async fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(file) = self.files.first_mut()
                && file
                    .take(CHUNK_BYTES)
                    .read_to_end(&mut self.partial)
                    .await?
                    > 0
            {
                let rest = self.partial.split_off(
                    self.partial
                        .iter()
                        .rposition(|byte| *byte == b'\n')
                        .map_or(0, |end| end + 1),
                );
                let mut lines = std::mem::replace(&mut self.partial, rest);
                let now = rotations(&lines).or(self.rotations).unwrap_or_default();
                if self
                    .rotations
                    .replace(now)
                    .is_some_and(|before| now > before + 1)
                {
                    lines.splice(
                        ..0,
                        format!("{} stderr F {GAP}\n", Timestamp::now()).into_bytes(),
                    );
                }
                return Ok(Some(lines));
            }
            if self.files.len() > 1 {
                self.files.remove(0);
                self.partial.clear();
                continue;
            }
            // After a rotation the old file is read once more, for what was written just before it.
            let reading = match self.files.first() {
                Some(file) => Some(file.metadata().await?.ino()),
                None => None,
            };
            match open_files(&self.path, reading).await? {
                newer if newer.is_empty() => return Ok(None),
                newer => self.files.extend(newer),
            }
        }
    }

    /// How many lines there are now, an unfinished one included.
    async fn count_lines(&mut self) -> io::Result<u64> {
        let (mut lines, mut unfinished) = (0, false);
        for file in &mut self.files {
            let mut buffer = Vec::new();
            while file.take(CHUNK_BYTES).read_to_end(&mut buffer).await? > 0 {
                let rest = buffer.split_off(
                    buffer
                        .iter()
                        .rposition(|byte| *byte == b'\n')
                        .map_or(0, |end| end + 1),
                );
                entries(&buffer).for_each(|entry| {
                    (lines, unfinished) = (lines + u64::from(entry.ends_line), !entry.ends_line)
                });
                buffer = rest;
            }
            file.rewind().await?;
        }
        Ok(lines + u64::from(unfinished))
    }
}

pub async fn serve(
    dir: &PodDir,
    reporter: Reporter,
    request: LogsRequest,
) -> Result<Outgoing<Vec<u8>>, Status> {
    let run = run_of(&reporter.status(), &request)?;
    let mut reader = Reader::open(dir.logs(&request.container).join(format!("{run}.log")))
        .await
        .map_err(unreadable)?;
    let lines = if request.tail_lines.is_some() {
        reader.count_lines().await.map_err(unreadable)?
    } else {
        0
    };
    let renderer = Renderer::new(&request, lines);
    // The supervisor reports the end of a run only once all its output is in the file.
    let may_grow = move || {
        let is_the_run = |container: &farnode_proto::provider::ContainerStatus| {
            container.name == request.container && container.restart_count == run
        };
        request.follow
            && reporter.read(|pod| {
                !pod.stopped
                    && pod
                        .containers
                        .iter()
                        .any(|container| is_the_run(container) && container.running().is_some())
            })
    };
    let chunks = stream::try_unfold(
        (reader, renderer, may_grow),
        async |(mut reader, mut renderer, may_grow)| {
            let mut output = Vec::new();
            while output.is_empty() {
                let more_may_come = may_grow();
                match reader.read().await? {
                    Some(read) => {
                        entries(&read).for_each(|entry| renderer.render(&entry, &mut output))
                    }
                    None if more_may_come => tokio::time::sleep(FOLLOW_INTERVAL).await,
                    None => return Ok(None),
                }
            }
            Ok(Some((output, (reader, renderer, may_grow))))
        },
    );
    Ok(chunks.map_err(unreadable).boxed())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::logs::Log;

    /// Reads the first line, lets so many files be filled, and returns how the lines of each begin.
    async fn falling_behind(files: u8) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let log = Log::create(dir.path(), 0).unwrap();
        log.append("stdout", b"first\n").unwrap();
        let (mut reader, mut seen) = (
            Reader::open(dir.path().join("0.log")).await.unwrap(),
            Vec::new(),
        );
        assert_eq!(entries(&reader.read().await.unwrap().unwrap()).count(), 1);
        (0..files).for_each(|index| {
            log.append(
                "stdout",
                &[vec![b'a' + index; 1 << 16], vec![b'\n']]
                    .concat()
                    .repeat(96),
            )
            .unwrap()
        });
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
}
