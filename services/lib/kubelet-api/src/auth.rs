//! Who is asking, and whether they may. The API server decides, and its answers are cached as a kubelet caches them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_kube::ApiError;
use http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::{routes::Refusal, tls::Authorities};

const TOKEN_LIFE: Duration = Duration::from_secs(120);
const ALLOWED_LIFE: Duration = Duration::from_secs(300);
const DENIED_LIFE: Duration = Duration::from_secs(30);
const CACHE_ENTRIES: usize = 8192;

pub struct Gate {
    client: Client,
    authorities: Arc<Authorities>,
    tokens: Cache<Option<UserInfo>>,
    decisions: Cache<bool>,
}

/// By the digest of the question, so that it holds no token and a long question costs no more.
#[derive(Default)]
struct Cache<T>(Mutex<HashMap<[u8; 32], (Instant, T)>>);

impl<T: Clone> Cache<T> {
    async fn get(
        &self,
        question: &[u8],
        ask: impl Future<Output = kube::Result<(T, Duration)>>,
    ) -> Result<T, ApiError> {
        let key = Sha256::digest(question).into();
        if let Some((_, answer)) = self
            .0
            .lock()
            .get(&key)
            .filter(|(expiry, _)| *expiry > Instant::now())
        {
            return Ok(answer.clone());
        }
        let ((answer, life), mut entries) = (ask.await?, self.0.lock());
        if entries.len() >= CACHE_ENTRIES {
            entries.clear();
        }
        entries.insert(key, (Instant::now() + life, answer.clone()));
        Ok(answer)
    }
}

fn holder(certificate: &CertificateDer) -> Option<UserInfo> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let name = certificate
        .subject()
        .iter_common_name()
        .last()?
        .as_str()
        .ok()
        .filter(|name| !name.is_empty())?;
    let groups = certificate
        .subject()
        .iter_organization()
        .filter_map(|group| group.as_str().ok())
        .chain(["system:authenticated"]);
    Some(UserInfo {
        username: Some(name.to_owned()),
        groups: Some(groups.map(str::to_owned).collect()),
        ..Default::default()
    })
}

impl Gate {
    pub fn new(client: Client, authorities: Arc<Authorities>) -> Self {
        Self {
            client,
            authorities,
            tokens: Cache::default(),
            decisions: Cache::default(),
        }
    }

    pub async fn authenticate(
        &self,
        certificates: &[CertificateDer<'_>],
        headers: &HeaderMap,
    ) -> Result<UserInfo, Refusal> {
        if let Some(user) = certificates
            .first()
            .filter(|_| self.authorities.trust(certificates))
            .and_then(holder)
        {
            return Ok(user);
        }
        let unauthorized = || Refusal(StatusCode::UNAUTHORIZED, "Unauthorized".to_owned());
        let bearer = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        let (_, token) = bearer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(unauthorized)?;
        let review = async {
            let review = TokenReview {
                spec: TokenReviewSpec {
                    token: token.trim().to_owned(),
                    audiences: None,
                },
                ..Default::default()
            };
            let status = Api::all(self.client.clone())
                .create(&PostParams::default(), &review)
                .await?
                .status
                .unwrap_or_default();
            Ok((
                status.user.filter(|_| status.authenticated == Some(true)),
                TOKEN_LIFE,
            ))
        };
        // The cause is not for somebody who is not known yet.
        let reviewed = self
            .tokens
            .get(token.as_bytes(), review)
            .await
            .inspect_err(|error| tracing::warn!(%error, "cannot review a token"));
        reviewed.ok().flatten().ok_or_else(unauthorized)
    }

    /// Passes if the user may do this to any of the node's subresources. An empty name stands for all nodes.
    pub async fn authorize(
        &self,
        user: &UserInfo,
        verb: &str,
        node: &str,
        subresources: &[&str],
    ) -> Result<(), Refusal> {
        for subresource in subresources {
            let [verb, version, resource, subresource, name] =
                [verb, "v1", "nodes", subresource, node].map(|text| Some(text.to_owned()));
            let UserInfo {
                username,
                uid,
                groups,
                extra,
            } = user.clone();
            let resource_attributes = Some(ResourceAttributes {
                verb,
                version,
                resource,
                subresource,
                name,
                ..Default::default()
            });
            let spec = SubjectAccessReviewSpec {
                user: username,
                uid,
                groups,
                extra,
                resource_attributes,
                non_resource_attributes: None,
            };
            let question = json!(spec).to_string();
            let review = async {
                let review = SubjectAccessReview {
                    spec,
                    ..Default::default()
                };
                let allowed = Api::all(self.client.clone())
                    .create(&PostParams::default(), &review)
                    .await?
                    .status
                    .is_some_and(|status| status.allowed);
                Ok((allowed, if allowed { ALLOWED_LIFE } else { DENIED_LIFE }))
            };
            if self.decisions.get(question.as_bytes(), review).await? {
                return Ok(());
            }
        }
        let (name, subresources) = (
            user.username.as_deref().unwrap_or_default(),
            subresources.join(" or "),
        );
        Err(Refusal(
            StatusCode::FORBIDDEN,
            format!(
                "Forbidden (user={name}, verb={verb}, resource=nodes, subresource={subresources})"
            ),
        ))
    }
}
