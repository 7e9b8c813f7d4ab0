//! The UIDs that were lately stopped or removed, which a late apply must not start again.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

/// The contract asks for at least ten minutes.
const LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Tombstones {
    expiry: HashMap<String, Instant>,
    /// One entry for each call of `add`, so that expired tombstones are found without a scan.
    oldest_first: VecDeque<(Instant, String)>,
}

impl Tombstones {
    /// Adds a tombstone, or renews one.
    pub fn add(&mut self, uid: &str) {
        let now = Instant::now();
        self.drop_expired(now);

        let expiry = now + LIFETIME;
        self.expiry.insert(uid.to_owned(), expiry);
        self.oldest_first.push_back((expiry, uid.to_owned()));
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.expiry
            .get(uid)
            .is_some_and(|expiry| *expiry > Instant::now())
    }

    fn drop_expired(&mut self, now: Instant) {
        while let Some((expiry, uid)) = self.oldest_first.pop_front_if(|(at, _)| *at <= now) {
            let was_renewed = self.expiry.get(&uid) != Some(&expiry);
            if !was_renewed {
                self.expiry.remove(&uid);
            }
        }
    }
}
