//! The one rustls crypto provider.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};

/// ring, which kube is built on. Hand it to every TLS library: some panic rather than choose one.
#[allow(
    deprecated,
    reason = "rustls only warns that ring has no post-quantum algorithms"
)]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}
