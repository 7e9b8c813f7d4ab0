//! The crate's one error type, and how an I/O error becomes one.

use std::io;
use std::path::Path;

use farnode_core::text::one_line;

/// What failed and what to try, on one line that holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ImageError {
    kind: ImageErrorKind,
    message: String,
}

/// The differences between errors that change what a pull does next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ImageErrorKind {
    /// The registry refused these credentials, or hides the image from them.
    Denied,
    /// The store's disk has no room.
    DiskFull,
    /// The image is above the size limit.
    TooLarge,
    Other,
}

impl ImageError {
    pub(crate) fn new(message: impl AsRef<str>) -> Self {
        Self::of_kind(ImageErrorKind::Other, message)
    }

    pub(crate) fn of_kind(kind: ImageErrorKind, message: impl AsRef<str>) -> Self {
        let message = one_line(message.as_ref());
        Self { kind, message }
    }

    pub(crate) fn too_large(limit: u64) -> Self {
        let message = format!(
            "the image is larger than the size limit of {limit} bytes; raise --image-size-limit"
        );
        Self::of_kind(ImageErrorKind::TooLarge, message)
    }

    pub(crate) fn kind(&self) -> ImageErrorKind {
        self.kind
    }

    /// The same error, with the object that it is about in front of its message.
    pub(crate) fn about(self, object: impl std::fmt::Display) -> Self {
        Self::of_kind(self.kind, format!("{object}: {}", self.message))
    }
}

/// Names the action and the file in an I/O error.
pub(crate) trait FileContext<T> {
    /// The error reads "cannot ACTION PATH: CAUSE".
    fn cannot(self, action: &str, path: &Path) -> Result<T, ImageError>;
}

impl<T, E: Into<io::Error>> FileContext<T> for Result<T, E> {
    fn cannot(self, action: &str, path: &Path) -> Result<T, ImageError> {
        self.map_err(|error| {
            let error = error.into();
            let message = format!("cannot {action} {}: {error}", short_path(path));
            match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ImageError::of_kind(
                    ImageErrorKind::DiskFull,
                    format!("{message}; free some space, as with `farnode images prune`"),
                ),
                _ => ImageError::new(message),
            }
        })
    }
}

/// A path for an error message. It is cut short, since a layer's paths can fill the whole line.
pub(crate) fn short_path(path: &Path) -> String {
    farnode_core::text::clip(&path.to_string_lossy(), 300).to_owned()
}
