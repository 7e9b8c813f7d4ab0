//! The client's end of a connection.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use tokio::sync::OwnedSemaphorePermit;

/// A connected client. Its connection counts against the limit while any clone lives, so an
/// upgraded connection keeps one after hyper has let go of it.
#[derive(Clone)]
pub struct Peer {
    /// The chain that the client presented, leaf first. It has not been verified yet.
    pub certificates: Arc<[CertificateDer<'static>]>,
    _permit: Arc<OwnedSemaphorePermit>,
}

impl Peer {
    pub fn new(certificates: &[CertificateDer<'static>], permit: OwnedSemaphorePermit) -> Self {
        Self {
            certificates: certificates.into(),
            _permit: Arc::new(permit),
        }
    }
}
