//! Moves the bytes between two TCP connections.
//!
//! A bulk stream is spliced through a pipe, which spares copying it. All of a thread's connections
//! share one pipe, and leave it empty: pipes count against a limit of the user's. An idle
//! connection holds no buffer.

use std::{
    cell::Cell,
    io::{self, ErrorKind, PipeReader, PipeWriter, Read},
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::{
    io::Errno,
    pipe::{SpliceFlags, fcntl_setpipe_size, splice},
};
use tokio::{
    io::AsyncWriteExt,
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
};

/// Each round begins with a plain read of up to this much. That is quicker for a short message, and
/// gets past TCP's urgent mark, at which a splice stops for good.
const READ_BYTES: usize = 8 << 10;

/// The most that a round splices, and so the most that waits in memory for a slow receiver.
const SPLICE_BYTES: usize = 512 << 10;

thread_local! {
    static PIPE: Cell<Option<(PipeReader, PipeWriter)>> = const { Cell::new(None) };
}

/// Passes on all that each side sends, and then its close. It fails if either side does.
pub async fn pump_both_ways(a: &mut TcpStream, b: &mut TcpStream) -> io::Result<()> {
    let (from_a, to_a) = a.split();
    let (from_b, to_b) = b.split();
    let write_failed = AtomicBool::new(false);
    tokio::try_join!(
        pump(from_a, to_b, &write_failed),
        pump(from_b, to_a, &write_failed)
    )?;
    Ok(())
}

/// A failed write only ends this direction, so that the other can still deliver what the receiver
/// had answered. That one then meets a plain end, since the write has used the socket's error up.
async fn pump(
    from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    write_failed: &AtomicBool,
) -> io::Result<()> {
    loop {
        from.readable().await?;
        let unsent = match pass_on(from.as_ref(), to.as_ref()) {
            Ok(Some(unsent)) => unsent,
            Ok(None) if write_failed.load(Ordering::Relaxed) => {
                return Err(ErrorKind::ConnectionReset.into());
            }
            Ok(None) => break,
            Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
            Err(error) => return Err(error),
        };
        if to.write_all(&unsent).await.is_err() {
            write_failed.store(true, Ordering::Relaxed);
            return Ok(());
        }
        // A fast stream would otherwise hold up every other.
        tokio::task::yield_now().await;
    }
    let _ = to.shutdown().await;
    Ok(())
}

/// One round, which never waits. Returns what the receiver has not taken, or `None` at the end.
fn pass_on(from: &TcpStream, to: &TcpStream) -> io::Result<Option<Vec<u8>>> {
    let mut buffer = [0; READ_BYTES];
    let read = from.try_read(&mut buffer)?;
    if read == 0 {
        return Ok(None);
    }
    let written = to.try_write(&buffer[..read]).unwrap_or(0);
    if written < READ_BYTES {
        return Ok(Some(buffer[written..read].to_vec()));
    }
    splice_on(from, to).map(Some)
}

/// Returns what the receiver has not taken.
fn splice_on(from: &TcpStream, to: &TcpStream) -> io::Result<Vec<u8>> {
    let Some((mut reader, writer)) = PIPE.take().or_else(new_pipe) else {
        return Ok(Vec::new());
    };
    let flags = SpliceFlags::NONBLOCK;
    let taken = match splice(from, None, &writer, None, SPLICE_BYTES, flags) {
        Err(Errno::AGAIN) => 0,
        other => other?,
    };
    let given = splice(&reader, None, to, None, taken, flags).unwrap_or(0);

    let mut unsent = vec![0; taken - given];
    reader.read_exact(&mut unsent)?;
    // Only a pipe that is known to be empty is used again.
    PIPE.set(Some((reader, writer)));
    Ok(unsent)
}

fn new_pipe() -> Option<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe().ok()?;
    // A smaller pipe only makes for more rounds.
    let _ = fcntl_setpipe_size(&writer, SPLICE_BYTES);
    Some((reader, writer))
}
