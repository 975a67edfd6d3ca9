//! The ranges of numeric keys, for `#[serde(deserialize_with)]`.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

const DAY_SECONDS: f64 = 24.0 * 3600.0;

/// A count of 0 or more.
pub(super) fn count<'de, D: Deserializer<'de>, T: TryFrom<i64>>(input: D) -> Result<T, D::Error> {
    whole_number(input, 0, "must be 0 or more, and less than 2^63")
}

/// A count of 1 or more.
pub(super) fn positive<'de, D: Deserializer<'de>, T: TryFrom<i64>>(
    input: D,
) -> Result<T, D::Error> {
    whole_number(input, 1, "must be greater than 0, and less than 2^63")
}

/// A count of 1 or more that fits 32 bits, or unset.
pub(super) fn optional_positive<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<i64>, D::Error> {
    match Option::<i32>::deserialize(input) {
        Ok(number) if number.is_none_or(|number| number > 0) => Ok(number.map(i64::from)),
        _ => Err(Error::custom("must be greater than 0, and less than 2^31")),
    }
}

fn whole_number<'de, D: Deserializer<'de>, T: TryFrom<i64>>(
    input: D,
    least: i64,
    rule: &str,
) -> Result<T, D::Error> {
    let number = i64::deserialize(input).ok().filter(|number| *number >= least);
    number.and_then(|number| number.try_into().ok()).ok_or_else(|| Error::custom(rule))
}

/// Seconds, above 0 and at most a day.
pub(super) fn up_to_a_day<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    let seconds =
        f64::deserialize(input).ok().filter(|seconds| *seconds > 0.0 && *seconds <= DAY_SECONDS);
    seconds.ok_or_else(|| Error::custom("must be greater than 0, and at most 86400 seconds"))
}

/// Seconds above 0, or unset.
pub(super) fn optional_seconds<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<f64>, D::Error> {
    match Option::<f64>::deserialize(input)? {
        Some(seconds) if seconds <= 0.0 => Err(Error::custom("must be greater than 0")),
        seconds => Ok(seconds),
    }
}

/// A list with at least one entry.
pub(super) fn not_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Some(Vec::deserialize(input)?)
        .filter(|entries| !entries.is_empty())
        .ok_or_else(|| Error::custom("must have at least 1 item"))
}
