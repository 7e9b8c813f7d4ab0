//! A *credential* is all that a connection needs to trust its server and to be trusted by it.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use kube::{
    Config,
    client::ClientBuilder,
    config::{AuthInfo, ExecConfig},
};
use secrecy::{ExposeSecret, SecretString};

use super::error::ConfigProblem;

/// One reading of a credential. It names no file and no plugin, so kube reads and runs nothing for
/// it. It has no `Debug`, so that it cannot be logged.
pub struct Credential {
    /// Its `auth_info` and `root_cert` are the credential. The rest says which server it is for.
    config: Config,
    expires: Option<Timestamp>,
    was_refused: AtomicBool,
}

impl Credential {
    /// Reads the files that the configuration names. It also returns the configuration's plugin,
    /// unless another credential makes that needless.
    pub fn read(mut config: Config) -> Result<(Self, Option<ExecConfig>), ConfigProblem> {
        let user = &mut config.auth_info;
        read_token(user)?;
        read_certificate(user)?;
        let mut plugin = user.exec.take();
        if has_header(user) {
            plugin = None;
        }
        let credential = Self {
            config,
            expires: None,
            was_refused: AtomicBool::new(false),
        };
        Ok((credential, plugin))
    }

    /// This credential, with what a plugin has issued. `pair` is a certificate and its key, as PEM.
    pub fn with_issued(
        &self,
        token: Option<String>,
        pair: Option<(String, String)>,
        expires: Option<Timestamp>,
    ) -> Self {
        let mut config = self.config.clone();
        let user = &mut config.auth_info;
        user.token = token.as_deref().and_then(trimmed);
        if let Some((certificate, key)) = pair {
            user.client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
            user.client_key_data = Some(BASE64_STANDARD.encode(key).into());
        }
        Self {
            config,
            expires,
            was_refused: AtomicBool::new(false),
        }
    }

    /// Fails if no connection could be made with it, as when a key is not its certificate's.
    pub fn check(&self) -> Result<(), ConfigProblem> {
        // kube would panic at such a token.
        if let Some(token) = &self.config.auth_info.token
            && http::HeaderValue::from_str(token.expose_secret()).is_err()
        {
            return Err(ConfigProblem::new("its token is not one line of text"));
        }
        ClientBuilder::try_from(self.config.clone()).map_err(ConfigProblem::caused_by)?;
        Ok(())
    }

    /// Puts the credential into a client's configuration.
    pub fn apply_to(&self, config: &mut Config) {
        config.auth_info = self.config.auth_info.clone();
        config.root_cert.clone_from(&self.config.root_cert);
    }

    pub fn server(&self) -> &http::Uri {
        &self.config.cluster_url
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        // kube's type cannot be compared in any other way.
        let user = |credential: &Self| serde_json::to_value(&credential.config.auth_info).ok();
        self.config.root_cert == other.config.root_cert && user(self) == user(other)
    }

    pub fn is_anonymous(&self) -> bool {
        let user = &self.config.auth_info;
        !has_header(user) && user.client_certificate_data.is_none()
    }

    /// Whether its authority's file holds no certificate.
    pub fn trusts_nobody(&self) -> bool {
        self.config.root_cert.as_ref().is_some_and(Vec::is_empty)
    }

    /// The API server has answered 401 to a request with this credential.
    pub fn note_refusal(&self) {
        self.was_refused.store(true, Ordering::Relaxed);
    }

    /// Whether it has expired or been refused.
    pub fn needs_renewal(&self) -> bool {
        self.was_refused.load(Ordering::Relaxed)
            || self.expires.is_some_and(|end| end <= Timestamp::now())
    }
}

/// Whether the user's requests get an `Authorization` header.
fn has_header(user: &AuthInfo) -> bool {
    let has_password = user.username.is_some() && user.password.is_some();
    user.token.is_some() || has_password || user.auth_provider.is_some()
}

/// As in client-go, a `tokenFile` that can be read wins over a `token`.
fn read_token(user: &mut AuthInfo) -> Result<(), ConfigProblem> {
    let inline = user.token.take();
    user.token = inline.and_then(|token| trimmed(token.expose_secret()));
    let Some(path) = user.token_file.take() else {
        return Ok(());
    };
    let in_file = read_file(&path).and_then(|bytes| {
        trimmed(&String::from_utf8_lossy(&bytes))
            .ok_or_else(|| ConfigProblem::new(format!("{path} holds no token")))
    });
    match in_file {
        Ok(token) => user.token = Some(token),
        Err(problem) if user.token.is_none() => return Err(problem),
        Err(_) => {}
    }
    Ok(())
}

/// A certificate or key in the kubeconfig itself wins over a file.
fn read_certificate(user: &mut AuthInfo) -> Result<(), ConfigProblem> {
    if let Some(path) = user.client_certificate.take()
        && user.client_certificate_data.is_none()
    {
        user.client_certificate_data = Some(BASE64_STANDARD.encode(read_file(&path)?));
    }
    if let Some(path) = user.client_key.take()
        && user.client_key_data.is_none()
    {
        user.client_key_data = Some(BASE64_STANDARD.encode(read_file(&path)?).into());
    }
    Ok(())
}

fn read_file(path: &str) -> Result<Vec<u8>, ConfigProblem> {
    fs::read(path).map_err(|error| ConfigProblem::new(format!("cannot read {path}: {error}")))
}

/// The token without the white space around it, or `None` if that is all there is.
fn trimmed(token: &str) -> Option<SecretString> {
    match token.trim() {
        "" => None,
        token => Some(token.into()),
    }
}
