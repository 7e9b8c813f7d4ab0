//! Label selectors in kubectl's syntax. kube can match and print them, but not parse them.

use std::collections::BTreeSet;

use farnode_server::text;
use kube::core::{Expression, Selector};

use crate::names::{is_label_key, is_label_value};

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a label requirement such as key=value, key!=value, key in (a,b), key or !key"
)]
pub struct SelectorError(String);

/// Parses a selector. An empty one matches everything.
pub fn parse(text: &str) -> Result<Selector, SelectorError> {
    let mut in_set = false;
    let terms = text.split(|c| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    });
    let terms = terms.map(str::trim).filter(|term| !term.is_empty());
    terms
        .map(|term| requirement(term).ok_or_else(|| SelectorError(text::one_line(term))))
        .collect()
}

fn requirement(term: &str) -> Option<Expression> {
    let key = |text: &str| is_label_key(text.trim()).then(|| text.trim().to_owned());
    let value = |text: &str| is_label_value(text.trim()).then(|| text.trim().to_owned());
    if let Some((head, set)) = term.split_once('(') {
        let values: BTreeSet<String> = set
            .strip_suffix(')')?
            .split(',')
            .map(value)
            .collect::<Option<_>>()?;
        let (name, operator) = head.trim().rsplit_once(char::is_whitespace)?;
        return match operator.to_ascii_lowercase().as_str() {
            "in" => Some(Expression::In(key(name)?, values)),
            "notin" => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    Some(if let Some((name, wanted)) = term.split_once("!=") {
        Expression::NotEqual(key(name)?, value(wanted)?)
    } else if let Some((name, wanted)) = term.split_once("==").or(term.split_once('=')) {
        Expression::Equal(key(name)?, value(wanted)?)
    } else if let Some(name) = term.strip_prefix('!') {
        Expression::DoesNotExist(key(name)?)
    } else {
        Expression::Exists(key(term)?)
    })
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
}
