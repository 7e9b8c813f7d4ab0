//! Lets one process download an image or a layer, while the others wait and follow its progress.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::error::{FileContext, ImageError};
use crate::store::Lock;

/// A waiter polls, since a thread that blocks in `flock` could not be cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// How much longer than a stall a waiter allows, for the holder to write a layer to the disk.
const DISK_ALLOWANCE: Duration = Duration::from_secs(120);

/// The right to download one image or layer. It passes to a waiter when it is dropped, or when its
/// process dies. The locked file holds the count of bytes so far.
pub(super) struct DownloadLock {
    path: PathBuf,
    lock: Lock,
}

impl DownloadLock {
    /// Waits for the lock, and meanwhile reports the progress that its holder publishes. It fails
    /// if the holder makes none for `stall` and the disk's allowance.
    pub async fn acquire(
        path: PathBuf,
        stall: Duration,
        report: impl Fn(u64),
    ) -> Result<Self, ImageError> {
        let mut options = File::options();
        options.read(true).write(true).create(true);
        let mut last_count = 0;
        let mut last_change = Instant::now();
        loop {
            let file = options.open(&path).cannot("create", &path)?;
            let count = read_progress(&file);
            if let Some(lock) = Lock::try_exclusive_on(file, &path)? {
                return Ok(Self { path, lock });
            }

            if count != last_count {
                last_count = count;
                last_change = Instant::now();
                report(count);
            }
            if last_change.elapsed() > stall.saturating_add(DISK_ALLOWANCE) {
                return Err(ImageError::new(
                    "the pull stalled behind another of the same image, which makes no progress; \
                     check the network and the disk",
                ));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Tells the waiters how many bytes have come.
    pub fn publish_progress(&self, count: u64) {
        // A full disk will fail the download itself, with a better message.
        let _ = self.lock.file().write_all_at(&count.to_le_bytes(), 0);
    }
}

impl Drop for DownloadLock {
    fn drop(&mut self) {
        // A file that stays is swept later.
        let _ = fs::remove_file(&self.path);
    }
}

fn read_progress(file: &File) -> u64 {
    let mut bytes = [0; 8];
    match file.read_exact_at(&mut bytes, 0) {
        Ok(()) => u64::from_le_bytes(bytes),
        Err(_) => 0,
    }
}
