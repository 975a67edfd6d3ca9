//! Which tool a project belongs to.

use super::collect::Collector;
use super::lock::Locked;
use super::pipfile::PIPFILE;
use super::pyproject::{PYPROJECT, Pyproject, SETUP};
use super::{Job, REQUIREMENTS, in_folder};
use crate::ecosystems::project::{self, Query, Reading, Stop, Tool, shown};
use crate::ecosystems::python::Python;
use crate::text::pattern;

/// What installs a project.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Manager {
    /// The operator's installer.
    #[default]
    Pip,
    /// uv, on a lock file in the standard's form (PEP 751).
    Pylock,
    Uv,
    Poetry,
    Pdm,
    Pipenv,
}

/// In the order that they are preferred.
const LOCK_FILES: [&str; 5] = ["pylock.toml", "uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock"];

impl Manager {
    /// The one whose lock file is at `path`.
    fn of_lock(path: &str) -> Option<Self> {
        Some(match path.rsplit('/').next()? {
            "uv.lock" => Self::Uv,
            "poetry.lock" => Self::Poetry,
            "pdm.lock" => Self::Pdm,
            "Pipfile.lock" => Self::Pipenv,
            name if pattern!(r"^pylock\.([^.]+\.)?toml$").is_match(name) => Self::Pylock,
            _ => return None,
        })
    }

    /// Its program, in a version that knows the options that we give it and that `project` accepts.
    pub fn tool(self, project: Option<&Pyproject>) -> Option<Tool> {
        let (program, extra, least, asked) = match self {
            Self::Pip => return None,
            Self::Uv => ("uv", "", ">=0.6.7", project.and_then(Pyproject::required_uv)),
            Self::Pylock => ("uv", "", ">=0.8.5", None),
            Self::Poetry => {
                ("poetry", "", ">=2", project.and_then(|own| own.required_poetry.as_deref()))
            }
            // With its dependencies' newest releases it can be broken.
            Self::Pdm => ("pdm", "[locked]", ">=2.20", None),
            Self::Pipenv => ("pipenv", "", ">=2023.10", None),
        };
        let range = asked.unwrap_or(least).replace(' ', "");
        let range = if range.starts_with(|c: char| c.is_ascii_digit()) {
            format!("=={range}")
        } else {
            range
        };
        let shares_runtime = matches!(self, Self::Pdm | Self::Pipenv);
        Some(Tool { program, spec: format!("{program}{extra}{range}"), range, shares_runtime })
    }
}

/// Whether naming the file means a project, and not a list of requirements.
pub(super) fn is_project_file(filename: &str) -> bool {
    [PYPROJECT, SETUP, "setup.cfg", PIPFILE].contains(&filename)
        || Manager::of_lock(filename).is_some()
}

/// Finds the tool and the lock file of the project that `query` names.
pub(super) fn choose(query: &Query, collector: &mut Collector<'_>) -> Reading<Job> {
    let (workspace, folder) = (collector.workspace, query.folder.as_str());
    let named = query.filename.as_deref();
    let others = workspace.present(folder, &[PIPFILE, REQUIREMENTS, "environment.yml"])?;
    let has = |name: &str| others.contains(&in_folder(folder, name));
    let mut own = collector.load(folder)?;
    let root = own.as_ref().map_or(folder, |own| &own.root().folder).to_owned();
    let mut locks = workspace.present(folder, &LOCK_FILES)?;
    locks.splice(
        ..0,
        workspace.present(&root, &["uv.lock"])?.into_iter().filter(|_| root != folder),
    );
    // Naming the project's own file is the way to do without a lock file.
    let lock = match named {
        Some(name) => Manager::of_lock(name).map(|_| in_folder(folder, name)),
        None => locks.first().cloned(),
    };
    let by_tables = own.as_ref().map_or(Manager::Pip, |own| own.manager);
    let manager = match lock.as_deref().and_then(Manager::of_lock) {
        Some(manager) => manager,
        None if named == Some(PIPFILE) => Manager::Pipenv,
        None if by_tables != Manager::Pip => by_tables,
        None if named.is_none() && has(PIPFILE) && !has(REQUIREMENTS) => Manager::Pipenv,
        None => Manager::Pip,
    };
    let manifest = match manager {
        Manager::Pipenv => (!has(PIPFILE)).then_some(PIPFILE),
        Manager::Pip | Manager::Pylock => None,
        _ => own.is_none().then_some(PYPROJECT),
    };
    if let Some((manifest, lock)) = manifest.zip(lock.as_ref()) {
        return Err(Stop::invalid(format!(
            "{} has no {manifest} beside it, which says what to install; add that file",
            shown(lock)
        )));
    }
    own.take_if(|_| manager == Manager::Pipenv || (manager == Manager::Pylock && named.is_some()));
    let takes_file =
        matches!(manager, Manager::Pip | Manager::Uv) && lock.is_none() && named.is_none();
    let files =
        Vec::from_iter((takes_file && has(REQUIREMENTS)).then(|| in_folder(folder, REQUIREMENTS)));
    if manager == Manager::Pip && own.is_none() && files.is_empty() {
        let path = in_folder(folder, named.unwrap_or_default());
        return Err(Stop::Refused(project::not_a_project(&path, &[&Python])));
    }
    let used = lock.clone().or_else(|| Some(in_folder(folder, named?)));
    let used =
        used.or_else(|| Some(own.as_ref()?.place.path().to_owned())).or(files.first().cloned());
    locks.extend(has("environment.yml").then(|| in_folder(folder, "environment.yml")));
    Ok(Job {
        manager,
        root: if manager == Manager::Uv { root } else { folder.into() },
        own,
        passes_lock_over: lock.is_none()
            && locks.iter().any(|path| Manager::of_lock(path) == Some(manager)),
        locked: lock.map(|path| Locked::read(&path, manager, collector)).transpose()?,
        files,
        notices: Vec::from_iter(used.and_then(|used| project::unused_notice(&locks, &used))),
        ..Job::default()
    })
}
