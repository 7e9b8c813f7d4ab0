//! Shares a running container's streams with those who attach to it.

use std::time::Duration;

use farnode_proto::provider::{
    Container, ProcessStart, process_input::Kind as Input, process_output::Kind as Output,
};
use farnode_provider_kit::{Status, streams::Incoming};
use parking_lot::Mutex;
use tokio::net::unix::pipe;

use super::{
    exec::OutputQueue,
    stdin::{AtInputEnd, StdinWriter},
};
use crate::runtime::Sandbox;

/// An attached reader holds up the container's output for this long at most, and is then cut off.
const SLOW_READER_TIMEOUT: Duration = Duration::from_secs(5);

/// What sessions need of a run: its sandbox, its input, and the readers of its output.
pub struct AttachableRun {
    pub sandbox: Box<dyn Sandbox>,
    stdin: StdinWriter,
    /// Its input ends with that of the first attach.
    stdin_once: bool,
    /// `None` once its output has ended.
    attached: Mutex<Option<Vec<OutputQueue>>>,
}

impl AttachableRun {
    pub fn new(sandbox: Box<dyn Sandbox>, stdin: Option<pipe::Sender>, spec: &Container) -> Self {
        Self {
            sandbox,
            stdin: StdinWriter::new(stdin, spec.tty),
            stdin_once: spec.stdin_once,
            attached: Mutex::new(Some(Vec::new())),
        }
    }

    /// Sends the container's output to this queue from now on. If that output has ended, the queue
    /// is closed at once.
    pub fn attach(&self, queue: OutputQueue) {
        if let Some(attached) = self.attached.lock().as_mut() {
            attached.retain(|reader| !reader.is_closed());
            attached.push(queue);
        }
    }

    /// Passes an attached user's input to the container, until it ends.
    pub async fn feed(&self, start: &ProcessStart, input: Incoming<Input>) {
        let at_end = if start.stdin && self.stdin_once {
            AtInputEnd::Close
        } else {
            AtInputEnd::KeepOpen
        };
        self.stdin.feed(input, at_end).await;
    }

    /// Sends a piece of the container's output to all who are attached.
    pub async fn broadcast(&self, output: impl Fn() -> Output) {
        let attached = self.attached.lock().clone();
        for reader in attached.into_iter().flatten() {
            // The last place in its queue is kept for saying why it was cut off.
            let room = tokio::time::timeout(SLOW_READER_TIMEOUT, reader.reserve_many(2)).await;
            if let Ok(Ok(mut places)) = room
                && let Some(place) = places.next()
            {
                place.send(Ok(output()));
                continue;
            }

            let too_slow = Status::resource_exhausted("the container's output was read too slowly");
            let _ = reader.try_send(Err(too_slow));
            if let Some(attached) = self.attached.lock().as_mut() {
                attached.retain(|other| !other.same_channel(&reader));
            }
        }
    }

    /// Ends every attach, now and from now on.
    pub fn detach_all(&self) {
        *self.attached.lock() = None;
    }
}
