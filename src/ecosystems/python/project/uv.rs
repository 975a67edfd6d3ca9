//! `tool.uv` in `pyproject.toml`: where packages come from, and which folders make a workspace.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::pyproject::{Lines, PYPROJECT, is_default_index, one_or_many, placed};
use super::{in_folder, requirement};
use crate::ecosystems::project::{
    INDEX_OPTION, NOT_IN_THE_REGISTRY, Place, Reading, Size, Source, Workspace, ancestors,
};
use crate::ecosystems::python::{normalise, spec};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Table {
    pub dev_dependencies: Lines,
    constraint_dependencies: Lines,
    override_dependencies: Lines,
    sources: BTreeMap<String, Spanned<Value>>,
    workspace: Option<Members>,
    index: Vec<Spanned<Value>>,
    index_url: Option<Spanned<Value>>,
    extra_index_url: Option<Spanned<Value>>,
    find_links: Option<Spanned<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Members {
    members: Vec<String>,
    exclude: Vec<String>,
}

/// Where `tool.uv.sources` takes a package from.
pub(super) enum Origin {
    Folder(String),
    Member,
    Refused(&'static str),
}

/// What one folder's table says.
pub(super) struct Uv {
    pub folder: String,
    pub origins: BTreeMap<String, (Origin, Place)>,
    /// The folders of its workspace, if it is the root of one.
    pub members: Option<Vec<String>>,
    pub constraints: Vec<(String, Place)>,
    pub has_overrides: bool,
    /// Where it chooses an index, if it does.
    pub index: Option<Place>,
}

impl Table {
    /// Reads it as the table of the project in `folder`.
    pub fn read(&self, folder: &str, source: &Arc<Source>, workspace: &Workspace) -> Reading<Uv> {
        let mut origins = BTreeMap::new();
        for (name, choices) in &self.sources {
            let place = source.at(choices.span().start);
            for choice in one_or_many(choices.get_ref()) {
                let text = |key| choice.get(key).and_then(Value::as_str);
                let path = text("path").filter(|path| !spec::looks_like_an_archive(path));
                let origin = match path.and_then(|path| workspace.resolve(folder, path)) {
                    Some(folder) => Origin::Folder(folder),
                    None if choice.get("workspace").is_some() => Origin::Member,
                    None if text("index").is_some() => Origin::Refused(INDEX_OPTION),
                    None => Origin::Refused(NOT_IN_THE_REGISTRY),
                };
                if requirement::applies(text("marker"), &place, &workspace.survey()?.platform)? {
                    origins.insert(normalise(name), (origin, place.clone()));
                }
            }
        }
        let members = self.workspace.as_ref().map(|Members { members, exclude }| {
            let patterns =
                members.iter().cloned().chain(exclude.iter().map(|pattern| format!("!{pattern}")));
            workspace.folders(folder, &Vec::from_iter(patterns), PYPROJECT)
        });
        let single =
            [&self.index_url, &self.extra_index_url, &self.find_links].into_iter().flatten();
        let index = self
            .index
            .iter()
            .filter(is_default_index)
            .chain(single)
            .map(|setting| setting.span().start)
            .min();
        Ok(Uv {
            folder: folder.into(),
            origins,
            constraints: placed(source, &self.constraint_dependencies).collect(),
            has_overrides: !self.override_dependencies.is_empty(),
            members: members.transpose()?,
            index: index.map(|offset| source.at(offset)),
        })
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
