//! Exec and attach, for the containers that run.

use std::{
    collections::HashMap,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use farnode_proto::provider::{
    ProcessStart, TerminalSize, process_input::Kind as Input, process_output::Kind as Output,
};
use farnode_provider_kit::{
    Status, async_trait,
    streams::{self, Incoming, Outgoing},
};
use farnode_server::text::one_line;
use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    sync::{mpsc, watch},
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use super::sandbox::{Sandbox, Wiring};

const CHUNK_BYTES: usize = 64 << 10;

/// How many chunks wait for one reader.
const QUEUE: usize = 16;

/// An attached reader holds up the container's output for this long at most, and is then cut off.
const ATTACH_PATIENCE: Duration = Duration::from_secs(5);

/// What a command left in the background can hold its pipes for ever. So after its exit, their end is waited for this
/// long in all, and no more is passed on than this, which is more than a pipe holds.
const DRAIN: Duration = Duration::from_secs(2);
const DRAIN_BYTES: usize = 2 << 20;

/// The queue of somebody who reads a process's output.
type Reader = mpsc::Sender<Result<Output, Status>>;

/// The containers that run, by name.
#[derive(Default)]
pub struct Sessions(pub Mutex<HashMap<String, Arc<Running>>>);

pub struct Running {
    pub sandbox: Sandbox,
    keyboard: Keyboard,
    /// Its input ends with that of the first attach.
    stdin_once: bool,
    /// `None` once its output has ended.
    attached: Mutex<Option<Vec<Reader>>>,
}

/// A process's input.
struct Keyboard {
    stdin: tokio::sync::Mutex<Option<pipe::Sender>>,
    terminal: Option<OwnedFd>,
}

impl Keyboard {
    fn new(stdin: Option<pipe::Sender>, terminal: bool) -> Self {
        let terminal = stdin
            .as_ref()
            .filter(|_| terminal)
            .and_then(|master| master.as_fd().try_clone_to_owned().ok());
        Self {
            stdin: stdin.into(),
            terminal,
        }
    }

    /// Passes on a user's input. `closing` says whether the end of theirs is the end of the process's.
    async fn feed(&self, mut input: Incoming<Input>, closing: bool) {
        loop {
            match input.next().await {
                Some(Input::Stdin(data)) => {
                    if let Some(stdin) = self.stdin.lock().await.as_mut() {
                        let _ = stdin.write_all(&data).await;
                    }
                }
                Some(Input::Resize(TerminalSize { width, height })) => {
                    let [ws_col, ws_row] =
                        [width, height].map(|size| size.try_into().unwrap_or(u16::MAX));
                    let _ = self.terminal.as_ref().map(|terminal| {
                        tcsetwinsize(
                            terminal,
                            Winsize {
                                ws_row,
                                ws_col,
                                ws_xpixel: 0,
                                ws_ypixel: 0,
                            },
                        )
                    });
                }
                Some(Input::CloseStdin(_)) if closing => self.close().await,
                Some(Input::Start(_) | Input::CloseStdin(_)) => {}
                None if closing => return self.close().await,
                None => return,
            }
        }
    }

    async fn close(&self) {
        // A terminal has no half-close, only its end-of-file character.
        if let Some(stdin) = self
            .stdin
            .lock()
            .await
            .take()
            .filter(|_| self.terminal.is_some())
        {
            let _ = stdin.try_write(b"\x04");
        }
    }
}

impl Running {
    pub fn new(
        sandbox: Sandbox,
        stdin: Option<pipe::Sender>,
        terminal: bool,
        stdin_once: bool,
    ) -> Self {
        Self {
            sandbox,
            keyboard: Keyboard::new(stdin, terminal),
            stdin_once,
            attached: Mutex::new(Some(Vec::new())),
        }
    }

    /// Shows some of the container's output to those who are attached.
    pub async fn show(&self, output: impl Fn() -> Output) {
        let attached = self.attached.lock().clone();
        for reader in attached.into_iter().flatten() {
            // The last place in its queue is kept for saying why it was cut off.
            let room = tokio::time::timeout(ATTACH_PATIENCE, reader.reserve_many(2)).await;
            if let Ok(Ok(mut places)) = room {
                places
                    .next()
                    .into_iter()
                    .for_each(|place| place.send(Ok(output())));
            } else {
                let _ = reader.try_send(Err(Status::resource_exhausted(
                    "the container's output was read too slowly",
                )));
                self.attached
                    .lock()
                    .iter_mut()
                    .for_each(|attached| attached.retain(|other| !other.same_channel(&reader)));
            }
        }
    }

    /// Ends every attach, now and from now on.
    pub fn detach_all(&self) {
        *self.attached.lock() = None;
    }
}

/// The output, with `work` going on beside it until that is dropped. The work has a task of its own, so that input
/// still flows while the output waits for its reader.
pub fn beside<T>(
    output: impl Stream<Item = Result<T, Status>> + Send + 'static,
    work: impl Future<Output = ()> + Send + 'static,
) -> Outgoing<T> {
    let task = AbortOnDropHandle::new(tokio::spawn(work));
    output.inspect(move |_| _ = &task).boxed()
}

fn received(
    mut queue: mpsc::Receiver<Result<Output, Status>>,
) -> impl Stream<Item = Result<Output, Status>> {
    stream::poll_fn(move |context| queue.poll_recv(context))
}

impl Sessions {
    fn running(&self, name: &str) -> Result<Arc<Running>, Status> {
        self.0.lock().get(name).cloned().ok_or_else(|| {
            Status::failed_precondition(format!("container {:?} is not running", one_line(name)))
        })
    }
}

#[async_trait]
impl streams::Streams for Sessions {
    async fn exec(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let spawned = self
            .running(&start.container)?
            .sandbox
            .spawn(
                start.command,
                Wiring {
                    stdin: start.stdin,
                    terminal: start.tty,
                },
            )
            .await;
        let (mut process, streams) =
            spawned.map_err(|error| Status::failed_precondition(error.to_string()))?;
        let (sender, queue) = mpsc::channel(QUEUE);
        let session = async move {
            let (keyboard, exited) = (
                Keyboard::new(streams.stdin, start.tty),
                watch::Sender::new(false),
            );
            let exit = async {
                let code = process.fate.exit().await;
                exited.send_replace(true);
                code
            };
            let run = async {
                tokio::join!(
                    exit,
                    relay(Some(streams.stdout), Output::Stdout, &sender, &exited),
                    relay(streams.stderr, Output::Stderr, &sender, &exited)
                )
                .0
            };
            let feed = async {
                keyboard.feed(input, start.stdin).await;
                std::future::pending().await
            };
            let code = tokio::select! {
                code = run => code,
                never = feed => never,
            };
            let _ = sender.send(Ok(Output::ExitCode(code))).await;
            drop(process);
        };
        Ok(beside(received(queue), session))
    }

    async fn attach(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let (running, (sender, queue)) = (self.running(&start.container)?, mpsc::channel(QUEUE));
        if let Some(attached) = running.attached.lock().as_mut() {
            attached.retain(|reader| !reader.is_closed());
            attached.push(sender);
        }
        // Not tied to the output: if the user vanishes, the input ends too, and `stdinOnce` has to see that.
        tokio::spawn(async move {
            running
                .keyboard
                .feed(input, start.stdin && running.stdin_once)
                .await
        });
        Ok(received(queue).boxed())
    }
}

async fn relay(
    source: Option<pipe::Receiver>,
    wrap: fn(Vec<u8>) -> Output,
    sender: &Reader,
    exited: &watch::Sender<bool>,
) {
    let (Some(mut source), mut patience, mut allowance) = (source, DRAIN, DRAIN_BYTES) else {
        return;
    };
    while allowance > 0 {
        let (mut chunk, began, is_over) = (
            Vec::with_capacity(CHUNK_BYTES),
            Instant::now(),
            *exited.borrow(),
        );
        let given_up = async {
            let _ = exited
                .subscribe()
                .wait_for(|exited| *exited)
                .await
                .map(drop);
            sleep(patience).await;
        };
        tokio::select! {
            biased;
            read = source.read_buf(&mut chunk) => if !matches!(read, Ok(1..)) { return },
            () = given_up => return,
        }
        if is_over {
            (patience, allowance) = (
                patience.saturating_sub(began.elapsed()),
                allowance.saturating_sub(chunk.len()),
            );
        }
        if sender.send(Ok(wrap(chunk))).await.is_err() {
            return;
        }
    }
}
