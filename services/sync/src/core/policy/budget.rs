//! What a disruption budget asks of the pods at one provider.
//!
//! The provider sees only some of the budget's pods, and none of their controllers. So it is sent a
//! whole `minAvailable`: its own healthy pods, less the disruptions that the cluster allows.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use k8s_openapi::api::policy::v1::PodDisruptionBudget;

/// How long a budget's status is given to show that a pod is no longer healthy. If the pod stopped
/// counting before that, the disruption that it has used would be allowed a second time.
const STATUS_LAG: Duration = Duration::from_secs(5);

/// How a budget stands in the whole cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BudgetMargin {
    /// Its status is not of its latest spec, and Kubernetes then evicts none of its pods.
    Unknown,
    /// So many pods may be disrupted.
    Spare(usize),
    /// None may, until so many more are healthy.
    Short(usize),
}

impl BudgetMargin {
    pub fn of(budget: &PodDisruptionBudget) -> Self {
        let status = budget.status.clone().unwrap_or_default();
        if status.observed_generation < budget.metadata.generation {
            return Self::Unknown;
        }
        let count = |number: Option<i32>| usize::try_from(number.unwrap_or(0)).unwrap_or(0);
        let missing = count(status.desired_healthy).saturating_sub(count(status.current_healthy));
        match count(status.disruptions_allowed) {
            0 => Self::Short(missing),
            allowed => Self::Spare(allowed),
        }
    }

    /// How many must stay available, at a provider that has so many healthy pods of the budget.
    pub fn min_available(self, healthy_there: usize) -> usize {
        let wanted = match self {
            Self::Unknown => healthy_there.max(1),
            Self::Spare(allowed) => healthy_there.saturating_sub(allowed),
            Self::Short(missing) => healthy_there + missing,
        };
        wanted.min(i32::MAX as usize)
    }
}

/// Whether the cluster would evict an unhealthy pod of the budget, whatever its spec says of those.
/// The provider could not tell by itself, since all of the healthy pods may be elsewhere.
pub fn lets_unhealthy_pods_go(budget: &PodDisruptionBudget) -> bool {
    let desired = budget.status.as_ref().and_then(|one| one.desired_healthy);
    match BudgetMargin::of(budget) {
        BudgetMargin::Spare(_) => true,
        BudgetMargin::Short(missing) => missing == 0 && desired > Some(0),
        BudgetMargin::Unknown => false,
    }
}

/// Counts the healthy pods of one budget at one provider, and those that were until a moment ago.
#[derive(Default)]
pub struct HealthyPodCount {
    healthy: usize,
    /// When each pod that is no longer healthy stops counting, the earliest first.
    leaving: VecDeque<Instant>,
}

impl HealthyPodCount {
    pub fn add(&mut self) {
        self.healthy += 1;
    }

    pub fn remove(&mut self, now: Instant) {
        self.healthy -= 1;
        self.leaving.retain(|until| now < *until);
        self.leaving.push_back(now + STATUS_LAG);
    }

    pub fn at(&self, now: Instant) -> usize {
        self.healthy + self.leaving.iter().filter(|until| now < **until).count()
    }

    /// When the count next falls by itself.
    pub fn next_fall(&self, now: Instant) -> Option<Instant> {
        self.leaving.iter().copied().find(|until| now < *until)
    }
}
