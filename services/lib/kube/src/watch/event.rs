//! What a watch reports.

use std::convert::Infallible;

use crate::api_error::ApiError;

/// One step of a watch.
///
/// A list is `Listing`, an `Applied` for each object, and `Listed`. Then come `Watching` and the
/// changes. `Failed` can come at any point. After it a broken list begins again, and a broken watch
/// either resumes or makes way for a new list.
#[derive(Debug)]
pub enum Event<T> {
    /// A list begins. An earlier one that did not end counts for nothing.
    Listing,
    /// An object of the list, or one that changed since.
    Applied(T),
    /// The list is whole: whatever it did not hold is gone.
    Listed,
    /// The object was deleted, or no longer matches the target.
    Deleted(T),
    /// The watch is established. This comes again each time that the watch is renewed.
    Watching,
    /// A request failed, and will be tried again.
    Failed(ApiError),
}

impl<T> Event<T> {
    /// The same event with its object, if it has one, converted.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Event<U> {
        let Ok(event) = self.try_map(|object| Ok::<_, Infallible>(convert(object)));
        event
    }

    /// Like [`Event::map`], for a conversion that can fail.
    pub fn try_map<U, E>(self, convert: impl FnOnce(T) -> Result<U, E>) -> Result<Event<U>, E> {
        Ok(match self {
            Self::Applied(object) => Event::Applied(convert(object)?),
            Self::Deleted(object) => Event::Deleted(convert(object)?),
            Self::Listing => Event::Listing,
            Self::Listed => Event::Listed,
            Self::Watching => Event::Watching,
            Self::Failed(error) => Event::Failed(error),
        })
    }
}
