//! Finds out whether the API server takes the process's credential.
//!
//! A 401 to an ordinary request proves nothing, since the API server also passes on those of
//! kubelets and of aggregated APIs. So it only brings forward a probe, and probes decide.

use std::{sync::Arc, time::Duration};

use kube::Client;
use tokio::time::{sleep, timeout};

use super::store::CredentialStore;
use crate::api_error::ApiError;

/// The time between probes while the credential does not work, and the least time otherwise.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

/// The time between probes while nothing fails, which a process that is idle needs.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A plugin that takes longer has made requests miss their deadline.
const PLUGIN_PATIENCE: Duration = Duration::from_secs(30);

/// Says whether a cluster's credential works. [`Cluster::monitor`](super::Cluster::monitor) makes
/// one, and a process needs only one.
pub struct CredentialMonitor {
    pub(super) client: Client,
    pub(super) credentials: Arc<CredentialStore>,
}

enum ProbeFinding {
    Accepted,
    Problem(String),
    /// The API server is away or busy, which says nothing about the credential.
    Nothing,
}

impl CredentialMonitor {
    /// Does the `work`, and meanwhile logs and reports each change: why the credential does not
    /// work, or `None` once it works again. An outage of the API server changes nothing.
    pub async fn during<T>(
        &self,
        work: impl Future<Output = T>,
        report: impl Fn(Option<String>),
    ) -> T {
        tokio::select! {
            result = work => result,
            never = self.keep_probing(report) => match never {},
        }
    }

    async fn keep_probing(&self, report: impl Fn(Option<String>)) -> std::convert::Infallible {
        let mut known = None;
        loop {
            match self.probe().await {
                ProbeFinding::Problem(problem) if known.as_ref() != Some(&problem) => {
                    tracing::error!("not ready: {problem}");
                    known = Some(problem);
                    report(known.clone());
                }
                ProbeFinding::Accepted if known.is_some() => {
                    tracing::info!("the API server takes the credential again");
                    known = None;
                    report(None);
                }
                _ => {}
            }
            sleep(SHORTEST_PAUSE).await;
            if known.is_none() {
                let _ = timeout(LONGEST_PAUSE, self.credentials.trouble.notified()).await;
            }
        }
    }

    /// The version needs no rights, but a request for it with a bad credential is refused too.
    async fn probe(&self) -> ProbeFinding {
        match timeout(PLUGIN_PATIENCE, self.credentials.current()).await {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => return ProbeFinding::Problem(error.to_string()),
            Err(_) => {
                let origin = &self.credentials.origin;
                return ProbeFinding::Problem(format!("the credential plugin of {origin} hangs"));
            }
        }
        let Err(error) = self.client.apiserver_version().await else {
            return ProbeFinding::Accepted;
        };
        match ApiError::from(error).code {
            Some(401) => ProbeFinding::Problem(format!(
                "the API server refuses the credential from {} (401 Unauthorized); a new one there \
                 needs no restart",
                self.credentials.origin
            )),
            Some(403 | 404) => ProbeFinding::Accepted,
            _ => ProbeFinding::Nothing,
        }
    }
}
