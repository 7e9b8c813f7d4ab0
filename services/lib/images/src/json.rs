//! Reads JSON as the tools that build images write it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::error::ImageError;

/// Parses a document. `what` names it in the error.
pub(crate) fn parse_json<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, ImageError> {
    serde_json::from_slice(bytes)
        .map_err(|error| ImageError::new(format!("the {what} is malformed: {error}")))
}

/// Reads `null` as the default value, since Go writes `null` for an empty list or map.
pub(crate) fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
