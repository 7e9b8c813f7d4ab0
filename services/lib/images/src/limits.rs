//! The fixed limits on what an image may hold. Its size is limited by a setting.

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::error::ImageError;

/// The most bytes in a manifest or an index.
pub const MAX_MANIFEST_BYTES: u64 = 4 << 20;

/// The most bytes in an image's configuration.
pub const MAX_CONFIG_BYTES: u64 = 8 << 20;

/// The most indexes on the way from a name to its manifest.
pub const MAX_NESTED_INDEXES: usize = 4;

/// The most layers in an image.
pub const MAX_LAYERS: usize = 127;

/// The most entries in a layer, counting the parent directories that its archive leaves out.
pub const MAX_LAYER_ENTRIES: u64 = 2_000_000;

/// The most bytes in a path or in a link's target, as in Linux.
pub const MAX_PATH_BYTES: usize = 4095;

/// The most directories above a file.
pub const MAX_PATH_DEPTH: usize = 256;

/// The most bytes in the paths of all of a layer's directories, which unpacking keeps in memory.
pub const MAX_DIRECTORY_PATHS_BYTES: usize = 64 << 20;

/// The most bytes in the tar extension headers of one entry.
pub const MAX_EXTENSION_BYTES: u64 = 1 << 20;

/// The most memory that a zstd frame may ask for, as in the `zstd` program.
pub const MAX_ZSTD_WINDOW_BYTES: u64 = 128 << 20;

/// How many credentials are remembered for one image of one repository. The oldest go first.
pub const MAX_REMEMBERED_CREDENTIALS: usize = 100;

/// The memory of a process that pulls. A pull needs a small part of this, but the allocator
/// reserves half of it at the start.
const MAX_PULLER_BYTES: u64 = 2 << 30;

/// Limits the memory of a process whose only job is a pull, since oci-client reads a registry's
/// manifests and errors whole, however long they are.
pub fn limit_own_memory() {
    let limit = Rlimit {
        current: Some(MAX_PULLER_BYTES),
        maximum: Some(MAX_PULLER_BYTES),
    };
    // This fails only if the limit is lower already.
    let _ = setrlimit(Resource::Data, limit);
}

/// Fails if `size` is above `limit`. `what` names the document or file in the error.
pub(crate) fn check_size(what: &str, size: u64, limit: u64) -> Result<(), ImageError> {
    if size > limit {
        return Err(ImageError::new(format!(
            "the {what} has {size} bytes, which is above the limit of {limit}"
        )));
    }
    Ok(())
}
