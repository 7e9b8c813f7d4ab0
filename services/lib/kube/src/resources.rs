//! What pods ask of nodes, counted as the scheduler counts it.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Container, PodSpec},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::{pods::is_sidecar, quantity::Amount};

pub type Amounts = BTreeMap<String, Amount>;

pub fn amounts(list: Option<&BTreeMap<String, Quantity>>) -> Amounts {
    list.into_iter()
        .flatten()
        .filter_map(|(name, quantity)| Some((name.clone(), quantity.0.parse().ok()?)))
        .collect()
}

fn combine(mut total: Amounts, more: &Amounts, how: fn(Amount, Amount) -> Amount) -> Amounts {
    for (name, amount) in more {
        let held = total.entry(name.clone()).or_default();
        *held = how(*held, *amount);
    }
    total
}

pub fn add(total: Amounts, more: &Amounts) -> Amounts {
    combine(total, more, std::ops::Add::add)
}

/// What a pod takes of its node, one of `pods` included.
pub fn requests(spec: &PodSpec) -> Amounts {
    let of = |container: &Container| {
        amounts(
            container
                .resources
                .as_ref()
                .and_then(|resources| resources.requests.as_ref()),
        )
    };
    // An init container runs alone, but for the sidecars before it.
    let (mut running, mut peak) = (Amounts::new(), Amounts::new());
    for init in spec.init_containers.iter().flatten() {
        let with_it = add(running.clone(), &of(init));
        peak = combine(peak, &with_it, Amount::max);
        if is_sidecar(init) {
            running = with_it;
        }
    }
    let mut total = combine(
        spec.containers
            .iter()
            .fold(running, |total, app| add(total, &of(app))),
        &peak,
        Amount::max,
    );
    total.extend(amounts(
        spec.resources
            .as_ref()
            .and_then(|whole_pod| whole_pod.requests.as_ref()),
    ));
    total.insert("pods".to_owned(), Amount::ONE);
    add(total, &amounts(spec.overhead.as_ref()))
}
