//! Gets the serving certificate from the cluster, again and again.

use std::{net::IpAddr, time::Duration};

use farnode_kube::ApiError;
use farnode_server::{Backoff, text::one_line};
use jiff::Timestamp;
use k8s_openapi::{ByteString, api::certificates::v1::CertificateSigningRequest};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::json;
use tokio::time::sleep;

use crate::certificate::{Current, Trouble};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::from_millis(1000, 600_000);

pub struct Requester {
    pub ip: IpAddr,
    pub signer: String,
    pub approve: bool,
}

/// When to ask for the next certificate: at 70 to 90% of this one's life, as a kubelet does.
fn renewal(der: &[u8]) -> Option<Timestamp> {
    let validity = x509_parser::parse_x509_certificate(der)
        .ok()?
        .1
        .validity
        .clone();
    let (from, to) = (
        validity.not_before.timestamp(),
        validity.not_after.timestamp(),
    );
    Timestamp::from_second(from + ((to - from) as f64 * (0.7 + fastrand::f64() * 0.2)) as i64).ok()
}

impl Requester {
    pub async fn run(&self, client: &Client, current: &Current, report: impl Fn(Option<Trouble>)) {
        let (requests, mut failures) = (Api::all(client.clone()), 0u32);
        let consequence = "without a valid one, logs and exec fail if the API server verifies kubelets' certificates";
        loop {
            let pending = |name: &str| {
                let message = format!(
                    "the request {name} for a serving certificate waits to be approved and signed by {}; {consequence}",
                    self.signer
                );
                report(Some(Trouble {
                    reason: "CertificatePending",
                    message,
                }));
            };
            match self.obtain(&requests, pending).await {
                Ok(signed) => {
                    let renew_at = signed
                        .cert
                        .first()
                        .and_then(|leaf| renewal(leaf))
                        .unwrap_or_else(Timestamp::now);
                    tracing::info!(%renew_at, "the cluster signed the serving certificate");
                    (*current.0.lock(), failures) = (signed, 0);
                    report(None);
                    sleep(POLL_INTERVAL).await;
                    // By the wall clock, which goes on while a machine is suspended.
                    while let Ok(wait) =
                        Duration::try_from(Timestamp::now().duration_until(renew_at))
                    {
                        sleep(wait.min(Duration::from_secs(60))).await;
                    }
                }
                Err(why) => {
                    report(Some(Trouble {
                        reason: "CertificateFailed",
                        message: one_line(&format!(
                            "cannot get a serving certificate: {why}; {consequence}"
                        )),
                    }));
                    failures = failures.saturating_add(1);
                    sleep(RETRY.jittered(failures)).await;
                }
            }
        }
    }

    async fn obtain(
        &self,
        requests: &Api<CertificateSigningRequest>,
        pending: impl Fn(&str),
    ) -> Result<std::sync::Arc<rustls::sign::CertifiedKey>, String> {
        let (key, request) = self.draft().map_err(|error| error.to_string())?;
        let explain = |error: kube::Error| ApiError::from(error).message;
        let request = serde_json::from_value(request).map_err(|error| error.to_string())?;
        let name = requests
            .create(&PostParams::default(), &request)
            .await
            .map_err(explain)?
            .name_any();
        if self.approve {
            let approved = json!({"status": {"conditions": [{"type": "Approved", "status": "True", "reason": "FarnodeApprovedItself"}]}});
            requests
                .patch_subresource(
                    "approval",
                    &name,
                    &PatchParams::default(),
                    &Patch::Merge(approved),
                )
                .await
                .map_err(explain)?;
        }
        loop {
            sleep(POLL_INTERVAL).await;
            let status = match requests.get(&name).await.map_err(ApiError::from) {
                Ok(request) => request.status.unwrap_or_default(),
                Err(error) if error.is(403) || error.is(404) => return Err(error.message),
                Err(_) => continue,
            };
            if let Some(end) = status
                .conditions
                .iter()
                .flatten()
                .find(|condition| ["Denied", "Failed"].contains(&&*condition.type_))
            {
                return Err(format!(
                    "the request {name} is {}: {}",
                    end.type_,
                    end.message.as_deref().unwrap_or_default()
                ));
            }
            match status.certificate {
                Some(chain) => {
                    return Ok(farnode_server::tls::pair(
                        &chain.0,
                        key.serialize_pem().as_bytes(),
                    )?);
                }
                None => pending(&name),
            }
        }
    }

    /// The kubelet-serving signer insists on a node's name. One certificate serves them all, so it is none of theirs.
    fn draft(&self) -> Result<(KeyPair, serde_json::Value), rcgen::Error> {
        let (key, mut params) = (
            KeyPair::generate()?,
            CertificateParams::new([self.ip.to_string()])?,
        );
        params.distinguished_name = DistinguishedName::new();
        params
            .distinguished_name
            .push(DnType::OrganizationName, "system:nodes");
        params
            .distinguished_name
            .push(DnType::CommonName, "system:node:farnode");
        let pem = ByteString(params.serialize_request(&key)?.pem()?.into_bytes());
        let spec = json!({"request": pem, "signerName": self.signer, "usages": ["digital signature", "server auth"]});
        Ok((
            key,
            json!({"metadata": {"generateName": "farnode-"}, "spec": spec}),
        ))
    }
}
