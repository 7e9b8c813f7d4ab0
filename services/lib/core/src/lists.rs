//! Lists whose order matters, and which hold no item twice.

/// Appends the items of `more` that `list` lacks.
pub fn append_new<T: Clone + PartialEq>(list: &mut Vec<T>, more: &[T]) {
    for item in more {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}
