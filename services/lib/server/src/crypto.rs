//! The one rustls crypto provider, and an HTTP client that uses it.

use std::{sync::Arc, time::Duration};

use rustls::crypto::{CryptoProvider, ring};
use ureq::{Agent, config::ConfigBuilder, tls::TlsConfig, typestate::AgentScope};

/// The crypto provider ring, which kube is built on. Hand it to every TLS library, since some panic
/// rather than choose one.
#[allow(
    deprecated,
    reason = "rustls only warns that ring has no post-quantum algorithms"
)]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

/// The settings of a blocking HTTP client that trusts the public certificate authorities, and gives
/// each request `timeout` from its start to the end of the response.
pub fn http_agent_config(timeout: Duration) -> ConfigBuilder<AgentScope> {
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(crypto_provider())
        .build();
    Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(timeout))
}
