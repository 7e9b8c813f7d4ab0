//! The providers that a service is given, and how it stays connected to each.

mod session;
mod watch;
mod wire;

use std::{collections::HashSet, str::FromStr};

use farnode_core::names::{LABEL_SYNTAX, ProviderName, is_label_value};
use farnode_server::{Address, AddressError, text, tls};
use session::INFO_TIMEOUT;
pub use session::ProviderSession;
use tokio::time::{Instant, sleep};
use tonic::Status;
pub use watch::{Entries, Watch, WatchMessage, snapshot};

use crate::{connect::RECONNECT, health::HealthBoard};

/// A provider as a service knows it, from `--provider NAME=ADDR`. It holds no connection.
#[derive(Clone, Debug, PartialEq)]
pub struct ProviderClient {
    /// The name that the cluster knows the provider by.
    pub name: ProviderName,
    /// Where the provider listens.
    pub address: Address,
}

impl FromStr for ProviderClient {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, address) = text
            .split_once('=')
            .ok_or("expected NAME=ADDR, such as gpu=127.0.0.1:7450")?;
        let name = name.trim();
        if name.is_empty() || !is_label_value(name) {
            return Err(format!("a provider's name has {LABEL_SYNTAX}"));
        }
        let address = Address::from_str(address).map_err(|error| error.to_string())?;
        Ok(Self {
            name: name.into(),
            address,
        })
    }
}

/// Why a process's `--provider` flags cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ProvidersError {
    /// Two providers have this name.
    #[error("the provider name {0} is used twice")]
    Duplicate(ProviderName),
    /// This provider's address could be on another machine, and there is no TLS.
    #[error("provider {0}")]
    Address(ProviderName, #[source] AddressError),
}

/// Checks that the providers' names differ, and that their addresses are private to this machine
/// unless `insecure` allows any.
pub fn check(providers: &[ProviderClient], insecure: bool) -> Result<(), ProvidersError> {
    let mut names = HashSet::new();
    for ProviderClient { name, address } in providers {
        address
            .check_private(insecure)
            .map_err(|error| ProvidersError::Address(name.clone(), error))?;
        if !names.insert(name) {
            return Err(ProvidersError::Duplicate(name.clone()));
        }
    }
    Ok(())
}

impl ProviderClient {
    /// The DNS name that the provider's certificate is expected to have.
    pub fn identity(&self) -> String {
        tls::provider_identity(&self.name)
    }

    /// Runs `work` on one session after another, for ever, with a short back-off between them.
    ///
    /// `work` returns why its session is over. That, or why a session could not begin, goes to
    /// `health` and then to `lost`. It is logged unless it repeats the failure just before.
    pub async fn run_sessions<F>(
        &self,
        cluster_id: &str,
        health: &HealthBoard,
        work: impl Fn(ProviderSession) -> F,
        lost: impl Fn(&Status),
    ) where
        F: Future<Output = Status>,
    {
        let mut failures = 0u32;
        let mut last_error = String::new();
        loop {
            let began = Instant::now();
            let opened = ProviderSession::open(&self.address, &self.identity(), cluster_id).await;
            let status = match opened {
                Ok(session) => work(session).await,
                Err(status) => status,
            };
            health.note_answer(&self.name, Err(&status));
            lost(&status);

            // After an attempt that lasted, this is a new outage.
            if began.elapsed() > INFO_TIMEOUT {
                failures = 0;
            }
            failures = failures.saturating_add(1);
            let error = text::status(&status);
            if failures == 1 || error != last_error {
                tracing::warn!(
                    provider = %self.name,
                    error,
                    "no connection to the provider; retrying"
                );
            }
            last_error = error;
            sleep(RECONNECT.jittered(failures)).await;
        }
    }
}

// Released paths.
#[doc(hidden)]
pub use self::{
    ProviderClient as Provider, session::ProviderSession as Session, watch::WatchMessage as Page,
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn provider_flags_are_checked_alone_and_together() {
        let provider = |text: &str| text.parse::<ProviderClient>();
        assert_eq!(
            provider(" a = unix:/x=y ").unwrap().address.to_string(),
            "unix:/x=y"
        );
        assert!(provider("localhost:1").unwrap_err().contains("NAME=ADDR"));
        assert!(provider("a b=localhost:1").unwrap_err().contains("name"));
        let near = provider("a=localhost:1").unwrap();
        let far = provider("b=192.0.2.1:1").unwrap();
        assert!(matches!(
            check(&[near.clone(), near.clone()], false),
            Err(ProvidersError::Duplicate(_))
        ));
        assert!(matches!(
            check(&[near.clone(), far.clone()], false),
            Err(ProvidersError::Address(..))
        ));
        assert!(check(&[near, far], true).is_ok());
    }
}
