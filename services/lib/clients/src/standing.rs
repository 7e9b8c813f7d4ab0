//! How each provider is doing, for the metrics and for the leader's Lease.

use std::{collections::BTreeMap, sync::LazyLock};

use farnode_kube::report::Standing;
use farnode_server::{metrics, text};
use parking_lot::Mutex;
use tonic::Status;

static UP: LazyLock<metrics::Gauges> =
    LazyLock::new(|| metrics::gauges("provider_up", "Whether the provider answers"));

static ALL: Mutex<BTreeMap<String, Standing>> = Mutex::new(BTreeMap::new());

pub fn note(provider: &str, answer: Result<(), &Status>) {
    UP.with(&[("provider", provider)])
        .set(answer.is_ok().into());
    let mut all = ALL.lock();
    let standing = all.entry(provider.to_owned()).or_default();
    standing.up = answer.is_ok();
    if let Err(status) = answer {
        standing.last_error = text::clip(&text::status(status), 300).to_owned();
        standing.last_error_at = Some(farnode_kube::api_time(jiff::Timestamp::now()).0);
    }
}

/// Notes how many pods and copies of objects the provider holds. Claims do not count: they outlive their pods.
pub fn note_held(provider: &str, count: usize) {
    ALL.lock().entry(provider.to_owned()).or_default().holds = count;
}

pub fn all() -> BTreeMap<String, Standing> {
    ALL.lock().clone()
}
