//! Finds credentials where the AWS tools do, and keeps them until they are due for renewal.

use std::time::Duration;

use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider,
    ECSCredentialProvider, Profile,
};
use reqsign_core::{Context, ErrorKind, ProvideCredential, SigningCredential, time::Timestamp};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{error::is_error_code, host::variable};

const SEARCH_DEADLINE: Duration = Duration::from_secs(10);

/// Credentials that give no expiry are read again this often, since their file may be replaced.
const REREAD_INTERVAL: Duration = Duration::from_secs(60);

/// The calls that come within this long after a search share its result, even a failure.
const SEARCH_SPACING: Duration = Duration::from_secs(1);

pub struct AwsCredentials {
    context: Context,
    origin: CredentialOrigin,
    last_search: Mutex<Option<CredentialSearch>>,
}

/// reqsign's chain passes over a source that fails, and would end at the machine's own role. The
/// AWS tools stop there, so a source that the settings name is the last to be asked.
enum CredentialOrigin {
    WebIdentity(Box<AssumeRoleWithWebIdentityCredentialProvider>),
    Container(Box<DefaultCredentialProvider>),
    Chain(Box<DefaultCredentialProvider>),
}

struct CredentialSearch {
    ended: Instant,
    found: Result<Credential, String>,
}

impl CredentialSearch {
    fn is_current(&self) -> bool {
        let age = self.ended.elapsed();
        match &self.found {
            _ if age < SEARCH_SPACING => true,
            Ok(credential) if credential.expires_in.is_some() => credential.is_valid(),
            Ok(_) => age < REREAD_INTERVAL,
            Err(_) => false,
        }
    }
}

impl AwsCredentials {
    pub fn new(context: Context, profile: &Profile, region: &str) -> Self {
        let is_set = |name| variable(&context, name).is_some();
        let without_machine = || Box::new(DefaultCredentialProvider::builder().no_imds().build());
        let origin = if is_set("AWS_WEB_IDENTITY_TOKEN_FILE") && !is_set("AWS_ACCESS_KEY_ID") {
            let provider = AssumeRoleWithWebIdentityCredentialProvider::new()
                .with_region(region.to_owned())
                .with_regional_sts_endpoint();
            CredentialOrigin::WebIdentity(Box::new(provider))
        } else if is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI")
            || is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
        {
            CredentialOrigin::Container(without_machine())
        } else if is_set("AWS_PROFILE") || profile.get("credential_process").is_some() {
            CredentialOrigin::Chain(without_machine())
        } else {
            CredentialOrigin::Chain(Box::default())
        };
        Self {
            context,
            origin,
            last_search: Mutex::default(),
        }
    }

    /// Credentials that are valid now. The error is fit for a log.
    pub async fn current(&self) -> Result<Credential, String> {
        let mut last_search = self.last_search.lock().await;
        if let Some(search) = last_search.as_ref().filter(|search| search.is_current()) {
            return search.found.clone();
        }

        let mut found = self.search().await;
        // Renewal begins early, so the old credentials may outlast a short outage.
        if let Err(problem) = &found
            && let Some(CredentialSearch { found: Ok(old), .. }) = last_search.as_ref()
            && old.is_valid_at(Timestamp::now())
        {
            tracing::warn!("{problem}; keeping the old credentials");
            found = Ok(old.clone());
        }
        *last_search = Some(CredentialSearch {
            ended: Instant::now(),
            found: found.clone(),
        });
        found
    }

    async fn search(&self) -> Result<Credential, String> {
        let origin = match self.origin {
            CredentialOrigin::WebIdentity(_) => "for AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN",
            CredentialOrigin::Container(_) => "from the container's endpoint",
            CredentialOrigin::Chain(_) => "from variables, a profile or the instance's role",
        };
        let why = match timeout(SEARCH_DEADLINE, self.ask_origin()).await {
            Ok(Ok(Some(credential))) => return Ok(credential),
            Ok(Ok(None)) => "give the pod a role, or check AWS_PROFILE or AWS_ACCESS_KEY_ID",
            Ok(Err(error)) => &summary(&error),
            Err(_) => "the search took too long",
        };
        Err(format!("found no AWS credentials {origin}: {why}"))
    }

    async fn ask_origin(&self) -> reqsign_core::Result<Option<Credential>> {
        let context = &self.context;
        match &self.origin {
            CredentialOrigin::WebIdentity(provider) => provider.provide_credential(context).await,
            CredentialOrigin::Chain(chain) => chain.provide_credential(context).await,
            CredentialOrigin::Container(chain) => match chain.provide_credential(context).await? {
                Some(credential) => Ok(Some(credential)),
                // The chain has asked the endpoint too, but does not say why that failed.
                None => {
                    ECSCredentialProvider::new()
                        .provide_credential(context)
                        .await
                }
            },
        }
    }
}

/// reqsign's own messages quote answers and programs' output, which may hold secrets.
fn summary(error: &reqsign_core::Error) -> String {
    let mut notes = error.context().iter();
    if let Some(code) = notes.find_map(|note| note.strip_prefix("error_code: "))
        && is_error_code(code)
    {
        return format!("AWS answered {code}");
    }
    let summary = match error.kind() {
        ErrorKind::CredentialInvalid => "a token is not valid, or has expired",
        ErrorKind::PermissionDenied => "permission was denied",
        ErrorKind::ConfigInvalid => "a setting is not valid, or a file cannot be read",
        ErrorKind::RateLimited => "there were too many requests",
        _ => "their source cannot be reached, or gave no usable answer",
    };
    summary.to_owned()
}
