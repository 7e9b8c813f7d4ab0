//! The certificate authorities whose client certificates are trusted.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use farnode_kube::{
    paths,
    watch::{self, Event, WatchTarget},
};
use farnode_server::{crypto_provider, tls};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use parking_lot::Mutex;
use rustls::{
    pki_types::{CertificateDer, UnixTime},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

use crate::{error::KubeletApiError, pem};

type ChainVerifier = Arc<dyn ClientCertVerifier>;

/// The authorities in `--client-ca-file`, or else the cluster's client CA.
pub struct ClientAuthorities {
    file: Option<PathBuf>,
    /// `None` while no authority is known, so that no certificate is trusted.
    verifier: Mutex<Option<ChainVerifier>>,
}

impl ClientAuthorities {
    pub fn new(file: Option<PathBuf>) -> Result<Self, KubeletApiError> {
        let verifier = file.as_deref().map(read_file).transpose()?;
        Ok(Self {
            file,
            verifier: Mutex::new(verifier),
        })
    }

    /// Whether the chain, leaf first, is valid for a client at this moment.
    pub fn trust(&self, chain: &[CertificateDer]) -> bool {
        let Some(verifier) = self.verifier.lock().clone() else {
            return false;
        };
        let [leaf, intermediates @ ..] = chain else {
            return false;
        };
        verifier
            .verify_client_cert(leaf, intermediates, UnixTime::now())
            .is_ok()
    }

    /// Takes in changes to the authorities until dropped.
    pub async fn keep_current(&self, client: &Client) {
        match &self.file {
            Some(file) => self.follow_file(file).await,
            None => self.follow_cluster(client).await,
        }
    }

    async fn follow_file(&self, file: &Path) {
        loop {
            tokio::time::sleep(pem::RELOAD_INTERVAL).await;
            // A file can be invalid while it is being replaced, so the last good one stays in use.
            if let Ok(verifier) = read_file(file) {
                *self.verifier.lock() = Some(verifier);
            }
        }
    }

    /// Follows the ConfigMap in which the API server publishes its client CA.
    async fn follow_cluster(&self, client: &Client) {
        let target = WatchTarget::named(
            paths::collection_of::<ConfigMap>(Some("kube-system")),
            "extension-apiserver-authentication",
        );
        watch::follow(client, &target, |event: Event<ConfigMap>| {
            if let Event::Applied(config_map) = event {
                let data = config_map.data.unwrap_or_default();
                let pem = data.get("client-ca-file");
                *self.verifier.lock() = pem.and_then(|pem| parse(pem.as_bytes()));
            }
        })
        .await;
    }
}

fn read_file(file: &Path) -> Result<ChainVerifier, KubeletApiError> {
    parse(&pem::read(file)?)
        .ok_or_else(|| KubeletApiError::credentials(file.display(), "it holds no PEM certificate"))
}

/// `None` if the text holds no certificate.
fn parse(pem: &[u8]) -> Option<ChainVerifier> {
    WebPkiClientVerifier::builder_with_provider(tls::roots(pem), crypto_provider())
        .build()
        .ok()
}
