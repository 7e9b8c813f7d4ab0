//! Blocks plain HTTP to the hosts that are not listed for it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::error::ImageError;

/// A proxy of our own for plain HTTP, which hangs up on every request.
///
/// A registry may name a token service or redirect to any URL, and oci-client has no setting that
/// forbids `http://` there. So plain HTTP is sent here, except to the hosts that may have it.
pub(super) struct PlainHttpGate {
    pub url: String,
    refused: Arc<AtomicBool>,
    _task: JoinSet<()>,
}

impl PlainHttpGate {
    /// Listens on loopback until the gate is dropped.
    pub async fn open() -> Result<Self, ImageError> {
        let failed = |error| ImageError::new(format!("cannot listen on loopback: {error}"));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .await
            .map_err(failed)?;
        let url = format!("http://{}", listener.local_addr().map_err(failed)?);

        let refused = Arc::new(AtomicBool::new(false));
        let flag = refused.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            while let Ok(_connection) = listener.accept().await {
                flag.store(true, Ordering::SeqCst);
            }
        });
        Ok(Self {
            url,
            refused,
            _task: task,
        })
    }

    /// Whether any request has come here, which explains why that request failed.
    pub fn has_refused(&self) -> bool {
        self.refused.load(Ordering::SeqCst)
    }
}
