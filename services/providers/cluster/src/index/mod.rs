//! What is known of the remote. These parts watch it, show what they learn in the ledger, and queue
//! work items for what has to be done about it. They never write to the remote.
//!
//! Locks are taken in this order: a store, then the pod table, then the ledger.

pub mod foreign_services;
pub mod objects;
pub mod pod_table;
pub mod pods;
pub mod pool;
mod store;
pub mod work;
