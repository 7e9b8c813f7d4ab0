//! Drains. A drain's whole state is in annotations of its Node: the *order*, which says what was
//! asked for and which anybody can write, and the *record*, in which we note how far it has come.
//!
//! ```text
//! Queued ──▶ Draining ──▶ Drained
//!    └──────────┴───────▶ Failed
//! ```
//!
//! A changed order starts the drain over, and cancelling it removes both order and record.

// Pure.
pub mod messages;
pub mod order;
pub mod plan;
pub mod record;
pub mod state;

// What the leader does.
pub mod drainer;
pub mod evict;
pub mod workload;

// What callers of Drain are told, by any replica.
pub mod dry_run;
pub mod follow;
