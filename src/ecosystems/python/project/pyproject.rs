//! What `pyproject.toml` says of the project in a folder, or where it cannot say, the project's build.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use indexmap::IndexSet;
use serde::Deserialize;
use toml::{Spanned, Value};

use super::collect::Entry;
use super::index::Index;
use super::manager::Manager;
use super::pdm::{PDM_SETTINGS, Pdm, indexes_of_pdm};
use super::poetry::Poetry;
use super::requirement::{self, Requirement};
use super::uv::{self, Origin, Roots, Tie, Uv};
use super::{Lines, in_folder, one_or_many};
use crate::ecosystems::project::{Place, Reading, Size, Source, Workspace, ancestors};
use crate::ecosystems::python::marker::{self, When};
use crate::ecosystems::python::{normalise, spec};
use crate::ecosystems::registry::Platform;

pub(super) const PYPROJECT: &str = "pyproject.toml";
pub(super) const SETUP: &str = "setup.py";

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
    requires_python: Option<Spanned<String>>,
    dynamic: Vec<String>,
    dependencies: Option<Lines>,
    optional_dependencies: BTreeMap<String, Lines>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct BuildSystem {
    requires: Lines,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tools {
    uv: Option<uv::Table>,
    pdm: Pdm,
    poetry: Option<Poetry>,
    setuptools: Option<Spanned<Value>>,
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
    pub requires_python: Option<(String, Place)>,
    /// What it needs with each extra, and under the empty one, always. That is missing until it is known.
    pub extras: BTreeMap<String, Vec<Entry>>,
    pub has_unknown_extras: bool,
    pub groups: BTreeMap<String, Vec<Entry>>,
    /// Poetry's groups that are installed only when they are asked for.
    pub optional_groups: HashSet<String>,
    /// The tool that its tables are for, where no lock file says.
    pub manager: Manager,
    pub required_poetry: Option<String>,
    /// What Poetry's tables tie each name to.
    pub ties: BTreeMap<String, Vec<Tie>>,
    uv: Uv,
    workspace_root: Option<Rc<Uv>>,
    /// Those of Poetry and PDM.
    indexes: Vec<Index>,
    overridden_for_pdm: HashSet<String>,
    has_build_system: bool,
    /// What it names to be built with.
    pub build_requires: Vec<String>,
}

impl Pyproject {
    /// The files that [`Self::load`] starts with.
    pub fn files(folder: &str) -> impl Iterator<Item = (String, Size)> {
        let above = ancestors(folder).map(|folder| (in_folder(folder, PYPROJECT), Size::Manifest));
        let beside = [
            (SETUP, Size::Unread),
            (uv::SETTINGS_FILE, Size::Manifest),
            (PDM_SETTINGS, Size::Manifest),
        ];
        above.chain(beside.map(|(name, size)| (in_folder(folder, name), size)))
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
        let uv =
            tool.uv.as_ref().unwrap_or(&uv::Table::default()).read(folder, &source, workspace)?;
        let workspace_root =
            if uv.members.is_some() { None } else { roots.above(folder, workspace)? };
        let sources =
            tool.pdm.source.iter().chain(tool.poetry.iter().flat_map(|poetry| &poetry.source));
        let manager = match &tool.poetry {
            Some(poetry) if poetry.manages_dependencies() => Manager::Poetry,
            _ if tool.pdm.manages_dependencies() => Manager::Pdm,
            _ if tool.uv.is_some() || workspace_root.is_some() => Manager::Uv,
            _ => Manager::Pip,
        };
        let mut project = Self {
            folder: folder.into(),
            place: setup
                .as_ref()
                .filter(|_| table.is_none() && tool.poetry.is_none())
                .unwrap_or(&source)
                .whole(),
            is_installable: table.is_some() || setup.is_some() || build_system.is_some(),
            name: None,
            requires_python: None,
            extras: BTreeMap::new(),
            has_unknown_extras: table.is_none(),
            groups: BTreeMap::new(),
            optional_groups: HashSet::new(),
            manager,
            required_poetry: None,
            ties: BTreeMap::new(),
            uv,
            workspace_root,
            indexes: sources.flat_map(|setting| Index::all_in(setting, &source)).collect(),
            overridden_for_pdm: tool.pdm.overridden(),
            has_build_system: build_system.is_some(),
            build_requires: (build_system.iter().flat_map(|system| &system.requires))
                .map(|line| line.get_ref().clone())
                .collect(),
        };
        let platform = &workspace.survey()?.platform;
        for (line, place) in
            build_system.iter().flat_map(|system| placed(&source, &system.requires))
        {
            Requirement::parse(&line, &place, platform)?;
        }
        project.indexes.extend(indexes_of_pdm(folder, workspace)?);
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
        self.requires_python = table
            .requires_python
            .map(|range| (range.get_ref().clone(), source.at(range.span().start)));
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
        let uv = (tool.uv.as_ref().map(|uv| &uv.dev_dependencies))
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

    /// Where it takes `name` from with the `chosen` extras and groups, if it says.
    pub fn origin(&self, name: &str, chosen: &IndexSet<String>) -> Option<(&Origin, &Place)> {
        let ties = [&self.ties, &self.uv.ties, &self.root().ties];
        let mut ties = ties.into_iter().filter_map(|ties| ties.get(name)).flatten();
        let tie = ties.find(|tie| tie.only_with.iter().all(|group| chosen.contains(group)))?;
        Some((&tie.origin, &tie.place))
    }

    fn all_indexes(&self) -> impl Iterator<Item = &Index> {
        let of_root = self.workspace_root.iter().flat_map(|root| &root.indexes);
        self.indexes.iter().chain(&self.uv.indexes).chain(of_root)
    }

    /// The address of each index that any package may come from.
    pub fn default_indexes(&self) -> impl Iterator<Item = (&str, &Place)> {
        let default = self.all_indexes().filter(|index| !index.is_explicit);
        default.map(|index| (index.url.as_str(), &index.place))
    }

    /// The address of the index that it calls `name`.
    pub fn index_named(&self, name: &str) -> Option<&str> {
        Some(&self.all_indexes().find(|index| index.name.eq_ignore_ascii_case(name))?.url)
    }

    /// Whether its tool replaces the range of `name`, or leaves that out.
    pub fn overrides(&self, name: &str) -> bool {
        self.root().overridden.contains(name) || self.overridden_for_pdm.contains(name)
    }

    /// The name of every dependency, of any extra, group and platform.
    pub fn all_names(&self) -> Vec<String> {
        let mut entries =
            Vec::from_iter(self.extras.values().chain(self.groups.values()).flatten());
        let (mut names, mut seen) = (Vec::new(), HashSet::new());
        while let Some(entry) = entries.pop() {
            match entry {
                Entry::Line(line, _) => names.push(requirement::name_in(line)),
                Entry::Shared(shared) if seen.insert(Rc::as_ptr(shared).addr()) => {
                    entries.extend(shared.iter())
                }
                _ => {}
            }
        }
        names
    }

    pub fn required_uv(&self) -> Option<&str> {
        self.root().required_version.as_deref()
    }

    /// Whether uv installs its own code, and not only its dependencies.
    pub fn is_a_package_to_uv(&self) -> bool {
        self.uv.is_package.unwrap_or(self.has_build_system || self.place.path().ends_with(SETUP))
    }

    /// `None` stands for all.
    pub fn default_groups_of_uv(&self) -> Option<Vec<String>> {
        match &self.uv.default_groups {
            None => Some(vec!["dev".into()]),
            Some(Value::Array(names)) => {
                Some(names.iter().filter_map(Value::as_str).map(normalise).collect())
            }
            Some(_) => None,
        }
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
        self.has_unknown_extras = false;
        Ok(())
    }
}

fn placed<'a>(
    source: &'a Arc<Source>,
    lines: &'a [Spanned<String>],
) -> impl Iterator<Item = (String, Place)> {
    lines.iter().map(|line| (line.get_ref().clone(), source.at(line.span().start)))
}

fn entries(source: &Arc<Source>, lines: &[Spanned<String>]) -> Vec<Entry> {
    placed(source, lines).map(|(line, place)| Entry::Line(line, place)).collect()
}
