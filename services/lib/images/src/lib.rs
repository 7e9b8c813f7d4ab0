//! Pulls OCI images, and keeps them unpacked in a store.
//!
//! ```text
//! a registry ─▶ pull ───┐                     ┌─▶ find, lease: an Image, to mount
//!                       ├─▶ unpack ─▶ store ──┤
//! an archive ─▶ import ─┘                     └─▶ collect, prune: delete what nobody leases
//! ```
//!
//! All state is in the directory of an [`ImageStore`]. There is no daemon: any number of processes
//! use one store at a time, through file locks, and any of them may be killed at any instant. An
//! [`Image`] lists layers that overlayfs can mount with `userxattr`, and holds a lease on them.
//! For a runtime that unpacks images itself, an [`ImageDownload`] saves one without any store.
//!
//! | module | job |
//! | --- | --- |
//! | `name`, `keyring` | parse what a pod gives: an [`ImageName`], and pull secrets |
//! | `manifest`, `platform`, `digest` | parse and verify what a registry or an archive gives |
//! | `pull`, `import` | resolve an image, and pass its layers to the store, the lowest first |
//! | `unpack` | turns one layer's blob into a directory, within the [`limits`] |
//! | `store` | the format on disk, leases, who may use a private image, garbage collection |

#![cfg(target_os = "linux")]
#![warn(missing_docs)]

mod digest;
mod error;
mod import;
mod json;
mod keyring;
pub mod limits;
mod manifest;
mod name;
mod owners;
mod platform;
mod pull;
mod remove;
mod store;
mod unpack;

pub use digest::ImageId;
pub use error::ImageError;
pub use keyring::Keyring;
pub use manifest::ImageConfig;
pub use name::{ImageName, InvalidName};
pub use owners::Owners;
pub use pull::{
    DownloadedImage, ImageDownload, PullArgs, PullProgress, PullSettings, RegistryMirror,
    byte_amount, check_authorities, proxy_variables,
};
pub use store::{Freed, Image, ImageStore, Listing};
