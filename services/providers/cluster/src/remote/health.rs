//! Whether the remote API server answers, which is what Ping reports.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use farnode_kube::{
    ApiError, Bucket,
    client::{Cluster, ConfigError},
};
use farnode_provider_kit::Status;
use kube::Client;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

const LONGEST_PROBE_PERIOD: Duration = Duration::from_secs(2);

pub struct RemoteApiHealth {
    /// Probes have a client of their own, so that no other work delays them.
    client: Client,
    /// How long the API server may fail before [`Self::check`] does.
    grace: Duration,
    last_answer: Mutex<Instant>,
    /// Whether the latest probe got a 401.
    is_refused: AtomicBool,
    /// The latest failure of a probe or a watch.
    last_error: Mutex<String>,
}

impl RemoteApiHealth {
    pub fn new(cluster: &Cluster, grace: Duration) -> Result<Self, ConfigError> {
        Ok(Self {
            client: cluster
                .without_retries()
                .client(Bucket::per_second(10, 10))?,
            grace,
            last_answer: Mutex::new(Instant::now()),
            is_refused: AtomicBool::new(false),
            last_error: Mutex::new("no answer yet".to_owned()),
        })
    }

    /// Probes the API server until dropped.
    pub async fn probe(&self) {
        let period = (self.grace / 4).min(LONGEST_PROBE_PERIOD);
        loop {
            let answer = match timeout(period * 4, self.client.apiserver_version()).await {
                Ok(answer) => answer.map_err(ApiError::from),
                Err(_) => Err(ApiError {
                    code: None,
                    message: "no answer".to_owned(),
                }),
            };
            let is_refused = answer.as_ref().is_err_and(|error| error.is(401));
            self.is_refused.store(is_refused, Ordering::Relaxed);
            match answer {
                Ok(_) => *self.last_answer.lock() = Instant::now(),
                Err(error) => self.note_error(error.message),
            }
            sleep(period).await;
        }
    }

    /// Fails if no probe has been answered within the grace period.
    pub fn check(&self) -> Result<(), Status> {
        if self.last_answer.lock().elapsed() <= self.grace {
            return Ok(());
        }
        let problem = if self.is_refused.load(Ordering::Relaxed) {
            "the remote cluster refuses the credential in --client-kubeconfig"
        } else {
            "the remote cluster is unreachable"
        };
        Err(self.unavailable(problem))
    }

    /// Keeps a failure's message, to explain later errors. Only probes decide the health.
    pub fn note_error(&self, message: String) {
        *self.last_error.lock() = message;
    }

    /// An error that gives the latest failure as the cause of `problem`.
    pub fn unavailable(&self, problem: &str) -> Status {
        Status::unavailable(format!("{problem}: {}", self.last_error.lock()))
    }
}
