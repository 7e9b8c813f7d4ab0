//! Downloads blobs, which registries redirect to their storage.
//!
//! oci-client would leave the redirects to reqwest 0.13, which gives the registry's credentials to
//! a storage host that redirects once more, to itself. So they are followed here.

use bytes::Bytes;
use oci_client::client::ClientConfig;
use reqwest::header::LOCATION;
use reqwest::{Certificate, Client, NoProxy, Proxy, RequestBuilder, Response, Url, redirect};

use super::failure::FailureExplainer;
use crate::digest::Hasher;
use crate::error::ImageError;
use crate::manifest::Descriptor;

const MAX_REDIRECTS: usize = 10;

/// An HTTP client with the settings of oci-client's own.
pub(super) struct BlobClient(Client);

impl BlobClient {
    pub fn new(config: &ClientConfig) -> reqwest::Result<Self> {
        let mut builder = Client::builder()
            .redirect(redirect::Policy::none())
            .user_agent(config.user_agent);
        for authority in &config.extra_root_certificates {
            builder = builder.tls_certs_merge([Certificate::from_der(&authority.data)?]);
        }
        if let Some(timeout) = config.read_timeout {
            builder = builder.read_timeout(timeout).connect_timeout(timeout);
        }
        let exceptions = config.no_proxy.as_deref().and_then(NoProxy::from_string);
        if let Some(url) = &config.https_proxy {
            builder = builder.proxy(Proxy::https(url)?.no_proxy(exceptions.clone()));
        }
        if let Some(url) = &config.http_proxy {
            builder = builder.proxy(Proxy::http(url)?.no_proxy(exceptions));
        }
        builder.build().map(Self)
    }

    /// Sends a GET, and follows its redirects. After too many, it returns the last redirect. Only
    /// requests to the origin of `url` go through `authorize`.
    pub async fn get(
        &self,
        url: &str,
        authorize: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> reqwest::Result<Response> {
        let mut response = authorize(self.0.get(url)).send().await?;
        let registry = response.url().origin();
        for _ in 0..MAX_REDIRECTS {
            let Some(next) = redirected_to(&response) else {
                break;
            };
            let request = if next.origin() == registry {
                authorize(self.0.get(next))
            } else {
                self.0.get(next)
            };
            response = request.send().await?;
        }
        Ok(response)
    }
}

fn redirected_to(response: &Response) -> Option<Url> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    response.url().join(location).ok()
}

/// A blob that is being downloaded, and verified as it comes.
pub(super) struct BlobDownload<'a> {
    response: Response,
    descriptor: &'a Descriptor,
    hasher: Hasher,
    explainer: FailureExplainer<'a>,
    pub received: u64,
}

impl<'a> BlobDownload<'a> {
    pub fn new(
        response: Response,
        descriptor: &'a Descriptor,
        explainer: FailureExplainer<'a>,
    ) -> Self {
        Self {
            response,
            descriptor,
            hasher: Hasher::for_digest(&descriptor.digest),
            explainer,
            received: 0,
        }
    }

    /// The next bytes. `None` means that the blob is complete, and has its digest and size.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>, ImageError> {
        let chunk = self
            .response
            .chunk()
            .await
            .map_err(|error| self.explainer.explain_request(&error))?;
        let Some(chunk) = chunk else {
            self.descriptor.digest.verify_hashed(self.hasher.clone())?;
            self.descriptor.verify_size(self.received)?;
            return Ok(None);
        };

        self.hasher.update(&chunk);
        self.received += chunk.len() as u64;
        if self.received > self.descriptor.size {
            // This always fails, and so ends a download that might otherwise never end.
            self.descriptor.verify_size(self.received)?;
        }
        Ok(Some(chunk))
    }
}
