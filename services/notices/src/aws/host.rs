//! Lends reqsign this machine's variables, files, network, programs and cryptography.

use std::{env, fs, process::Stdio, time::Duration};

use bytes::Bytes;
use farnode_core::text::causes;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, OsEnv,
    crypto::CryptoProvider,
};
use reqwest::{Certificate, Client, redirect};
use ring::{digest, hmac};

use super::error::AwsSetupError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// An answer may hold ten messages of a megabyte, and JSON's escapes can make each six times that.
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// What reqsign may use. Nothing in it has a deadline, so its callers set one.
pub fn context() -> Result<Context, AwsSetupError> {
    let host = SigningHost {
        http: http_client()?,
    };
    Ok(Context::new()
        .with_env(OsEnv)
        .with_file_read(host.clone())
        .with_http_send(host.clone())
        .with_command_execute(host.clone())
        .with_crypto(host))
}

/// The value of a variable, unless it is blank.
pub fn variable(context: &Context, name: &str) -> Option<String> {
    farnode_core::non_empty(context.env_var(name)?.trim().to_owned())
}

fn http_client() -> Result<Client, AwsSetupError> {
    // This fails if the process has a provider already, which serves as well.
    let _ =
        rustls::crypto::CryptoProvider::clone(&farnode_server::crypto_provider()).install_default();

    // A redirect would take the session's token to another host.
    let mut builder = Client::builder()
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .user_agent(format!("farnode/{}", farnode_server::VERSION));
    if let Some(path) = env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()) {
        let pem = fs::read(&path).unwrap_or_default();
        let authorities = Certificate::from_pem_bundle(&pem).unwrap_or_default();
        if authorities.is_empty() {
            let path = path.display();
            return Err(AwsSetupError(format!(
                "AWS_CA_BUNDLE: cannot read certificates from {path}"
            )));
        }
        builder = builder.tls_certs_only(authorities);
    }
    builder.build().map_err(|_| {
        let advice = "found no certificate authorities; \
                      install the ca-certificates package, or name a bundle in AWS_CA_BUNDLE";
        AwsSetupError(advice.to_owned())
    })
}

#[derive(Clone, Debug)]
struct SigningHost {
    http: Client,
}

impl HttpSend for SigningHost {
    async fn http_send(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, Error> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let failed = |error: reqwest::Error| {
            let why = causes(&error.without_url());
            Error::unexpected(format!("no answer from {host}: {why}"))
        };
        let request = request.try_into().map_err(failed)?;
        let mut response = self.http.execute(request).await.map_err(failed)?;

        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if body.len() + chunk.len() > MAX_ANSWER_BYTES {
                return Err(Error::unexpected(format!(
                    "the answer of {host} is too long"
                )));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(http::Response::from(response).map(|_| body.into()))
    }
}

impl FileRead for SigningHost {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>, Error> {
        let read = tokio::fs::read(path).await;
        read.map_err(|error| {
            Error::config_invalid(format!("cannot read {path}")).with_source(error)
        })
    }
}

impl CommandExecute for SigningHost {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput, Error> {
        let mut command = tokio::process::Command::new(program);
        command.args(args).stdin(Stdio::null()).kill_on_drop(true);
        let output = command.output().await.map_err(|error| {
            Error::config_invalid("cannot run the credential process").with_source(error)
        })?;
        Ok(CommandOutput {
            status: output.status.code().unwrap_or(-1),
            stdout: output.stdout,
            stderr: output.stderr,
        })
    }
}

impl CryptoProvider for SigningHost {
    /// Single sign-on names its cached tokens by this hash. Nothing is signed with it.
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20], Error> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32], Error> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, _key: &[u8], _input: &[u8]) -> Result<[u8; 20], Error> {
        Err(Error::unexpected("AWS signs nothing with SHA-1"))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32], Error> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

fn sized<const BYTES: usize>(hash: impl AsRef<[u8]>) -> Result<[u8; BYTES], Error> {
    let sized = hash.as_ref().try_into();
    sized.map_err(|_| Error::unexpected("a hash has the wrong length"))
}
