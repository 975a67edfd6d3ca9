//! Which Python a project asks for.

use toml::{Table, Value};

use super::pipfile::PIPFILE;
use super::pyproject::PYPROJECT;
use super::{in_folder, poetry};
use crate::ecosystems::project::{Place, Reading, Runtime, Size, Workspace, ancestors};
use crate::ecosystems::python::versions;
use crate::text::{self, pattern};

const VERSION_FILE: &str = ".python-version";
const SETUP_CFG: &str = "setup.cfg";
/// Our own programs in a sandbox need 3.8.
const MINOR_VERSIONS: std::ops::RangeInclusive<u32> = 8..=30;
/// Above any patch release, so that it stands for the newest of its series.
const NEWEST_PATCH: u32 = 99;

/// One thing that a project says of its Python.
struct Wish {
    place: Place,
    written: String,
    /// PEP 440 ranges, any of which will do.
    ranges: Vec<String>,
}

impl Wish {
    fn takes(&self, version: &str) -> bool {
        self.ranges.iter().any(|range| versions::satisfies(range, version))
    }

    /// The series that `written` names. A patch release is not held to, since a channel has only some.
    fn of_series(place: Place, written: &str) -> Option<Self> {
        let found = pattern!(r"(?m)^\s*(?:c?python[-@]?)?([23]\.\d{1,2})\b").captures(written)?;
        let (_, [series]) = found.extract();
        Some(Self { place, written: series.into(), ranges: vec![format!("=={series}.*")] })
    }
}

pub(super) fn asked_for(folder: &str, workspace: &Workspace) -> Reading<Option<Runtime>> {
    let wishes = wishes(folder, workspace)?;
    let own = workspace.survey()?.platform.get("python_full_version");
    // A range is a need. A series is a preference, which counts only if it agrees with those before it.
    let mut binding = Vec::new();
    let mut chosen = None;
    for wish in &wishes {
        binding.push(wish);
        match own.and_then(|own| choose(&binding, own)) {
            Some(version) if chosen.as_ref().is_none_or(|(known, _)| *known != version) => {
                chosen = Some((version, wish));
            }
            Some(_) => {}
            None => drop(binding.pop()),
        }
    }
    let other = chosen.filter(|(version, _)| Some(version) != own);
    let other = other.map(|(version, wish)| (Some(version), wish));
    let is_out_of_reach = |wish: &&Wish| own.is_some_and(|own| choose(&[wish], own).is_none());
    let asked = other.or_else(|| Some((None, wishes.iter().find(is_out_of_reach)?)));
    Ok(asked.map(|(version, wish)| Runtime {
        place: wish.place.clone(),
        asked: format!("Python {}", text::name(&wish.written)),
        version,
    }))
}

/// `own` if all `wishes` take it. Otherwise the nearest series that they take, or a patch release of that.
fn choose(wishes: &[&Wish], own: &str) -> Option<String> {
    let is_taken = |version: &str| wishes.iter().all(|wish| wish.takes(version));
    if is_taken(own) {
        return Some(own.into());
    }
    let own_minor: u32 = own.split('.').nth(1)?.parse().ok()?;
    let mut minors = Vec::from_iter(MINOR_VERSIONS);
    minors.sort_by_key(|minor| (minor.abs_diff(own_minor), *minor < own_minor));
    minors.into_iter().find_map(|minor| {
        match (0..=NEWEST_PATCH).rfind(|patch| is_taken(&format!("3.{minor}.{patch}")))? {
            NEWEST_PATCH => Some(format!("3.{minor}")),
            patch => Some(format!("3.{minor}.{patch}")),
        }
    })
}

/// The ranges first.
fn wishes(folder: &str, workspace: &Workspace) -> Reading<Vec<Wish>> {
    let manifests = [PYPROJECT, SETUP_CFG, PIPFILE].map(|name| in_folder(folder, name));
    let version_files = Vec::from_iter(ancestors(folder).map(|one| in_folder(one, VERSION_FILE)));
    let all = manifests.iter().chain(&version_files);
    workspace.want(all.map(|path| (path.clone(), Size::Manifest)))?;
    let [pyproject, setup, pipfile] = manifests.map(|path| workspace.read(&path, Size::Manifest));
    let text_at = |table: &Table, keys: &[&str]| {
        let (first, rest) = keys.split_first()?;
        let value = rest.iter().try_fold(table.get(*first)?, |value: &Value, key| value.get(key));
        value?.as_str().filter(|text| text.len() <= 200).map(String::from)
    };
    let range = |place, written: String| Wish { place, ranges: vec![written.clone()], written };
    let mut wishes = Vec::new();
    if let Some(source) = pyproject? {
        let table = workspace.toml(&source)?;
        let standard = text_at(&table, &["project", "requires-python"]);
        wishes.extend(standard.map(|written| range(source.whole(), written)));
        wishes.extend(text_at(&table, &["tool", "poetry", "dependencies", "python"]).map(
            |written| {
                let ranges =
                    written.split('|').filter(|one| !one.is_empty()).map(poetry::range).collect();
                Wish { place: source.whole(), written, ranges }
            },
        ));
    }
    if let Some(source) = setup? {
        let found = pattern!(r"(?m)^python_requires\s*=\s*(.{1,200})$").captures(&source.text);
        let written = found.map(|found| found.extract::<1>().1[0].trim().to_owned());
        wishes.extend(written.map(|written| range(source.whole(), written)));
    }
    for path in version_files {
        if let Some(source) = workspace.read(&path, Size::Manifest)? {
            wishes.extend(Wish::of_series(source.whole(), &source.text));
            break;
        }
    }
    if let Some(source) = pipfile? {
        let table = workspace.toml(&source)?;
        let keys = ["python_full_version", "python_version"];
        let written = keys.iter().find_map(|key| text_at(&table, &["requires", key]));
        wishes.extend(written.and_then(|written| Wish::of_series(source.whole(), &written)));
    }
    Ok(wishes)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::ecosystems::project::Source;

    #[test]
    fn the_nearest_python_that_fits_is_chosen() {
        let chosen = |range: &str| {
            let place = Arc::new(Source { path: String::new(), text: String::new() }).whole();
            choose(&[&Wish { place, written: String::new(), ranges: vec![range.into()] }], "3.11.2")
        };

        assert_eq!(chosen(">=3.9").unwrap(), "3.11.2");
        assert_eq!(chosen(">=3.13").unwrap(), "3.13");
        assert_eq!(chosen(">=3.11.4").unwrap(), "3.11");
        assert_eq!(chosen(">=3.8,<3.11").unwrap(), "3.10");
        assert_eq!(chosen("!=3.11.*").unwrap(), "3.12");
        assert_eq!(chosen("==3.12.4").unwrap(), "3.12.4");
        assert_eq!(chosen("<3"), None);
    }
}
