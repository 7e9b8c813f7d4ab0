//! Label selectors in kubectl's syntax. kube can match and print them, but not parse them.

use std::collections::BTreeSet;

use farnode_core::{
    names::{is_label_key, is_label_value},
    text,
};
use kube::core::{Expression, Selector};

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a label requirement such as key=value, key!=value, key in (a,b), key or !key"
)]
/// The requirement of a selector that cannot be parsed.
pub struct SelectorError(String);

/// Parses a selector. An empty one matches everything. The error names the first bad requirement.
pub fn parse(text: &str) -> Result<Selector, SelectorError> {
    // A comma separates requirements, except within the parentheses of a set.
    let mut in_set = false;
    let is_separator = |c: char| {
        match c {
            '(' => in_set = true,
            ')' => in_set = false,
            _ => {}
        }
        c == ',' && !in_set
    };
    text.split(is_separator)
        .map(str::trim)
        .filter(|term| !term.is_empty())
        .map(|term| requirement(term).ok_or_else(|| SelectorError(text::one_line(term))))
        .collect()
}

fn requirement(term: &str) -> Option<Expression> {
    if let Some((head, set)) = term.split_once('(') {
        return set_requirement(head, set.strip_suffix(')')?);
    }
    if let Some((name, wanted)) = term.split_once("!=") {
        return Some(Expression::NotEqual(key(name)?, value(wanted)?));
    }
    if let Some((name, wanted)) = term.split_once("==").or(term.split_once('=')) {
        return Some(Expression::Equal(key(name)?, value(wanted)?));
    }
    match term.strip_prefix('!') {
        Some(name) => Some(Expression::DoesNotExist(key(name)?)),
        None => Some(Expression::Exists(key(term)?)),
    }
}

/// Parses `KEY in` or `KEY notin`, and the values between the parentheses that follow.
fn set_requirement(head: &str, values: &str) -> Option<Expression> {
    let values: BTreeSet<String> = values.split(',').map(value).collect::<Option<_>>()?;
    let (name, operator) = head.trim().rsplit_once(char::is_whitespace)?;
    match operator.to_ascii_lowercase().as_str() {
        "in" => Some(Expression::In(key(name)?, values)),
        "notin" => Some(Expression::NotIn(key(name)?, values)),
        _ => None,
    }
}

fn key(text: &str) -> Option<String> {
    let key = text.trim();
    if is_label_key(key) {
        Some(key.to_owned())
    } else {
        None
    }
}

fn value(text: &str) -> Option<String> {
    let value = text.trim();
    if is_label_value(value) {
        Some(value.to_owned())
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_parses_with_spaces_around_it() {
        let selector = parse(" a = 1, b==2 ,c!=3, d IN (x, y), e notin (z), f, ! g,").unwrap();
        assert_eq!(
            selector.to_string(),
            "a=1,b=2,c!=3,d in (x,y),e notin (z),f,!g"
        );
        assert!(parse("").unwrap().selects_all());
    }

    #[test]
    fn a_bad_requirement_is_named() {
        for bad in ["a b", "a in (x", "a=b=c", "=x", "a near (x)", "a>1"] {
            assert!(
                parse(&format!("ok, {bad}"))
                    .unwrap_err()
                    .to_string()
                    .contains(bad),
                "{bad}"
            );
        }
    }

    #[test]
    fn any_text_is_refused_or_means_what_it_prints_as() {
        let pieces = [
            "a", "b", " ", ",", "=", "!", "(", ")", " in ", " notin ", "é", "/",
        ];
        let mut random = fastrand::Rng::with_seed(16);
        for _ in 0..20_000 {
            let count = random.usize(..8);
            let text: String = (0..count)
                .map(|_| pieces[random.usize(..pieces.len())])
                .collect();
            if let Ok(selector) = parse(&text) {
                assert_eq!(parse(&selector.to_string()).unwrap(), selector, "{text}");
            }
        }
    }

    #[test]
    fn a_huge_selector_is_read_once_and_its_error_is_short() {
        for piece in ["(", ")", "a in (", "=", "!", "a"] {
            let error = parse(&piece.repeat(200_000)).unwrap_err();
            assert!(error.to_string().len() < 2 * text::MAX_MESSAGE_BYTES);
        }
        let values: Vec<_> = (0..50_000).map(|value| value.to_string()).collect();
        assert!(parse(&values.join(",")).is_ok());
        assert!(parse(&format!("a in ({})", values.join(","))).is_ok());
    }
}
