//! Clients of the API server, each with its own connections and rate limit.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use farnode_server::text;
use kube::{
    Client, Config,
    client::ClientBuilder,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use tower::layer::layer_fn;

use crate::{Bucket, Term, paced::Paced};

/// The longest silence within a response. Watches end well before it.
const READ_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubeArgs {
    /// The cluster to use [default: $KUBECONFIG, else in-cluster, else ~/.kube/config]
    #[arg(long, value_name = "FILE", global = true)]
    pub kubeconfig: Option<PathBuf>,

    /// Requests a second to the API server
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    pub kube_qps: u32,

    /// Requests that may go at once above that rate
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    pub kube_burst: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {origin}: {problem}")]
pub struct ConfigError {
    origin: String,
    problem: String,
}

impl ConfigError {
    fn new(origin: &str, error: &dyn std::error::Error) -> Self {
        Self {
            origin: origin.to_owned(),
            problem: text::causes(error),
        }
    }
}

/// A cluster's address and credentials.
#[derive(Clone)]
pub struct Cluster {
    config: Config,
    origin: String,
    term: Term,
}

impl KubeArgs {
    pub async fn cluster(&self) -> Result<Cluster, ConfigError> {
        let set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if let Some(path) = &self.kubeconfig {
            Cluster::from_file(path).await
        } else if set("KUBECONFIG") {
            Cluster::from_kubeconfig(
                "the kubeconfig in $KUBECONFIG".to_owned(),
                Kubeconfig::read(),
            )
            .await
        } else if set("KUBERNETES_SERVICE_HOST") {
            let origin = "the in-cluster credentials".to_owned();
            let config = Config::incluster().map_err(|error| ConfigError::new(&origin, &error))?;
            Ok(Cluster {
                config,
                origin,
                term: Term::default(),
            })
        } else {
            Cluster::from_kubeconfig(
                "~/.kube/config (pass --kubeconfig)".to_owned(),
                Kubeconfig::read(),
            )
            .await
        }
    }

    /// A client within the flags' rate limit.
    pub fn client(&self, cluster: &Cluster) -> Result<Client, ConfigError> {
        cluster.client(Bucket::per_second(self.kube_qps, self.kube_burst))
    }
}

impl Cluster {
    pub async fn from_file(path: &Path) -> Result<Self, ConfigError> {
        Self::from_kubeconfig(
            format!("the kubeconfig {}", path.display()),
            Kubeconfig::read_from(path),
        )
        .await
    }

    async fn from_kubeconfig(
        origin: String,
        read: Result<Kubeconfig, KubeconfigError>,
    ) -> Result<Self, ConfigError> {
        let loaded =
            async { Config::from_custom_kubeconfig(read?, &KubeConfigOptions::default()).await };
        match loaded.await {
            Ok(config) => Ok(Self {
                config,
                origin,
                term: Term::default(),
            }),
            Err(KubeconfigError::Parse(error)) => {
                // Below its first line the parser quotes the file, credentials and all.
                let place = text::one_line(error.to_string().lines().next().unwrap_or_default());
                Err(ConfigError {
                    origin,
                    problem: format!("it is not a valid kubeconfig: {place}"),
                })
            }
            Err(error) => Err(ConfigError::new(&origin, &error)),
        }
    }

    /// For requests whose 429 the caller wants to see.
    pub fn without_retries(&self) -> Self {
        let mut cluster = self.clone();
        cluster.config.default_retry = false;
        cluster
    }

    /// For a leader's work: its clients send nothing outside the term.
    pub fn during(&self, term: &Term) -> Self {
        Self {
            term: term.clone(),
            ..self.clone()
        }
    }

    pub fn namespace(&self) -> &str {
        &self.config.default_namespace
    }

    pub fn url(&self) -> &http::Uri {
        &self.config.cluster_url
    }

    /// A client with connections of its own. It honours 429 and `Retry-After`, and every request has a deadline.
    pub fn client(&self, limit: Bucket) -> Result<Client, ConfigError> {
        self.build(limit, Some(READ_TIMEOUT))
    }

    /// The same, for logs and terminals, which may be silent for as long as they like.
    pub fn patient_client(&self, limit: Bucket) -> Result<Client, ConfigError> {
        self.build(limit, None)
    }

    /// The same credentials and authority, for one of the cluster's kubelets.
    pub fn at(&self, url: http::Uri) -> Self {
        let mut cluster = self.clone();
        (cluster.config.cluster_url, cluster.config.tls_server_name) = (url, None);
        cluster
    }

    fn build(&self, limit: Bucket, read_timeout: Option<Duration>) -> Result<Client, ConfigError> {
        let mut config = self.config.clone();
        config.read_timeout = read_timeout;
        config.reset_reader_on_write = true;
        let agent = concat!("farnode/", env!("CARGO_PKG_VERSION"));
        config.headers.push((
            http::header::USER_AGENT,
            http::HeaderValue::from_static(agent),
        ));

        let builder = ClientBuilder::try_from(config)
            .map_err(|error| ConfigError::new(&self.origin, &error))?;
        let limit = Arc::new(limit);
        Ok(builder
            .with_layer(&layer_fn(|inner| Paced {
                inner,
                limit: limit.clone(),
                term: self.term.clone(),
            }))
            .build())
    }
}

/// A failed request to the API server, shown on one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    /// The HTTP status, if the server answered.
    pub code: Option<u16>,
    pub message: String,
}

impl ApiError {
    pub fn is(&self, code: u16) -> bool {
        self.code == Some(code)
    }

    pub fn other(error: &dyn std::error::Error) -> Self {
        Self {
            code: None,
            message: text::causes(error),
        }
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                // Only the cause names the budget that blocks an eviction.
                let budget = status
                    .details
                    .iter()
                    .flat_map(|details| &details.causes)
                    .find(|cause| cause.reason == "DisruptionBudget");
                Self {
                    code: Some(status.code),
                    message: text::one_line(budget.map_or(&status.message, |cause| &cause.message)),
                }
            }
            other => Self::other(&other),
        }
    }
}

impl From<kube::core::request::Error> for ApiError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::other(&error)
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        // serde's own message quotes the value that it could not take.
        Self {
            code: None,
            message: format!("unexpected JSON at column {}", error.column()),
        }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
