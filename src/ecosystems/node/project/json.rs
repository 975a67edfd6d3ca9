//! A JSON object of a manifest, which knows where each of its values is written.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use crate::ecosystems::bounded::{List, Map, read};
use crate::ecosystems::project::{MAX_LOCKED, Place, Reading, Source, Stop, shown};

pub(super) struct Object<'a> {
    source: &'a Arc<Source>,
    fields: BTreeMap<String, &'a RawValue>,
}

impl<'a> Object<'a> {
    pub fn parse(source: &'a Arc<Source>) -> Reading<Self> {
        match serde_json::from_str::<Map<'a, MAX_LOCKED>>(&source.text) {
            Ok(Map(fields)) => Ok(Self { source, fields }),
            Err(error) => Err(Stop::invalid(format!(
                "{} line {}: it is not a JSON object as npm reads one (column {}); look for a stray comma, a comment or a merge conflict",
                shown(&source.path),
                error.line(),
                error.column()
            ))),
        }
    }

    /// One with nothing in it, for a workspace's root that has no manifest.
    pub fn empty(source: &'a Arc<Source>) -> Self {
        Self { source, fields: BTreeMap::new() }
    }

    fn get(&self, key: &str) -> Option<&'a RawValue> {
        // Old manifests write an empty list for no dependencies.
        self.fields
            .get(key)
            .copied()
            .filter(|value| !matches!(value.get(), "null" | "false" | "[]"))
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.fields.keys()
    }

    pub fn place(&self, key: &str) -> Place {
        self.fields
            .get(key)
            .map_or_else(|| self.source.whole(), |value| self.source.of(value.get()))
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// The value at `key`, if it is a string.
    pub fn text(&self, key: &str) -> Option<String> {
        read(self.get(key)?)
    }

    /// The object at `key`, which is empty if there is no such key.
    pub fn object(&self, key: &str) -> Reading<Self> {
        let fields = self.get(key).map_or(Some(Map::default()), read::<Map<'a, MAX_LOCKED>>);
        let Map(fields) = fields.ok_or_else(|| {
            self.place(key)
                .refuse(&format!("an object is expected here, of at most {MAX_LOCKED} entries"))
        })?;
        Ok(Self { source: self.source, fields })
    }

    /// The list of strings at `key`, which is empty if there is no such key.
    pub fn strings(&self, key: &str) -> Reading<Vec<String>> {
        let list = self.get(key).map_or(Some(List::default()), read::<List<'a, MAX_LOCKED>>);
        let strings = list.and_then(|List(values)| values.into_iter().map(read).collect());
        strings.ok_or_else(|| self.place(key).refuse("a list of strings is expected here"))
    }

    /// Each key with its value, which must be a string.
    pub fn texts(&self) -> Reading<Vec<(String, String, Place)>> {
        let entry = |key: &String| match self.text(key) {
            Some(text) => Ok((key.clone(), text, self.place(key))),
            None => Err(self.place(key).refuse("a version range is expected here, in quotes")),
        };
        self.keys().map(entry).collect()
    }
}
