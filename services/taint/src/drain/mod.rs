//! Drains. A drain's whole state is in annotations of its Node: a *request* from each source that
//! wants it, and the *record*, in which we note how far it has come. The requests together make the
//! drain's *order*.
//!
//! ```text
//! Queued ──▶ Draining ──▶ Drained
//!    └──────────┴───────▶ Failed
//! ```
//!
//! A change to any request starts the drain over. With the last request, the record goes too.

// Pure.
pub mod budgets;
pub mod conditions;
pub mod messages;
pub mod order;
pub mod plan;
pub mod record;
pub mod refusals;
pub mod requests;
pub mod state;

// What the leader does.
pub mod drainer;
pub mod pass;

// What callers of Drain are told, by any replica.
pub mod dry_run;
pub mod follow;
