//! Repeats a call that may succeed later.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

/// Repeats a call while its error has one of the codes. After `timeout`, returns the last error.
pub async fn retry_on<T>(
    codes: &[Code],
    timeout: Duration,
    call: impl AsyncFn() -> Result<T, Status>,
) -> Result<T, Status> {
    let deadline = Instant::now() + timeout;
    loop {
        match call().await {
            Err(status) if codes.contains(&status.code()) && Instant::now() < deadline => {
                sleep(Duration::from_millis(100)).await;
            }
            answer => return answer,
        }
    }
}
