//! Service account tokens, bound to their pod.

use std::{fmt, time::Duration};

use farnode_kube::ApiError;
use farnode_proto::provider as proto;
use jiff::Timestamp;
use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    core::v1::{Pod, ServiceAccount},
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use serde_json::json;

/// A token is replaced after this long, however long it lives.
const LONGEST_USE: Duration = Duration::from_secs(24 * 3600);

/// What a token is for.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub audience: Option<String>,
    pub seconds: i64,
}

/// A file that is to hold a token.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub volume: String,
    pub path: String,
    pub claim: Claim,
}

#[derive(Clone)]
pub struct Token {
    claim: Claim,
    text: String,
    renew_at: Timestamp,
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token")
            .field("renew_at", &self.renew_at)
            .finish_non_exhaustive()
    }
}

pub struct Issuer {
    pub client: Client,
    /// The share of its life after which a token is replaced.
    pub renew_after: f64,
}

impl Issuer {
    /// Puts a token in each slot, taking those from `held` that are not due. Returns when the first is.
    pub async fn fill(
        &self,
        source: &Pod,
        slots: &[Slot],
        held: &mut Vec<Token>,
        pod: &mut proto::Pod,
    ) -> Result<Option<Timestamp>, ApiError> {
        held.retain(|token| token.renew_at > Timestamp::now());
        for slot in slots {
            if held.iter().all(|token| token.claim != slot.claim) {
                held.push(self.request(source, &slot.claim).await?);
            }
            let files = pod
                .volumes
                .iter_mut()
                .filter(|volume| volume.name == slot.volume)
                .flat_map(|volume| &mut volume.files);
            for (file, token) in files
                .filter(|file| file.path == slot.path)
                .zip(held.iter().find(|token| token.claim == slot.claim))
            {
                file.content = token.text.clone().into_bytes();
            }
        }
        Ok(held.iter().map(|token| token.renew_at).min())
    }

    async fn request(&self, pod: &Pod, claim: &Claim) -> Result<Token, ApiError> {
        let account = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.service_account_name.as_deref())
            .unwrap_or("default");
        let bound =
            json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name_any(), "uid": pod.uid()});
        let request = json!({"spec": {"audiences": claim.audience.as_slice(), "expirationSeconds": claim.seconds, "boundObjectRef": bound}});
        let accounts = Api::<ServiceAccount>::namespaced(
            self.client.clone(),
            &pod.namespace().unwrap_or_default(),
        );
        let asked_at = Timestamp::now();
        let answer: TokenRequest = accounts
            .create_subresource("token", account, &PostParams::default(), &request)
            .await?;

        // From the granted life, not from the expiry time, which is by another machine's clock.
        let life = json!(answer.spec)["expirationSeconds"]
            .as_u64()
            .unwrap_or(claim.seconds.unsigned_abs());
        let text = json!(answer.status)["token"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        Ok(Token {
            claim: claim.clone(),
            text,
            renew_at: asked_at
                + Duration::from_secs(life)
                    .mul_f64(self.renew_after)
                    .min(LONGEST_USE),
        })
    }
}
