//! What the operator decides about pulls.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use crate::error::ImageError;
use crate::name::{canonical_registry, is_host};

/// How images are pulled. It has no `Debug`, because a proxy's address may hold a password.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct PullSettings {
    /// Registries that stand in for others. Of two for one registry, the last counts.
    pub mirrors: Vec<RegistryMirror>,
    /// PEM texts of certificate authorities to trust besides the system's. Each may hold several.
    pub authorities: Vec<String>,
    /// Registries that speak plain HTTP, as `HOST:PORT`, or `HOST` for any of its ports.
    pub plain_http: Vec<String>,
    /// The result of [`proxy_variables`]. A pull ignores the variables of its own process.
    pub proxy_variables: BTreeMap<String, String>,
    /// A pull fails when it gets no byte for so long.
    pub stall_timeout: Duration,
    /// The most bytes that one image may take, unpacked.
    pub image_size_limit: u64,
    /// After a pull, unused images are collected until the store takes at most so many bytes.
    pub store_limit: u64,
}

impl PullSettings {
    /// The default of [`Self::stall_timeout`].
    pub const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(60);
    /// The default of [`Self::image_size_limit`].
    pub const DEFAULT_IMAGE_SIZE_LIMIT: u64 = 32 << 30;
    /// The default of [`Self::store_limit`].
    pub const DEFAULT_STORE_LIMIT: u64 = 20 << 30;
}

impl Default for PullSettings {
    fn default() -> Self {
        Self {
            mirrors: Vec::new(),
            authorities: Vec::new(),
            plain_http: Vec::new(),
            proxy_variables: BTreeMap::new(),
            stall_timeout: Self::DEFAULT_STALL_TIMEOUT,
            image_size_limit: Self::DEFAULT_IMAGE_SIZE_LIMIT,
            store_limit: Self::DEFAULT_STORE_LIMIT,
        }
    }
}

/// A registry that gets every request for another, written `HOST=HOST:PORT`.
///
/// A mirror written with `http://` is reached by plain HTTP, as if it were listed for that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegistryMirror {
    pub(super) registry: String,
    pub(super) address: String,
    pub(super) plain_http: bool,
}

impl FromStr for RegistryMirror {
    type Err = ImageError;

    fn from_str(text: &str) -> Result<Self, ImageError> {
        let Some((registry, mirror)) = text.split_once('=') else {
            return Err(ImageError::new(
                "write a mirror as HOST=HOST:PORT, such as docker.io=mirror.example:5000",
            ));
        };
        Ok(Self {
            registry: canonical_registry(&checked_address(registry)?).to_owned(),
            address: checked_address(mirror)?,
            plain_http: mirror.trim().to_ascii_lowercase().starts_with("http://"),
        })
    }
}

/// `HOST[:PORT]` from an address as people type it.
pub(super) fn bare_address(text: &str) -> String {
    let text = text.trim().to_ascii_lowercase();
    text.trim_start_matches("https://")
        .trim_start_matches("http://")
        .trim_end_matches('/')
        .trim_end_matches("/v2")
        .to_owned()
}

fn checked_address(text: &str) -> Result<String, ImageError> {
    let address = bare_address(text);
    if address.contains('@') {
        return Err(ImageError::new(
            "a mirror's address takes no user or password; put them in a pull secret",
        ));
    }
    if !is_host(&address) {
        return Err(ImageError::new(format!(
            "\"{address}\" is not HOST or HOST:PORT; a registry or mirror cannot have a path"
        )));
    }
    Ok(address)
}

/// This process's `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, in either case.
pub fn proxy_variables() -> BTreeMap<String, String> {
    let upper = ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"];
    let both_cases = |name: &str| [name.to_owned(), name.to_ascii_lowercase()];
    let mut variables = BTreeMap::new();
    for name in upper.into_iter().flat_map(both_cases) {
        if let Ok(value) = std::env::var(&name) {
            variables.insert(name, value);
        }
    }
    variables
}

/// Fails unless the text has at least one certificate, and all of them can be used.
pub fn check_authorities(pem: &str) -> Result<(), ImageError> {
    parse_authorities(pem)?;
    Ok(())
}

pub(super) fn parse_authorities(pem: &str) -> Result<Vec<CertificateDer<'static>>, ImageError> {
    let invalid = |problem: &str| {
        ImageError::new(format!(
            "{problem}; give the authority's certificate in PEM form, \
             which starts with -----BEGIN CERTIFICATE-----"
        ))
    };

    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| invalid("a PEM section is malformed"))?;
    if certificates.is_empty() {
        return Err(invalid("no certificate was found"));
    }
    let (_, unusable) = RootCertStore::empty().add_parsable_certificates(certificates.clone());
    if unusable > 0 {
        return Err(invalid("a certificate is malformed"));
    }
    Ok(certificates)
}
