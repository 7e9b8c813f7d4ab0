//! Remembers which evictions were refused, so that they are not asked for at every pass.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;

use super::budgets::BudgetForecast;

pub enum EvictionAnswer {
    Evicted,
    Refused(String),
    /// The API server has not judged the eviction.
    NotAsked(String),
}

/// Why an eviction is likely to be refused.
pub struct EvictionDoubt {
    pub is_foreseen: bool,
    pub last_refused: Option<Instant>,
    pub why: String,
}

/// The latest refusal of each pod of one drain, by the pod's UID.
#[derive(Default)]
pub struct RefusalHistory(HashMap<String, RefusedEviction>);

struct RefusedEviction {
    at: Instant,
    /// The attempt would have deleted a pod that a budget blocked.
    was_deletion: bool,
    /// `None` once the forecast has explained it. The forecast then also says when that is over.
    unexplained: Option<String>,
}

impl RefusalHistory {
    pub fn keep_only<'a>(&mut self, pods: impl Iterator<Item = &'a Pod>) {
        let kept: HashSet<_> = pods.map(uid).collect();
        self.0.retain(|uid, _| kept.contains(uid.as_str()));
    }

    pub fn last_refused(&self, pod: &Pod) -> Option<Instant> {
        Some(self.0.get(uid(pod))?.at)
    }

    /// `None` if the eviction is likely to succeed. The forecast then counts it. `deletes` says
    /// that a pod which a budget blocks is deleted.
    pub fn doubt(
        &mut self,
        pod: &Pod,
        deletes: bool,
        forecast: &mut BudgetForecast,
    ) -> Option<EvictionDoubt> {
        let refusal = self.0.get(uid(pod));
        let last_refused = refusal.map(|refusal| refusal.at);
        let unexplained = refusal
            .filter(|refusal| refusal.was_deletion || !deletes)
            .and_then(|refusal| refusal.unexplained.clone());

        let foreseen = match &unexplained {
            _ if deletes => None,
            // A pod that is refused in any case must leave its budget to the others.
            Some(_) => forecast.check(pod).err(),
            None => forecast.take(pod).err(),
        };
        if foreseen.is_some() {
            self.explain(pod);
        }
        Some(EvictionDoubt {
            is_foreseen: foreseen.is_some(),
            last_refused,
            why: foreseen.or(unexplained)?,
        })
    }

    /// Notes that the forecast accounts for the pod's refusal.
    pub fn explain(&mut self, pod: &Pod) {
        if let Some(refusal) = self.0.get_mut(uid(pod)) {
            refusal.unexplained = None;
        }
    }

    pub fn note(&mut self, pod: &Pod, deletes: bool, answer: &EvictionAnswer) {
        match answer {
            EvictionAnswer::Evicted => {
                self.0.remove(uid(pod));
            }
            EvictionAnswer::Refused(why) => {
                let refusal = RefusedEviction {
                    at: Instant::now(),
                    was_deletion: deletes,
                    unexplained: Some(why.clone()),
                };
                self.0.insert(uid(pod).to_owned(), refusal);
            }
            EvictionAnswer::NotAsked(_) => {}
        }
    }
}

fn uid(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().unwrap_or_default()
}
