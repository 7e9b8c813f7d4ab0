//! Signs one call to AWS and sends it, with a deadline and a metric.

use std::{sync::LazyLock, time::Duration};

use bytes::Bytes;
use farnode_core::{duration, text::one_line};
use farnode_telemetry::metrics;
use http::header::CONTENT_TYPE;
use reqsign_aws_v4::{PayloadChecksumMode, PayloadHash, RequestSigner, SharedConfig};
use reqsign_core::{Context, SignRequest};
use ring::digest;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{
    credentials::AwsCredentials,
    endpoints::{AwsEndpoints, AwsService, QueueUrl},
    error::{AwsCallError, AwsFailure, AwsSetupError},
    host,
};

/// How long a call may take, beyond the time that it asks AWS to wait.
pub const CALL_DEADLINE: Duration = Duration::from_secs(10);

/// The most calls that one service is sent at once. A service that hangs holds up no other.
const MAX_CALLS: usize = 32;

static CALLS: LazyLock<metrics::Timings> =
    LazyLock::new(|| metrics::timings("aws_request_seconds", "The time that a call to AWS took"));

pub struct AwsClient {
    pub(super) queue: QueueUrl,
    context: Context,
    endpoints: AwsEndpoints,
    credentials: AwsCredentials,
    /// One for each [`AwsService`], in its order.
    turns: [Semaphore; 3],
}

pub(super) struct AwsCall {
    pub service: AwsService,
    pub action: &'static str,
    pub body: String,
    pub deadline: Duration,
}

impl AwsCall {
    /// A call whose parameters are a form, as Auto Scaling and EC2 take them.
    pub fn query(
        service: AwsService,
        version: &str,
        action: &'static str,
        parameters: &[(&str, &str)],
    ) -> Self {
        let body = form_urlencoded::Serializer::new(String::new())
            .append_pair("Action", action)
            .append_pair("Version", version)
            .extend_pairs(parameters)
            .finish();
        Self {
            service,
            action,
            body,
            deadline: CALL_DEADLINE,
        }
    }
}

impl AwsClient {
    /// Reads the `AWS_*` variables and files. It calls nothing, and looks for no credentials yet.
    pub async fn new(queue: QueueUrl) -> Result<Self, AwsSetupError> {
        let context = host::context()?;
        let profile = SharedConfig::new().load(&context).await.map_err(|_| {
            let advice = "AWS's config or credentials file is malformed; \
                          check those that AWS_CONFIG_FILE and AWS_SHARED_CREDENTIALS_FILE name, \
                          or those in ~/.aws";
            AwsSetupError(advice.to_owned())
        })?;
        let endpoints = AwsEndpoints::find(&queue, &context, &profile)?;
        Ok(Self {
            credentials: AwsCredentials::new(context.clone(), &profile, &endpoints.region),
            queue,
            context,
            endpoints,
            turns: [const { Semaphore::const_new(MAX_CALLS) }; 3],
        })
    }

    /// Makes the call once, and returns the body of its answer.
    pub(super) async fn call(&self, call: AwsCall) -> Result<Bytes, AwsCallError> {
        let action = call.action;
        let began = Instant::now();
        let answer = self.sign_and_send(call).await;

        let code = match &answer {
            Ok(response) => response.status().as_u16().to_string(),
            Err(_) => "none".to_owned(),
        };
        tracing::trace!(action, code, "called AWS");
        CALLS.observe(&[("action", action), ("code", &code)], began.elapsed());

        let failure = match answer {
            Ok(response) if response.status().is_success() => return Ok(response.into_body()),
            Ok(response) => AwsFailure::refusal(response.status(), response.body()),
            Err(failure) => failure,
        };
        Err(AwsCallError { action, failure })
    }

    async fn sign_and_send(&self, call: AwsCall) -> Result<http::Response<Bytes>, AwsFailure> {
        let request = self.signed(&call).await?;
        let send = async {
            let _turn = self.turns[call.service as usize].acquire().await;
            self.context.http_send(request).await
        };
        match timeout(call.deadline, send).await {
            Ok(Ok(response)) => Ok(response),
            // This error's text is our own, from `host`.
            Ok(Err(error)) => Err(AwsFailure::NoAnswer(one_line(&error.to_string()))),
            Err(_) => {
                let waited = duration::show(call.deadline);
                Err(AwsFailure::NoAnswer(format!("no answer within {waited}")))
            }
        }
    }

    async fn signed(&self, call: &AwsCall) -> Result<http::Request<Bytes>, AwsFailure> {
        let credential = self
            .credentials
            .current()
            .await
            .map_err(AwsFailure::Credentials)?;
        let unusable = || {
            let problem = "the AWS credentials have expired, or have characters that no key has";
            AwsFailure::Credentials(problem.to_owned())
        };

        let request = http::Request::post(self.endpoints.of(call.service).as_str());
        let request = match call.service {
            AwsService::Sqs => request
                .header(CONTENT_TYPE, "application/x-amz-json-1.0")
                .header("x-amz-target", format!("AmazonSQS.{}", call.action)),
            AwsService::AutoScaling | AwsService::Ec2 => request.header(
                CONTENT_TYPE,
                "application/x-www-form-urlencoded; charset=utf-8",
            ),
        };
        let hash = hex::encode(digest::digest(&digest::SHA256, call.body.as_bytes()));
        let request = request.extension(PayloadHash::new(hash).map_err(|_| unusable())?);
        let (mut head, ()) = request.body(()).map_err(|_| unusable())?.into_parts();

        RequestSigner::new(call.service.name(), &self.endpoints.region)
            .with_standard_session_token()
            .with_payload_checksum_mode(PayloadChecksumMode::NoHeader)
            .sign_request(&self.context, &mut head, Some(&credential), None)
            .await
            .map_err(|_| unusable())?;
        Ok(http::Request::from_parts(head, call.body.clone().into()))
    }
}
