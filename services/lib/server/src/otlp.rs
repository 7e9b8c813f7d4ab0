//! Exports spans as the standard `OTEL_*` variables say. A bounded queue stands between the spans and the collector.

use std::{cell::Cell, sync::OnceLock, time::Duration};

use opentelemetry::{
    Context, KeyValue, SpanId, TraceId,
    trace::{Link, SpanKind, TracerProvider},
};
use opentelemetry_http::{Bytes, HttpClient, HttpError};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{
        Config, IdGenerator, RandomIdGenerator, SamplingResult, SdkTracer, SdkTracerProvider,
        ShouldSample,
    },
};

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

thread_local!(static CHOSEN_TRACE: Cell<Option<TraceId>> = const { Cell::new(None) });

pub fn is_on() -> bool {
    PROVIDER.get().is_some()
}

/// Gives this ID to a trace that begins within `start`.
pub fn with_trace_id<T>(id: Option<TraceId>, start: impl FnOnce() -> T) {
    CHOSEN_TRACE.set(id);
    start();
    CHOSEN_TRACE.set(None);
}

#[derive(Debug, Default)]
struct Ids(RandomIdGenerator);

impl IdGenerator for Ids {
    fn new_trace_id(&self) -> TraceId {
        CHOSEN_TRACE.get().unwrap_or_else(|| self.0.new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        self.0.new_span_id()
    }
}

/// A ratio sampler reads an ID's lower half as a fraction. In a UUID that half begins with two fixed bits, so a ratio
/// of up to 0.5 would pick no pod at all. This shows it the random bits that follow.
#[derive(Clone, Debug)]
struct ByUid(Box<dyn ShouldSample>);

impl ShouldSample for ByUid {
    fn should_sample(
        &self,
        parent: Option<&Context>,
        id: TraceId,
        name: &str,
        kind: &SpanKind,
        attributes: &[KeyValue],
        links: &[Link],
    ) -> SamplingResult {
        let random = u128::from_be_bytes(id.to_bytes()).rotate_left(8);
        self.0
            .should_sample(parent, random.into(), name, kind, attributes, links)
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_lowercase())
        .filter(|value| !value.is_empty())
}

/// The setting for traces, or else the general one.
fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// `None` unless an endpoint is given, or the exporter is asked for by name.
pub fn start(service: &str) -> Result<Option<SdkTracer>, String> {
    let wanted = match variable("OTEL_TRACES_EXPORTER").as_deref() {
        None => setting("ENDPOINT").is_some(),
        Some("otlp") => true,
        Some("none") => false,
        Some(_) => return Err("OTEL_TRACES_EXPORTER must be otlp or none".to_owned()),
    };
    if !wanted || variable("OTEL_SDK_DISABLED").as_deref() == Some("true") {
        return Ok(None);
    }
    let builder = SpanExporter::builder();
    let exporter = match setting("PROTOCOL").as_deref() {
        Some("grpc")
            if setting("ENDPOINT").is_some_and(|endpoint| endpoint.starts_with("https:")) =>
        {
            builder
                .with_tonic()
                .with_tls_config(tonic::transport::ClientTlsConfig::new().with_webpki_roots())
                .build()
        }
        Some("grpc") => builder.with_tonic().build(),
        Some("http/protobuf") | None => builder.with_http().with_http_client(Poster::new()).build(),
        Some(_) => {
            return Err("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc".to_owned());
        }
    };
    let is_named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES")
            .is_some_and(|attributes| attributes.contains("service.name="));
    let resource = if is_named {
        Resource::builder()
    } else {
        Resource::builder().with_service_name(service.to_owned())
    };
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter.map_err(|error| format!("the OTEL_* variables: {error}"))?)
        .with_id_generator(Ids::default())
        .with_sampler(ByUid(Config::default().sampler))
        .with_resource(resource.build())
        .build();
    Ok(Some(PROVIDER.get_or_init(|| provider).tracer("farnode")))
}

/// Sends the last spans, if that takes less than a second.
pub async fn flush() {
    if let Some(provider) = PROVIDER.get() {
        let _ =
            tokio::task::spawn_blocking(|| provider.shutdown_with_timeout(Duration::from_secs(1)))
                .await;
    }
}

/// It blocks, which suits the exporter's own thread.
#[derive(Debug)]
struct Poster(ureq::Agent);

impl Poster {
    fn new() -> Self {
        let tls = ureq::tls::TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crate::crypto_provider())
            .build();
        let timeout = Duration::from_millis(
            setting("TIMEOUT")
                .and_then(|millis| millis.parse().ok())
                .unwrap_or(10_000),
        );
        Self(
            ureq::Agent::config_builder()
                .tls_config(tls)
                .timeout_global(Some(timeout))
                .http_status_as_error(false)
                .build()
                .into(),
        )
    }
}

#[tonic::async_trait]
impl HttpClient for Poster {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let (parts, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(http::Response::from_parts(
            parts,
            body.read_to_vec()?.into(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_sdk::trace::{Sampler, SamplingDecision};

    use super::*;

    #[test]
    fn a_ratio_picks_that_share_of_pods() {
        let (sampler, mut random) = (
            ByUid(Box::new(Sampler::TraceIdRatioBased(0.1))),
            fastrand::Rng::with_seed(1),
        );
        let picked = (0..10_000).filter(|_| {
            let uuid = random.u128(..) & !(0xf << 76 | 0b11 << 62) | 4 << 76 | 0b10 << 62;
            sampler
                .should_sample(None, uuid.into(), "", &SpanKind::Internal, &[], &[])
                .decision
                == SamplingDecision::RecordAndSample
        });
        assert!((900..1100).contains(&picked.count()));
    }
}
