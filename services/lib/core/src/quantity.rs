//! Exact arithmetic on Kubernetes quantities such as `250m` and `1.5Gi`.

use std::{fmt, ops, str::FromStr};

use crate::text::one_line;

/// Each is 1024 times the one before, and the first is 1024.
const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// Each is 1000 times the one before, and the first is a billionth.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// The largest amount, in thousandths. The API server caps some larger ones to this.
const MAX_MILLIS: u128 = i64::MAX as u128 * 1000;

/// The largest power of ten that a `u128` holds.
const MAX_EXPONENT: u64 = 38;

/// A quantity that is not negative, in thousandths. Finer values round up, as they do in a resource
/// list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(u128);

/// Text that is malformed, negative, or larger than the API server stores.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a quantity such as 4, 250m or 8Gi")]
pub struct QuantityError(String);

impl Amount {
    /// One whole unit, such as one core or one pod.
    pub const ONE: Self = Self(1000);

    /// Parses a flag that is a quantity, and keeps it as it was written, less surrounding space.
    pub fn check(text: &str) -> Result<String, QuantityError> {
        text.parse::<Self>()?;
        Ok(text.trim().to_owned())
    }

    /// Reads a quantity that the API server has accepted, in time that is linear in its length.
    /// One that is too large, such as `1e19`, becomes the largest amount, so that it cannot pass
    /// for none. Sums of such amounts are still exact.
    ///
    /// It is `None` for text that is malformed or negative.
    pub fn saturating_parse(text: &str) -> Option<Self> {
        let written = WrittenQuantity::parse(text)?;
        Some(Self(written.millis().min(MAX_MILLIS)))
    }

    /// The exact amount, in thousandths of a unit.
    pub fn millis(self) -> u128 {
        self.0
    }

    /// The amount in whole units, such as bytes, rounded up.
    pub fn whole(self) -> u64 {
        self.0.div_ceil(1000).try_into().unwrap_or(u64::MAX)
    }

    /// The difference, or zero if `other` is larger.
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

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.0.is_multiple_of(1000) {
            return write!(f, "{}m", self.0);
        }
        let whole = self.0 / 1000;
        for (suffix, bits) in [("Gi", 30), ("Mi", 20), ("Ki", 10)] {
            if whole > 0 && whole.is_multiple_of(1 << bits) {
                return write!(f, "{}{suffix}", whole >> bits);
            }
        }
        write!(f, "{whole}")
    }
}

impl FromStr for Amount {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let refusal = || QuantityError(one_line(text));
        let written = WrittenQuantity::parse(text).ok_or_else(refusal)?;
        let millis = written.millis();
        // The API server would cap a larger one, and it would then never equal what was asked for.
        if millis > MAX_MILLIS || written.decimal.unsigned_abs() > MAX_EXPONENT {
            return Err(refusal());
        }
        Ok(Self(millis))
    }
}

/// What a suffix multiplies its number by: `2^binary * 10^decimal`.
struct SuffixExponents {
    binary: usize,
    decimal: i64,
}

fn parse_suffix(suffix: &str) -> Option<SuffixExponents> {
    if let Some(index) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Some(SuffixExponents {
            binary: 10 * (index + 1),
            decimal: 0,
        });
    }
    let decimal = match DECIMAL_SUFFIXES.iter().position(|known| *known == suffix) {
        Some(index) => 3 * index as i64 - 9,
        // Kubernetes reads the exponent as 64 bits, and keeps the lower 32.
        None => (suffix.strip_prefix(['e', 'E'])?.parse::<i64>().ok()? as i32).into(),
    };
    Some(SuffixExponents { binary: 0, decimal })
}

/// A quantity of `digits * 2^binary * 10^decimal` thousandths.
struct WrittenQuantity {
    digits: String,
    binary: usize,
    decimal: i64,
}

impl WrittenQuantity {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let text = text.strip_prefix('+').unwrap_or(text);
        let number_end = text
            .find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len());
        let (number, suffix) = text.split_at(number_end);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = format!("{whole}{fraction}");
        if digits.is_empty() || fraction.contains('.') {
            return None;
        }

        let exponents = parse_suffix(suffix)?;
        Some(Self {
            digits,
            binary: exponents.binary,
            // The digits have lost their decimal point, and the result is in thousandths.
            decimal: exponents.decimal + 3 - i64::try_from(fraction.len()).ok()?,
        })
    }

    /// The amount in thousandths, rounded up, or `u128::MAX` if it is more than that.
    fn millis(&self) -> u128 {
        let factor = 1u128 << self.binary;
        let places = usize::try_from(-self.decimal).unwrap_or(0);
        let point = self.digits.len().saturating_sub(places);
        let (whole, fraction) = self.digits.as_bytes().split_at(point);
        let value = |digit: &u8| u128::from(digit - b'0');

        let mut of_whole = 0u128;
        for digit in whole {
            of_whole = of_whole.saturating_mul(10).saturating_add(value(digit));
        }
        let scale = power_of_ten(self.decimal.max(0).unsigned_abs()).saturating_mul(factor);

        // Rounding up at each digit gives the same result as rounding up once.
        let mut of_fraction = 0;
        for digit in fraction.iter().rev() {
            of_fraction = (value(digit) * factor + of_fraction).div_ceil(10);
        }
        let leading_zeros = (places - fraction.len()) as u64;
        let of_fraction = of_fraction.div_ceil(power_of_ten(leading_zeros));

        of_whole.saturating_mul(scale).saturating_add(of_fraction)
    }
}

/// It is `u128::MAX` if it would be more than that.
fn power_of_ten(exponent: u64) -> u128 {
    10u128.saturating_pow(exponent.try_into().unwrap_or(u32::MAX))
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

    #[test]
    fn a_stored_quantity_of_any_size_has_an_amount() {
        let zeros = "0".repeat(1 << 20);
        for (text, millis) in [
            ("1e19".to_owned(), MAX_MILLIS),
            ("1e4294967299".to_owned(), 1_000_000),
            ("9Ei".to_owned(), MAX_MILLIS),
            ("1e2147483647".to_owned(), MAX_MILLIS),
            ("0e2147483647".to_owned(), 0),
            ("1e-2147483648".to_owned(), 1),
            (format!("1{zeros}"), MAX_MILLIS),
            (format!("1{zeros}e-{}", zeros.len()), 1000),
            (format!("{zeros}1.{zeros}1Ki"), 1_024_001),
        ] {
            let amount = Amount::saturating_parse(&text);
            assert_eq!(amount, Some(Amount(millis)), "{}", one_line(&text));
        }
        assert_eq!(Amount::saturating_parse("-1"), None);
    }

    #[test]
    fn every_quantity_has_the_amount_that_plain_arithmetic_gives() {
        let mut random = fastrand::Rng::with_seed(16);
        for _ in 0..20_000 {
            let digits = u128::from(random.u64(..) >> random.u32(10..64));
            let places = random.u32(0..20);
            let unit = 10u128.pow(places);
            let width = places as usize;
            let number = format!("{}.{:0width$}", digits / unit, digits % unit);

            let index = random.usize(..BINARY_SUFFIXES.len());
            let exponent = random.u32(0..19);
            for (suffix, times, over) in [
                (BINARY_SUFFIXES[index].to_owned(), 1024 << (10 * index), 1),
                (format!("e{exponent}"), 10u128.pow(exponent), 1),
                (format!("e-{exponent}"), 1, 10u128.pow(exponent)),
            ] {
                let text = format!("{number}{suffix}");
                let exact = (digits * times * 1000).div_ceil(unit * over);
                let capped = Amount(exact.min(MAX_MILLIS));
                assert_eq!(Amount::saturating_parse(&text), Some(capped), "{text}");
                assert_eq!(
                    text.parse::<Amount>().is_ok(),
                    exact <= MAX_MILLIS,
                    "{text}"
                );
            }
        }
    }
}
