//! Poetry's own tables, as far as they name direct dependencies.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::collect::Entry;
use super::one_or_many;
use super::pyproject::Pyproject;
use super::requirement;
use super::uv::{Origin, Tie};
use crate::ecosystems::project::{NOT_IN_THE_REGISTRY, Place, Reading, Source, Workspace};
use crate::ecosystems::python::{normalise, spec, versions};
use crate::text::{self, pattern};

/// What a Pipfile writes as keys, beside `markers`.
const MARKER_KEYS: [&str; 6] = [
    "sys_platform",
    "os_name",
    "platform_system",
    "platform_machine",
    "python_version",
    "platform_python_implementation",
];

type Dependencies = BTreeMap<String, Spanned<Value>>;

/// `tool.poetry`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Poetry {
    name: Option<Spanned<String>>,
    requires_poetry: Option<String>,
    dependencies: Dependencies,
    dev_dependencies: Dependencies,
    group: BTreeMap<String, Group>,
    extras: BTreeMap<String, Vec<String>>,
    pub source: Vec<Spanned<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Group {
    optional: bool,
    include_groups: Vec<String>,
    dependencies: Dependencies,
}

impl Poetry {
    /// Whether it says more than how the project is built.
    pub fn manages_dependencies(&self) -> bool {
        !(self.dependencies.is_empty()
            && self.dev_dependencies.is_empty()
            && self.group.is_empty()
            && self.source.is_empty())
    }

    /// Fills in what the standard tables have left open.
    pub fn describe(
        &self,
        project: &mut Pyproject,
        source: &Arc<Source>,
        workspace: &Workspace,
    ) -> Reading<()> {
        let python =
            workspace.survey()?.platform.get("python_full_version").map_or("", String::as_str);
        let folder = project.folder.clone();
        let suits = |choice: &&Value| {
            let ranges = choice.get("python").and_then(Value::as_str).unwrap_or("*");
            ranges.split('|').any(|one| !one.is_empty() && versions::satisfies(&range(one), python))
        };
        // Each dependency is converted once, however many extras name it.
        let convert = |listed: &Dependencies, with_optional: bool| {
            let dependency = |(name, choices): (&String, &Spanned<Value>)| {
                let name = normalise(&text::clip(name, 256));
                let place = source.at(choices.span().start);
                let is_wanted = |choice: &&Value| {
                    with_optional || choice.get("optional").and_then(Value::as_bool) != Some(true)
                };
                let chosen = one_or_many(choices.get_ref()).iter().filter(suits).filter(is_wanted);
                let entries =
                    chosen.map(|choice| entry(&name, choice, place.clone(), &folder, workspace));
                let entries = Entry::Shared(entries.collect());
                (name, entries)
            };
            BTreeMap::from_iter(listed.iter().filter(|(name, _)| *name != "python").map(dependency))
        };
        // These also say where the standard tables' dependencies come from.
        let all_lists = self.group.values().map(|group| &group.dependencies);
        for (name, choices) in
            all_lists.chain([&self.dependencies, &self.dev_dependencies]).flatten()
        {
            let origins = one_or_many(choices.get_ref())
                .iter()
                .filter(suits)
                .filter(|choice| choice.get("markers").is_none());
            let ties =
                origins.filter_map(|choice| Origin::of(choice, "source", &folder, workspace));
            let place = source.at(choices.span().start);
            let ties = ties.map(|origin| Tie { origin, only_with: None, place: place.clone() });
            project.ties.entry(normalise(name)).or_default().extend(ties);
        }
        project
            .extras
            .entry(String::new())
            .or_insert_with(|| convert(&self.dependencies, false).into_values().collect());
        let all = convert(&self.dependencies, true);
        for (extra, names) in self.extras.iter().filter(|(extra, _)| spec::is_name(extra)) {
            let entries = names.iter().filter_map(|name| all.get(&normalise(name))).cloned();
            project.extras.entry(normalise(extra)).or_insert_with(|| entries.collect());
        }
        if !self.dev_dependencies.is_empty() {
            let entries = convert(&self.dev_dependencies, true).into_values();
            project.groups.entry("dev".into()).or_default().extend(entries);
        }
        for (name, group) in &self.group {
            let included = group
                .include_groups
                .iter()
                .map(|name| Entry::Group(normalise(name), source.whole()));
            let entries = convert(&group.dependencies, true).into_values().chain(included);
            project.groups.entry(normalise(name)).or_default().extend(entries);
            project.optional_groups.extend(group.optional.then(|| normalise(name)));
        }
        if let Some(name) = self.name.as_ref().filter(|_| project.name.is_none()) {
            project.set_name(&name.get_ref().replace(' ', "-"), &source.at(name.span().start))?;
        }
        project.required_poetry =
            self.requires_poetry.as_deref().map(range).filter(|range| !range.is_empty());
        (project.is_installable, project.has_unknown_extras) = (true, false);
        Ok(())
    }
}

/// One dependency, as Poetry or Pipenv writes it.
pub(super) fn entry(
    name: &str,
    choice: &Value,
    place: Place,
    folder: &str,
    workspace: &Workspace,
) -> Entry {
    let text = |key: &str| choice.get(key).and_then(Value::as_str);
    let extras = choice.get("extras").into_iter().flat_map(one_or_many).filter_map(Value::as_str);
    let extras = Vec::from_iter(extras).join(",");
    let by_key = MARKER_KEYS.iter().filter_map(|key| Some(format!("{key} {}", text(key)?)));
    let conditions = (text("markers").map(|marker| format!("({marker})")).into_iter())
        .chain(text("platform").map(|platform| format!("sys_platform == '{platform}'")))
        .chain(by_key);
    let condition = Vec::from_iter(conditions).join(" and ");
    let applies = || {
        let condition = Some(condition.as_str()).filter(|condition| !condition.is_empty());
        workspace
            .survey()
            .and_then(|survey| requirement::applies(condition, &place, &survey.platform))
    };
    match Origin::of(choice, "source", folder, workspace) {
        Some(Origin::Folder(_) | Origin::Refused(_)) if matches!(applies(), Ok(false)) => {
            Entry::Shared([].into())
        }
        Some(Origin::Folder(folder)) => Entry::Folder {
            folder,
            extras: requirement::extras(&extras).unwrap_or_default(),
            place,
        },
        Some(Origin::Refused(_)) => Entry::Refused(NOT_IN_THE_REGISTRY, place),
        _ => {
            let versions = choice.as_str().or(text("version")).map(range).unwrap_or_default();
            Entry::Line(format!("{name}[{extras}]{versions};{condition}"), place)
        }
    }
}

/// Poetry's `^1.2`, `~1.2`, `1.2` and `*` as PEP 440 specifiers. That has no "or", so the rules then see the name alone.
pub(super) fn range(written: &str) -> String {
    if written.contains('|') {
        return String::new();
    }
    let clauses =
        pattern!(r"([<>=!~^]*)\s*([^\s,<>=!~^]+)").captures_iter(written).filter_map(|found| {
            let (_, [operator, version]) = found.extract();
            let parts = Vec::from_iter(
                version
                    .split(|c: char| !c.is_ascii_digit())
                    .map_while(|part| part.parse::<u64>().ok()),
            );
            let below = |raised: usize| {
                let bound = parts.iter().take(raised + 1).enumerate().map(|(index, part)| {
                    part.saturating_add(u64::from(index == raised)).to_string()
                });
                format!(">={version},<{}", Vec::from_iter(bound).join("."))
            };
            let last = parts.len().saturating_sub(1);
            Some(match operator {
                _ if version == "*" => return None,
                "^" => below(parts.iter().position(|part| *part != 0).unwrap_or(last)),
                "~" => below(last.min(1)),
                "" | "=" => format!("=={version}"),
                _ => format!("{operator}{version}"),
            })
        });
    Vec::from_iter(clauses).join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_mean_what_poetry_documents() {
        for (poetry, standard) in [
            ("^1.2.3", ">=1.2.3,<2"),
            ("^0.2.3", ">=0.2.3,<0.3"),
            ("^0.0.3", ">=0.0.3,<0.0.4"),
            ("^0.0", ">=0.0,<0.1"),
            ("~1.2.3", ">=1.2.3,<1.3"),
            ("~1", ">=1,<2"),
            ("1.2.*", "==1.2.*"),
            (">= 1.2, < 1.5", ">=1.2,<1.5"),
            ("~=1.2", "~=1.2"),
            ("*", ""),
            ("^1 || ^2", ""),
        ] {
            assert_eq!(super::range(poetry), standard);
        }
    }
}
