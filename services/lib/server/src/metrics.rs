//! The process's Prometheus metrics. Each is a static beside the code that it measures, and appears once it is used.
//!
//! Label values are never a pod's or a node's, and never free text.

use std::{sync::LazyLock, time::Duration};

use parking_lot::Mutex;
pub use prometheus_client::metrics::{counter::Counter, gauge::Gauge};
use prometheus_client::{
    metrics::{family::Family, histogram::Histogram},
    registry::{Metric, Registry},
};

static REGISTRY: LazyLock<Mutex<Registry>> =
    LazyLock::new(|| Registry::with_prefix("farnode").into());

const BUCKETS: [f64; 12] = [
    0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 120.0,
];

type Labels = Vec<(&'static str, String)>;

pub struct Labelled<M>(Family<Labels, M>);

pub type Gauges = Labelled<Gauge>;
pub type Timings = Labelled<Histogram>;

fn register<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    REGISTRY.lock().register(name, help, metric.clone());
    metric
}

pub fn counter(name: &str, help: &str) -> Counter {
    register(name, help, Counter::default())
}

pub fn gauge(name: &str, help: &str) -> Gauge {
    register(name, help, Gauge::default())
}

pub fn gauges(name: &str, help: &str) -> Gauges {
    Labelled(register(name, help, Family::default()))
}

pub fn timings(name: &str, help: &str) -> Timings {
    let new: fn() -> Histogram = || Histogram::new(BUCKETS);
    Labelled(register(name, help, Family::new_with_constructor(new)))
}

impl<M: Clone> Labelled<M> {
    pub fn with(&self, labels: &[(&'static str, &str)]) -> M {
        self.0.get_or_create_owned(
            &labels
                .iter()
                .map(|(name, value)| (*name, (*value).to_owned()))
                .collect(),
        )
    }
}

impl Timings {
    pub fn observe(&self, labels: &[(&'static str, &str)], time: Duration) {
        self.with(labels).observe(time.as_secs_f64());
    }
}

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) fn render() -> String {
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &REGISTRY.lock());
    text
}
