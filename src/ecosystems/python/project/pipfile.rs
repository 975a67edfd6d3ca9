//! Pipenv's `Pipfile`.

use std::collections::BTreeMap;

use toml::{Spanned, Value};

use super::collect::{Collector, Entry};
use super::{in_folder, poetry};
use crate::ecosystems::project::{Reading, Size};
use crate::ecosystems::python::normalise;

pub(super) const PIPFILE: &str = "Pipfile";
const SETTINGS: [&str; 4] = ["source", "requires", "scripts", "pipenv"];

/// The packages of each category by its name as a group, which is empty for those that are always installed.
pub(super) type Categories = BTreeMap<String, Vec<Entry>>;

pub(super) fn read(collector: &Collector<'_>) -> Reading<Categories> {
    let workspace = collector.workspace;
    let source = workspace.require(&in_folder(collector.folder, PIPFILE), Size::Manifest)?;
    let tables: BTreeMap<String, Section> = workspace.toml(&source)?;
    let mut categories = Categories::new();
    for (name, section) in &tables {
        let place = source.at(section.span().start);
        for index in section.get_ref().as_array().into_iter().flatten().filter(|_| name == "source")
        {
            let url = index.get("url").and_then(Value::as_str).unwrap_or_default();
            collector.query.check_index(url, &place, workspace)?;
        }
        if SETTINGS.contains(&name.as_str()) {
            continue;
        }
        let group = match name.as_str() {
            "packages" => String::new(),
            "dev-packages" => "dev".into(),
            name => normalise(name),
        };
        let listed = section.get_ref().as_table().into_iter().flatten();
        let entry = |(name, wanted)| {
            poetry::entry(name, wanted, place.clone(), collector.folder, workspace)
        };
        categories
            .insert(group, listed.map(|(name, wanted)| entry((name.as_str(), wanted))).collect());
    }
    Ok(categories)
}

type Section = Spanned<Value>;
