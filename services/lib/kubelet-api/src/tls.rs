//! TLS, and the authorities that vouch for clients.

use std::{path::PathBuf, sync::Arc, time::Duration};

use farnode_kube::watch::{self, Event, Target};
use farnode_server::crypto_provider;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use parking_lot::Mutex;
use rustls::{
    DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, UnixTime},
    server::{
        ResolvesServerCert, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use tokio_rustls::TlsAcceptor;

use crate::Error;

/// How often files are read again.
pub const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

pub fn acceptor(certificate: Arc<dyn ResolvesServerCert>) -> Result<TlsAcceptor, Error> {
    let possession = Arc::new(Possession(
        crypto_provider().signature_verification_algorithms,
    ));
    let builder = ServerConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions();
    let builder =
        builder.map_err(|error| Error::Credentials("TLS".to_owned(), error.to_string()))?;
    Ok(Arc::new(
        builder
            .with_client_cert_verifier(possession)
            .with_cert_resolver(certificate),
    )
    .into())
}

/// Checks only that a client holds its certificate's key. Whether the certificate is trusted is judged for each
/// request, as a kubelet does it: one that is not gets a 401 or falls back on its token, and expiry takes effect on
/// open connections.
#[derive(Debug)]
struct Possession(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for Possession {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, cert, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, cert, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// Those of `--client-ca-file`, or else the cluster's.
pub struct Authorities {
    file: Option<PathBuf>,
    verifier: Mutex<Option<Arc<dyn ClientCertVerifier>>>,
}

fn verifier(pem: &[u8]) -> Result<Arc<dyn ClientCertVerifier>, String> {
    WebPkiClientVerifier::builder_with_provider(farnode_server::tls::roots(pem), crypto_provider())
        .build()
        .map_err(|_| "it holds no PEM certificate".to_owned())
}

pub fn read_pem(path: &std::path::Path) -> Result<Vec<u8>, Error> {
    farnode_server::tls::read_pem(path)
        .map_err(|error| Error::Credentials(path.display().to_string(), error.to_string()))
}

impl Authorities {
    pub fn new(file: Option<PathBuf>) -> Result<Self, Error> {
        let authorities = Self {
            file,
            verifier: Mutex::default(),
        };
        authorities.read_file().map(|()| authorities)
    }

    fn read_file(&self) -> Result<(), Error> {
        if let Some(file) = &self.file {
            *self.verifier.lock() = Some(
                verifier(&read_pem(file)?)
                    .map_err(|why| Error::Credentials(file.display().to_string(), why))?,
            );
        }
        Ok(())
    }

    pub async fn follow(&self, client: &Client) {
        while self.file.is_some() {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            // One that is being replaced leaves the last good one in force.
            let _ = self.read_file();
        }
        let fields = Some("metadata.name=extension-apiserver-authentication".to_owned());
        let target = Target {
            path: "/api/v1/namespaces/kube-system/configmaps".to_owned(),
            labels: None,
            fields,
        };
        watch::follow(client, &target, |event: Event<ConfigMap>| {
            if let Event::Applied(published) = event {
                *self.verifier.lock() = published
                    .data
                    .unwrap_or_default()
                    .get("client-ca-file")
                    .and_then(|pem| verifier(pem.as_bytes()).ok());
            }
        })
        .await;
    }

    /// Whether the chain, leaf first, is valid now for a client.
    pub fn trust(&self, chain: &[CertificateDer]) -> bool {
        let verifier = self.verifier.lock().clone();
        verifier
            .zip(chain.split_first())
            .is_some_and(|(verifier, (leaf, rest))| {
                verifier
                    .verify_client_cert(leaf, rest, UnixTime::now())
                    .is_ok()
            })
    }
}
