//! The parts that act. Each is a struct that holds only what it needs of the layers below.

// What the contract's calls do.
pub mod change;
pub mod copies;
pub mod probe_counts;
pub mod start;
pub mod stats;
pub mod streams;

// What runs in the background.
pub mod events;
pub mod offers;
pub mod review;
pub mod sweep;

// What those share.
pub mod amend;
pub mod settle;
pub mod writer;
