//! Exact arithmetic on Kubernetes quantities such as `250m` and `1.5Gi`.

use std::{ops, str::FromStr};

/// A quantity that is not negative, in thousandths. Finer values round up, as they do in a resource list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(u128);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a quantity such as 4, 250m or 8Gi")]
pub struct QuantityError(String);

impl Amount {
    pub const ONE: Self = Self(1000);

    /// The text, if it is a quantity. For flags.
    pub fn check(text: &str) -> Result<String, QuantityError> {
        text.parse::<Self>().map(|_| text.trim().to_owned())
    }

    pub fn millis(self) -> u128 {
        self.0
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// How many of `unit` it takes to hold this amount.
    pub fn in_units_of(self, unit: Self) -> u128 {
        self.0.div_ceil(unit.0.max(1))
    }
}

impl ops::Add for Amount {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl std::fmt::Display for Amount {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if !self.0.is_multiple_of(1000) {
            return write!(f, "{}m", self.0);
        }
        let whole = self.0 / 1000;
        let exact = [("Gi", 30), ("Mi", 20), ("Ki", 10)]
            .into_iter()
            .find(|(_, bits)| whole > 0 && whole.trailing_zeros() >= *bits);
        let (suffix, bits) = exact.unwrap_or_default();
        write!(f, "{}{suffix}", whole >> bits)
    }
}

impl FromStr for Amount {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text.trim())
            .map(Self)
            .ok_or_else(|| QuantityError(farnode_server::text::one_line(text)))
    }
}

fn parse(text: &str) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let rank = |suffixes: &[&str]| {
        suffixes
            .iter()
            .position(|known| *known == suffix)
            .map(|index| index as u32)
    };
    let (binary, decimal) = if let Some(rank) = rank(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        (10 * (rank + 1), 0)
    } else if let Some(rank) = rank(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        (0, 3 * i64::from(rank) - 9)
    } else {
        (
            0,
            i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?),
        )
    };
    let scaled = digits.checked_mul(1 << binary)?;
    let exponent = decimal + 3 - i64::try_from(fraction.len()).ok()?;
    let power = 10u128.checked_pow(u32::try_from(exponent.abs()).ok()?)?;
    let millis = if exponent >= 0 {
        scaled.checked_mul(power)?
    } else {
        scaled.div_ceil(power)
    };
    // The API server would cap a larger one, and it would then never equal what was asked for.
    (millis <= i64::MAX as u128 * 1000).then_some(millis)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_parse_exactly() {
        for (text, millis) in [
            ("0", 0),
            (" 4 ", 4000),
            ("250m", 250),
            (".5", 500),
            ("1.5Gi", 1_610_612_736_000),
            ("1e3", 1_000_000),
            ("12E-1", 1200),
            ("1E", 10u128.pow(21)),
            ("1n", 1),
            ("9007199254740993", 9_007_199_254_740_993_000),
        ] {
            assert_eq!(
                text.parse::<Amount>().map(Amount::millis),
                Ok(millis),
                "{text}"
            );
            assert_eq!(Amount(millis).to_string().parse(), Ok(Amount(millis)));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "", "-1", "1.2.3", "8GB", "1 Gi", "Gi", "1e", "1e99", "9Ei", ".",
        ] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }
}
