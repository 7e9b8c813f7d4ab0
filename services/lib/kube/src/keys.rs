//! farnode's labels, annotations and conditions. They are stored in users' clusters: never rename one.

/// The domain of all of them.
pub const DOMAIN: &str = "farnode.dev";

/// Label of a Node and its Lease: the provider that it belongs to.
pub const PROVIDER: &str = "farnode.dev/provider";

/// Annotation of a Node: which of its entries node-controller set, as versioned JSON.
pub const MANAGED: &str = "farnode.dev/managed";

/// Annotation of a Node: what its provider can do, separated by commas.
pub const CAPABILITIES: &str = "farnode.dev/capabilities";

/// Annotation of a Node: since when its provider has not listed it.
pub const MISSING_SINCE: &str = "farnode.dev/missing-since";

/// Condition of a run-once pod: it may have reached a provider that keeps no durable record.
pub const DISPATCHED: &str = "farnode.dev/Dispatched";
