//! Turns a failed request into an error that says what to try.
//!
//! The error shows no URL, which may be signed, and no response body, which may echo a secret.

use farnode_core::duration;
use farnode_core::text::causes;
use oci_client::errors::{DigestError, OciDistributionError, OciErrorCode};

use super::route::Route;
use crate::error::{ImageError, ImageErrorKind};

/// Explains the failures of requests that were sent over one route, with or without credentials.
#[derive(Clone, Copy)]
pub(super) struct FailureExplainer<'a> {
    pub route: &'a Route<'a>,
    pub has_credentials: bool,
}

impl FailureExplainer<'_> {
    pub fn explain(self, error: OciDistributionError) -> ImageError {
        use OciDistributionError as Failure;

        let registry = &self.route.address;
        match error {
            Failure::RequestError(error) => self.explain_request(&error),
            Failure::DigestError(error) => explain_digest(&error),
            Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_) => self.denied(),
            Failure::ServerError { code, .. } => self.explain_status(code),
            Failure::RegistryError { envelope, .. } => {
                match envelope.errors.first().map(|error| &error.code) {
                    Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => self.denied(),
                    Some(OciErrorCode::Toomanyrequests) => self.explain_status(429),
                    Some(
                        OciErrorCode::ManifestUnknown
                        | OciErrorCode::BlobUnknown
                        | OciErrorCode::NameUnknown
                        | OciErrorCode::NotFound,
                    ) => self.explain_status(404),
                    _ => ImageError::of_kind(
                        ImageErrorKind::Denied,
                        format!("{registry} refused the request; check the image's name"),
                    ),
                }
            }
            Failure::RegistryTokenDecodeError(_) => self.unusable_token(),
            _ => ImageError::new(format!(
                "{registry} did not answer as an image registry does; check the image's name"
            )),
        }
    }

    pub fn stalled(self) -> ImageError {
        ImageError::new(format!(
            "the pull stalled: {} sent nothing, or too little, for {}; \
             check the network and the proxy, or raise --pull-stall-timeout",
            self.route.address,
            duration::show(self.route.settings.stall_timeout)
        ))
    }

    pub fn unusable_token(self) -> ImageError {
        ImageError::new(format!(
            "the token service of {} sent no usable token; ask the registry's operator",
            self.route.address
        ))
    }

    fn bad_redirect(self) -> ImageError {
        ImageError::new(format!(
            "{} redirects without end, or to an invalid address; ask its operator",
            self.route.address
        ))
    }

    fn denied(self) -> ImageError {
        let advice = if self.has_credentials {
            "it refused the credentials; check the image's name and the pod's pull secret"
        } else {
            "check the image's name, or add a pull secret for it to the pod's imagePullSecrets"
        };
        let registry = &self.route.address;
        let message = format!("{registry} denied access (unauthorized): {advice}");
        ImageError::of_kind(ImageErrorKind::Denied, message)
    }

    fn explain_status(self, status: u16) -> ImageError {
        let registry = &self.route.address;
        match status {
            301..=308 => self.bad_redirect(),
            401 | 403 => self.denied(),
            // Some registries hide a private image from those who may not pull it.
            404 => ImageError::of_kind(
                ImageErrorKind::Denied,
                format!("not found at {registry}; check the image's name and tag"),
            ),
            429 => ImageError::new(format!(
                "{registry} has had too many requests (HTTP 429); \
                 wait, or use a pull secret or --registry-mirror"
            )),
            _ => ImageError::new(format!(
                "{registry} answered with HTTP {status}; try again, or ask its operator"
            )),
        }
    }

    pub fn explain_request(self, error: &reqwest::Error) -> ImageError {
        let registry = &self.route.address;
        if error.is_timeout() {
            return self.stalled();
        }
        if self.route.gate.has_refused() {
            return ImageError::new(format!(
                "{registry} sent us to another host by plain HTTP; \
                 to allow that, name that host with --plain-http-registry"
            ));
        }
        if error.is_redirect() || error.is_builder() {
            return self.bad_redirect();
        }

        let cause = cause_of(error);
        let message = if is_about_certificate(error) {
            format!(
                "the certificate of {registry} is not trusted: {cause}; \
                 give its authority with --registry-ca-file"
            )
        } else if cause.contains("corrupt message") {
            format!("{registry} does not speak TLS; to allow that, use --plain-http-registry")
        } else if error.is_connect() {
            format!(
                "cannot connect to {registry}: {cause}; \
                 check the image's name, the network and the proxy variables"
            )
        } else {
            format!("the connection to {registry} broke: {cause}; check the network")
        };
        ImageError::new(message)
    }
}

pub(super) fn is_about_certificate(error: &reqwest::Error) -> bool {
    cause_of(error).contains("certificate")
}

/// The innermost cause. The outer ones add only the URL.
fn cause_of(error: &reqwest::Error) -> String {
    let first = std::error::Error::source(error);
    let chain = std::iter::successors(first, |cause| cause.source());
    chain.last().map_or("no cause is known".to_owned(), causes)
}

fn explain_digest(error: &DigestError) -> ImageError {
    ImageError::new(match error {
        DigestError::VerificationError { actual, .. } => format!(
            "the content is corrupt: its digest is {actual}, which is not the one stated; \
             push the image again"
        ),
        _ => "the registry stated a malformed digest; ask its operator".to_owned(),
    })
}
