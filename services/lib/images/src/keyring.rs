//! A pod's pull secrets, matched to a repository as the kubelet matches them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::Value;

use crate::digest::Digest;
use crate::error::{ImageError, ImageErrorKind};
use crate::name::{canonical_registry, split_port};

/// The credentials in a pod's pull secrets. It has no `Debug`, so that no log can show them.
#[derive(Clone, Default)]
pub struct Keyring {
    /// The most specific come first.
    entries: Vec<(CredentialScope, RegistryCredentials)>,
}

/// The repositories that a key of a Docker configuration covers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct CredentialScope {
    /// `HOST[:PORT]`, where each label of the host may be a glob.
    registry: String,
    path_prefix: String,
}

/// One login to a registry.
#[derive(Clone, PartialEq)]
pub(crate) struct RegistryCredentials {
    pub username: String,
    pub password: String,
}

impl Keyring {
    /// Reads the texts of `.dockerconfigjson` and `.dockercfg` keys. What is malformed is skipped.
    pub fn parse<'a>(docker_configs: impl IntoIterator<Item = &'a str>) -> Self {
        let mut entries = Vec::new();
        for text in docker_configs {
            let config: Value = serde_json::from_str(text).unwrap_or_default();
            let auths = config.get("auths").unwrap_or(&config);
            for (key, entry) in auths.as_object().into_iter().flatten() {
                if let Some(credentials) = RegistryCredentials::parse(entry) {
                    entries.push((CredentialScope::parse(key), credentials));
                }
            }
        }

        // In descending order, a host's name comes before a glob, and a path before its own prefix.
        entries.sort_by(|(left, _), (right, _)| right.cmp(left));
        Self { entries }
    }

    /// Makes an attempt with each of the matching credentials, until one is not denied. If none
    /// match, it makes one attempt without any.
    pub(crate) async fn try_each<'a, T, F>(
        &'a self,
        repository: &str,
        attempt: impl Fn(Option<&'a RegistryCredentials>) -> F,
    ) -> Result<T, ImageError>
    where
        F: Future<Output = Result<T, ImageError>>,
    {
        let mut candidates = self.matching(repository).into_iter();
        let mut outcome = attempt(candidates.next()).await;
        for credentials in candidates {
            if !matches!(&outcome, Err(error) if error.kind() == ImageErrorKind::Denied) {
                break;
            }
            outcome = attempt(Some(credentials)).await;
        }
        outcome
    }

    /// The credentials to try for `HOST[:PORT]/PATH`, the most specific first.
    pub(crate) fn matching(&self, repository: &str) -> Vec<&RegistryCredentials> {
        let repository = repository.to_ascii_lowercase();
        let mut found = Vec::new();
        for (scope, credentials) in &self.entries {
            if scope.covers(&repository) && !found.contains(&credentials) {
                found.push(credentials);
            }
        }
        found
    }
}

impl RegistryCredentials {
    fn parse(entry: &Value) -> Option<Self> {
        let field = |name: &str| entry[name].as_str().unwrap_or_default();
        let encoded = field("auth").replace(['\r', '\n'], "");
        if !encoded.is_empty() {
            let unpadded = encoded.trim().trim_end_matches('=');
            let bytes = STANDARD_NO_PAD.decode(unpadded).ok()?;
            let decoded = String::from_utf8(bytes).ok()?;
            let (username, password) = decoded.split_once(':')?;
            return Self::new(username, password);
        }
        Self::new(field("username"), field("password"))
    }

    fn new(username: &str, password: &str) -> Option<Self> {
        if username.is_empty() && password.is_empty() {
            return None;
        }
        Some(Self {
            username: username.to_owned(),
            password: password.to_owned(),
        })
    }

    /// A salted hash, by which the store recognises these credentials without keeping them.
    pub fn fingerprint(&self, salt: &str) -> Digest {
        let Self { username, password } = self;
        Digest::of(format!("{salt}:{}:{username}:{password}", username.len()))
    }
}

impl CredentialScope {
    fn parse(key: &str) -> Self {
        let key = key.trim().to_ascii_lowercase();
        let key = key
            .split_once("://")
            .map_or(key.as_str(), |(_scheme, rest)| rest);
        let (registry, path) = key.split_once('/').unwrap_or((key, ""));
        let path_prefix = match path.split_once('/') {
            Some(("v1" | "v2", rest)) => rest,
            _ => path,
        };
        Self {
            registry: canonical_registry(registry).to_owned(),
            path_prefix: path_prefix.to_owned(),
        }
    }

    fn covers(&self, repository: &str) -> bool {
        let (registry, path) = repository.split_once('/').unwrap_or((repository, ""));
        let (host, port) = split_port(registry);
        let (globs, own_port) = split_port(&self.registry);
        let mut pairs = globs.split('.').zip(host.split('.'));
        port == own_port
            && path.starts_with(&self.path_prefix)
            && globs.split('.').count() == host.split('.').count()
            && pairs.all(|(glob, label)| glob_matches(glob, label))
    }
}

/// Whether the label fits a pattern in which `*` stands for any text.
fn glob_matches(glob: &str, label: &str) -> bool {
    let Some((prefix, rest)) = glob.split_once('*') else {
        return glob == label;
    };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = label
        .strip_prefix(prefix)
        .and_then(|rest| rest.strip_suffix(suffix));
    let Some(mut unmatched) = between else {
        return false;
    };

    for piece in middle.split('*') {
        let Some((_, after)) = unmatched.split_once(piece) else {
            return false;
        };
        unmatched = after;
    }
    true
}
