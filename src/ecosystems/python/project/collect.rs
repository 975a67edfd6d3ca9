//! Gathers what a project's files ask for: packages from the registry, and folders of its own.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};

use super::groups::Selection;
use super::pyproject::Pyproject;
use super::requirement::Requirement;
use super::requirements_file::as_path;
use super::uv::{Origin, Roots};
use crate::ecosystems::project::{MAX_DIRECT, MAX_FOLDERS, Place, Query, Reading, Stop, Workspace};
use crate::ecosystems::python::versions;
use crate::ecosystems::registry::Platform;
use crate::text;

const MAX_DEPTH: usize = 64;
const MAX_INDEXES: usize = 100;
/// In bytes of lines, with a fixed part for each.
const MAX_WORK: usize = 8 * 1024 * 1024;
const ENTRY_WORK: usize = 100;

/// One item of a list of dependencies.
#[derive(Debug, Clone)]
pub(super) enum Entry {
    /// A PEP 508 requirement.
    Line(String, Place),
    /// A project in the workspace.
    Folder { folder: String, extras: Vec<String>, place: Place },
    /// Another dependency group.
    Group(String, Place),
    /// A requirements file.
    File(String, Place),
    /// Entries that several lists have.
    Shared(Rc<[Entry]>),
    /// Something that is refused, if its list is used.
    Refused(&'static str, Place),
}

/// A folder whose own code is installed.
pub(super) struct Local {
    pub project: Rc<Pyproject>,
    /// Whether some of what it needs is known only once it is built.
    pub needs_build: bool,
    /// The extras that have been added. The empty one is what it always needs.
    pub extras: IndexSet<String>,
    /// Whether a requirements file names it, so that the installer need not be told.
    pub is_in_a_file: bool,
}

pub(super) struct Collector<'a> {
    pub workspace: &'a Workspace,
    pub platform: &'a Platform,
    pub query: &'a Query,
    /// The project's folder.
    pub folder: &'a str,
    /// Where the tool runs, which the paths in a requirements file start from.
    pub working_folder: String,
    /// The extras and groups that are installed.
    pub chosen: IndexSet<String>,
    pub wanted: Vec<Requirement>,
    pub constraints: Vec<Requirement>,
    pub locals: IndexMap<String, Local>,
    pub notices: IndexSet<String>,
    /// The requirements files that have been read, and whether as constraints.
    pub files: HashSet<(String, bool)>,
    /// Those that are being read.
    pub including: Vec<String>,
    loaded: HashMap<String, Option<Rc<Pyproject>>>,
    /// The groups that have been added, by their folder and their name, and whether that has ended.
    groups: HashMap<(Option<String>, String), bool>,
    is_in_groups: bool,
    roots: Roots,
    depth: usize,
    /// How much has been gone through, since one list can be reached in many ways.
    work: usize,
}

impl<'a> Collector<'a> {
    pub fn new(workspace: &'a Workspace, query: &'a Query, folder: &'a str) -> Reading<Self> {
        let (wanted, constraints, locals, chosen, notices, files, including, loaded, groups) =
            Default::default();
        let platform = &workspace.survey()?.platform;
        Ok(Self {
            workspace,
            platform,
            query,
            folder,
            working_folder: folder.into(),
            wanted,
            constraints,
            locals,
            chosen,
            notices,
            files,
            including,
            loaded,
            is_in_groups: false,
            groups,
            roots: Roots::default(),
            depth: 0,
            work: 0,
        })
    }

    /// The project in `folder`, if there is one.
    pub fn load(&mut self, folder: &str) -> Reading<Option<Rc<Pyproject>>> {
        if !self.loaded.contains_key(folder) {
            let project = Pyproject::load(self.workspace, folder, &mut self.roots)?;
            self.loaded.insert(folder.to_owned(), project.map(Rc::new));
        }
        Ok(self.loaded.get(folder).cloned().flatten())
    }

    /// Adds what the project that the agent named always needs.
    pub fn add_own(&mut self, own: &Rc<Pyproject>) -> Reading<()> {
        self.add_local(own, &[], &own.place)?;
        for member in self.stood_for(own)? {
            self.add_local(&member, &[], &own.place)?;
        }
        Ok(())
    }

    /// A workspace's root that is no package itself stands for its members.
    pub fn stood_for(&mut self, own: &Pyproject) -> Reading<Vec<Rc<Pyproject>>> {
        let mut members = Vec::new();
        for folder in own.root().members.iter().flatten().filter(|_| !own.is_installable) {
            self.want_members(own)?;
            members.extend(self.load(folder)?.filter(|member| member.folder != own.folder));
        }
        Ok(members)
    }

    /// Has `project` built before anything else, so that it says which extras it has.
    pub fn require_build(&mut self, project: &Pyproject) {
        self.locals.entry(project.folder.clone()).and_modify(|local| local.needs_build = true);
    }

    /// Adds the chosen extras and dependency groups of `own`.
    pub fn add_groups(&mut self, own: &Rc<Pyproject>, selection: &Selection) -> Reading<()> {
        // The installer is told the extras of a folder, unless it has that from a file.
        self.is_in_groups = self.locals.get(&own.folder).is_some_and(|local| local.is_in_a_file);
        self.add_local(own, &selection.among(own.extras.keys()), &own.place)?;
        self.add_dependency_groups(own, selection)
    }

    /// Adds the chosen dependency groups of `project`.
    pub fn add_dependency_groups(
        &mut self,
        project: &Rc<Pyproject>,
        selection: &Selection,
    ) -> Reading<()> {
        self.is_in_groups = true;
        for group in selection.among(project.groups.keys()) {
            self.add_entry(&Entry::Group(group, project.place.clone()), Some(project))?;
        }
        Ok(())
    }

    /// Whether the group or the project's extra called `name` has been added, as when another names it.
    pub fn has_added(&self, name: &str) -> bool {
        self.groups.keys().any(|(_, added)| added == name)
            || self.locals.get(self.folder).is_some_and(|own| own.extras.contains(name))
    }

    pub fn has_hashes(&self) -> bool {
        self.wanted.iter().chain(&self.constraints).any(|wanted| !wanted.hashes.is_empty())
    }

    pub fn add_requirement(
        &mut self,
        requirement: Requirement,
        is_constraint: bool,
    ) -> Reading<()> {
        let (list, most) = if is_constraint {
            (&mut self.constraints, 5 * MAX_DIRECT)
        } else {
            (&mut self.wanted, MAX_DIRECT)
        };
        if list.len() == most {
            return Err(requirement
                .place
                .refuse(&format!("the project has over {most} such lines, which is the limit")));
        }
        list.push(Requirement { is_of_a_group: self.is_in_groups, ..requirement });
        Ok(())
    }

    /// `owner` is the project whose list has `entry`.
    pub fn add_entry(&mut self, entry: &Entry, owner: Option<&Rc<Pyproject>>) -> Reading<()> {
        self.depth += 1;
        self.work += ENTRY_WORK
            + match entry {
                Entry::Line(line, _) => line.len(),
                Entry::Folder { extras, .. } => extras.len() * ENTRY_WORK,
                _ => 0,
            };
        match entry {
            _ if self.work > MAX_WORK => {
                return Err(Stop::invalid(
                    "the project's extras and groups are too tangled to follow; ask for fewer, or name a requirements file",
                ));
            }
            Entry::Shared(entries) => {
                entries.iter().try_for_each(|entry| self.add_entry(entry, owner))?
            }
            Entry::Folder { place, .. } | Entry::Group(_, place) if self.depth > MAX_DEPTH => {
                return Err(place.refuse(&format!("groups and folders refer to each other over {MAX_DEPTH} deep, which is the limit")));
            }
            Entry::Refused(why, place) => return Err(place.refuse(why)),
            Entry::Line(line, place) => self.add_line(line, place, owner)?,
            Entry::File(path, place) => self.add_file(path, Some(place), false)?,
            Entry::Folder { folder, extras, place } => {
                let project = self.load(folder)?.filter(|project| project.is_installable);
                let project = project.ok_or_else(|| {
                    place.refuse(
                        "that folder has no pyproject.toml or setup.py that describes a package",
                    )
                })?;
                self.add_local(&project, extras, place)?;
            }
            Entry::Group(name, place) => {
                let entries = owner.and_then(|owner| owner.groups.get(name));
                let entries = entries.ok_or_else(|| {
                    place.refuse(&format!("there is no dependency group '{}'", text::name(name)))
                })?;
                let key = (owner.map(|owner| owner.folder.clone()), name.clone());
                match self.groups.insert(key.clone(), false) {
                    Some(false) => {
                        return Err(place.refuse(&format!(
                            "the dependency group '{}' includes itself",
                            text::name(name)
                        )));
                    }
                    Some(true) => {}
                    None => entries.iter().try_for_each(|entry| self.add_entry(entry, owner))?,
                }
                self.groups.insert(key, true);
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn add_line(
        &mut self,
        line: &str,
        place: &Place,
        owner: Option<&Rc<Pyproject>>,
    ) -> Reading<()> {
        // PDM's and Hatch's ways to write the project's own folder.
        let root = text::pattern!(r"file:///\$\{PROJECT_ROOT\}|\{root:uri\}");
        if let Some(owner) = owner.filter(|_| root.is_match(line) || line.starts_with("-e ")) {
            let line = root.replace(line.trim_start_matches("-e "), ".");
            if let Some(target) = as_path(&line) {
                return self.add_path(&target, &[&owner.folder], place).map(drop);
            }
        }
        let Some(wanted) = Requirement::parse(line, place, self.platform)? else { return Ok(()) };
        let origin =
            owner.and_then(|owner| Some((owner, owner.origin(&wanted.name, &self.chosen)?)));
        let Some((owner, (origin, place))) = origin else {
            return self.add_requirement(wanted, false);
        };
        let folder = match origin {
            Origin::Refused(why) => return Err(place.refuse(why)),
            Origin::Index(name) => {
                if let Some(url) = owner.index_named(name) {
                    self.query.check_index(url, place, self.workspace)?;
                }
                return self.add_requirement(wanted, false);
            }
            Origin::Folder(folder) => folder.clone(),
            Origin::Member => self
                .member(owner, &wanted.name)?
                .ok_or_else(|| place.refuse("no member of the workspace has that name"))?,
        };
        self.add_entry(&Entry::Folder { folder, extras: wanted.extras, place: place.clone() }, None)
    }

    /// Fetches the files of all the workspace's members together.
    fn want_members(&self, owner: &Pyproject) -> Reading<()> {
        let unread = owner
            .root()
            .members
            .iter()
            .flatten()
            .filter(|folder| !self.loaded.contains_key(*folder));
        self.workspace.want(unread.flat_map(|folder| Pyproject::files(folder)))
    }

    /// The folder of the member called `name`, in the uv workspace that `owner` is in.
    fn member(&mut self, owner: &Pyproject, name: &str) -> Reading<Option<String>> {
        self.want_members(owner)?;
        for folder in owner.root().members.iter().flatten().chain([&owner.root().folder]) {
            if self.load(folder)?.is_some_and(|member| member.name.as_deref() == Some(name)) {
                return Ok(Some(folder.clone()));
            }
        }
        Ok(None)
    }

    fn add_local(
        &mut self,
        project: &Rc<Pyproject>,
        extras: &[String],
        from: &Place,
    ) -> Reading<()> {
        if !self.locals.contains_key(&project.folder) {
            self.check_indexes(project)?;
        }
        if let Some((range, place)) = &project.requires_python {
            self.check_python(range, place)?;
        }
        if !project.is_installable {
            return Ok(());
        } else if self.locals.len() > MAX_FOLDERS {
            return Err(from.refuse(&format!(
                "the project has over {MAX_FOLDERS} folders, which is the limit"
            )));
        }
        for extra in [String::new()].iter().chain(extras) {
            let local = self.locals.entry(project.folder.clone()).or_insert_with(|| Local {
                project: Rc::clone(project),
                needs_build: false,
                extras: IndexSet::new(),
                is_in_a_file: false,
            });
            local.is_in_a_file |= !self.including.is_empty();
            match project.extras.get(extra) {
                _ if !local.extras.insert(extra.clone()) => {}
                Some(entries) => {
                    entries.iter().try_for_each(|entry| self.add_entry(entry, Some(project)))?
                }
                None if extra.is_empty() || project.has_unknown_extras => local.needs_build = true,
                None if self.notices.len() < 8 => {
                    self.notices.insert(format!(
                        "{from}: the project has no extra '{}'",
                        text::name(extra)
                    ));
                }
                None => {}
            }
        }
        Ok(())
    }

    fn check_indexes(&self, project: &Pyproject) -> Reading<()> {
        for (count, (url, place)) in project.default_indexes().enumerate() {
            if count == MAX_INDEXES {
                return Err(place.refuse(&format!(
                    "the project has over {MAX_INDEXES} indexes, which is the limit"
                )));
            }
            self.query.check_index(url, place, self.workspace)?;
        }
        Ok(())
    }

    /// Fails unless the sandbox's Python is in `range`.
    fn check_python(&self, range: &str, place: &Place) -> Result<(), Stop> {
        match self.platform.get("python_full_version").filter(|python| !versions::satisfies(range, python)) {
            Some(python) => Err(place.refuse(&format!(
                "it needs Python {}, and the sandbox has {}; change that line, or use a profile with another image",
                text::name(range),
                text::name(python)
            ))),
            None => Ok(()),
        }
    }

    /// Whether `name` is one of the project's own folders.
    fn local_named(&self, name: &str) -> Option<&Rc<Pyproject>> {
        self.locals
            .values()
            .map(|local| &local.project)
            .find(|project| project.name.as_deref() == Some(name))
    }

    /// Takes out what is wanted by the name of a folder of the project's, which the registry must not supply.
    pub fn settle(&mut self) -> Reading<()> {
        let mut next = 0;
        while let Some(wanted) = self.wanted.get(next) {
            let Some(project) = self.local_named(&wanted.name).cloned() else {
                next += 1;
                continue;
            };
            let (wanted, known) = (self.wanted.remove(next), self.locals.len());
            self.is_in_groups = true;
            self.add_local(&project, &wanted.extras, &wanted.place)?;
            if self.locals.len() > known {
                next = 0;
            }
        }
        Ok(())
    }
}
