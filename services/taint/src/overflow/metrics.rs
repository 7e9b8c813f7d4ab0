//! Overflow's metrics, which only the leader has.

use std::sync::LazyLock;

use farnode_core::quantity::Amount;
use farnode_telemetry::metrics::{self, Counter, FloatGauges};

use super::{index::OverflowIndex, report::shown_resources};

pub static GRANTS: LazyLock<Counter> =
    LazyLock::new(|| metrics::counter("overflow_grants", "Grants of a provider to a waiting pod"));
pub static RETURNS: LazyLock<Counter> =
    LazyLock::new(|| metrics::counter("overflow_returns", "Replicas evicted to move them home"));
static USED: LazyLock<FloatGauges> = LazyLock::new(|| {
    metrics::float_gauges(
        "overflow_used",
        "What a namespace's overflowed pods request",
    )
});
static LIMIT: LazyLock<FloatGauges> = LazyLock::new(|| {
    metrics::float_gauges(
        "overflow_limit",
        "What a namespace's overflowed pods may request",
    )
});

/// Replaces the series of both gauges.
pub fn show_usage(index: &OverflowIndex) {
    LazyLock::force(&GRANTS);
    LazyLock::force(&RETURNS);
    USED.clear();
    LIMIT.clear();

    let mut usage = index.usage();
    for name in index.namespaces.keys() {
        usage.entry(name.clone()).or_default();
    }
    let number = |amount: Amount| amount.millis() as f64 / 1000.0;
    for (name, used) in &usage {
        let policy = index
            .namespaces
            .get(name)
            .and_then(|it| it.policy.as_ref().ok());
        for resource in shown_resources(policy) {
            let labels = [("namespace", name.as_str()), ("resource", resource)];
            let amount = used.get(resource).copied().unwrap_or_default();
            USED.with(&labels).set(number(amount));
            if let Some(limit) = policy.and_then(|policy| policy.limit.get(resource)) {
                LIMIT.with(&labels).set(number(*limit));
            }
        }
    }
}
