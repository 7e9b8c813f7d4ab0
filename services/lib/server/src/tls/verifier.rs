//! Checks the names in a peer's certificate.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

/// Whether a certificate is for this name. It does not check who signed the certificate.
pub fn has_name(leaf: &CertificateDer, name: &str) -> bool {
    let Ok(leaf) = ParsedCertificate::try_from(leaf) else {
        return false;
    };
    ServerName::try_from(name).is_ok_and(|name| verify_server_name(&leaf, &name).is_ok())
}

/// Makes the usual checks of a server's certificate, but accepts the server's identity as well as
/// the host that was dialled.
///
/// The identity is the same however the server is reached: by its Service, through a tunnel, or at
/// a bare address.
#[derive(Debug)]
pub struct IdentityVerifier {
    pub identity: Option<ServerName<'static>>,
    pub standard: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for IdentityVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        host: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verify_as = |name| {
            self.standard
                .verify_server_cert(leaf, intermediates, name, ocsp, now)
        };
        let as_host = verify_as(host);
        match &self.identity {
            Some(identity) if as_host.is_err() => verify_as(identity),
            _ => as_host,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.standard.verify_tls12_signature(message, cert, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.standard.verify_tls13_signature(message, cert, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}
