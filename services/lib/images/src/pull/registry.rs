//! Requests to one repository with one set of credentials.

use std::sync::LazyLock;

use bytes::Bytes;
use oci_client::client::ClientProtocol;
use oci_client::errors::OciDistributionError;
use oci_client::manifest as media;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use parking_lot::Mutex;
use reqwest::{RequestBuilder, Response, StatusCode};

use super::blob::{BlobClient, BlobDownload};
use super::failure::{FailureExplainer, is_about_certificate};
use super::route::{RegistryTls, Route};
use crate::digest::Digest;
use crate::error::ImageError;
use crate::keyring::RegistryCredentials;
use crate::manifest::{Descriptor, ImageManifest, ManifestResolver, ManifestStep};
use crate::name::ImageName;

const MANIFEST_TYPES: [&str; 4] = [
    media::OCI_IMAGE_INDEX_MEDIA_TYPE,
    media::OCI_IMAGE_MEDIA_TYPE,
    media::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    media::IMAGE_MANIFEST_MEDIA_TYPE,
];

/// oci-client reads tokens, manifests and the bodies of errors into memory with no limit on their
/// size. We can limit only a request's time, which is this many stall timeouts.
const STALLS_FOR_A_REQUEST: u32 = 3;

/// What the token service answered. It is `Ok(None)` if the registry uses no bearer tokens.
type TokenAnswer = Result<Option<String>, OciDistributionError>;

/// A repository that has been logged in to.
pub(super) struct Registry<'a> {
    /// A client keeps the first credentials that it sees, so it is never shared.
    client: Client,
    blobs: BlobClient,
    scheme: &'static str,
    auth: RegistryAuth,
    /// The latest bearer token, if the registry uses those.
    token: Mutex<Option<String>>,
    explainer: FailureExplainer<'a>,
}

impl<'a> Registry<'a> {
    /// Logs in. On loopback it falls back to plain HTTP if the registry speaks no TLS.
    pub async fn connect(
        route: &'a Route<'a>,
        credentials: Option<&RegistryCredentials>,
    ) -> Result<Self, ImageError> {
        let protocol = match route.tls {
            RegistryTls::Off => ClientProtocol::Http,
            RegistryTls::Required | RegistryTls::IfSpoken => ClientProtocol::Https,
        };
        let mut registry = Self::new(route, credentials, protocol)?;
        let mut token = registry.ask_for_token().await?;
        if route.tls == RegistryTls::IfSpoken && token.as_ref().is_err_and(speaks_no_tls) {
            registry = Self::new(route, credentials, ClientProtocol::Http)?;
            token = registry.ask_for_token().await?;
        }
        registry.accept_token(token)?;
        Ok(registry)
    }

    /// Whether the name stands for this digest. Docker Hub does not count this request as a pull.
    pub async fn still_has(&self, name: &ImageName, digest: &Digest) -> Result<bool, ImageError> {
        let reference = self.by_name(name);
        let request = || self.client.fetch_manifest_digest(&reference, &self.auth);
        Ok(self.authorized(request).await? == digest.as_str())
    }

    /// The digest that the name stands for, and the manifest for this machine.
    pub async fn resolve(&self, name: &ImageName) -> Result<(Digest, ImageManifest), ImageError> {
        let mut bytes = self.manifest(&self.by_name(name)).await?;
        let digest = name.digest.clone().unwrap_or_else(|| Digest::of(&bytes));
        digest.verify(&bytes)?;

        let mut resolver = ManifestResolver::default();
        loop {
            match resolver.step(&bytes)? {
                ManifestStep::Image(manifest) => return Ok((digest, manifest)),
                ManifestStep::Index(entry) => {
                    bytes = self.manifest(&self.by_digest(&entry.digest)).await?;
                    entry.verify(&bytes)?;
                }
            }
        }
    }

    /// Starts a download. The further URLs that a descriptor may list are never used.
    pub async fn blob<'b>(
        &'b self,
        descriptor: &'b Descriptor,
    ) -> Result<BlobDownload<'b>, ImageError> {
        let reference = self.by_digest(&descriptor.digest);
        let url = format!(
            "{}://{}/v2/{}/blobs/{}",
            self.scheme,
            reference.resolve_registry(),
            reference.repository(),
            descriptor.digest
        );
        let response = self.authorized(|| self.request_blob(&url)).await?;
        Ok(BlobDownload::new(response, descriptor, self.explainer))
    }

    /// Downloads a blob whose stated size the caller has checked.
    pub async fn small_blob(&self, descriptor: &Descriptor) -> Result<Vec<u8>, ImageError> {
        let mut blob = self.blob(descriptor).await?;
        let mut bytes = Vec::new();
        while let Some(chunk) = blob.next_chunk().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    fn new(
        route: &'a Route<'a>,
        credentials: Option<&RegistryCredentials>,
        protocol: ClientProtocol,
    ) -> Result<Self, ImageError> {
        prepare_tls()?;
        let explainer = FailureExplainer {
            route,
            has_credentials: credentials.is_some(),
        };
        let scheme = match protocol {
            ClientProtocol::Http => "http",
            _ => "https",
        };
        let config = route.client_config(protocol)?;
        let cannot_set_up = || {
            ImageError::new("cannot set up HTTP; check the proxy variables and --registry-ca-file")
        };
        let blobs = BlobClient::new(&config).map_err(|_| cannot_set_up())?;
        let client = Client::try_from(config).map_err(|_| cannot_set_up())?;

        let auth = match credentials.cloned() {
            Some(RegistryCredentials { username, password }) => {
                RegistryAuth::Basic(username, password)
            }
            None => RegistryAuth::Anonymous,
        };
        Ok(Self {
            client,
            blobs,
            scheme,
            auth,
            token: Mutex::default(),
            explainer,
        })
    }

    async fn request_blob(&self, url: &str) -> Result<Response, OciDistributionError> {
        let response = self
            .blobs
            .get(url, |request| self.authorize(request))
            .await?;
        let url = url.to_owned();
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::UNAUTHORIZED => Err(OciDistributionError::UnauthorizedError { url }),
            status => Err(OciDistributionError::ServerError {
                code: status.as_u16(),
                url,
                message: String::new(),
            }),
        }
    }

    /// Adds the bearer token to a request or, if there is none, the password.
    fn authorize(&self, request: RequestBuilder) -> RequestBuilder {
        if let Some(token) = &*self.token.lock() {
            return request.bearer_auth(token);
        }
        match &self.auth {
            RegistryAuth::Basic(user, password) => request.basic_auth(user, Some(password)),
            _ => request,
        }
    }

    async fn manifest(&self, reference: &Reference) -> Result<Bytes, ImageError> {
        let client = &self.client;
        let request = || client.pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES);
        let (bytes, _digest) = self.authorized(request).await?;
        Ok(bytes)
    }

    /// Makes a request, and once more with a new token if the registry says that ours is no good.
    async fn authorized<T, F>(&self, request: impl Fn() -> F) -> Result<T, ImageError>
    where
        F: Future<Output = Result<T, OciDistributionError>>,
    {
        let mut answer = self.with_deadline(request()).await?;
        if matches!(answer, Err(OciDistributionError::UnauthorizedError { .. })) {
            self.accept_token(self.ask_for_token().await?)?;
            answer = self.with_deadline(request()).await?;
        }
        answer.map_err(|error| self.explainer.explain(error))
    }

    async fn ask_for_token(&self) -> Result<TokenAnswer, ImageError> {
        let reference = self.by_tag("latest");
        let operation = RegistryOperation::Pull;
        let request = self.client.auth(&reference, &self.auth, operation);
        self.with_deadline(request).await
    }

    fn accept_token(&self, answer: TokenAnswer) -> Result<(), ImageError> {
        let token = answer.map_err(|error| self.explainer.explain(error))?;
        // oci-client panics on a token that cannot be a header's value.
        if token.iter().any(|token| token.contains(char::is_control)) {
            return Err(self.explainer.unusable_token());
        }
        *self.token.lock() = token;
        Ok(())
    }

    async fn with_deadline<T>(&self, request: impl Future<Output = T>) -> Result<T, ImageError> {
        let stall = self.explainer.route.settings.stall_timeout;
        let deadline = stall.saturating_mul(STALLS_FOR_A_REQUEST);
        tokio::time::timeout(deadline, request)
            .await
            .map_err(|_| self.explainer.stalled())
    }

    fn by_name(&self, name: &ImageName) -> Reference {
        match &name.digest {
            Some(digest) => self.by_digest(digest),
            None => self.by_tag(name.tag.as_deref().unwrap_or("latest")),
        }
    }

    fn by_tag(&self, tag: &str) -> Reference {
        let route = self.explainer.route;
        Reference::with_tag(route.address.clone(), route.path.into(), tag.into())
    }

    fn by_digest(&self, digest: &Digest) -> Reference {
        let route = self.explainer.route;
        Reference::with_digest(route.address.clone(), route.path.into(), digest.to_string())
    }
}

/// Whether the first request failed before TLS got as far as a certificate.
fn speaks_no_tls(error: &OciDistributionError) -> bool {
    let OciDistributionError::RequestError(error) = error else {
        return false;
    };
    let is_first = error.url().is_some_and(|url| url.path() == "/v2/");
    is_first && error.is_connect() && !is_about_certificate(error)
}

/// oci-client builds a default reqwest client beside each of its own, which panics without a
/// process-wide crypto provider, or on a machine that has no certificate authorities.
fn prepare_tls() -> Result<(), ImageError> {
    #[allow(
        deprecated,
        reason = "rustls only warns that ring has no post-quantum algorithms"
    )]
    static READY: LazyLock<bool> = LazyLock::new(|| {
        // This fails if the process has a provider already, which serves as well.
        let _ = rustls::crypto::ring::default_provider().install_default();
        reqwest::Client::builder().build().is_ok()
    });
    if *READY {
        return Ok(());
    }
    Err(ImageError::new(
        "this machine has no certificate authorities; \
         install the ca-certificates package, or name a bundle in SSL_CERT_FILE",
    ))
}
