//! Who owns the files that a layer unpacks to.

/// Who owns the files of a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owners {
    /// Files get the owners that the layer states. The caller must be root in a user namespace.
    Mapped {
        /// The ids from 0 to this one are mapped. A layer with a higher one is refused.
        highest: u32,
    },
    /// The caller owns every file. This is for a node without subordinate ids.
    Flattened,
}

impl Owners {
    /// The word that the store's paths and layer keys use, so it must never change.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Mapped { .. } => "mapped",
            Self::Flattened => "flattened",
        }
    }
}
