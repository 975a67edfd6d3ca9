//! Gathers what a project's files ask for: packages from the registry, and folders of its own.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};

use super::in_folder;
use super::pyproject::Pyproject;
use super::requirement::Requirement;
use super::uv::{Origin, Roots};
use crate::ecosystems::project::{
    self, INDEX_OPTION, MAX_DIRECT, MAX_FOLDERS, Place, Reading, Size, Stop, Workspace,
};
use crate::ecosystems::python::{normalise, versions};
use crate::ecosystems::registry::Platform;
use crate::text;

const MAX_DEPTH: usize = 64;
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
    pub extras: HashSet<String>,
}

pub(super) struct Collector<'a> {
    pub workspace: &'a Workspace,
    pub platform: &'a Platform,
    /// The folder that the agent named, or that has the file that it named.
    pub folder: &'a str,
    pub wanted: Vec<Requirement>,
    pub constraints: Vec<Requirement>,
    pub locals: IndexMap<String, Local>,
    pub options: IndexSet<&'static str>,
    pub requires_hashes: bool,
    pub notices: IndexSet<String>,
    /// The requirements files that have been read, and whether as constraints.
    pub files: HashSet<(String, bool)>,
    /// Those that are being read.
    pub including: Vec<String>,
    loaded: HashMap<String, Option<Rc<Pyproject>>>,
    /// The project whose extras and groups the agent can name.
    own: Option<Rc<Pyproject>>,
    /// The groups that have been added, and whether that has ended.
    pub groups: HashMap<String, bool>,
    roots: Roots,
    depth: usize,
    /// How much has been gone through, since one list can be reached in many ways.
    work: usize,
}

impl<'a> Collector<'a> {
    pub fn new(workspace: &'a Workspace, folder: &'a str) -> Reading<Self> {
        let (wanted, constraints, locals, options, notices, files, including, loaded, groups) =
            Default::default();
        let platform = &workspace.survey()?.platform;
        Ok(Self {
            workspace,
            platform,
            folder,
            wanted,
            constraints,
            locals,
            options,
            requires_hashes: false,
            notices,
            files,
            including,
            loaded,
            own: None,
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

    /// Adds the project that the agent named, if `folder` has one.
    pub fn add_own(&mut self, folder: &str) -> Reading<Option<Rc<Pyproject>>> {
        self.own = self.load(folder)?;
        let Some(own) = self.own.clone() else { return Ok(None) };
        for (line, place) in &own.root().constraints {
            if let Some(constraint) = Requirement::parse(line, place, self.platform)? {
                self.add_requirement(constraint, true)?;
            }
        }
        self.add_local(&own, &[], &own.place)?;
        // A workspace's root that is no package itself stands for its members.
        for folder in own.root().members.iter().flatten().filter(|_| !own.is_installable) {
            self.want_members(&own)?;
            if let Some(member) = self.load(folder)? {
                self.add_local(&member, &[], &own.place)?;
            }
        }
        Ok(Some(own))
    }

    /// Adds each of `groups`: an extra, a dependency group, or a requirements file that is named for it.
    pub fn add_groups(&mut self, groups: &[String]) -> Reading<()> {
        let own = self.own.clone().or_else(|| Some(Rc::clone(&self.locals.first()?.1.project)));
        for written in groups {
            let group = normalise(written);
            let is_group = own.as_ref().is_some_and(|own| own.groups.contains_key(&group));
            let is_extra = own.as_ref().is_some_and(|own| own.extras.contains_key(&group));
            if let Some(own) = own.as_ref().filter(|_| is_group) {
                self.add_entry(&Entry::Group(group.clone(), own.place.clone()), Some(own))?;
            }
            if let Some(own) = own.as_ref().filter(|_| is_extra) {
                self.add_local(own, std::slice::from_ref(&group), &own.place)?;
            }
            if is_group || is_extra || self.add_group_file(written)? {
                continue;
            }
            match &own {
                Some(own) if own.has_unknown_extras => self.add_local(own, &[group], &own.place)?,
                _ => {
                    let known =
                        own.iter().flat_map(|own| own.extras.keys().chain(own.groups.keys()));
                    return Err(project::unknown_group(
                        written,
                        known.map(String::as_str).filter(|name| !name.is_empty()),
                    ));
                }
            }
        }
        Ok(())
    }

    fn add_group_file(&mut self, group: &str) -> Reading<bool> {
        let names = [
            "requirements-{}.txt",
            "requirements_{}.txt",
            "{}-requirements.txt",
            "requirements/{}.txt",
        ];
        let paths = names.map(|name| in_folder(self.folder, &name.replace("{}", group)));
        self.workspace.want(paths.clone().map(|path| (path, Size::Manifest)))?;
        for path in paths {
            if self.workspace.has(&path)? {
                return self.add_file(&path, None, false).map(|()| true);
            }
        }
        Ok(false)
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
        list.push(requirement);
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
                match self.groups.insert(name.clone(), false) {
                    Some(false) => {
                        return Err(place.refuse(&format!(
                            "the dependency group '{}' includes itself",
                            text::name(name)
                        )));
                    }
                    Some(true) => {}
                    None => entries.iter().try_for_each(|entry| self.add_entry(entry, owner))?,
                }
                self.groups.insert(name.clone(), true);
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
        let Some(wanted) = Requirement::parse(line, place, self.platform)? else { return Ok(()) };
        let Some((owner, (origin, place))) =
            owner.and_then(|owner| Some((owner, owner.origin(&wanted.name)?)))
        else {
            return self.add_requirement(wanted, false);
        };
        let folder = match origin {
            Origin::Refused(why) => return Err(place.refuse(why)),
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
        if let Some(place) = &project.index {
            return Err(place.refuse(INDEX_OPTION));
        } else if let Some((range, place)) = &project.requires_python {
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
                extras: HashSet::new(),
            });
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

    /// Fails unless the sandbox's Python is in `range`.
    pub fn check_python(&self, range: &str, place: &Place) -> Result<(), Stop> {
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
    pub fn local_named(&self, name: &str) -> Option<&Rc<Pyproject>> {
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
            self.add_local(&project, &wanted.extras, &wanted.place)?;
            if self.locals.len() > known {
                next = 0;
            }
        }
        Ok(())
    }
}
