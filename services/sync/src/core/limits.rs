//! The limits on one pod, which its inputs and its status both keep to.

/// A quarter of the largest message that a provider takes.
pub const MAX_INPUT_BYTES: usize = farnode_proto::MAX_REQUEST_BYTES / 4;

/// What a container, volume, token or source costs besides its content. Each of those is a process,
/// a mount, a request or a watch.
pub const PART_BYTES: usize = 8 << 10;

/// No pod that is sent has more containers than this.
pub const MAX_PARTS: usize = MAX_INPUT_BYTES / PART_BYTES;
