//! Poetry's own tables, turned into standard requirements.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::collect::Entry;
use super::pyproject::{EntryPoints, Pyproject, one_or_many};
use super::requirement;
use crate::ecosystems::project::{
    INDEX_OPTION, NOT_IN_THE_REGISTRY, Place, Reading, Source, Workspace,
};
use crate::ecosystems::python::{normalise, spec, versions};
use crate::text::{self, pattern};

type Dependencies = BTreeMap<String, Spanned<Value>>;

/// `tool.poetry`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Poetry {
    name: Option<Spanned<String>>,
    version: Option<String>,
    dependencies: Dependencies,
    dev_dependencies: Dependencies,
    group: BTreeMap<String, Group>,
    extras: BTreeMap<String, Vec<String>>,
    scripts: BTreeMap<String, Value>,
    plugins: EntryPoints,
    package_mode: Option<bool>,
    build: Option<Value>,
    pub source: Vec<Spanned<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    dependencies: Dependencies,
}

impl Poetry {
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
        // Each dependency is converted once, however many extras name it.
        let convert = |listed: &Dependencies, with_optional: bool| {
            let dependency = |(name, choices): (&String, &Spanned<Value>)| {
                let suits = |choice: &&Value| {
                    let ranges = choice.get("python").and_then(Value::as_str).unwrap_or("*");
                    (with_optional || choice.get("optional").and_then(Value::as_bool) != Some(true))
                        && ranges.split("||").any(|one| versions::satisfies(&range(one), python))
                };
                let (name, place) =
                    (normalise(&text::clip(name, 256)), source.at(choices.span().start));
                let chosen = one_or_many(choices.get_ref()).iter().filter(suits);
                let entries = chosen
                    .map(|choice| entry(&name, choice, place.clone(), &folder, workspace))
                    .collect();
                (name, Entry::Shared(entries))
            };
            BTreeMap::from_iter(listed.iter().filter(|(name, _)| *name != "python").map(dependency))
        };
        project
            .extras
            .entry(String::new())
            .or_insert_with(|| convert(&self.dependencies, false).into_values().collect());
        let all = convert(&self.dependencies, true);
        for (extra, names) in self.extras.iter().filter(|(extra, _)| spec::is_name(extra)) {
            let entries = names.iter().filter_map(|name| all.get(&normalise(name))).cloned();
            project.extras.entry(normalise(extra)).or_insert_with(|| entries.collect());
        }
        let legacy = Some(("dev", &self.dev_dependencies)).filter(|(_, listed)| !listed.is_empty());
        for (name, listed) in self
            .group
            .iter()
            .map(|(name, group)| (name.as_str(), &group.dependencies))
            .chain(legacy)
        {
            project
                .groups
                .entry(normalise(name))
                .or_default()
                .extend(convert(listed, true).into_values());
        }
        match &self.name {
            _ if project.name.is_some() => {}
            Some(name) => project
                .set_name(&name.get_ref().replace(' ', "-"), &source.at(name.span().start))?,
            None => project.name = Some("project".into()),
        }
        let scripts = self
            .scripts
            .iter()
            .filter_map(|(name, target)| Some((name.clone(), target.as_str()?.to_owned())));
        project.entry_points.entry("console_scripts".into()).or_default().extend(scripts);
        project.entry_points.extend(self.plugins.clone());
        project.version = project.version.take().or(self.version.clone());
        project.has_real_build =
            self.package_mode != Some(false) && (project.has_real_build || self.build.is_some());
        project.has_backend &= self.package_mode != Some(false);
        (project.is_installable, project.has_unknown_extras) = (true, false);
        Ok(())
    }
}

fn entry(name: &str, choice: &Value, place: Place, folder: &str, workspace: &Workspace) -> Entry {
    let text = |key| choice.get(key).and_then(Value::as_str);
    let extras = Vec::from_iter(
        choice.get("extras").into_iter().flat_map(one_or_many).filter_map(Value::as_str),
    )
    .join(",");
    if let Some(path) = text("path") {
        return match workspace.resolve(folder, path).filter(|_| !spec::looks_like_an_archive(path))
        {
            Some(folder) => Entry::Folder {
                folder,
                extras: requirement::extras(&extras).unwrap_or_default(),
                place,
            },
            None => Entry::Refused(NOT_IN_THE_REGISTRY, place),
        };
    } else if text("git").or(text("url")).or(text("file")).is_some() {
        return Entry::Refused(NOT_IN_THE_REGISTRY, place);
    } else if text("source").is_some_and(|index| !index.eq_ignore_ascii_case("pypi")) {
        return Entry::Refused(INDEX_OPTION, place);
    }
    // PEP 440 has no "or", and the last choice is by custom the newest.
    let versions =
        choice.as_str().or(text("version")).and_then(|ranges| ranges.rsplit('|').next()).map(range);
    let conditions = text("markers")
        .map(|marker| format!("({marker})"))
        .into_iter()
        .chain(text("platform").map(|platform| format!("sys_platform == '{platform}'")));
    Entry::Line(
        format!(
            "{name}[{extras}]{};{}",
            versions.unwrap_or_default(),
            Vec::from_iter(conditions).join(" and ")
        ),
        place,
    )
}

/// Poetry's `^1.2`, `~1.2`, `1.2` and `*` as PEP 440 specifiers.
fn range(written: &str) -> String {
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
        ] {
            assert_eq!(super::range(poetry), standard);
        }
    }
}
