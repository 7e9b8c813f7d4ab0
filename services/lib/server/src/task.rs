//! Work that has a task of its own, yet begins, ends and fails with its caller.

use tokio_util::task::AbortOnDropHandle;

/// Waking one part of a `join!` or `select!` polls all of them, and waking the main future costs a system call too.
/// So what wakes for every pod runs apart.
pub async fn apart(work: impl Future<Output = ()> + Send + 'static) {
    if let Err(error) = AbortOnDropHandle::new(tokio::spawn(work)).await
        && error.is_panic()
    {
        std::panic::resume_unwind(error.into_panic());
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{sync::oneshot, time::timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_work_ends_with_its_caller() {
        let (mut held, holder) = oneshot::channel::<()>();
        let (_never, wait) = oneshot::channel::<()>();
        let work = apart(async { drop((wait.await, holder)) });
        timeout(Duration::from_secs(1), work).await.unwrap_err();
        timeout(Duration::from_secs(1), held.closed())
            .await
            .unwrap();
    }

    #[tokio::test]
    #[should_panic = "broken"]
    async fn a_panic_is_passed_on() {
        apart(async { panic!("broken") }).await;
    }
}
