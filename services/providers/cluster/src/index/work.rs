//! The background work that a change in the remote, or a call, leaves to be done.

use farnode_kube::queue::Queue;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RemoteWorkItem {
    /// Look at the pod with this UID at home. See `act::review`.
    ReviewPod(String),
    /// Delete what no pod needs any more in this remote namespace. See `act::sweep`.
    SweepNamespace(String),
}

pub type RemoteWorkQueue = Queue<RemoteWorkItem>;
