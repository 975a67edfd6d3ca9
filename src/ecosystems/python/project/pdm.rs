//! PDM's settings, in `pyproject.toml` and in `pdm.toml`.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use toml::{Spanned, Value};

use super::index::Index;
use super::{Lines, in_folder, one_or_many};
use crate::ecosystems::project::{Reading, Size, Workspace};
use crate::ecosystems::python::normalise;

pub(super) const PDM_SETTINGS: &str = "pdm.toml";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Pdm {
    pub dev_dependencies: BTreeMap<String, Lines>,
    pub source: Vec<Spanned<Value>>,
    resolution: Option<Value>,
    distribution: Option<bool>,
}

impl Pdm {
    /// Whether it says more than how the project is built.
    pub fn manages_dependencies(&self) -> bool {
        !self.dev_dependencies.is_empty()
            || !self.source.is_empty()
            || self.resolution.is_some()
            || self.distribution.is_some()
    }

    /// The names whose ranges it replaces, or that it leaves out.
    pub fn overridden(&self) -> HashSet<String> {
        let setting = |key| self.resolution.as_ref()?.get(key);
        let overrides =
            setting("overrides").and_then(Value::as_table).into_iter().flat_map(toml::Table::keys);
        let excludes =
            setting("excludes").into_iter().flat_map(one_or_many).filter_map(Value::as_str);
        overrides.map(String::as_str).chain(excludes).map(normalise).collect()
    }
}

/// The indexes in PDM's settings for the project in `folder`: the main one, and those that have names.
pub(super) fn indexes_of_pdm(folder: &str, workspace: &Workspace) -> Reading<Vec<Index>> {
    #[derive(Deserialize)]
    struct Settings {
        pypi: Option<Spanned<Value>>,
    }
    let Some(source) = workspace.read(&in_folder(folder, PDM_SETTINGS), Size::Manifest)? else {
        return Ok(Vec::new());
    };
    let Some(main) = workspace.toml::<Settings>(&source)?.pypi else { return Ok(Vec::new()) };
    let named = main
        .get_ref()
        .as_table()
        .into_iter()
        .flat_map(toml::Table::values)
        .filter(|value| value.is_table());
    let all = named.chain([main.get_ref()]).map(|table| Spanned::new(main.span(), table.clone()));
    Ok(all.flat_map(|table| Index::all_in(&table, &source)).collect())
}
