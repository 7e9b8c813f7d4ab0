//! Picks the target of each new connection: in turn, or the one that its client had before.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::networks::{Place, Side};

/// The most clients whose targets are remembered at once. Any further one has no affinity.
const MAX_CLIENTS: usize = 10_000;

#[derive(Default)]
pub struct Balancer(Mutex<BalancerState>);

#[derive(Default)]
struct BalancerState {
    /// Sorted, so those in the node come first.
    targets: Vec<Place>,
    turn: usize,
    affinity: Option<Duration>,
    /// Each client's target, and when it was last given that.
    clients: HashMap<IpAddr, (Place, Instant)>,
}

impl Balancer {
    /// With an `affinity`, a client keeps its target until it has been away for that long.
    pub fn set(&self, mut targets: Vec<Place>, affinity: Option<Duration>) {
        targets.sort();
        targets.dedup();
        let mut state = self.0.lock();
        state.targets = targets;
        state.affinity = affinity;
    }

    pub fn has(&self, target: Place) -> bool {
        self.0.lock().has(target)
    }

    /// A target that is not among those that have `failed` for this connection.
    pub fn pick(&self, client: IpAddr, failed: &[Place], now: Instant) -> Option<Place> {
        let mut state = self.0.lock();
        let Some(affinity) = state.affinity else {
            return state.next(failed);
        };
        let target = match state.clients.get(&client) {
            Some(&(last, at)) if now - at < affinity && state.has(last) && failed.is_empty() => {
                last
            }
            _ => state.next(failed)?,
        };

        if state.clients.len() >= MAX_CLIENTS {
            state.clients.retain(|_, (_, at)| now - *at < affinity);
        }
        if state.clients.len() < MAX_CLIENTS || state.clients.contains_key(&client) {
            state.clients.insert(client, (target, now));
        }
        Some(target)
    }
}

impl BalancerState {
    fn has(&self, target: Place) -> bool {
        self.targets.binary_search(&target).is_ok()
    }

    fn next(&mut self, failed: &[Place]) -> Option<Place> {
        if failed.is_empty() {
            self.turn = self.turn.wrapping_add(1);
            let index = self.turn.checked_rem(self.targets.len())?;
            return Some(self.targets[index]);
        }
        // The machine may have no route to any target elsewhere, so a retry prefers the node's own.
        let mut left = self.targets.clone();
        left.retain(|target| !failed.contains(target));
        if left.first()?.side == Side::Node {
            left.retain(|target| target.side == Side::Node);
        }
        fastrand::choice(left)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn pod(number: u8) -> Place {
        Place::in_node(([10, 0, 0, number], 80))
    }

    fn client(number: u8) -> IpAddr {
        [10, 1, 0, number].into()
    }

    #[test]
    fn targets_take_turns_and_a_retry_prefers_the_node() {
        let balancer = Balancer::default();
        let pick = |failed: &[Place]| balancer.pick(client(1), failed, Instant::now());
        assert_eq!(pick(&[]), None);

        let [far, farther] = [1, 2].map(|last| Place::on_machine(([9, 0, 0, last], 80)));
        balancer.set(vec![far, pod(1), farther, pod(1)], None);
        assert_eq!(HashSet::from([pick(&[]), pick(&[]), pick(&[])]).len(), 3);
        assert!((0..50).all(|_| pick(&[far]) == Some(pod(1))));
        assert_eq!(pick(&[far, pod(1)]), Some(farther));
        assert_eq!(pick(&[far, pod(1), farther]), None);
    }

    #[test]
    fn a_client_keeps_its_target_until_either_has_been_away() {
        let balancer = Balancer::default();
        balancer.set(vec![pod(1), pod(2), pod(3)], Some(HOUR));
        let began = Instant::now();
        let pick = |number, after| balancer.pick(client(number), &[], began + after).unwrap();

        let first = pick(1, Duration::ZERO);
        assert_ne!(pick(2, Duration::ZERO), first);
        assert!((1..5).all(|halves| pick(1, HOUR / 2 * halves) == first));
        let second = pick(1, HOUR * 4);
        assert_ne!(second, first);

        balancer.set(vec![first], Some(HOUR));
        assert_eq!(pick(1, HOUR * 4), first);
    }
}
