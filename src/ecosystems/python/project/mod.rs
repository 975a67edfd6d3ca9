//! A Python project: which tool it has, and what that tool will ask for directly.
//!
//! The tool reads the project for itself. This reading is for the guard, and what it misses is not served.

mod collect;
mod groups;
mod index;
mod lock;
mod manager;
mod pdm;
mod pipfile;
mod poetry;
mod pyproject;
mod requirement;
mod requirements_file;
mod runtime;
mod steps;
mod uv;

use std::rc::Rc;
use std::sync::Arc;

use indexmap::IndexMap;

use self::collect::Collector;
use self::groups::Selection;
use self::lock::Locked;
use self::manager::Manager;
use self::pipfile::PIPFILE;
use self::pyproject::{PYPROJECT, Pyproject, SETUP};
use self::requirement::Requirement;
use super::versions;
use crate::ecosystems::plan::{Plan, Target};
use crate::ecosystems::project::{
    self, Manifests, Place, Project, Query, Reading, Runtime, Size, Workspace, join, parent, shown,
};
use crate::text::{self, pattern};

const REQUIREMENTS: &str = "requirements.txt";
const ENVIRONMENT: &str = ".venv";

pub(super) struct PythonManifests;

impl Manifests for PythonManifests {
    fn markers(&self) -> &'static [&'static str] {
        &[PYPROJECT, REQUIREMENTS, SETUP, PIPFILE, "pylock.toml", "uv.lock"]
    }

    fn claims(&self, filename: &str) -> bool {
        manager::is_project_file(filename)
            || pattern!(r"\.(txt|in|pip)$|^requirements").is_match(filename)
    }

    fn runtime(&self, query: &Query, workspace: &Workspace) -> Reading<Option<Runtime>> {
        runtime::asked_for(folder_of(query, workspace)?, workspace)
    }

    fn read(&self, query: &Query, workspace: &Workspace) -> Reading<Project> {
        let named_file = query.filename.as_deref().filter(|name| !manager::is_project_file(name));
        let folder = folder_of(query, workspace)?;
        let mut collector = Collector::new(workspace, query, folder)?;
        let mut job = match named_file {
            Some(name) => Job::of_file(in_folder(&query.folder, name), folder),
            None => manager::choose(query, &mut collector)?,
        };
        if let Some(own) = job.own.as_ref().filter(|own| own.has_unknown_extras) {
            collector.add_own(own)?;
            collector.require_build(own);
        } else {
            job.collect(&mut collector)?;
        }
        match collector.locals.values().any(|local| local.needs_build) {
            true => Ok(job.build_first(&collector)),
            false => job.finish(&collector),
        }
    }
}

type Lines = Vec<toml::Spanned<String>>;

/// A list's items, or a value that stands for a list of one.
fn one_or_many(value: &toml::Value) -> &[toml::Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn in_folder(folder: &str, name: &str) -> String {
    join(folder, name).unwrap_or_default()
}

/// The folder of the project that `query` means, as `requirements/dev.txt` is for the folder above.
fn folder_of<'a>(query: &'a Query, workspace: &Workspace) -> Reading<&'a str> {
    let folder = query.folder.as_str();
    let is_part = query.filename.as_deref().is_some_and(|name| !manager::is_project_file(name))
        && pattern!(r"(^|/)(requirements[^/]*|reqs|docs?|tests?|ci)$").is_match(folder)
        && workspace.present(folder, &[PYPROJECT, SETUP, ENVIRONMENT])?.is_empty();
    Ok(if is_part { parent(folder) } else { folder })
}

/// One project, as far as it has been read.
#[derive(Default)]
struct Job {
    manager: Manager,
    /// The folder that has its environment.
    root: String,
    /// The project that the agent named, if it has a `pyproject.toml` or a `setup.py` that counts.
    own: Option<Rc<Pyproject>>,
    /// The members of the workspace that it stands for, whose groups uv takes as its own.
    members: Vec<Rc<Pyproject>>,
    locked: Option<Locked>,
    /// Whether its tool has a lock file, which the agent has asked to do without.
    passes_lock_over: bool,
    /// The requirements files that the installer is given.
    files: Vec<String>,
    /// Whether the agent named one file, and so wants only that.
    is_one_file: bool,
    selection: Selection,
    notices: Vec<String>,
}

impl Job {
    fn of_file(path: String, folder: &str) -> Self {
        Self { root: folder.into(), files: vec![path], is_one_file: true, ..Self::default() }
    }

    fn collect(&mut self, collector: &mut Collector<'_>) -> Reading<()> {
        let pipfile =
            (self.manager == Manager::Pipenv).then(|| pipfile::read(collector)).transpose()?;
        if let Some(own) = self.own.as_ref().filter(|_| self.manager == Manager::Uv) {
            self.members = collector.stood_for(own)?;
        }
        self.selection = Selection::choose(self, pipfile.as_ref(), collector)?;
        collector.chosen.clone_from(&self.selection.groups.chosen);
        if let Some(own) = &self.own {
            collector.add_own(own)?;
        }
        self.files.extend(self.selection.files.iter().cloned());
        for path in &self.files {
            collector.add_file(path, None, false)?;
        }
        let lists = pipfile.iter().flatten();
        for (_, entries) in lists.filter(|(name, _)| name.is_empty() || self.selection.has(name)) {
            entries.iter().try_for_each(|entry| collector.add_entry(entry, None))?;
        }
        if let Some(own) = &self.own {
            collector.add_groups(own, &self.selection)?;
        }
        for member in &self.members {
            collector.add_dependency_groups(member, &self.selection)?;
        }
        collector.settle()
    }

    /// The names of its dependency groups. One that several members have comes as often.
    fn group_names(&self) -> impl Iterator<Item = &String> {
        self.own.iter().chain(&self.members).flat_map(|project| project.groups.keys())
    }

    fn plan(&self, collector: &Collector<'_>) -> Plan {
        Plan {
            target: Target::Project,
            folder: self.root.clone(),
            own_folders: collector.locals.keys().cloned().collect(),
            standard_tools: steps::STANDARD_BACKENDS.map(String::from).into(),
            ..Plan::default()
        }
    }

    /// The install that only builds the folders which say what they need once they are built.
    fn build_first(&self, collector: &Collector<'_>) -> Project {
        let unknown = Vec::from_iter(collector.locals.values().filter(|local| local.needs_build));
        let notice = format!(
            "{} gives its dependencies only when it is built, and that failed; mend the build, or name a requirements file to install only that",
            Vec::from_iter(unknown.iter().take(4).map(|local| local.project.place.to_string()))
                .join(", ")
        );
        let steps = unknown.iter().map(|local| steps::build(collector, &local.project)).collect();
        Project {
            plan: Plan { steps, ..self.plan(collector) },
            direct: direct(collector.wanted.iter().map(|wanted| (wanted.spec(), wanted))),
            notices: vec![notice],
            is_partial: true,
            ..Project::default()
        }
    }

    fn is_overridden(&self, wanted: &Requirement) -> bool {
        self.own.iter().any(|own| own.overrides(&wanted.name))
    }

    /// The spec that the guard sees: the locked release, where that is certain.
    fn spec_of(&self, wanted: &Requirement) -> String {
        let range = if self.is_overridden(wanted) { "" } else { &wanted.range };
        let fits = |version: &str| versions::satisfies(range, version);
        match self.locked.as_ref().and_then(|locked| locked.lock.only_version(&wanted.name, fits)) {
            Some(version) => wanted.spec_in(&format!("=={version}")),
            None => wanted.spec_in(range),
        }
    }

    /// The direct dependencies that the lock file has no release for.
    fn unmet<'a>(&self, collector: &'a Collector<'_>) -> Vec<&'a Requirement> {
        let is_unmet = |wanted: &&Requirement| {
            !self.is_overridden(wanted) && self.locked.iter().any(|locked| !locked.covers(wanted))
        };
        collector.wanted.iter().filter(is_unmet).collect()
    }

    fn finish(mut self, collector: &Collector<'_>) -> Reading<Project> {
        let unmet = self.unmet(collector);
        match (&self.locked, unmet.first(), self.manager) {
            (Some(locked), Some(wanted), Manager::Pipenv) => {
                return Err(wanted.place.refuse(&format!(
                    "{} has no release of {} that fits; run pipenv lock, or name {PIPFILE} to do without the lock file",
                    shown(&locked.path),
                    text::name(&wanted.name)
                )));
            }
            // Poetry stops by itself, and says why.
            (Some(locked), Some(_), manager) if manager != Manager::Poetry => {
                self.notices.push(project::outdated_notice(&locked.path));
            }
            _ => {}
        }
        let tool = self.manager.tool(self.own.as_deref());
        let provided =
            tool.map(|tool| tool.provide(&super::Python, collector.workspace)).transpose()?;
        let (program, tool) = provided.map_or((None, None), |(path, plan)| (Some(path), plan));
        let mut plan = self.plan(collector);
        steps::add(&mut plan, &self, collector, program, &unmet);
        let sure = collector.wanted.iter().filter(|wanted| !self.is_overridden(wanted));
        plan.expected = sure.map(|wanted| wanted.name.clone()).collect();
        plan.constraints = collector
            .constraints
            .iter()
            .map(|limit| format!("{}{}", limit.name, limit.range))
            .collect();
        let direct = direct(collector.wanted.iter().map(|wanted| (self.spec_of(wanted), wanted)));
        let left_out = self.selection.groups.notice(|name| collector.has_added(name));
        let notices_on_success = [self.switch_notice(collector), self.python_notice(collector)?]
            .into_iter()
            .flatten()
            .collect();
        plan.lock = Arc::new(match self.locked {
            Some(locked) if self.own.is_none() && self.manager == Manager::Pylock => {
                (plan.indirect, plan.lacks_extras) = (locked.pins().collect(), true);
                locked.lock
            }
            Some(locked) => locked.lock,
            None => lock::of_hashes(collector),
        });
        self.notices.extend(collector.notices.iter().cloned());
        Ok(Project {
            plan,
            tool,
            direct,
            notices: self.notices,
            notices_on_success,
            left_out,
            is_partial: false,
        })
    }

    /// What to say if uv would have fetched another Python than the sandbox's.
    fn python_notice(&self, collector: &Collector<'_>) -> Reading<Option<String>> {
        let file =
            collector.workspace.read(&in_folder(&self.root, ".python-version"), Size::Manifest)?;
        let own = collector.platform.get("python_version");
        Ok(file.zip(own).filter(|_| self.manager == Manager::Uv).and_then(|(file, own)| {
            let asked = pattern!(r"\d\.\d{1,2}").find(&file.text)?.as_str();
            (asked != own).then(|| {
                format!(
                    "{} asks for Python {asked}, and the sandbox's {} was used",
                    file.whole(),
                    text::name(own)
                )
            })
        }))
    }

    /// What to say if the agent's Python has had another project's environment until now.
    fn switch_notice(&self, collector: &Collector<'_>) -> Option<String> {
        let own = in_folder(&self.root, ENVIRONMENT);
        let earlier = collector
            .platform
            .get("active")
            // One outside the workspace is no project's.
            .filter(|earlier| **earlier != own && !earlier.starts_with('/'))?;
        Some(format!(
            "python and run_code now use {}; the earlier project keeps {}, which a command uses in that project's folder",
            shown(&own),
            shown(earlier)
        ))
    }
}

/// Each spec once, with the first place that has it.
fn direct<'a>(specs: impl Iterator<Item = (String, &'a Requirement)>) -> Vec<(String, Place)> {
    let mut places = IndexMap::new();
    for (spec, wanted) in specs {
        places.entry(spec).or_insert_with(|| wanted.place.clone());
    }
    places.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde_json::{Value, json};

    use super::*;
    use crate::ecosystems::project::Stop;

    const INDEX: &str = "https://mirror.example.com/simple/";

    /// Reads a project that has no other file.
    fn read(pyproject: &str) -> Reading<Project> {
        let query = Query { indexes: vec![INDEX.parse().unwrap()], ..Query::default() };
        let mut workspace = Workspace::default();
        workspace.survey = Some(Default::default());
        let fetch = |asked: &Value| match asked[0] == PYPROJECT {
            true => json!(["file", STANDARD.encode(pyproject)]),
            false => json!(["absent", ""]),
        };
        loop {
            let needs = match PythonManifests.read(&query, &workspace) {
                Err(Stop::Needs(needs)) => needs,
                read => return read,
            };
            let request: Value = serde_json::from_slice(&needs.request()).unwrap();
            let paths = Vec::from_iter(request["paths"].as_array().unwrap().iter().map(fetch));
            let answer = json!({"root": "/w", "own_folder": "/own", "paths": paths, "globs": []});
            workspace.add(needs, answer.to_string().as_bytes()).unwrap();
        }
    }

    #[test]
    fn a_dependency_is_gone_through_once_however_often_extras_name_it() {
        let project = read(
            r#"[tool.poetry]
            dependencies.b = {optional = true}
            extras = {x = ["b", "b"], y = ["b"]}"#,
        );

        assert_eq!(project.unwrap().plan.looked_up, ["b"]);
    }

    #[test]
    fn a_project_with_too_many_indexes_is_refused() {
        let with = |count| {
            let indexes = format!("'{INDEX}',").repeat(count);
            read(&format!("project.name = 'a'\ntool.uv.extra-index-url = [{indexes}]"))
        };

        assert!(with(100).is_ok());
        let Err(Stop::Refused(error)) = with(101) else { panic!("it was not refused") };
        assert!(error.to_string().contains("over 100 indexes"), "{error}");
    }
}
