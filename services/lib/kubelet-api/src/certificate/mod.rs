//! Keeps the serving certificate current: from files, from the cluster, or self-signed.

mod csr;
mod current;

use std::{net::IpAddr, path::PathBuf, sync::Arc};

use farnode_server::tls;
use kube::Client;
use rustls::{server::ResolvesServerCert, sign::CertifiedKey};
use tokio::{sync::watch, time::sleep};

pub use self::current::CertificateProblem;
use self::{csr::CsrRequester, current::CurrentCertificate};
use crate::{error::KubeletApiError, flags::KubeletApiArgs, pem};

const DEFAULT_SIGNER: &str = "kubernetes.io/kubelet-serving";

pub struct ServingCertificate {
    source: CertificateSource,
    current: Arc<CurrentCertificate>,
}

impl ServingCertificate {
    /// Reads or makes the first certificate. `ip` is the address that a new one is made out to.
    pub fn new(args: &KubeletApiArgs, ip: IpAddr) -> Result<Self, KubeletApiError> {
        let source = CertificateSource::new(args, ip)?;
        let first = match &source {
            CertificateSource::Files(files) => files.read()?,
            // Until the cluster has signed a certificate, a self-signed one is enough for an API
            // server that does not verify it.
            CertificateSource::Cluster(_) | CertificateSource::SelfSigned => self_signed(ip)?,
        };
        Ok(Self {
            source,
            current: Arc::new(CurrentCertificate::new(first)),
        })
    }

    /// Gives each TLS handshake the certificate of that moment.
    pub fn resolver(&self) -> Arc<dyn ResolvesServerCert> {
        self.current.clone()
    }

    pub fn problem(&self) -> watch::Receiver<Option<CertificateProblem>> {
        self.current.problem()
    }

    /// Renews the certificate until dropped. Returns at once if it is self-signed.
    pub async fn keep_current(&self, client: &Client) {
        match &self.source {
            CertificateSource::Files(files) => files.follow(&self.current).await,
            CertificateSource::Cluster(requester) => requester.run(client, &self.current).await,
            CertificateSource::SelfSigned => {}
        }
    }
}

enum CertificateSource {
    Files(ServingFiles),
    Cluster(CsrRequester),
    SelfSigned,
}

impl CertificateSource {
    fn new(args: &KubeletApiArgs, ip: IpAddr) -> Result<Self, KubeletApiError> {
        let asks_cluster = args.kubelet_csr || args.approve_csr || args.csr_signer.is_some();
        if let Some(chain) = &args.kubelet_cert_file
            && let Some(key) = &args.kubelet_key_file
        {
            if asks_cluster {
                return Err(KubeletApiError::TwoSources);
            }
            return Ok(Self::Files(ServingFiles {
                chain: chain.clone(),
                key: key.clone(),
            }));
        }
        if !asks_cluster {
            return Ok(Self::SelfSigned);
        }

        let signer = args.csr_signer.as_deref().unwrap_or(DEFAULT_SIGNER);
        Ok(Self::Cluster(CsrRequester {
            ip,
            signer: signer.trim().to_owned(),
            approves_itself: args.approve_csr,
        }))
    }
}

struct ServingFiles {
    chain: PathBuf,
    key: PathBuf,
}

impl ServingFiles {
    fn read(&self) -> Result<Arc<CertifiedKey>, KubeletApiError> {
        let chain = pem::read(&self.chain)?;
        let key = pem::read(&self.key)?;
        tls::pair(&chain, &key).map_err(|why| {
            let both = format!("{} and {}", self.chain.display(), self.key.display());
            KubeletApiError::credentials(both, why)
        })
    }

    async fn follow(&self, current: &CurrentCertificate) {
        let mut last_read_failed = false;
        loop {
            sleep(pem::RELOAD_INTERVAL).await;
            match self.read() {
                Ok(key) => {
                    current.install(key);
                    last_read_failed = false;
                }
                // The two files are seldom replaced at one instant, so one failure is no problem.
                Err(_) if !last_read_failed => last_read_failed = true,
                Err(error) => current.report(
                    "CertificateUnreadable",
                    format!("the last good serving certificate stays in use: {error}"),
                ),
            }
        }
    }
}

fn self_signed(ip: IpAddr) -> Result<Arc<CertifiedKey>, KubeletApiError> {
    let which = "a self-signed certificate";
    let made = rcgen::generate_simple_self_signed([ip.to_string()])
        .map_err(|error| KubeletApiError::credentials(which, error))?;
    let chain = made.cert.pem();
    let key = made.signing_key.serialize_pem();
    tls::pair(chain.as_bytes(), key.as_bytes())
        .map_err(|why| KubeletApiError::credentials(which, why))
}
