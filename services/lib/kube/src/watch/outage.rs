//! Logs the outages of a watch.

use super::{event::Event, target::WatchTarget};

/// Logs when a watch breaks and when it works again, but not each attempt between.
#[derive(Default)]
pub struct OutageLog {
    is_broken: bool,
}

impl OutageLog {
    /// Takes the watch's next event. A 410 is no outage: it only calls for a new list.
    pub fn note<T>(&mut self, target: &WatchTarget, event: &Event<T>) {
        match event {
            Event::Failed(error) if !self.is_broken && !error.is(410) => {
                tracing::warn!(path = target.path, %error, "cannot watch the API server; retrying");
                self.is_broken = true;
            }
            Event::Watching if self.is_broken => {
                tracing::info!(path = target.path, "watching again");
                self.is_broken = false;
            }
            _ => {}
        }
    }
}
