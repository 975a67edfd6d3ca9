//! The command lines with which each tool installs a project.

use std::collections::{BTreeMap, BTreeSet};

use super::collect::{Collector, Entry};
use super::manager::Manager;
use super::pyproject::{PYPROJECT, Pyproject};
use super::requirement::Requirement;
use super::{ENVIRONMENT, Job, in_folder};
use crate::ecosystems::plan::{Plan, Step};
use crate::ecosystems::python::tooling::ONE_DAY;

/// The usual build backends, with what they ask for once they run. They are tools, so nothing has to permit them.
pub(super) const STANDARD_BACKENDS: [&str; 8] = [
    "setuptools",
    "wheel",
    "hatchling",
    "editables",
    "flit-core",
    "poetry-core",
    "pdm-backend",
    "uv-build",
];
/// A project's own code is built, which may import from its folder.
const BUILDING: [(&str, &str); 2] = [("PYTHONSAFEPATH", ""), ("PIP_USE_PEP517", "1")];
const CONSTRAINTS: &str = "constraints.txt";

/// The step that installs `project` alone, by its own build backend.
pub(super) fn build(collector: &Collector<'_>, project: &Pyproject) -> Step {
    let step =
        Step::new(["--no-deps", "--editable", &collector.workspace.absolute(&project.folder)]);
    Step { tools: build_tools(collector, project).collect(), ..step.with(BUILDING) }
}

/// The specs that `project` is built with, other than the standard backends.
fn build_tools(collector: &Collector<'_>, project: &Pyproject) -> impl Iterator<Item = String> {
    let parse =
        |line: &String| Requirement::parse(line, &project.place, collector.platform).ok()?;
    let tools = project.build_requires.iter().filter_map(parse);
    tools.filter(|tool| !STANDARD_BACKENDS.contains(&tool.name.as_str())).map(|tool| tool.spec())
}

/// Gives `plan` the steps of `job`, whose tool is `program`. Its lock file lacks what is `unmet`.
pub(super) fn add(
    plan: &mut Plan,
    job: &Job,
    collector: &Collector<'_>,
    program: Option<String>,
    unmet: &[&Requirement],
) {
    let lines = Lines { job, collector };
    let steps = match (job.manager, &job.locked) {
        (Manager::Pip, _) => lines.pip(),
        (Manager::Pylock, _) => lines.pylock(),
        (Manager::Uv, Some(_)) if unmet.is_empty() => vec![lines.uv_sync()],
        (Manager::Uv, locked) => {
            let mut step = lines.uv_pip();
            if let Some(locked) = locked {
                let names = locked.lock.releases.keys();
                let kept = names.filter(|name| unmet.iter().all(|wanted| wanted.name != **name));
                let pins = kept.filter_map(|name| {
                    Some(format!("{name}=={}\n", locked.lock.only_version(name, |_| true)?))
                });
                plan.files.push((CONSTRAINTS.into(), pins.collect()));
                step.arguments.push(format!("--constraint={}", lines.temporary(CONSTRAINTS)));
            }
            vec![step]
        }
        (Manager::Poetry, _) => lines.poetry(),
        (Manager::Pdm, _) => {
            plan.files.push(("pdm.toml".into(), format!("request_timeout = {ONE_DAY}\n")));
            vec![lines.pdm()]
        }
        (Manager::Pipenv, _) => vec![lines.pipenv()],
    };
    if matches!(job.manager, Manager::Poetry | Manager::Pdm) {
        plan.resolves_for_all = job.locked.is_none() || !unmet.is_empty();
        let named =
            job.own.iter().filter(|_| plan.resolves_for_all).flat_map(|own| own.all_names());
        plan.looked_up = named.collect();
        plan.kept_files = ["poetry.lock", "pdm.lock", ".pdm-python"]
            .map(|name| in_folder(&job.root, name))
            .into();
    }
    let projects = collector.locals.values().map(|local| &local.project);
    let tools = Vec::from_iter(projects.flat_map(|project| build_tools(collector, project)));
    let complete = |step: Step| Step {
        program: program.clone(),
        folder: collector.working_folder.clone(),
        tools: tools.clone(),
        ..step.with(BUILDING.into_iter().filter(|_| !collector.locals.is_empty()))
    };
    plan.steps = steps.into_iter().map(complete).collect();
}

struct Lines<'a> {
    job: &'a Job,
    collector: &'a Collector<'a>,
}

impl Lines<'_> {
    fn temporary(&self, name: &str) -> String {
        self.collector.workspace.temporary(self.collector.query, name)
    }

    fn environment(&self) -> String {
        self.collector.workspace.absolute(&in_folder(&self.job.root, ENVIRONMENT))
    }

    fn extras(&self) -> Vec<String> {
        self.job.selection.among(self.job.own.iter().flat_map(|own| own.extras.keys()))
    }

    fn groups(&self) -> Vec<String> {
        self.job.selection.among(self.job.own.iter().flat_map(|own| own.groups.keys()))
    }

    /// Those of the project's extras or groups that are not chosen.
    fn left_out(&self, kind: fn(&Pyproject) -> &BTreeMap<String, Vec<Entry>>) -> Vec<String> {
        let names = self.job.own.iter().flat_map(|own| kind(own).keys());
        names.filter(|name| !name.is_empty() && !self.job.selection.has(name)).cloned().collect()
    }

    fn requirements_files(&self) -> impl Iterator<Item = String> {
        let files = self.job.files.iter();
        files.map(|path| format!("--requirement={}", self.collector.workspace.absolute(path)))
    }

    /// `project` as an editable install with its chosen extras.
    fn editable(&self, project: &Pyproject) -> String {
        let local = self.collector.locals.get(&project.folder);
        let extras = local.iter().flat_map(|local| &local.extras).filter(|extra| !extra.is_empty());
        let extras = Vec::from_iter(extras.map(String::as_str)).join(",");
        let extras = if extras.is_empty() { extras } else { format!("[{extras}]") };
        format!("--editable={}{extras}", self.collector.workspace.absolute(&project.folder))
    }

    /// An old pip has no `--group`, so it is given a group's requirements.
    fn pip(&self) -> Vec<Step> {
        let files = Vec::from_iter(self.requirements_files());
        let locals = self.collector.locals.values().filter(|local| !local.is_in_a_file);
        let of_groups = self.collector.wanted.iter().filter(|wanted| wanted.is_of_a_group);
        let rest = locals
            .map(|local| self.editable(&local.project))
            .chain(of_groups.map(Requirement::spec));
        // Once one requirement has a hash, pip takes none without.
        let lines = match self.collector.has_hashes() {
            true => vec![files, rest.collect()],
            false => vec![files.into_iter().chain(rest).collect()],
        };
        lines.into_iter().filter(|line: &Vec<String>| !line.is_empty()).map(Step::new).collect()
    }

    /// The project's own settings count, and the image's do not.
    fn uv(&self, arguments: impl IntoIterator<Item = String>) -> Step {
        let no_settings = self.temporary("");
        Step::new(arguments).with([
            ("UV_NO_CONFIG", ""),
            ("XDG_CONFIG_HOME", &no_settings),
            ("XDG_CONFIG_DIRS", &no_settings),
            ("UV_PROJECT_ENVIRONMENT", &self.environment()),
        ])
    }

    /// It is inexact, so that it removes nothing that an earlier call installed.
    fn uv_sync(&self) -> Step {
        let fixed = ["sync", "--frozen", "--inexact", "--no-default-groups"].map(String::from);
        self.uv(fixed.into_iter().chain(each("--extra", self.extras())).chain(each(
            "--group",
            BTreeSet::from_iter(self.job.selection.among(self.job.group_names())),
        )))
    }

    /// What `uv sync` would install, with no lock file written.
    fn uv_pip(&self) -> Step {
        let mut arguments = Vec::from_iter(
            ["pip".into(), "install".into()].into_iter().chain(self.requirements_files()),
        );
        if let Some(own) = &self.job.own {
            let members = own.root().members.iter().flatten().filter(|_| !own.is_installable);
            let members =
                members.filter_map(|folder| Some(&self.collector.locals.get(folder)?.project));
            for project in members.chain(own.is_installable.then_some(own)) {
                match project.is_a_package_to_uv() || self.job.manager != Manager::Uv {
                    true => arguments.push(self.editable(project)),
                    false => {
                        let path = self
                            .collector
                            .workspace
                            .absolute(&in_folder(&project.folder, PYPROJECT));
                        arguments.push(format!("--requirement={path}"));
                        arguments.extend(each("--extra", self.extras()));
                    }
                }
            }
        }
        for member in &self.job.members {
            let path = self.collector.workspace.absolute(&in_folder(&member.folder, PYPROJECT));
            let groups = self.job.selection.among(member.groups.keys());
            arguments.extend(groups.iter().map(|group| format!("--group={path}:{group}")));
        }
        self.uv(arguments.into_iter().chain(each("--group", self.groups())))
    }

    fn pylock(&self) -> Vec<Step> {
        let Some(locked) = &self.job.locked else { return Vec::new() };
        let file = format!("--requirement={}", self.collector.workspace.absolute(&locked.path));
        let extras = each("--extra", self.job.selection.among(&locked.extras));
        let groups = each("--group", self.job.selection.among(&locked.groups));
        let lock =
            self.uv(["pip".into(), "install".into(), file].into_iter().chain(extras).chain(groups));
        let has_more = self.job.own.as_ref().is_some_and(|own| own.is_installable)
            || !self.groups().is_empty();
        [lock].into_iter().chain(has_more.then(|| self.uv_pip())).collect()
    }

    /// A step of a tool that takes its environment from `VIRTUAL_ENV`, and runs pip only to build.
    fn in_environment(&self, arguments: impl IntoIterator<Item = String>) -> Step {
        Step::new(arguments).with([
            ("VIRTUAL_ENV", self.environment().as_str()),
            ("PIP_PYTHON", ""),
            ("CONDA_DEFAULT_ENV", ""),
        ])
    }

    fn poetry(&self) -> Vec<Step> {
        let step = |arguments: Vec<String>| {
            let quiet = ["--no-interaction", "--no-ansi"].map(String::from);
            self.in_environment(arguments.into_iter().chain(quiet)).with([
                ("POETRY_CACHE_DIR", self.temporary("poetry").as_str()),
                ("POETRY_KEYRING_ENABLED", "false"),
                ("POETRY_REQUESTS_TIMEOUT", ONE_DAY),
            ])
        };
        let groups = each("--with", self.groups())
            .chain(each("--without", self.left_out(|own| &own.groups)));
        let install =
            ["install".into()].into_iter().chain(groups).chain(each("--extras", self.extras()));
        let lock = self.job.passes_lock_over.then(|| step(vec!["update".into(), "--lock".into()]));
        lock.into_iter().chain([step(install.collect())]).collect()
    }

    fn pdm(&self) -> Step {
        let left_out =
            [self.left_out(|own| &own.groups), self.left_out(|own| &own.extras)].concat();
        let no_lock =
            self.job.locked.is_none().then(|| format!("--lockfile={}", self.temporary("pdm.lock")));
        let arguments = ["install".into(), "--frozen-lockfile".into()].into_iter().chain(no_lock);
        let chosen = each("--with", self.job.selection.groups.chosen.clone());
        self.in_environment(arguments.chain(chosen).chain(each("--without", left_out))).with([
            ("PDM_PYTHON", format!("{}/bin/python", self.environment()).as_str()),
            ("PDM_PYPI_URL", self.collector.query.index()),
            ("PDM_CONFIG_FILE", &self.temporary("pdm.toml")),
            ("PDM_CACHE_DIR", &self.temporary("pdm")),
            ("PDM_CHECK_UPDATE", "false"),
            ("PDM_NON_INTERACTIVE", "1"),
        ])
    }

    fn pipenv(&self) -> Step {
        let command: &[&str] =
            if self.job.locked.is_some() { &["sync"] } else { &["install", "--skip-lock"] };
        let category =
            |name: &String| if name == "dev" { "dev-packages".into() } else { name.clone() };
        let categories = ["packages".into()]
            .into_iter()
            .chain(self.job.selection.groups.chosen.iter().map(category));
        let categories = format!("--categories={}", Vec::from_iter(categories).join(","));
        self.in_environment(command.iter().map(|word| (*word).to_owned()).chain([categories])).with(
            [
                ("PIPENV_CACHE_DIR", self.temporary("pipenv").as_str()),
                ("PIPENV_DONT_LOAD_ENV", "1"),
                ("PIPENV_NOSPIN", "1"),
                ("PIPENV_VERBOSITY", "-1"),
            ],
        )
    }
}

/// `option` with each of `values`.
fn each(
    option: &'static str,
    values: impl IntoIterator<Item = String>,
) -> impl Iterator<Item = String> {
    values.into_iter().map(move |value| format!("{option}={value}"))
}
