//! Keeps each provider's copies of objects in step with the cluster, and binds claims.
//!
//! Pods tell a provider's [`table`] which objects they need, and [`watch`] tells it which the
//! provider has. The table queues each key on which the two may differ, and a [`worker`] acts on
//! it. [`policies`] tells every table of the NetworkPolicies and budgets that select its pods.
//!
//! [`cluster_services`] stands apart: it sends all Services, whatever pods there are.

pub mod bind;
mod claim_api;
pub mod cluster_services;
pub mod policies;
mod services;
pub mod table;
pub mod watch;
pub mod worker;

use std::{collections::BTreeMap, sync::Arc};

use farnode_core::names::PodUid;
use farnode_proto::object::Key;

use self::table::CopyTable;
use crate::core::copy_plan::CopyProgress;

/// Notes that a live pod needs these copies, and its namespace's Services. Returns how far each of
/// the copies has come. The pod is woken whenever that changes, until [`CopyTable::release`].
pub fn need_copies(
    table: &Arc<CopyTable>,
    pod: &PodUid,
    namespace: &str,
    keys: Vec<Key>,
) -> BTreeMap<Key, CopyProgress> {
    let follow_services = || services::spawn_follower(table.clone(), namespace.to_owned());
    table.need(pod, namespace, keys, follow_services)
}
