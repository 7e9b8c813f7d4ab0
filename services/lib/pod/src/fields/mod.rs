//! What each of farnode's providers does with each field of a pod's spec.
//!
//! The decisions are in `table.txt`. Providers declare what they ignore from it, those on the pod
//! runner refuse by it, and `docs/pod-fields.md` is generated from it. A test holds it against the
//! newest schema, so a new field of Kubernetes needs a row.
//!
//! A *path* names a field, such as `securityContext.fsGroup`. It passes through lists, and
//! `containers` stands for containers of every kind. In the table, `a.{b,c}` is two paths, and
//! `a.*` decides for whatever `a` holds, now or later.

mod table;
mod usage;

pub use self::{
    table::{FieldDecision, ShippedProvider, all_paths, decision, paths_with},
    usage::FieldUsage,
};

#[cfg(test)]
mod page;
#[cfg(test)]
mod schema;
