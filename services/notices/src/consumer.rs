//! Receives the queue's messages, keeps each hidden while it is worked on, and deletes it last.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, LazyLock},
    time::Duration,
};

use farnode_core::{duration::elapsed, text::one_line};
use farnode_server::Health;
use farnode_telemetry::metrics;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    aws::{LONGEST_POLL, QueueMessage},
    events, hooks,
    notice::{AwsNotice, MalformedNotice},
    plan::unclaimed_pause,
    retry::RetryPacer,
    worker::{NoticeOutcome, NoticeWorker},
};

/// The most messages that are worked on at once. The rest wait in the queue.
const MAX_MESSAGES: usize = 500;

static NOTICES: LazyLock<metrics::Timings> = LazyLock::new(|| {
    metrics::timings("notice_seconds", "The time that the work on a message took")
});

static HELD: LazyLock<metrics::Gauge> =
    LazyLock::new(|| metrics::gauge("notices_held", "The messages that are being worked on"));

#[derive(Clone)]
pub struct QueueConsumer {
    worker: Arc<NoticeWorker>,
    visibility: Duration,
    /// The newest receipt of each message that is being worked on, by the message's ID. If SQS
    /// delivers a message again, only the new receipt is sure to hide or delete it.
    receipts: Arc<Mutex<HashMap<String, String>>>,
}

impl QueueConsumer {
    pub fn new(worker: Arc<NoticeWorker>, visibility: Duration) -> Self {
        Self {
            worker,
            visibility,
            receipts: Arc::default(),
        }
    }

    /// Works until dropped. The process is not ready while the queue cannot be read.
    pub async fn run(&self, health: &Health) {
        health.set_problem(Some("the queue has not been read yet".to_owned()));
        let mut tasks = JoinSet::new();
        let mut retries = RetryPacer::default();
        // A poll that does not wait shows at once whether the queue can be read.
        let mut wait = Duration::ZERO;
        loop {
            while tasks.try_join_next().is_some() {}
            if tasks.len() >= MAX_MESSAGES {
                tracing::warn!("{MAX_MESSAGES} messages are being worked on, so others must wait");
                tasks.join_next().await;
                continue;
            }

            let room = MAX_MESSAGES - tasks.len();
            match self.worker.aws.receive(room, wait, self.visibility).await {
                Ok(messages) => {
                    if wait.is_zero() {
                        tracing::info!("reading the queue");
                        health.set_problem(None);
                    }
                    wait = LONGEST_POLL;
                    retries = RetryPacer::default();
                    for message in messages {
                        self.take(message, &mut tasks);
                    }
                }
                Err(error) => {
                    health.set_problem(Some(error.to_string()));
                    wait = Duration::ZERO;
                    retries.after_failure(error).await;
                }
            }
        }
    }

    fn take(&self, message: QueueMessage, tasks: &mut JoinSet<()>) {
        let mut receipts = self.receipts.lock();
        if receipts
            .insert(message.id.clone(), message.receipt)
            .is_none()
        {
            // The notice is read here so that no task holds a body, which may be a megabyte.
            let notice = AwsNotice::parse(&message.body, message.sent);
            tasks.spawn(self.clone().consume(message.id, message.sent, notice));
            HELD.inc();
        }
    }

    #[tracing::instrument(name = "message", skip_all, fields(id = one_line(&id)))]
    async fn consume(
        self,
        id: String,
        sent: Timestamp,
        notice: Result<AwsNotice, MalformedNotice>,
    ) {
        let began = Instant::now();
        let (kind, outcome) = match notice {
            Ok(notice) => (notice.label(), self.settle(&id, sent, &notice).await),
            Err(fault) => {
                tracing::warn!("deleting a malformed message: {fault}");
                self.delete(&id).await;
                ("malformed", NoticeOutcome::Ignored)
            }
        };

        if outcome == NoticeOutcome::Unclaimed {
            tracing::debug!(kind, "the message names nothing of this cluster");
        } else {
            tracing::info!(kind, outcome = outcome.label(), "done with the message");
        }
        NOTICES.observe(
            &[("kind", kind), ("outcome", outcome.label())],
            began.elapsed(),
        );
        self.receipts.lock().remove(&id);
        HELD.dec();
    }

    /// Carries the notice out, and then deletes its message or leaves it for others.
    async fn settle(&self, id: &str, sent: Timestamp, notice: &AwsNotice) -> NoticeOutcome {
        let work = async {
            match notice {
                AwsNotice::Hook(hook) => hooks::carry_out(&self.worker, hook).await,
                AwsNotice::Events(events) => events::carry_out(&self.worker, events).await,
                AwsNotice::LaunchHook => NoticeOutcome::Unclaimed,
                AwsNotice::Irrelevant => NoticeOutcome::Ignored,
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            never = self.keep_hidden(id) => match never {},
        };

        if outcome == NoticeOutcome::Unclaimed
            && let Some(pause) = unclaimed_pause(notice, elapsed(sent, Timestamp::now()))
        {
            self.hide(id, pause).await;
        } else {
            self.delete(id).await;
        }
        outcome
    }

    /// Renews often enough that one renewal may fail.
    async fn keep_hidden(&self, id: &str) -> Infallible {
        loop {
            sleep(self.visibility / 3).await;
            self.hide(id, self.visibility).await;
        }
    }

    /// A failure only makes the message come back at another time, which is harmless.
    async fn hide(&self, id: &str, duration: Duration) {
        if let Err(error) = self.worker.aws.hide(&self.receipt(id), duration).await {
            tracing::warn!("{error}");
        }
    }

    /// After a failure the message comes back, is found to be done, and is deleted then.
    async fn delete(&self, id: &str) {
        if let Err(error) = self.worker.aws.delete(&self.receipt(id)).await {
            tracing::warn!("{error}");
        }
    }

    fn receipt(&self, id: &str) -> String {
        self.receipts.lock().get(id).cloned().unwrap_or_default()
    }
}
