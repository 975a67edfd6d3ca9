//! A Python project: which of its files are read, and the installer's runs for them.

mod collect;
mod editable;
mod locked;
mod poetry;
mod pylock;
mod pyproject;
mod requirement;
mod requirements_file;
mod uv;
mod uv_lock;

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use self::collect::Collector;
use self::locked::Pins;
use self::pyproject::{PYPROJECT, SETUP};
use self::requirement::Requirement;
use crate::ecosystems::plan::{Plan, Step};
use crate::ecosystems::project::{
    self, Manifests, Project, Query, Reading, Size, Stop, Workspace, join, shown,
};
use crate::text::pattern;

const REQUIREMENTS: &str = "requirements.txt";
const PYLOCK: &str = "pylock.toml";
const UV_LOCK: &str = "uv.lock";
const UNREAD: [&str; 5] = ["poetry.lock", "pdm.lock", "Pipfile", "Pipfile.lock", "environment.yml"];
const CONSTRAINTS_PATH: &str = "/project/constraints.txt";

pub(super) struct PythonManifests;

impl Manifests for PythonManifests {
    fn markers(&self) -> &'static [&'static str] {
        &[PYPROJECT, REQUIREMENTS, PYLOCK, UV_LOCK, SETUP]
    }

    fn claims(&self, filename: &str) -> bool {
        is_project_file(filename)
            || is_pylock(filename)
            || pattern!(r"\.(txt|in|pip)$|^requirements").is_match(filename)
    }

    fn read(&self, query: &Query, workspace: &Workspace) -> Reading<Project> {
        let mut collector = Collector::new(workspace, &query.folder)?;
        let path = |name: &str| in_folder(&query.folder, name);
        let (pins, mut notices) = match query.filename.as_deref() {
            Some(name) if is_pylock(name) => {
                let source = workspace.require(&path(name), Size::Lock)?;
                (Some(pylock::read(&source, &query.groups, true, &mut collector)?), Vec::new())
            }
            Some(name) if !is_project_file(name) => {
                collector.add_file(&path(name), None, false)?;
                collector.add_groups(&query.groups)?;
                (None, Vec::new())
            }
            named => read_folder(query, named, &mut collector)?,
        };
        collector.settle()?;
        notices.extend(collector.notices.iter().cloned());
        let mut project = assemble(&collector, pins)?;
        project.notices.splice(0..0, notices);
        Ok(project)
    }
}

fn in_folder(folder: &str, name: &str) -> String {
    join(folder, name).unwrap_or_default()
}

/// Whether naming the file means the project beside it.
fn is_project_file(filename: &str) -> bool {
    [PYPROJECT, UV_LOCK, SETUP, "setup.cfg"].contains(&filename) || UNREAD.contains(&filename)
}

fn is_pylock(filename: &str) -> bool {
    pattern!(r"^pylock\.([^.]+\.)?toml$").is_match(filename)
}

/// Reads the project in a folder, by its lock file if it has one. Gives what is locked, and the notices.
fn read_folder(
    query: &Query,
    named: Option<&str>,
    collector: &mut Collector<'_>,
) -> Reading<(Option<Pins>, Vec<String>)> {
    let (workspace, folder) = (collector.workspace, query.folder.as_str());
    let names = [SETUP, REQUIREMENTS, PYLOCK, UV_LOCK].into_iter().chain(UNREAD);
    workspace.want(
        names
            .map(|name| (in_folder(folder, name), Size::Unread))
            .chain([(in_folder(folder, PYPROJECT), Size::Manifest)]),
    )?;
    let own = collector.add_own(folder)?;
    let uv_lock = in_folder(own.as_ref().map_or(folder, |own| &own.root().folder), UV_LOCK);
    let mut locks = Vec::new();
    for path in [in_folder(folder, PYLOCK), uv_lock.clone()] {
        locks.extend(workspace.has(&path)?.then_some(path));
    }
    // Naming the project's own file is the way to do without a lock file.
    let is_unlocked = named.is_some_and(|name| name != UV_LOCK && !UNREAD.contains(&name));
    let lock =
        if named == Some(UV_LOCK) { locks.last() } else { locks.first().filter(|_| !is_unlocked) };
    let mut used = Vec::from_iter(own.as_ref().map(|own| own.place.path().to_owned()));
    let pins = match lock {
        Some(path) if *path == uv_lock && own.is_none() => {
            return Err(Stop::invalid(format!(
                "{} has no pyproject.toml beside it, which says what to install; add that file",
                shown(path)
            )));
        }
        Some(path) => {
            used = vec![path.clone()];
            let source = workspace.require(path, Size::Lock)?;
            Some(if *path == uv_lock {
                collector.add_groups(&query.groups)?;
                uv_lock::read(&source, collector)?
            } else {
                pylock::read(&source, &query.groups, own.is_none(), collector)?
            })
        }
        None => {
            let requirements = in_folder(folder, REQUIREMENTS);
            if !is_unlocked && workspace.has(&requirements)? {
                collector.add_file(&requirements, None, false)?;
                used.push(requirements);
            }
            if used.is_empty() {
                return Err(Stop::Refused(project::not_a_project(
                    &in_folder(folder, named.unwrap_or_default()),
                    &[&super::Python],
                )));
            }
            collector.add_groups(&query.groups)?;
            None
        }
    };
    let used = Vec::from_iter(used.iter().map(|path| shown(path))).join(" with ");
    let mut notices = project::unread_notices(workspace, folder, &UNREAD, &used)?;
    let has_overrides = own.is_some_and(|own| own.root().has_overrides) && pins.is_none();
    notices.extend(has_overrides.then(|| "tool.uv.override-dependencies was not applied, since that takes a lock file; run uv lock".into()));
    notices.extend(locks.first().filter(|_| is_unlocked).map(|path| {
        format!(
            "{} was not used, since {used} was named; give the folder to keep the locked versions",
            shown(path)
        )
    }));
    Ok((pins, notices))
}

fn assemble(collector: &Collector<'_>, pins: Option<Pins>) -> Reading<Project> {
    let own_folders = collector.locals.keys().cloned().collect();
    let unknown = Vec::from_iter(collector.locals.values().filter(|local| local.needs_build));
    if !unknown.is_empty() {
        let steps =
            unknown.iter().map(|local| editable::build(collector, &local.project)).collect();
        let notice = format!(
            "{} gives its dependencies only when it is built, and that failed; mend the build, or name a requirements file to install only that",
            Vec::from_iter(unknown.iter().take(4).map(|local| local.project.place.to_string()))
                .join(", ")
        );
        let direct = direct(collector.wanted.iter().map(|wanted| (wanted.spec(), wanted)));
        return Ok(Project {
            plan: Plan { own_folders, steps, ..Plan::default() },
            direct,
            notices: vec![notice],
            is_partial: true,
        });
    }
    let selection = match pins {
        Some(pins) => pins.select(collector),
        None => locked::by_hashes(collector)?,
    };
    let mut step = Step::new(selection.options.iter().chain(&collector.options).copied());
    let specs = selection.direct.iter().map(|(spec, _)| spec);
    step.arguments.extend(
        IndexSet::<&String>::from_iter(specs.chain(&selection.indirect)).into_iter().cloned(),
    );
    step.strictness = selection.strictness;
    if !selection.constraints.is_empty() {
        step.documents.insert(CONSTRAINTS_PATH.into(), selection.constraints.join("\n").into());
        step.document_options.push(("--constraint", CONSTRAINTS_PATH));
    }
    let has_any = !(selection.direct.is_empty() && selection.indirect.is_empty());
    let mut steps = Vec::from_iter(has_any.then_some(step));
    // Last, so that the project's own code replaces any release of it that a dependency brought in.
    steps.extend(editable::steps(collector)?);
    let plan = Plan {
        expected: collector.wanted.iter().map(|wanted| wanted.name.clone()).collect(),
        lacks_extras: selection.direct.is_empty(),
        indirect: selection.indirect,
        constraints: selection.constraints,
        lock: Arc::new(selection.lock),
        own_folders,
        steps,
        ..Plan::default()
    };
    Ok(Project {
        plan,
        direct: selection.direct,
        notices: Vec::from_iter(selection.notice),
        is_partial: false,
    })
}

/// Each spec once, with the first place that has it.
fn direct<'a>(
    specs: impl Iterator<Item = (String, &'a Requirement)>,
) -> Vec<(String, project::Place)> {
    let mut places = IndexMap::new();
    for (spec, wanted) in specs {
        places.entry(spec).or_insert_with(|| wanted.place.clone());
    }
    places.into_iter().collect()
}
