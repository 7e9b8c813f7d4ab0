//! Mutual TLS. A process has one certificate, which it shows both as a server and as a client.
//!
//! A peer's identity is any DNS name in its certificate. The files are read at each new connection, so they can be
//! replaced at any time.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        Resumption, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::crypto_provider;

pub const NODE_CONTROLLER: &str = "farnode-node-controller";
pub const SYNC: &str = "farnode-sync";
pub const TAINT: &str = "farnode-taint";
pub const CACHE: &str = "farnode-informer-cache";
/// People, with the CLI or grpcurl.
pub const ADMIN: &str = "farnode-admin";

/// Who may call a provider.
pub const PROVIDER_CALLERS: &[&str] = &[NODE_CONTROLLER, SYNC, ADMIN];

pub fn provider_identity(name: &str) -> String {
    format!("farnode-provider-{name}")
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "TLS")]
pub struct TlsArgs {
    /// This process's certificate, for every gRPC connection over TCP. All three files are reloaded as they change
    #[arg(long, value_name = "FILE", requires = "tls_key_file", global = true)]
    pub tls_cert_file: Option<PathBuf>,

    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_ca_file", global = true)]
    pub tls_key_file: Option<PathBuf>,

    /// The authorities of its peers' certificates
    #[arg(long, value_name = "FILE", requires = "tls_cert_file", global = true)]
    pub tls_ca_file: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {}", .0.display(), .1)]
pub struct Error(PathBuf, String);

static INSTALLED: OnceLock<Credentials> = OnceLock::new();

impl TlsArgs {
    pub fn is_on(&self) -> bool {
        self.tls_cert_file.is_some()
    }

    /// Has this process use TLS from now on, if the flags ask for it.
    pub fn install(&self) -> Result<(), Error> {
        let (Some(cert), Some(key), Some(ca)) =
            (&self.tls_cert_file, &self.tls_key_file, &self.tls_ca_file)
        else {
            return Ok(());
        };
        let files = [cert, key, ca].map(Clone::clone);
        let loaded = Mutex::new(Arc::new(Loaded::parse(&files, read_all(&files)?)?));
        let _ = INSTALLED.set(Credentials {
            files,
            loaded,
            complaint: Mutex::default(),
        });
        Ok(())
    }
}

pub fn installed() -> Option<&'static Credentials> {
    INSTALLED.get()
}

/// A PEM file's bytes, less the byte order mark that some editors add.
pub fn read_pem(path: &Path) -> io::Result<Vec<u8>> {
    std::fs::read(path).map(|bytes| {
        bytes
            .strip_prefix(b"\xef\xbb\xbf")
            .unwrap_or(&bytes)
            .to_vec()
    })
}

/// Fails unless the key belongs to the certificate. No error quotes either.
pub fn pair(chain_pem: &[u8], key_pem: &[u8]) -> Result<Arc<CertifiedKey>, &'static str> {
    let chain = CertificateDer::pem_slice_iter(chain_pem)
        .collect::<Result<Vec<_>, _>>()
        .ok();
    let chain = chain
        .filter(|chain| !chain.is_empty())
        .ok_or("the certificate is not PEM")?;
    let key =
        PrivateKeyDer::from_pem_slice(key_pem).map_err(|_| "the key is not unencrypted PEM")?;
    let pair = CertifiedKey::from_der(chain, key, &crypto_provider());
    pair.map(Arc::new)
        .map_err(|_| "the key is not this certificate's, or is of an unknown kind")
}

pub fn roots(pem: &[u8]) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    roots.into()
}

fn read_all(files: &[PathBuf; 3]) -> Result<Vec<Vec<u8>>, Error> {
    files
        .iter()
        .map(|file| read_pem(file).map_err(|error| Error(file.clone(), error.to_string())))
        .collect()
}

pub struct Credentials {
    files: [PathBuf; 3],
    loaded: Mutex<Arc<Loaded>>,
    complaint: Mutex<String>,
}

struct Loaded {
    pem: Vec<Vec<u8>>,
    pair: Arc<CertifiedKey>,
    servers: Arc<WebPkiServerVerifier>,
    acceptor: TlsAcceptor,
}

impl Loaded {
    fn parse([cert, _, ca]: &[PathBuf; 3], pem: Vec<Vec<u8>>) -> Result<Self, Error> {
        let pair = pair(&pem[0], &pem[1]).map_err(|why| Error(cert.clone(), why.to_owned()))?;
        let (roots, empty) = (roots(&pem[2]), |_| {
            Error(ca.clone(), "it holds no PEM certificate".to_owned())
        });
        let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), crypto_provider())
            .build()
            .map_err(empty)?;
        let clients = WebPkiClientVerifier::builder_with_provider(roots, crypto_provider())
            .build()
            .map_err(empty)?;
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| Error(cert.clone(), error.to_string()))?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(pair.clone())));
        // A resumed session would skip the check of a certificate that has expired since.
        (config.alpn_protocols, config.session_storage) =
            (vec![b"h2".to_vec()], Arc::new(NoServerSessionStorage {}));
        Ok(Self {
            pem,
            pair,
            servers,
            acceptor: Arc::new(config).into(),
        })
    }
}

impl Credentials {
    /// What the files hold now. While they are half replaced, or broken, the last good ones stay in use.
    fn current(&self) -> Arc<Loaded> {
        let mut loaded = self.loaded.lock();
        let reloaded = read_all(&self.files).and_then(|pem| {
            if pem != loaded.pem {
                *loaded = Loaded::parse(&self.files, pem)?.into();
                tracing::info!("loaded new TLS credentials");
            }
            Ok(())
        });
        let error = reloaded
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default();
        if std::mem::replace(&mut *self.complaint.lock(), error.clone()) != error
            && !error.is_empty()
        {
            tracing::warn!(error, "the last good TLS credentials stay in use");
        }
        loaded.clone()
    }

    /// Also says whether the client has one of the `allowed` identities.
    pub async fn accept(
        &self,
        socket: TcpStream,
        allowed: &[String],
    ) -> io::Result<(server::TlsStream<TcpStream>, bool)> {
        let stream = self.current().acceptor.accept(socket).await?;
        let leaf = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        let is_allowed =
            leaf.is_some_and(|leaf| allowed.iter().any(|identity| has_name(leaf, identity)));
        Ok((stream, is_allowed))
    }

    /// The server's certificate must have the `identity`, or else the name of the `host`.
    pub async fn connect(
        &self,
        socket: TcpStream,
        host: &str,
        identity: &str,
    ) -> io::Result<client::TlsStream<TcpStream>> {
        let (loaded, host) = (
            self.current(),
            ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
        );
        let verifier = Expecting {
            identity: identity.to_owned().try_into().ok(),
            chains: loaded.servers.clone(),
        };
        let mut config = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(loaded.pair.clone())));
        (config.alpn_protocols, config.resumption) = (vec![b"h2".to_vec()], Resumption::disabled());
        TlsConnector::from(Arc::new(config))
            .connect(host, socket)
            .await
    }
}

fn has_name(leaf: &CertificateDer, name: &str) -> bool {
    let parsed = ParsedCertificate::try_from(leaf)
        .ok()
        .zip(ServerName::try_from(name).ok());
    parsed.is_some_and(|(leaf, name)| rustls::client::verify_server_name(&leaf, &name).is_ok())
}

/// The usual checks, against either of two names. The identity holds wherever the server is reached: by its Service,
/// through a tunnel, or at a bare address.
#[derive(Debug)]
struct Expecting {
    identity: Option<ServerName<'static>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for Expecting {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        rest: &[CertificateDer],
        host: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verify = |name| self.chains.verify_server_cert(leaf, rest, name, ocsp, now);
        verify(host).or_else(|error| self.identity.as_ref().map_or(Err(error), verify))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, cert, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, cert, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
