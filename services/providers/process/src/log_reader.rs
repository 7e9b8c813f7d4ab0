//! Serves a run's log from its files, in bounded memory.

use std::{io, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use farnode_proto::provider::LogsRequest;
use farnode_provider_kit::{
    Reporter, Status,
    logs::{Renderer, run_of},
    streams::Outgoing,
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt},
};

use crate::{
    logs::entries,
    state::{PodDir, optional},
};

const CHUNK_BYTES: u64 = 64 << 10;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

struct Reader {
    path: PathBuf,
    /// The rotated file, if any, then the current one. Those that are read to their end are dropped, but the last.
    files: Vec<File>,
    /// The start of an entry whose end has not been read.
    partial: Vec<u8>,
}

fn unreadable(error: io::Error) -> Status {
    Status::unavailable(format!("cannot read the log: {error}"))
}

impl Reader {
    async fn open(path: PathBuf) -> io::Result<Self> {
        // The current one first: if it is rotated between the two, it shows up as both, and is kept once.
        let (current, rotated) =
            (optional(File::open(&path).await)?, optional(File::open(path.with_extension("log.1")).await)?);
        let mut files: Vec<_> = rotated.into_iter().chain(current).collect();
        if let [rotated, current] = &files[..]
            && rotated.metadata().await?.ino() == current.metadata().await?.ino()
        {
            files.pop();
        }
        Ok(Self { path, files, partial: Vec::new() })
    }

    /// The next whole entries. `None` if there are no more for now.
    async fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(file) = self.files.first_mut()
                && file.take(CHUNK_BYTES).read_to_end(&mut self.partial).await? > 0
            {
                let rest = self
                    .partial
                    .split_off(self.partial.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
                return Ok(Some(std::mem::replace(&mut self.partial, rest)));
            }
            if self.files.len() > 1 {
                self.files.remove(0);
                self.partial.clear();
                continue;
            }
            // After a rotation the old file is read once more, for what was written just before it.
            let Some(newest) = optional(tokio::fs::metadata(&self.path).await)? else { return Ok(None) };
            match self.files.first() {
                Some(file) if file.metadata().await?.ino() == newest.ino() => return Ok(None),
                _ => self.files.extend(optional(File::open(&self.path).await)?),
            }
        }
    }

    /// How many lines there are now, an unfinished one included.
    async fn count_lines(&mut self) -> io::Result<u64> {
        let (mut lines, mut unfinished) = (0, false);
        for file in &mut self.files {
            let mut buffer = Vec::new();
            while file.take(CHUNK_BYTES).read_to_end(&mut buffer).await? > 0 {
                let rest = buffer.split_off(buffer.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
                entries(&buffer)
                    .for_each(|entry| (lines, unfinished) = (lines + u64::from(entry.ends_line), !entry.ends_line));
                buffer = rest;
            }
            file.rewind().await?;
        }
        Ok(lines + u64::from(unfinished))
    }
}

pub async fn serve(dir: &PodDir, reporter: Reporter, request: LogsRequest) -> Result<Outgoing<Vec<u8>>, Status> {
    let run = run_of(&reporter.status(), &request)?;
    let mut reader = Reader::open(dir.logs(&request.container).join(format!("{run}.log"))).await.map_err(unreadable)?;
    let lines = if request.tail_lines.is_some() { reader.count_lines().await.map_err(unreadable)? } else { 0 };
    let renderer = Renderer::new(&request, lines);
    // The supervisor reports the end of a run only once all its output is in the file.
    let may_grow = move || {
        let is_the_run = |container: &farnode_proto::provider::ContainerStatus| {
            container.name == request.container && container.restart_count == run
        };
        request.follow
            && reporter.read(|pod| {
                !pod.stopped
                    && pod.containers.iter().any(|container| is_the_run(container) && container.running().is_some())
            })
    };
    let chunks = stream::try_unfold((reader, renderer, may_grow), async |(mut reader, mut renderer, may_grow)| {
        let mut output = Vec::new();
        while output.is_empty() {
            let more_may_come = may_grow();
            match reader.read().await? {
                Some(read) => entries(&read).for_each(|entry| renderer.render(&entry, &mut output)),
                None if more_may_come => tokio::time::sleep(FOLLOW_INTERVAL).await,
                None => return Ok(None),
            }
        }
        Ok(Some((output, (reader, renderer, may_grow))))
    });
    Ok(chunks.map_err(unreadable).boxed())
}
