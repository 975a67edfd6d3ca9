//! The indexes that a project names in the settings of uv, Poetry or PDM.

use std::sync::Arc;

use toml::{Spanned, Value};

use super::one_or_many;
use crate::ecosystems::project::{Place, Source};

/// An index that a project names.
pub(super) struct Index {
    pub name: String,
    pub url: String,
    /// Whether it counts only for a dependency that is tied to it.
    pub is_explicit: bool,
    pub place: Place,
}

impl Index {
    /// Those of a `setting`, which is a table, an address or a list of addresses. Poetry's table for the public index has none.
    pub fn all_in(setting: &Spanned<Value>, source: &Arc<Source>) -> Vec<Self> {
        let index = |value: &Value| {
            let text = |key| value.get(key).and_then(Value::as_str);
            Some(Self {
                name: text("name").unwrap_or_default().into(),
                url: value.as_str().or(text("url"))?.into(),
                is_explicit: value.get("explicit").and_then(Value::as_bool) == Some(true)
                    || text("priority") == Some("explicit"),
                place: source.at(setting.span().start),
            })
        };
        one_or_many(setting.get_ref()).iter().filter_map(index).collect()
    }
}
