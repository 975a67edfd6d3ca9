//! JSON lists and maps that are refused as soon as they pass a length. Their values stay unparsed.

use std::collections::BTreeMap;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A list of at most `N` values.
#[derive(Default)]
pub(super) struct List<'a, const N: usize>(pub Vec<&'a RawValue>);

/// A map of at most `N` values. Of a repeated key the last counts, as in JavaScript.
#[derive(Default)]
pub(super) struct Map<'a, const N: usize>(pub BTreeMap<String, &'a RawValue>);

impl<'de: 'a, 'a, const N: usize> Visitor<'de> for List<'a, N> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "a list of at most {N} values")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut input: A) -> Result<Self, A::Error> {
        while let Some(value) = input.next_element()? {
            if self.0.len() == N {
                return Err(Error::invalid_length(N + 1, &self));
            }
            self.0.push(value);
        }
        Ok(self)
    }
}

impl<'de: 'a, 'a, const N: usize> Visitor<'de> for Map<'a, N> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "a map of at most {N} values")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut input: A) -> Result<Self, A::Error> {
        for _ in 0..=N {
            let Some((key, value)) = input.next_entry()? else { return Ok(self) };
            self.0.insert(key, value);
        }
        Err(Error::invalid_length(N + 1, &self))
    }
}

impl<'de: 'a, 'a, const N: usize> Deserialize<'de> for List<'a, N> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Self::default())
    }
}

impl<'de: 'a, 'a, const N: usize> Deserialize<'de> for Map<'a, N> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

/// `value` as a `T`, or `None` if it is something else.
pub(super) fn read<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Option<T> {
    serde_json::from_str(value.get()).ok()
}
