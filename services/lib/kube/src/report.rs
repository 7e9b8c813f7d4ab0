//! What a leader says on its Lease. It is a stored format: add fields, and never rename one.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::keys;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub version: u32,
    pub fencing_token: u64,
    pub providers: BTreeMap<String, Standing>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Standing {
    pub up: bool,
    pub last_error: String,
    pub last_error_at: Option<Timestamp>,
    /// By sync's count, the pods and the copies of objects that it has, claims aside.
    pub holds: usize,
}

impl Report {
    pub const VERSION: u32 = 1;

    pub fn on(lease: &Lease) -> Self {
        lease
            .annotations()
            .get(keys::LEADER)
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_readable() {
        let stored = r#"{"version":1,"fencingToken":7,"providers":{"a":{"up":true,"lastError":"e","lastErrorAt":"2026-01-02T03:04:05Z","holds":2}}}"#;
        let report: Report = serde_json::from_str(stored).unwrap();
        assert_eq!((report.fencing_token, report.providers["a"].holds), (7, 2));
        assert_eq!(serde_json::to_string(&report).unwrap(), stored);
    }
}
