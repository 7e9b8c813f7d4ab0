//! Reads the PEM files that flags name.

use std::{path::Path, time::Duration};

use crate::error::KubeletApiError;

/// How often each file is read again, in case it has been replaced.
pub const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

pub fn read(path: &Path) -> Result<Vec<u8>, KubeletApiError> {
    farnode_server::tls::read_pem(path)
        .map_err(|error| KubeletApiError::credentials(path.display(), error))
}
