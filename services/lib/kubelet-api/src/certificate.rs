//! The serving certificate: from files, from the cluster, or self-signed.

use std::{net::IpAddr, path::PathBuf, sync::Arc};

use farnode_server::tls::pair;
use kube::Client;
use parking_lot::Mutex;
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::{sync::watch, time::sleep};

use crate::{
    Args, Error,
    csr::Requester,
    tls::{RELOAD_INTERVAL, read_pem},
};

/// Why the certificate is not the one that was asked for, for the Nodes to show.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub reason: &'static str,
    pub message: String,
}

#[derive(Debug)]
pub struct Current(pub Mutex<Arc<CertifiedKey>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.0.lock().clone())
    }
}

enum Source {
    Files(PathBuf, PathBuf),
    Cluster(Requester),
    SelfSigned,
}

pub struct Keeper {
    source: Source,
    current: Arc<Current>,
    trouble: watch::Sender<Option<Trouble>>,
}

fn read_files(chain: &std::path::Path, key: &std::path::Path) -> Result<Arc<CertifiedKey>, Error> {
    pair(&read_pem(chain)?, &read_pem(key)?).map_err(|why| {
        Error::Credentials(
            format!("{} and {}", chain.display(), key.display()),
            why.to_owned(),
        )
    })
}

fn self_signed(ip: IpAddr) -> Result<Arc<CertifiedKey>, Error> {
    let failed = |why: String| Error::Credentials("a self-signed certificate".to_owned(), why);
    let made = rcgen::generate_simple_self_signed([ip.to_string()])
        .map_err(|error| failed(error.to_string()))?;
    pair(
        made.cert.pem().as_bytes(),
        made.signing_key.serialize_pem().as_bytes(),
    )
    .map_err(|why| failed(why.to_owned()))
}

impl Keeper {
    pub fn new(args: &Args, ip: IpAddr) -> Result<Self, Error> {
        let asks_cluster = args.kubelet_csr || args.approve_csr || args.csr_signer.is_some();
        let source = match args
            .kubelet_cert_file
            .clone()
            .zip(args.kubelet_key_file.clone())
        {
            Some(_) if asks_cluster => return Err(Error::TwoSources),
            Some((chain, key)) => Source::Files(chain, key),
            None if asks_cluster => {
                let signer = args
                    .csr_signer
                    .as_deref()
                    .unwrap_or("kubernetes.io/kubelet-serving")
                    .trim()
                    .to_owned();
                Source::Cluster(Requester {
                    ip,
                    signer,
                    approve: args.approve_csr,
                })
            }
            None => Source::SelfSigned,
        };
        // Until the cluster has signed one, a self-signed certificate serves an API server that does not verify it.
        let first = if let Source::Files(chain, key) = &source {
            read_files(chain, key)?
        } else {
            self_signed(ip)?
        };
        Ok(Self {
            source,
            current: Arc::new(Current(first.into())),
            trouble: Default::default(),
        })
    }

    pub fn current(&self) -> Arc<Current> {
        self.current.clone()
    }

    pub fn trouble(&self) -> watch::Receiver<Option<Trouble>> {
        self.trouble.subscribe()
    }

    pub async fn run(&self, client: &Client) {
        let report = |trouble: Option<Trouble>| {
            if self
                .trouble
                .send_if_modified(|last| std::mem::replace(last, trouble.clone()) != trouble)
            {
                trouble.inspect(|trouble| tracing::warn!("{}", trouble.message));
            }
        };
        match &self.source {
            Source::SelfSigned => {}
            Source::Cluster(requester) => requester.run(client, &self.current, report).await,
            Source::Files(chain, key) => {
                let mut failures = 0u32;
                loop {
                    sleep(RELOAD_INTERVAL).await;
                    let read = read_files(chain, key).map(|pair| *self.current.0.lock() = pair);
                    // The two files are seldom replaced at one instant, so one failure means nothing.
                    failures = if read.is_ok() {
                        0
                    } else {
                        failures.saturating_add(1)
                    };
                    let message =
                        |error| format!("the last good serving certificate stays in use: {error}");
                    report(read.err().filter(|_| failures > 1).map(|error| Trouble {
                        reason: "CertificateUnreadable",
                        message: message(error),
                    }));
                }
            }
        }
    }
}
