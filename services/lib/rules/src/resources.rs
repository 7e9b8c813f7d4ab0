//! What pods ask of nodes, counted as the scheduler counts it.

use std::collections::BTreeMap;

use farnode_core::quantity::Amount;
use k8s_openapi::{
    api::core::v1::{PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::pods::is_sidecar;

/// Amounts by the name of their resource, such as `cpu`.
pub type Amounts = BTreeMap<String, Amount>;

/// Parses a resource list, leaving out any entry that is not a valid quantity. One that is too
/// large counts as the largest amount.
pub fn amounts(list: Option<&BTreeMap<String, Quantity>>) -> Amounts {
    list.into_iter()
        .flatten()
        .filter_map(|(name, quantity)| Some((name.clone(), Amount::saturating_parse(&quantity.0)?)))
        .collect()
}

fn combine(mut total: Amounts, more: &Amounts, how: fn(Amount, Amount) -> Amount) -> Amounts {
    for (name, amount) in more {
        let held = total.entry(name.clone()).or_default();
        *held = how(*held, *amount);
    }
    total
}

/// The sum for each resource that either side has.
pub fn add(total: Amounts, more: &Amounts) -> Amounts {
    combine(total, more, std::ops::Add::add)
}

/// Like [`add`], in place.
pub fn add_to(total: &mut Amounts, more: &Amounts) {
    *total = add(std::mem::take(total), more);
}

/// The larger amount for each resource that either side has.
fn max(total: Amounts, more: &Amounts) -> Amounts {
    combine(total, more, Amount::max)
}

fn requested(resources: Option<&ResourceRequirements>) -> Amounts {
    amounts(resources.and_then(|resources| resources.requests.as_ref()))
}

/// What a pod takes of its node. That includes its overhead, and one of the resource `pods`.
pub fn requests(spec: &PodSpec) -> Amounts {
    // An init container runs beside the sidecars that started before it, and beside nothing else.
    let mut running = Amounts::new();
    let mut peak_during_init = Amounts::new();
    for init in spec.init_containers.iter().flatten() {
        // Only the resources that it requests are looked at. Any other is at most what the
        // sidecars take, which `running` has.
        for (name, own) in requested(init.resources.as_ref()) {
            let with_init = running.get(&name).copied().unwrap_or_default() + own;
            let peak = peak_during_init.entry(name.clone()).or_default();
            *peak = with_init.max(*peak);
            if is_sidecar(init) {
                running.insert(name, with_init);
            }
        }
    }
    for container in &spec.containers {
        running = add(running, &requested(container.resources.as_ref()));
    }

    let mut total = max(running, &peak_during_init);
    // A request of the pod as a whole takes the place of its containers' for that resource.
    total.extend(requested(spec.resources.as_ref()));
    total.insert("pods".to_owned(), Amount::ONE);
    add(total, &amounts(spec.overhead.as_ref()))
}
