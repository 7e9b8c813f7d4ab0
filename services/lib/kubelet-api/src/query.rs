//! A request's query, read by a kubelet's rules.

/// Names and values in their order. A name can repeat, as exec's `command` does for each argument.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(text: &str) -> Self {
        let pairs = form_urlencoded::parse(text.as_bytes());
        Self(pairs.into_owned().collect())
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }

    pub fn first<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }

    /// The API server writes `1` for the options of exec, and `true` for those of logs.
    pub fn is_true(&self, name: &str) -> bool {
        self.first(name)
            .is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }
}
