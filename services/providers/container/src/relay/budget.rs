//! Shares out the process's descriptors, so that traffic can use up neither those of another port
//! nor those that node-net needs to answer its provider.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

/// Linux's usual ceiling.
const MOST_DESCRIPTORS: u64 = 1 << 20;

static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current;
    limit.unwrap_or(u64::MAX).min(MOST_DESCRIPTORS) as usize
});

static FOR_TRAFFIC: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*LIMIT / 2));
static FOR_LISTENERS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*LIMIT / 4));

/// The descriptors that the traffic of one port may take.
pub fn share_of_a_port() -> usize {
    *LIMIT / 8
}

/// Room for the descriptors of a connection or a flow, until the result is dropped.
pub fn for_traffic(descriptors: u32) -> Option<SemaphorePermit<'static>> {
    FOR_TRAFFIC.try_acquire_many(descriptors).ok()
}

pub fn for_listener() -> Option<SemaphorePermit<'static>> {
    FOR_LISTENERS.try_acquire().ok()
}
