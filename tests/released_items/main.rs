//! Every public item of the released libraries, by its released path and with its released type.
//!
//! Nothing here runs. If it compiles, so does a user's code that names these items:
//!
//! ```sh
//! cargo clippy --test released_items
//! ```
//!
//! These files never change. They were generated from rustdoc's account of the commit in
//! `.ci/released-commit`, one for each crate. If one stops compiling, mend the library: keep the
//! old path as a `#[doc(hidden)]` re-export, or the old method as a hidden wrapper.
//!
//! | item | how it is held |
//! | --- | --- |
//! | constant, plain function or method | `const _: TYPE = PATH;` |
//! | async or generic function or method | a function with the same signature that calls it |
//! | fields, variants | `NAME_fields` and `NAME_variants` give each its type |
//! | a type's traits | the `where` clause of `NAME_traits`, which the compiler must prove |
//! | trait | an implementation, as a user would write it |
//!
//! What is generated from the protos is left to `.ci/breaking`.

#![allow(dead_code, unused_imports, reason = "items are named, and never used")]
#![allow(clippy::type_complexity, reason = "types are spelt out on purpose")]

mod clients;
mod conformance;
mod dev;
mod informer_cache;
mod kube;
mod kubelet_api;
mod node_controller;
mod proto;
mod provider_cluster;
mod provider_kit;
mod provider_process;
mod provider_sim;
mod server;
mod sync;
mod taint;
