//! What a watch follows.

/// The objects of one collection that match both selectors.
#[derive(Clone, Debug, Default)]
pub struct WatchTarget {
    /// The collection, such as `/api/v1/nodes`.
    pub path: String,
    /// A label selector, in kubectl's syntax.
    pub labels: Option<String>,
    /// A field selector, such as `spec.nodeName=a`.
    pub fields: Option<String>,
}

impl WatchTarget {
    /// The one object of that name in a collection, whether or not it exists.
    pub fn named(path: String, name: &str) -> Self {
        Self::with_field(path, "metadata.name", name)
    }

    /// The pods that are bound to a node, in all namespaces.
    pub fn pods_on(node: &str) -> Self {
        Self::with_field("/api/v1/pods".to_owned(), "spec.nodeName", node)
    }

    fn with_field(path: String, field: &str, value: &str) -> Self {
        // These characters have a meaning in a field selector.
        let value = value
            .replace('\\', "\\\\")
            .replace(',', "\\,")
            .replace('=', "\\=");
        Self {
            path,
            labels: None,
            fields: Some(format!("{field}={value}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_add_to_its_selector() {
        let target = WatchTarget::named(String::new(), r"a\,b=c");
        assert_eq!(target.fields.unwrap(), r"metadata.name=a\\\,b\=c");
    }
}
