//! Replaces `$(NAME)` in variables, arguments and paths.

use super::budget::{InputBudget, OverBudget};

/// Replaces `$(NAME)` with its value, and `$$` with `$`. An unknown name stays as it is, and values
/// are not expanded again.
///
/// The text and each value are paid for before they are copied, and the text is read only once.
pub fn expand<'a>(
    text: &str,
    budget: &mut InputBudget,
    mut value_of: impl FnMut(&str) -> Option<&'a String>,
) -> Result<String, OverBudget> {
    budget.spend_on_entry(text.len())?;
    // Without this, each `$(` that is never closed would cost a search to the end of the text.
    let after_last_close = text.rsplit(')').next().unwrap_or_default();

    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after_dollar)) = rest.split_once('$') {
        expanded.push_str(before);
        if after_dollar.len() > after_last_close.len()
            && let Some(opened) = after_dollar.strip_prefix('(')
            && let Some((name, after_name)) = opened.split_once(')')
        {
            match value_of(name) {
                Some(value) => {
                    budget.spend(value.len())?;
                    expanded.push_str(value);
                }
                None => expanded.extend(["$(", name, ")"]),
            }
            rest = after_name;
        } else {
            expanded.push('$');
            rest = after_dollar.strip_prefix('$').unwrap_or(after_dollar);
        }
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::core::limits::MAX_INPUT_BYTES;

    type Values = BTreeMap<String, String>;

    fn expanded(text: &str, values: &Values) -> Result<String, OverBudget> {
        expand(text, &mut InputBudget::default(), |name| values.get(name))
    }

    /// The same rules, read one character at a time, with no care for time or memory.
    fn model(text: &str, values: &Values) -> String {
        if let Some(rest) = text.strip_prefix("$$") {
            return "$".to_owned() + &model(rest, values);
        }
        if let Some(opened) = text.strip_prefix("$(")
            && let Some((name, rest)) = opened.split_once(')')
        {
            let value = values.get(name).cloned();
            return value.unwrap_or(format!("$({name})")) + &model(rest, values);
        }
        let mut chars = text.chars();
        match chars.next() {
            Some(first) => first.to_string() + &model(chars.as_str(), values),
            None => String::new(),
        }
    }

    #[test]
    fn references_expand_once_and_unknown_ones_stay() {
        let values = Values::from([("A".into(), "$(B)".into()), ("B".into(), "b".into())]);
        for (text, expected) in [
            ("$(A)-$(B)", "$(B)-b"),
            ("$$(B) $$$(B)", "$(B) $b"),
            ("$(C) $B $ $(B", "$(C) $B $ $(B"),
            ("$(é)$é$", "$(é)$é$"),
            ("$(a$$b)$()", "$(a$$b)$()"),
        ] {
            assert_eq!(expanded(text, &values).unwrap(), expected);
        }
    }

    /// With a search for each opening, this would read eight terabytes.
    #[test]
    fn openings_that_never_close_are_read_once() {
        let text = format!("(){}", "$(".repeat(3_000_000));
        assert!(expanded(&text, &Values::new()) == Ok(text));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(16),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_expands_as_the_model_says(text in r"(\$|\$\(|\(|\)|A|é|\$\(A\)){0,24}") {
            let values = Values::from([("A".into(), "$(A)".into()), ("é".into(), "".into())]);
            prop_assert_eq!(expanded(&text, &values), Ok(model(&text, &values)));
        }

        #[test]
        fn only_a_result_near_the_budget_or_past_it_is_refused(
            value_bits in 0..22u32,
            count_bits in 0..16u32,
        ) {
            let values = Values::from([("A".into(), "x".repeat(1 << value_bits))]);
            let text = "$(A)".repeat(1 << count_bits);
            let size = 1usize << (value_bits + count_bits);
            let length = expanded(&text, &values).ok().map(|text| text.len());
            prop_assert_eq!(length, (size < MAX_INPUT_BYTES).then_some(size));
        }
    }
}
