//! The extras and groups that a project offers, and those that its tool installs unasked.

use std::collections::BTreeMap;

use super::collect::Collector;
use super::manager::Manager;
use super::pipfile::Categories;
use super::{Job, in_folder};
use crate::ecosystems::project::{Groups, Reading, Size};
use crate::ecosystems::python::normalise;

const DEV: &str = "dev";
/// pip has no default, so these are taken, or else `dev`.
const FOR_TESTS: [&str; 3] = ["test", "tests", "testing"];
const FILE_NAMES: [&str; 7] = [
    "requirements-{}.txt",
    "requirements_{}.txt",
    "{}-requirements.txt",
    "{}_requirements.txt",
    "{}.requirements.txt",
    "requirements/{}.txt",
    "{}/requirements.txt",
];

/// What is installed beside what the project always needs.
#[derive(Default)]
pub(super) struct Selection {
    pub groups: Groups,
    /// The requirements files that stand for groups.
    pub files: Vec<String>,
}

impl Selection {
    pub fn choose(
        job: &Job,
        pipfile: Option<&Categories>,
        collector: &Collector<'_>,
    ) -> Reading<Self> {
        let asked = Vec::from_iter(collector.query.groups.iter().map(|name| normalise(name)));
        let extras = job.own.iter().flat_map(|own| own.extras.keys());
        let mut offered = Vec::from_iter(job.group_names().chain(extras).cloned());
        offered.extend(pipfile.into_iter().flat_map(BTreeMap::keys).cloned());
        if let Some(locked) = job.locked.as_ref().filter(|_| job.manager == Manager::Pylock) {
            offered.extend(locked.extras.iter().chain(&locked.groups).cloned());
        }
        let takes_files = matches!(job.manager, Manager::Pip | Manager::Uv) && job.locked.is_none();
        let mut files =
            if takes_files { files_of_groups(job, collector)? } else { BTreeMap::new() };
        files.retain(|name, _| !offered.contains(name));
        offered.extend(files.keys().cloned());
        offered.retain(|name| !name.is_empty());
        let groups = Groups::choose(&asked, &offered, &defaults(job, &offered))?;
        files.retain(|name, _| groups.chosen.contains(name));
        Ok(Self { groups, files: files.into_values().collect() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.groups.chosen.contains(name)
    }

    /// Those of `names` that are chosen.
    pub fn among<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Vec<String> {
        names.into_iter().filter(|name| self.has(name)).cloned().collect()
    }
}

fn defaults(job: &Job, offered: &[String]) -> Vec<String> {
    let groups = job.group_names().cloned();
    let locked = job.locked.as_ref();
    match job.manager {
        _ if job.is_one_file => Vec::new(),
        Manager::Pip => {
            let for_tests = offered.iter().filter(|name| FOR_TESTS.contains(&name.as_str()));
            Some(Vec::from_iter(for_tests.cloned()))
                .filter(|names| !names.is_empty())
                .unwrap_or(vec![DEV.into()])
        }
        Manager::Pylock => locked.map(|locked| locked.default_groups.clone()).unwrap_or_default(),
        Manager::Uv => match &job.own {
            Some(own) => own.default_groups_of_uv().unwrap_or_else(|| groups.collect()),
            None => Vec::new(),
        },
        Manager::Poetry => groups
            .filter(|name| job.own.iter().all(|own| !own.optional_groups.contains(name)))
            .collect(),
        Manager::Pdm => match locked.filter(|locked| !locked.groups.is_empty()) {
            Some(locked) => locked.groups.clone(),
            None => groups.collect(),
        },
        Manager::Pipenv => vec![DEV.into()],
    }
}

/// The requirements file of each group that is asked for, or that could be a default.
fn files_of_groups(job: &Job, collector: &Collector<'_>) -> Reading<BTreeMap<String, String>> {
    let usual = FOR_TESTS.into_iter().chain([DEV]).filter(|_| !job.is_one_file);
    let groups = collector.query.groups.iter().map(String::as_str).chain(usual);
    let candidates = Vec::from_iter(groups.flat_map(|group| {
        FILE_NAMES
            .map(|name| (normalise(group), in_folder(collector.folder, &name.replace("{}", group))))
    }));
    collector.workspace.want(candidates.iter().map(|(_, path)| (path.clone(), Size::Unread)))?;
    let is_there = |(_, path): &(String, String)| matches!(collector.workspace.has(path), Ok(true));
    Ok(candidates.into_iter().rev().filter(is_there).collect())
}
