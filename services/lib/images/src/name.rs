//! Image names, by Docker's rules.
//!
//! oci-client's parser is not used: it compiles a large regular expression, which would cost every
//! pod's supervisor time and memory.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use farnode_core::text::{clip, one_line};

use crate::digest::Digest;

const DEFAULT_REGISTRY: &str = "docker.io";

/// An image's name in full: `nginx` is `docker.io/library/nginx:latest`. If a name has both a
/// tag and a digest, the digest decides which image it means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageName {
    pub(crate) registry: String,
    pub(crate) path: String,
    pub(crate) tag: Option<String>,
    pub(crate) digest: Option<Digest>,
}

/// A text that is no image name, and why.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("\"{text}\" is not a valid image name: {reason}")]
pub struct InvalidName {
    text: String,
    reason: String,
}

impl ImageName {
    /// The name without its tag and digest.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.registry, self.path)
    }

    /// The name as the store knows it, without a tag that a digest overrides.
    pub(crate) fn key(&self) -> String {
        match &self.digest {
            Some(digest) => self.pinned(digest),
            None => self.to_string(),
        }
    }

    /// `REPOSITORY@DIGEST`.
    pub(crate) fn pinned(&self, digest: &Digest) -> String {
        format!("{}@{digest}", self.repository())
    }
}

impl FromStr for ImageName {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        parse(text).map_err(|reason| InvalidName {
            text: one_line(clip(text, 400)),
            reason,
        })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.registry, self.path)?;
        if let Some(tag) = &self.tag {
            write!(formatter, ":{tag}")?;
        }
        if let Some(digest) = &self.digest {
            write!(formatter, "@{digest}")?;
        }
        Ok(())
    }
}

fn parse(text: &str) -> Result<ImageName, String> {
    if text.contains("://") {
        return Err("leave out the scheme, such as https://".into());
    }
    if text.len() == 64 && text.bytes().all(|c| c.is_ascii_hexdigit()) {
        return Err("it is an image's id; give its repository and tag".into());
    }

    let mut rest = text;
    let mut digest = None;
    if let Some((before, after)) = rest.split_once('@') {
        digest = Some(Digest::from_str(after).map_err(|error| error.to_string())?);
        rest = before;
    }

    let mut registry = DEFAULT_REGISTRY;
    if let Some((first, after)) = rest.split_once('/')
        && names_a_registry(first)
    {
        if !is_host(first) {
            return Err("its registry is not HOST or HOST:PORT".into());
        }
        registry = canonical_registry(first);
        rest = after;
    }

    let mut tag = None;
    if let Some((before, after)) = rest.split_once(':') {
        check_tag(after)?;
        tag = Some(after.to_owned());
        rest = before;
    } else if digest.is_none() {
        tag = Some("latest".to_owned());
    }

    check_path(rest)?;
    let path = if registry == DEFAULT_REGISTRY && !rest.contains('/') {
        format!("library/{rest}")
    } else {
        rest.to_owned()
    };
    Ok(ImageName {
        registry: registry.to_owned(),
        path,
        tag,
        digest,
    })
}

/// Whether a name's first component is a registry, and not the start of a path on Docker Hub.
fn names_a_registry(first: &str) -> bool {
    first == "localhost" || first.contains(|c: char| c == '.' || c == ':' || c.is_uppercase())
}

fn check_tag(tag: &str) -> Result<(), &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if (1..=128).contains(&tag.len()) && tag.chars().all(allowed) && !tag.starts_with(['.', '-']) {
        return Ok(());
    }
    Err("a tag is 1 to 128 letters, digits, '_', '.' and '-', and starts with neither '.' nor '-'")
}

fn check_path(path: &str) -> Result<(), &'static str> {
    if path.len() > 255 {
        return Err("its repository is longer than 255 characters");
    }
    if path.contains(char::is_uppercase) {
        return Err("its repository must be in lower case");
    }
    if !path.split('/').all(is_path_component) {
        return Err("each part of a repository is letters and digits, joined by '.', '_' or '-'");
    }
    Ok(())
}

fn is_path_component(component: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let is_separator =
        |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|c| c == b'-');
    component.starts_with(alphanumeric)
        && component.ends_with(alphanumeric)
        && component.split(alphanumeric).all(is_separator)
}

/// `docker.io` for the default registry's other names, and any other registry as it is.
pub(crate) fn canonical_registry(registry: &str) -> &str {
    match registry {
        "index.docker.io" => DEFAULT_REGISTRY,
        other => other,
    }
}

/// Splits `HOST[:PORT]`. An IPv6 address keeps its brackets.
pub(crate) fn split_port(address: &str) -> (&str, Option<&str>) {
    match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') => (host, Some(port)),
        _ => (address, None),
    }
}

/// Whether the text is `HOST` or `HOST:PORT`.
pub(crate) fn is_host(address: &str) -> bool {
    let (host, port) = split_port(address);
    let is_port = |port: &str| !port.starts_with('+') && port.parse::<u16>().is_ok();
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let valid_host = match host.strip_prefix('[').and_then(|ip| ip.strip_suffix(']')) {
        Some(ip) => ip.parse::<Ipv6Addr>().is_ok(),
        None => host.len() <= 253 && host.split('.').all(is_label),
    };
    valid_host && port.is_none_or(is_port)
}
