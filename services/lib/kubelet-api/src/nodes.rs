//! How the server learns which nodes it serves.

use farnode_clients::provider::ProviderClient;

/// The nodes that are served. It is asked anew for each request, and must not block.
pub trait ServedNodes: Send + Sync + 'static {
    /// The provider of a node. `None` if the node is not served, which makes the request a 404.
    fn provider_of(&self, node: &str) -> Option<ProviderClient>;

    /// The name of the one node, if exactly one is served. Requests then need not name it.
    fn only(&self) -> Option<String>;
}
