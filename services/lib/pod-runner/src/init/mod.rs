//! A container's init: the parent of its command, and of its hooks, probes and execs.
//!
//! It is the farnode program, run where the container is, so that all of these see the same files
//! and processes. `inside` is that process, `handle` is its supervisor's end, and `protocol`
//! describes their messages. `members` finds the processes that outlive an init.

mod handle;
mod inside;
mod members;
mod protocol;

pub use self::{
    handle::Init,
    inside::run,
    members::init_of,
    protocol::{ContainerSetup, ExpectedMount, Spawn},
};
