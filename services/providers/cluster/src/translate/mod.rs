//! The pure layer: what is at home as it is made in the remote, and what the remote's state means
//! at home. Nothing here does I/O, takes a lock or reads the clock.

// How our objects are named and marked.
pub mod origin;
pub mod record;
pub mod seal;

// From home to the remote.
pub mod leftovers;
pub mod neighbours;
pub mod object;
pub mod pod;
pub mod policy;
pub mod resize;
pub mod selector;

// From the remote to home.
pub mod alterations;
pub mod ending;
pub mod events;
pub mod gate;
pub mod hand_back;
pub mod home_names;
pub mod offer;
pub mod pool;
pub mod probe_counts;
pub mod readiness;
pub mod status;
pub mod unapplied;
pub mod usage;

pub mod copy_state;
pub mod json;
