//! Variables whose values are in a file of the pod's (`fileKeyRef`).
//!
//! The file can hold secrets, so no error quotes it.

use farnode_proto::provider::{Container, FileVariable};

/// The most that the values may add to a container's command line and environment.
const MAX_ADDED_BYTES: usize = 16 << 20;

/// The first value of the key, unless that is empty: a kubelet takes an empty one for none.
///
/// A value is in single quotes and can then span lines, as Kubernetes 1.35 has it. Otherwise it is
/// the rest of its line, as in 1.34.
pub fn find(text: &str, key: &str) -> Result<Option<String>, String> {
    let mut lines = text.lines().zip(1..);
    while let Some((line, number)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let Some((name, rest)) = line.split_once('=') else {
            return Err(format!("line {number} is not KEY='VALUE'"));
        };
        let value = match rest.strip_prefix('\'') {
            Some(opened) => quoted(opened, lines.by_ref().map(|(line, _)| line))
                .map_err(|problem| format!("the value on line {number} {problem}"))?,
            None => rest.trim().to_owned(),
        };
        if name.trim_end() == key {
            return Ok(farnode_core::non_empty(value));
        }
    }
    Ok(None)
}

/// A value from after its opening quote, in `first`, up to its closing one.
fn quoted<'a>(first: &'a str, later: impl Iterator<Item = &'a str>) -> Result<String, &'a str> {
    let mut value = String::new();
    for line in [first].into_iter().chain(later) {
        let Some((inside, after)) = line.split_once('\'') else {
            value.extend([line, "\n"]);
            continue;
        };
        let after = after.trim_start();
        if !after.is_empty() && !after.starts_with('#') {
            return Err("goes on after its closing quote");
        }
        return Ok(value + inside);
    }
    Err("has no closing quote")
}

/// The container with these values in place of its file variables' placeholders. They are in the
/// order of those variables, and `None` is for one that is optional and missing.
pub fn fill_in(spec: &Container, values: &[Option<String>]) -> Result<Container, String> {
    let mut filled = spec.clone();
    let mut added_bytes = 0usize;
    // The last comes first, since its fallback can hold the placeholders of earlier ones.
    for (variable, value) in spec.file_variables.iter().zip(values).rev() {
        if variable.placeholder.is_empty() {
            continue;
        }
        let value = match (value, &variable.fallback) {
            (Some(value), _) => value.clone(),
            (None, Some(fallback)) => fallback.value.clone(),
            (None, None) => unset(&mut filled, variable),
        };

        let words = filled.command.iter_mut().chain(&mut filled.args);
        let variables = filled.env.iter_mut().map(|variable| &mut variable.value);
        let sub_paths = filled.mounts.iter_mut().map(|mount| &mut mount.sub_path);
        for text in words.chain(variables).chain(sub_paths) {
            let uses = text.matches(&variable.placeholder).count();
            added_bytes = added_bytes.saturating_add(uses.saturating_mul(value.len()));
            if added_bytes > MAX_ADDED_BYTES {
                let limit = MAX_ADDED_BYTES >> 20;
                return Err(format!("the values of fileKeyRef pass {limit} MiB"));
            }
            if uses > 0 {
                *text = text.replace(&variable.placeholder, &value);
            }
        }
    }
    Ok(filled)
}

/// Takes the variable out of the environment, and returns what a reference to it then expands to.
fn unset(spec: &mut Container, variable: &FileVariable) -> String {
    spec.env
        .retain(|set| set.name != variable.name || set.value != variable.placeholder);
    format!("$({})", variable.name)
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider::EnvVar;

    use super::*;

    #[test]
    fn values_are_read_as_a_kubelet_reads_them() {
        let text = "# a\n\n  A='x # y' # z\r\nB='one\nA=two'\nC=plain text \nD=''\nA='later'\n";
        let value = |key| find(text, key).unwrap();
        assert_eq!(value("A").unwrap(), "x # y");
        assert_eq!(value("B").unwrap(), "one\nA=two");
        assert_eq!(value("C").unwrap(), "plain text");
        assert_eq!([value("D"), value("E")], [None, None]);
    }

    #[test]
    fn an_error_names_the_line_and_quotes_nothing() {
        for text in ["\nhunter2", "\nA='hunter2", "\nA='hunter'2"] {
            let error = find(text, "A").unwrap_err();
            assert!(error.contains("line 2") && !error.contains("hunter"));
        }
    }

    fn pair(name: &str, value: &str) -> EnvVar {
        EnvVar {
            name: name.into(),
            value: value.into(),
        }
    }

    fn variable(name: &str, fallback: Option<&str>) -> FileVariable {
        FileVariable {
            placeholder: format!("<{name}>"),
            name: name.into(),
            fallback: fallback.map(|value| pair(name, value)),
            ..Default::default()
        }
    }

    #[test]
    fn a_missing_optional_value_leaves_the_variable_as_it_was() {
        let spec = Container {
            args: vec!["<A> <B> <C>".into()],
            env: vec![pair("A", "<A>"), pair("B", "<B>"), pair("C", "<C>")],
            file_variables: vec![
                variable("A", None),
                variable("B", None),
                variable("C", Some("old <A>")),
            ],
            ..Default::default()
        };
        let filled = fill_in(&spec, &[Some("a".into()), None, None]).unwrap();
        assert_eq!(filled.args, ["a $(B) old a"]);
        assert!(filled.env == [pair("A", "a"), pair("C", "old a")]);
    }

    #[test]
    fn a_value_that_is_used_too_often_is_refused_before_it_is_copied() {
        let spec = Container {
            args: vec!["<A>".repeat(1 << 20)],
            file_variables: vec![variable("A", None)],
            ..Default::default()
        };
        let error = fill_in(&spec, &[Some("x".repeat(1 << 20))]).unwrap_err();
        assert!(error.contains("16 MiB"));
    }
}
