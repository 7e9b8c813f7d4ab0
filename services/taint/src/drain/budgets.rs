//! Foresees which evictions the disruption budgets will refuse, so that those are not asked for.
//! This only holds evictions back. The API server judges each one that is made.

use farnode_rules::pods;
use k8s_openapi::api::{
    core::v1::Pod,
    policy::v1::{PodDisruptionBudget, PodDisruptionBudgetStatus},
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

/// The budgets, less the evictions that have been counted against them.
pub struct BudgetForecast(Vec<ForeseenBudget>);

struct ForeseenBudget {
    namespace: Option<String>,
    name: String,
    selector: Selector,
    status: PodDisruptionBudgetStatus,
    always_allows_unready: bool,
}

impl ForeseenBudget {
    /// `None` for a budget that selects no pod, or has no status yet.
    fn read(budget: PodDisruptionBudget) -> Option<Self> {
        let name = budget.name_any();
        let spec = budget.spec?;
        let policy = spec.unhealthy_pod_eviction_policy;
        Some(Self {
            namespace: budget.metadata.namespace,
            name,
            selector: spec.selector?.try_into().ok()?,
            status: budget.status?,
            always_allows_unready: policy.as_deref() == Some("AlwaysAllow"),
        })
    }

    fn allowed(&self) -> i32 {
        self.status.disruptions_allowed.unwrap_or_default()
    }

    fn healthy(&self) -> i32 {
        self.status.current_healthy.unwrap_or_default()
    }

    fn needed(&self) -> i32 {
        self.status.desired_healthy.unwrap_or_default()
    }

    /// Whether the pod may go without using up a disruption.
    fn is_free(&self, pod: &Pod) -> bool {
        let is_whole = self.needed() > 0 && self.healthy() >= self.needed();
        !pods::is_ready(pod) && (self.always_allows_unready || is_whole)
    }
}

impl BudgetForecast {
    pub fn new(budgets: impl IntoIterator<Item = PodDisruptionBudget>) -> Self {
        Self(
            budgets
                .into_iter()
                .filter_map(ForeseenBudget::read)
                .collect(),
        )
    }

    /// Counts the pod's eviction against its budget, or says why that will refuse it.
    pub fn take(&mut self, pod: &Pod) -> Result<(), String> {
        if let Some(budget) = self.budget_to_charge(pod)? {
            budget.status.disruptions_allowed = Some(budget.allowed() - 1);
            if pods::is_ready(pod) {
                budget.status.current_healthy = Some(budget.healthy() - 1);
            }
        }
        Ok(())
    }

    /// Like [`BudgetForecast::take`], but counts nothing.
    pub fn check(&mut self, pod: &Pod) -> Result<(), String> {
        self.budget_to_charge(pod)?;
        Ok(())
    }

    fn budget_to_charge(&mut self, pod: &Pod) -> Result<Option<&mut ForeseenBudget>, String> {
        if ignores_budgets(pod) {
            return Ok(None);
        }
        let mut covering = self.0.iter_mut().filter(|budget| {
            budget.namespace == pod.metadata.namespace && budget.selector.matches(pod.labels())
        });
        let Some(budget) = covering.next() else {
            return Ok(None);
        };
        if let Some(second) = covering.next() {
            return Err(format!(
                "it has the disruption budgets {} and {}, and only a pod with one can be evicted",
                budget.name, second.name
            ));
        }
        if budget.is_free(pod) {
            return Ok(None);
        }

        if budget.allowed() <= 0 {
            // These are the API server's words.
            return Err(format!(
                "The disruption budget {} needs {} healthy pods and has {} currently",
                budget.name,
                budget.needed(),
                budget.healthy()
            ));
        }
        Ok(Some(budget))
    }
}

/// The API server evicts a pod that has not started, has ended or is terminating, regardless.
fn ignores_budgets(pod: &Pod) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    pod.metadata.deletion_timestamp.is_some()
        || matches!(phase, Some("Pending" | "Succeeded" | "Failed"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn budget(app: &str, allowed: i32, healthy: i32) -> PodDisruptionBudget {
        let status =
            json!({"disruptionsAllowed": allowed, "currentHealthy": healthy, "desiredHealthy": 3});
        let budget = json!({
            "metadata": {"namespace": "n", "name": app},
            "spec": {"selector": {"matchLabels": {app: ""}}},
            "status": status,
        });
        serde_json::from_value(budget).unwrap()
    }

    fn pod(namespace: &str, labels: Value, phase: &str, ready: &str) -> Pod {
        let pod = json!({
            "metadata": {"namespace": namespace, "labels": labels},
            "status": {"phase": phase, "conditions": [{"type": "Ready", "status": ready}]},
        });
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn a_budget_lets_as_many_go_as_it_allows() {
        let mut forecast = BudgetForecast::new([budget("a", 2, 5)]);
        let ready = pod("n", json!({"a": ""}), "Running", "True");
        assert_eq!(
            [forecast.take(&ready), forecast.take(&ready)],
            [Ok(()), Ok(())]
        );
        assert_eq!(
            forecast.take(&ready).unwrap_err(),
            "The disruption budget a needs 3 healthy pods and has 3 currently"
        );
    }

    #[test]
    fn the_api_servers_exceptions_are_foreseen() {
        let budgets = [
            budget("whole", 0, 3),
            budget("short", 0, 2),
            budget("open", 9, 12),
        ];
        let mut forecast = BudgetForecast::new(budgets);
        for (namespace, labels, phase, ready, may_go) in [
            ("n", json!({"whole": ""}), "Running", "True", false),
            ("n", json!({"whole": ""}), "Running", "False", true),
            ("n", json!({"short": ""}), "Running", "False", false),
            ("n", json!({"short": ""}), "Pending", "False", true),
            (
                "n",
                json!({"open": "", "whole": ""}),
                "Running",
                "False",
                false,
            ),
            ("n", json!({}), "Running", "True", true),
            ("other", json!({"whole": ""}), "Running", "True", true),
        ] {
            let pod = pod(namespace, labels, phase, ready);
            assert_eq!(forecast.take(&pod).is_ok(), may_go, "{pod:?}");
        }
    }
}
