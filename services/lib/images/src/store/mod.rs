//! The store: images unpacked on disk, shared by processes that know nothing of each other.
//!
//! ```text
//! version                 "images-1". It is written last, and any other text is refused.
//! names/HASH              NameRecord. HASH is the SHA-256 of the name in full. Each pull writes
//!                         one for the name that it was given, and one for REPOSITORY@DIGEST.
//! images/ID.OWNERS/       ID is the id's hexadecimal part. OWNERS is `mapped` or `flattened`.
//!     image.json          ImageRecord: the configuration, the layers, and who may use it.
//!     lease               Empty. Its users hold shared locks, and its mtime is the last use.
//! layers/KEY/             KEY is the SHA-256 of "BELOW DIFF_ID". BELOW is the key of the layer
//!                         below, or OWNERS. A pull holds a shared lock on this directory.
//!     fs/                 The files, with overlayfs's whiteouts. They never change.
//!     layer.json          LayerRecord.
//!     from-HASH           Empty. The repository with this SHA-256 has sent the layer's content.
//! downloads/HASH          Locked by the process that downloads an image or a layer of one
//!                         repository. It holds the count of bytes so far, for those who wait.
//! tmp/RANDOM/             Work in progress, locked by its process. Unlocked, it is debris.
//! ```
//!
//! A layer's key covers the layers below it, because a directory that its archive leaves out takes
//! its mode and owner from them. So a layer that an image has twice is two directories.
//!
//! Everything is made in `tmp`, synced, and renamed into place: layers, then the image, then its
//! names. It leaves by a rename into `tmp`, the image before its layers. A crash therefore leaves
//! only debris, layers that no image has, and names of images that are gone, which count as absent.
//!
//! Whoever changes `names`, `images` or `layers` holds an exclusive lock on the `images` directory,
//! never across a download or the deletion of a layer. Readers do not take it. A collection locks a
//! lease or a layer exclusively only for the one rename, and only if nobody else holds it.
//!
//! `directory` defines [`ImageStore`] and these paths. `layers`, `images` and `collect` each add
//! the methods of one job, and each builds only on those before it.

mod collect;
mod directory;
mod files;
mod images;
mod layers;
mod lock;
mod records;
mod scratch;

pub use self::collect::{Freed, Listing};
pub use self::directory::ImageStore;
pub use self::images::Image;
pub(crate) use self::images::ResolvedName;
pub(crate) use self::layers::{LayerStack, NextLayer, PinnedLayer};
pub(crate) use self::lock::Lock;
pub(crate) use self::records::{Access, ImageOrigin};
pub(crate) use self::scratch::{Scratch, random_name};
