//! What `pyproject.toml` says of the project in a folder, or where it cannot say, the project's build.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::collect::Entry;
use super::in_folder;
use super::poetry::Poetry;
use super::requirement::{self, Requirement};
use super::uv::{self, Origin, Roots, Uv};
use crate::ecosystems::project::{Place, Reading, Size, Source, Workspace, ancestors};
use crate::ecosystems::python::marker::{self, When};
use crate::ecosystems::python::{normalise, spec};
use crate::ecosystems::registry::Platform;
use crate::text::pattern;

pub(super) const PYPROJECT: &str = "pyproject.toml";
pub(super) const SETUP: &str = "setup.py";

pub(super) type Lines = Vec<Spanned<String>>;
/// The entry points in each group, by their names.
pub(super) type EntryPoints = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Document {
    project: Option<ProjectTable>,
    build_system: Option<BuildSystem>,
    dependency_groups: BTreeMap<String, Vec<Spanned<Value>>>,
    tool: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct ProjectTable {
    name: Option<Spanned<String>>,
    version: Option<String>,
    requires_python: Option<Spanned<String>>,
    dynamic: Vec<String>,
    dependencies: Option<Lines>,
    optional_dependencies: BTreeMap<String, Lines>,
    scripts: BTreeMap<String, String>,
    gui_scripts: BTreeMap<String, String>,
    entry_points: EntryPoints,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct BuildSystem {
    requires: Lines,
    build_backend: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tools {
    uv: uv::Table,
    pdm: Pdm,
    poetry: Option<Poetry>,
    setuptools: Option<Spanned<Value>>,
    hatch: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Pdm {
    dev_dependencies: BTreeMap<String, Lines>,
    source: Vec<Spanned<Value>>,
}

/// The project in one folder.
pub(super) struct Pyproject {
    pub folder: String,
    /// The file that describes it.
    pub place: Place,
    /// Whether it is a package, and not only a list of groups or tools' settings.
    pub is_installable: bool,
    /// Its normalised name, if that is known.
    pub name: Option<String>,
    pub version: Option<String>,
    pub requires_python: Option<(String, Place)>,
    /// What it needs with each extra, and under the empty one, always. That is missing until it is known.
    pub extras: BTreeMap<String, Vec<Entry>>,
    pub has_unknown_extras: bool,
    pub groups: BTreeMap<String, Vec<Entry>>,
    pub entry_points: EntryPoints,
    uv: Uv,
    workspace_root: Option<Rc<Uv>>,
    /// Where it chooses an index, if it does.
    pub index: Option<Place>,
    /// Whether it names a way to be built, or has settings for the default one.
    pub has_backend: bool,
    /// What it names to be built with, if it does.
    pub build_requires: Option<Vec<String>>,
    /// Whether a build would do more than point to its code.
    pub has_real_build: bool,
    /// Whether it was built to learn what it needs, and so is installed already.
    pub is_built: bool,
}

impl Pyproject {
    /// The files that [`Self::load`] starts with.
    pub fn files(folder: &str) -> impl Iterator<Item = (String, Size)> {
        let above = ancestors(folder).map(|folder| (in_folder(folder, PYPROJECT), Size::Manifest));
        above.chain([(in_folder(folder, SETUP), Size::Unread)])
    }

    /// `None` if `folder` has neither file.
    pub fn load(workspace: &Workspace, folder: &str, roots: &mut Roots) -> Reading<Option<Self>> {
        workspace.want(Self::files(folder))?;
        let setup = workspace.read(&in_folder(folder, SETUP), Size::Unread)?;
        let source = workspace.read(&in_folder(folder, PYPROJECT), Size::Manifest)?;
        let document: Document =
            source.as_ref().map(|source| workspace.toml(source)).transpose()?.unwrap_or_default();
        let Some(source) = source.or(setup.clone()) else { return Ok(None) };
        let Document { project: table, build_system, dependency_groups, tool } = document;
        let backend = build_system.as_ref().and_then(|system| system.build_backend.as_deref());
        let is_plain = pattern!(
            r"^(setuptools\.build_meta|hatchling\.build|flit_core\.buildapi|poetry\.(core\.)?masonry\.api|pdm\.backend|uv_build)$"
        );
        let uv = tool.uv.read(folder, &source, workspace)?;
        let workspace_root =
            if uv.members.is_some() { None } else { roots.above(folder, workspace)? };
        let index = tool
            .pdm
            .source
            .iter()
            .chain(tool.poetry.iter().flat_map(|poetry| &poetry.source))
            .find(is_default_index);
        let mut project = Self {
            folder: folder.into(),
            place: setup
                .as_ref()
                .filter(|_| table.is_none() && tool.poetry.is_none())
                .unwrap_or(&source)
                .whole(),
            is_installable: table.is_some() || setup.is_some() || build_system.is_some(),
            name: None,
            version: None,
            requires_python: None,
            extras: BTreeMap::new(),
            has_unknown_extras: table.is_none(),
            groups: BTreeMap::new(),
            entry_points: EntryPoints::new(),
            index: (index.map(|index| source.at(index.span().start)).or(uv.index.clone()))
                .or_else(|| workspace_root.as_ref()?.index.clone()),
            uv,
            workspace_root,
            build_requires: build_system
                .as_ref()
                .map(|system| system.requires.iter().map(|line| line.get_ref().clone()).collect()),
            has_backend: build_system.is_some() || tool.setuptools.is_some(),
            has_real_build: setup.is_some()
                || tool
                    .setuptools
                    .iter()
                    .map(Spanned::get_ref)
                    .chain(tool.hatch.as_ref().and_then(|hatch| hatch.get("build")))
                    .any(changes_layout)
                || backend.is_some_and(|backend| !is_plain.is_match(backend))
                || table.as_ref().is_some_and(|table| !table.dynamic.is_empty()),
            is_built: false,
        };
        let platform = &workspace.survey()?.platform;
        for (line, place) in
            build_system.iter().flat_map(|system| placed(&source, &system.requires))
        {
            Requirement::parse(&line, &place, platform)?;
        }
        if let Some(table) = table {
            project.add_table(table, &source, tool.poetry.is_some())?;
        }
        project.add_groups(dependency_groups, &tool, &source);
        project.add_dynamic_files(&tool, &source, workspace);
        if let Some(poetry) = &tool.poetry {
            poetry.describe(&mut project, &source, workspace)?;
        }
        if workspace.is_built && (project.has_unknown_extras || !project.extras.contains_key("")) {
            project.add_built(workspace, platform)?;
        }
        project.has_unknown_extras &= project.is_installable;
        Ok(Some(project))
    }

    fn add_table(
        &mut self,
        table: ProjectTable,
        source: &Arc<Source>,
        has_poetry: bool,
    ) -> Reading<()> {
        let is_dynamic = |key: &str| table.dynamic.iter().any(|listed| listed == key);
        match &table.name {
            Some(name) => self.set_name(name.get_ref(), &source.at(name.span().start))?,
            None if has_poetry => {}
            None => return Err(source.whole().refuse("its [project] table has no name; add one")),
        }
        if table.dependencies.is_some() || !(has_poetry || is_dynamic("dependencies")) {
            self.extras.insert(
                String::new(),
                entries(source, table.dependencies.as_deref().unwrap_or_default()),
            );
        }
        self.has_unknown_extras = is_dynamic("optional-dependencies");
        let named = table.optional_dependencies.iter().filter(|(extra, _)| spec::is_name(extra));
        self.extras.extend(named.map(|(extra, lines)| (normalise(extra), entries(source, lines))));
        self.version = table.version;
        self.requires_python = table
            .requires_python
            .map(|range| (range.get_ref().clone(), source.at(range.span().start)));
        self.entry_points = table.entry_points;
        self.entry_points.extend([
            ("console_scripts".into(), table.scripts),
            ("gui_scripts".into(), table.gui_scripts),
        ]);
        Ok(())
    }

    pub fn set_name(&mut self, name: &str, place: &Place) -> Reading<()> {
        if name.len() > 200 || !spec::is_name(name) {
            return Err(place.refuse("a project's name has ASCII letters and digits, with dots, dashes or underscores between them"));
        }
        self.name = Some(normalise(name));
        Ok(())
    }

    fn add_groups(
        &mut self,
        groups: BTreeMap<String, Vec<Spanned<Value>>>,
        tool: &Tools,
        source: &Arc<Source>,
    ) {
        let entry = |item: Spanned<Value>| {
            let (place, item) = (source.at(item.span().start), item.into_inner());
            match (item.as_str(), item.get("include-group").and_then(Value::as_str)) {
                (Some(line), _) => Entry::Line(line.into(), place),
                (_, Some(group)) => Entry::Group(normalise(group), place),
                _ => Entry::Refused(
                    "an item of a group is a requirement, or {include-group = \"name\"}",
                    place,
                ),
            }
        };
        let standard =
            groups.into_iter().map(|(name, items)| (name, items.into_iter().map(entry).collect()));
        let pdm = tool
            .pdm
            .dev_dependencies
            .iter()
            .map(|(name, lines)| (name.clone(), entries(source, lines)));
        let uv = Some(&tool.uv.dev_dependencies)
            .filter(|lines| !lines.is_empty())
            .map(|lines| ("dev".into(), entries(source, lines)));
        for (name, entries) in standard.chain(pdm).chain(uv) {
            self.groups.entry(normalise(&name)).or_default().extend::<Vec<_>>(entries);
        }
    }

    /// setuptools can take the dependencies from requirements files, which needs no build to read.
    fn add_dynamic_files(&mut self, tool: &Tools, source: &Arc<Source>, workspace: &Workspace) {
        let Some(setuptools) = &tool.setuptools else { return };
        let (place, dynamic) =
            (source.at(setuptools.span().start), setuptools.get_ref().get("dynamic"));
        let files = |directive: &Value| {
            let paths =
                directive.get("file").into_iter().flat_map(one_or_many).filter_map(Value::as_str);
            Vec::from_iter(paths.map(|path| match workspace.resolve(&self.folder, path) {
                Some(path) => Entry::File(path, place.clone()),
                None => {
                    Entry::Refused("a file of dependencies must be in the workspace", place.clone())
                }
            }))
        };
        let listed = |key| dynamic.and_then(|dynamic| dynamic.get(key));
        let always = listed("dependencies").map(|directive| (String::new(), files(directive)));
        let optional = listed("optional-dependencies").and_then(Value::as_table);
        let extras = Vec::from_iter(
            optional
                .into_iter()
                .flatten()
                .map(|(extra, directive)| (normalise(extra), files(directive))),
        );
        self.has_unknown_extras &= optional.is_none();
        self.extras.extend(extras.into_iter().chain(always));
    }

    /// The table that has its workspace's members and its lock file beside it.
    pub fn root(&self) -> &Uv {
        self.workspace_root.as_deref().unwrap_or(&self.uv)
    }

    /// Where it takes `name` from, if that is not simply the registry.
    pub fn origin(&self, name: &str) -> Option<&(Origin, Place)> {
        self.uv.origins.get(name).or_else(|| self.root().origins.get(name))
    }

    /// Takes what the sandbox says that the build gave. It is checked as any manifest is.
    fn add_built(&mut self, workspace: &Workspace, platform: &Platform) -> Reading<()> {
        let installed = &workspace.survey()?.installed;
        let Some(package) =
            installed.iter().find(|package| package.folder.as_ref() == Some(&self.folder))
        else {
            return Ok(());
        };
        self.set_name(&package.name, &self.place.clone())?;
        self.extras = [(String::new(), Vec::new())].into();
        for line in package.requires.iter().flatten() {
            let (line, condition) = requirement::split_marker(line);
            let extras = match condition
                .map_or(When::Always, |condition| marker::evaluate(condition, platform))
            {
                When::Always => [String::new()].into(),
                When::With(extras) => extras,
            };
            let entry = Entry::Shared([Entry::Line(line.into(), self.place.clone())].into());
            for extra in extras {
                self.extras.entry(extra).or_default().push(entry.clone());
            }
        }
        (self.has_unknown_extras, self.is_built) = (false, true);
        Ok(())
    }
}

pub(super) fn placed<'a>(
    source: &'a Arc<Source>,
    lines: &'a [Spanned<String>],
) -> impl Iterator<Item = (String, Place)> {
    lines.iter().map(|line| (line.get_ref().clone(), source.at(line.span().start)))
}

fn entries(source: &Arc<Source>, lines: &[Spanned<String>]) -> Vec<Entry> {
    placed(source, lines).map(|(line, place)| Entry::Line(line, place)).collect()
}

/// A list's items, or a value that stands for a list of one.
pub(super) fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Whether a backend's settings put code anywhere but in the folder or its `src`, or make some.
fn changes_layout(settings: &Value) -> bool {
    let is_usual = |path: &Value| matches!(path.as_str(), Some("src" | "src/" | "." | ""));
    settings.as_table().into_iter().flatten().any(|(key, value)| match key.as_str() {
        "where" | "sources" => {
            !one_or_many(value).iter().all(is_usual) || one_or_many(value).len() > 1
        }
        "package-dir" => value.as_table().is_none_or(|folders| {
            folders.iter().any(|(name, path)| !name.is_empty() || !is_usual(path))
        }),
        "ext-modules" | "cmdclass" | "hooks" | "force-include" | "dev-mode-dirs" => true,
        "sdist" => false,
        _ => changes_layout(value),
    })
}

/// Poetry's entry for the public index has no URL. One that is `explicit` counts only where a dependency names it.
pub(super) fn is_default_index(index: &&Spanned<Value>) -> bool {
    let field = |key| index.get_ref().get(key);
    field("url").is_some()
        && field("explicit").and_then(Value::as_bool) != Some(true)
        && field("priority").and_then(Value::as_str) != Some("explicit")
}
