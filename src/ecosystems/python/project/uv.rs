//! uv's settings: where packages come from, and which folders make a workspace.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::index::Index;
use super::pyproject::PYPROJECT;
use super::{Lines, one_or_many};
use super::{in_folder, requirement};
use crate::ecosystems::project::{
    NOT_IN_THE_REGISTRY, Place, Reading, Size, Source, Workspace, ancestors,
};
use crate::ecosystems::python::{normalise, spec};

pub(super) const SETTINGS_FILE: &str = "uv.toml";

/// `tool.uv`, or `uv.toml`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Table {
    pub dev_dependencies: Lines,
    default_groups: Option<Value>,
    package: Option<bool>,
    required_version: Option<String>,
    override_dependencies: Vec<Value>,
    exclude_dependencies: Vec<Value>,
    sources: BTreeMap<String, Spanned<Value>>,
    workspace: Option<Members>,
    index: Vec<Spanned<Value>>,
    index_url: Option<Spanned<Value>>,
    extra_index_url: Option<Spanned<Value>>,
    find_links: Option<Spanned<Value>>,
    /// The settings of `uv pip`.
    pip: Option<Box<Table>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Members {
    members: Vec<String>,
    exclude: Vec<String>,
}

/// Where a project takes a package from.
pub(super) enum Origin {
    Folder(String),
    Member,
    /// The index of this name.
    Index(String),
    Refused(&'static str),
}

impl Origin {
    /// What the table `choice` says, in the project at `folder`. `index_key` is the key that names an index.
    pub fn of(
        choice: &Value,
        index_key: &str,
        folder: &str,
        workspace: &Workspace,
    ) -> Option<Self> {
        let text = |key| choice.get(key).and_then(Value::as_str);
        let path = text("path")
            .or(text("file"))
            .filter(|path| !spec::looks_like_an_archive(path) && !path.contains("://"));
        match path.and_then(|path| workspace.resolve(folder, path)) {
            Some(folder) => Some(Self::Folder(folder)),
            None if choice.get("workspace").is_some() => Some(Self::Member),
            None if ["git", "url", "path", "file"].into_iter().any(|key| text(key).is_some()) => {
                Some(Self::Refused(NOT_IN_THE_REGISTRY))
            }
            None => text(index_key).map(|name| Self::Index(name.into())),
        }
    }
}

/// What ties a package to an [`Origin`].
pub(super) struct Tie {
    pub origin: Origin,
    /// The extra or the group without which it does not hold.
    pub only_with: Option<String>,
    pub place: Place,
}

/// What one folder's settings say.
pub(super) struct Uv {
    pub folder: String,
    pub ties: BTreeMap<String, Vec<Tie>>,
    /// The folders of its workspace, if it is the root of one.
    pub members: Option<Vec<String>>,
    /// The names whose ranges it replaces, or that it leaves out.
    pub overridden: HashSet<String>,
    pub indexes: Vec<Index>,
    /// A list of names, or `all`.
    pub default_groups: Option<Value>,
    pub is_package: Option<bool>,
    pub required_version: Option<String>,
}

impl Table {
    /// Reads it as the table of the project in `folder`.
    pub fn read(&self, folder: &str, source: &Arc<Source>, workspace: &Workspace) -> Reading<Uv> {
        let mut ties = BTreeMap::<_, Vec<_>>::new();
        for (name, choices) in &self.sources {
            let place = source.at(choices.span().start);
            for choice in one_or_many(choices.get_ref()) {
                let text = |key| choice.get(key).and_then(Value::as_str);
                if requirement::applies(text("marker"), &place, &workspace.survey()?.platform)? {
                    let only_with = text("extra").or(text("group")).map(normalise);
                    let origin = Origin::of(choice, "index", folder, workspace);
                    let tie = origin.map(|origin| Tie { origin, only_with, place: place.clone() });
                    ties.entry(normalise(name)).or_default().extend(tie);
                }
            }
        }
        let members = self.workspace.as_ref().map(|Members { members, exclude }| {
            let patterns =
                members.iter().cloned().chain(exclude.iter().map(|pattern| format!("!{pattern}")));
            workspace.folders(folder, &Vec::from_iter(patterns), PYPROJECT)
        });
        // One that is a table is for another package's dependencies, which are not direct.
        let overrides = self.override_dependencies.iter().chain(&self.exclude_dependencies);
        let mut uv = Uv {
            folder: folder.into(),
            ties,
            members: members.transpose()?,
            overridden: overrides.filter_map(Value::as_str).map(requirement::name_in).collect(),
            indexes: self.indexes(source),
            default_groups: self.default_groups.clone(),
            is_package: self.package,
            required_version: self.required_version.clone(),
        };
        if let Some(source) = workspace.read(&in_folder(folder, SETTINGS_FILE), Size::Manifest)? {
            let settings: Self = workspace.toml(&source)?;
            uv.indexes.extend(settings.indexes(&source));
            uv.required_version = settings.required_version.or(uv.required_version);
        }
        Ok(uv)
    }

    fn indexes(&self, source: &Arc<Source>) -> Vec<Index> {
        let plain =
            [&self.index_url, &self.extra_index_url, &self.find_links].into_iter().flatten();
        let own = self.index.iter().chain(plain).flat_map(|setting| Index::all_in(setting, source));
        own.chain(self.pip.iter().flat_map(|pip| pip.indexes(source))).collect()
    }
}

/// The workspace roots that have been looked for, so that each is read once however many members it has.
#[derive(Default)]
pub(super) struct Roots(HashMap<String, Option<Rc<Uv>>>);

impl Roots {
    /// The root of the workspace that `folder` is a member of, if it is one.
    pub fn above(&mut self, folder: &str, workspace: &Workspace) -> Reading<Option<Rc<Uv>>> {
        for above in ancestors(folder).skip(1) {
            if !self.0.contains_key(above) {
                self.0.insert(above.to_owned(), read_root(above, workspace)?.map(Rc::new));
            }
            let has_it =
                |root: &&Rc<Uv>| root.members.iter().flatten().any(|member| member == folder);
            if let Some(root) = self.0.get(above).and_then(Option::as_ref).filter(has_it) {
                return Ok(Some(Rc::clone(root)));
            }
        }
        Ok(None)
    }
}

fn read_root(folder: &str, workspace: &Workspace) -> Reading<Option<Uv>> {
    #[derive(Deserialize)]
    struct Document {
        tool: Tools,
    }
    #[derive(Deserialize)]
    struct Tools {
        uv: Table,
    }
    // An unrelated file further up is not this project's fault.
    let Ok(Some(source)) = workspace.read(&in_folder(folder, PYPROJECT), Size::Manifest) else {
        return Ok(None);
    };
    let Ok(Document { tool: Tools { uv } }) = workspace.toml(&source) else { return Ok(None) };
    uv.workspace.is_some().then(|| uv.read(folder, &source, workspace)).transpose()
}
