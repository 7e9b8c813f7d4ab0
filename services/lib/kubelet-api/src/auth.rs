//! Finds out who is asking, and whether they may.
//!
//! The API server reviews tokens and permissions. Its answers are cached as a kubelet caches them.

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

use crate::{authorities::ClientAuthorities, response::ErrorResponse};

const TOKEN_TTL: Duration = Duration::from_secs(120);
const ALLOWED_TTL: Duration = Duration::from_secs(300);
const DENIED_TTL: Duration = Duration::from_secs(30);

/// A cache that reaches this size is emptied.
const MAX_CACHE_ENTRIES: usize = 8192;

pub struct AccessControl {
    client: Client,
    authorities: Arc<ClientAuthorities>,
    /// The user of each token, or `None` for a token that was rejected.
    tokens: ReviewCache<Option<UserInfo>>,
    permissions: ReviewCache<bool>,
}

impl AccessControl {
    pub fn new(client: Client, authorities: Arc<ClientAuthorities>) -> Self {
        Self {
            client,
            authorities,
            tokens: ReviewCache::default(),
            permissions: ReviewCache::default(),
        }
    }

    /// The user of a trusted client certificate, or else of a bearer token. Fails with 401.
    pub async fn authenticate(
        &self,
        certificates: &[CertificateDer<'_>],
        headers: &HeaderMap,
    ) -> Result<UserInfo, ErrorResponse> {
        if self.authorities.trust(certificates)
            && let Some(user) = certificates.first().and_then(user_of_certificate)
        {
            return Ok(user);
        }

        if let Some(token) = bearer_token(headers) {
            match self.review_token(token).await {
                Ok(Some(user)) => return Ok(user),
                Ok(None) => {}
                // The cause is only logged, because the client has not proved who it is.
                Err(error) => tracing::warn!(%error, "cannot review a token"),
            }
        }
        Err(ErrorResponse::new(StatusCode::UNAUTHORIZED, "Unauthorized"))
    }

    /// Succeeds if the user may do `verb` to any of these subresources of the node, and otherwise
    /// fails with 403. With no node, the user needs the permission for all nodes.
    pub async fn authorize(
        &self,
        user: &UserInfo,
        verb: &str,
        node: Option<&str>,
        subresources: &[&str],
    ) -> Result<(), ErrorResponse> {
        for subresource in subresources {
            let action = ResourceAttributes {
                verb: Some(verb.to_owned()),
                version: Some("v1".to_owned()),
                resource: Some("nodes".to_owned()),
                subresource: Some((*subresource).to_owned()),
                name: Some(node.unwrap_or_default().to_owned()),
                ..Default::default()
            };
            if self.review_access(user, action).await? {
                return Ok(());
            }
        }

        let name = user.username.as_deref().unwrap_or_default();
        let subresources = subresources.join(" or ");
        let message = format!(
            "Forbidden (user={name}, verb={verb}, resource=nodes, subresource={subresources})"
        );
        Err(ErrorResponse::new(StatusCode::FORBIDDEN, message))
    }

    async fn review_token(&self, token: &str) -> Result<Option<UserInfo>, ApiError> {
        let key = cache_key(token);
        if let Some(user) = self.tokens.get(&key) {
            return Ok(user);
        }

        let review = TokenReview {
            spec: TokenReviewSpec {
                token: token.trim().to_owned(),
                audiences: None,
            },
            ..Default::default()
        };
        let reviews = Api::all(self.client.clone());
        let answer = reviews.create(&PostParams::default(), &review).await?;
        let user = match answer.status {
            Some(status) if status.authenticated == Some(true) => status.user,
            _ => None,
        };
        self.tokens.insert(key, user.clone(), TOKEN_TTL);
        Ok(user)
    }

    async fn review_access(
        &self,
        user: &UserInfo,
        action: ResourceAttributes,
    ) -> Result<bool, ApiError> {
        let spec = SubjectAccessReviewSpec {
            user: user.username.clone(),
            uid: user.uid.clone(),
            groups: user.groups.clone(),
            extra: user.extra.clone(),
            resource_attributes: Some(action),
            non_resource_attributes: None,
        };
        let key = cache_key(&json!(spec).to_string());
        if let Some(allowed) = self.permissions.get(&key) {
            return Ok(allowed);
        }

        let review = SubjectAccessReview {
            spec,
            ..Default::default()
        };
        let reviews = Api::all(self.client.clone());
        let answer = reviews.create(&PostParams::default(), &review).await?;
        let allowed = answer.status.is_some_and(|status| status.allowed);
        let ttl = if allowed { ALLOWED_TTL } else { DENIED_TTL };
        self.permissions.insert(key, allowed, ttl);
        Ok(allowed)
    }
}

/// As in Kubernetes, the common name is the user's name, and the organisations are its groups.
fn user_of_certificate(certificate: &CertificateDer) -> Option<UserInfo> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let subject = certificate.subject();
    let name = subject.iter_common_name().last()?.as_str().ok()?;
    if name.is_empty() {
        return None;
    }

    let groups = subject
        .iter_organization()
        .filter_map(|group| group.as_str().ok())
        .chain(["system:authenticated"]);
    Some(UserInfo {
        username: Some(name.to_owned()),
        groups: Some(groups.map(str::to_owned).collect()),
        ..Default::default()
    })
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = value.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

type CacheKey = [u8; 32];

/// Keys are digests, so that a cache holds no token, and a long question takes no more memory.
fn cache_key(question: &str) -> CacheKey {
    Sha256::digest(question.as_bytes()).into()
}

/// The API server's answers, each with the time when it expires.
#[derive(Default)]
struct ReviewCache<T>(Mutex<HashMap<CacheKey, (Instant, T)>>);

impl<T: Clone> ReviewCache<T> {
    fn get(&self, key: &CacheKey) -> Option<T> {
        match self.0.lock().get(key) {
            Some((expiry, answer)) if *expiry > Instant::now() => Some(answer.clone()),
            _ => None,
        }
    }

    fn insert(&self, key: CacheKey, answer: T, ttl: Duration) {
        let mut entries = self.0.lock();
        if entries.len() >= MAX_CACHE_ENTRIES {
            entries.clear();
        }
        entries.insert(key, (Instant::now() + ttl, answer));
    }
}
