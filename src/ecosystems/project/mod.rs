//! Reads a project's manifests, which are untrusted, into a [`Plan`]. No I/O.
//!
//! A reader that lacks a file stops and names it. It is run again once the file has been fetched.

mod source;
mod workspace;

pub use self::source::{Place, Source};
pub use self::workspace::{Kind, Needs, Size, Workspace, ancestors, join, parent, shown};

use super::plan::Plan;
use super::{ALL, Ecosystem};
use crate::error::{Error, ErrorCode};
use crate::text;

/// The most direct dependencies of a project.
pub const MAX_DIRECT: usize = 2000;
/// The most entries in a lock file.
pub const MAX_LOCKED: usize = 20_000;
/// The most folders of its own that a project installs.
pub const MAX_FOLDERS: usize = 200;
/// The most groups in a request.
pub const MAX_GROUPS: usize = 64;

/// For a URL or a repository in a manifest.
pub const NOT_IN_THE_REGISTRY: &str =
    "a URL, a repository or an archive cannot be installed; name a release in the registry";
/// For a manifest that chooses an index.
pub const INDEX_OPTION: &str =
    "a manifest cannot choose an index, since the operator's is used; remove that setting";

/// Why a reader did not finish.
#[derive(Debug)]
pub enum Stop {
    /// It needs more from the sandbox.
    Needs(Needs),
    /// The project cannot be installed.
    Refused(Error),
}

impl Stop {
    /// A refusal that is about no one place.
    pub fn invalid(why: impl Into<String>) -> Self {
        Self::Refused(ErrorCode::BadProject.error(why))
    }
}

/// What a reader gives.
pub type Reading<T> = Result<T, Stop>;

/// One ecosystem's manifests.
pub trait Manifests: Send + Sync {
    /// The files by which a folder is known to hold a project.
    fn markers(&self) -> &'static [&'static str];

    /// Whether a file that the agent names is this ecosystem's.
    fn claims(&self, filename: &str) -> bool;

    /// Reads the project.
    fn read(&self, query: &Query, workspace: &Workspace) -> Reading<Project>;
}

/// What the agent asked for.
#[derive(Debug, Clone, Default)]
pub struct Query {
    /// The project's folder in the workspace. Empty is the workspace itself.
    pub folder: String,
    /// The manifest in it, if the agent named one.
    pub filename: Option<String>,
    /// The extras and groups to install too.
    pub groups: Vec<String>,
    /// The operator's installer.
    pub installer: Vec<String>,
}

/// A project that has been read.
#[derive(Debug, Default)]
pub struct Project {
    /// How to install it. Its `specs` are those of `direct`.
    pub plan: Plan,
    /// The spec of each direct dependency, and where it is written.
    pub direct: Vec<(String, Place)>,
    /// What the agent should know.
    pub notices: Vec<String>,
    /// Whether the plan only builds what must be built for the rest to be known.
    pub is_partial: bool,
}

fn markers_of(ecosystem: &dyn Ecosystem) -> &'static [&'static str] {
    ecosystem.manifests().map_or(&[], Manifests::markers)
}

/// The folder and the manifest that `path` means, and the ecosystems that have a project there.
pub fn locate(path: &str, workspace: &Workspace) -> Reading<(Query, Vec<&'static dyn Ecosystem>)> {
    let markers = |ecosystem: &'static dyn Ecosystem| {
        markers_of(ecosystem).iter().filter_map(|name| join(path, name))
    };
    let paths = ALL.iter().flat_map(|ecosystem| markers(*ecosystem)).chain([path.to_owned()]);
    workspace.want(paths.map(|path| (path, Size::Unread)))?;
    let mut found = ALL.to_vec();
    if workspace.kind(path)? == Kind::Folder {
        found.retain(|ecosystem| {
            markers(*ecosystem).any(|path| matches!(workspace.has(&path), Ok(true)))
        });
        return Ok((Query { folder: path.into(), ..Query::default() }, found));
    }
    workspace.require(path, Size::Unread)?;
    let filename = path.rsplit('/').next().unwrap_or(path);
    found.retain(|ecosystem| {
        ecosystem.manifests().is_some_and(|manifests| manifests.claims(filename))
    });
    let (folder, filename) = (parent(path).into(), Some(filename.into()));
    Ok((Query { folder, filename, ..Query::default() }, found))
}

/// The error for a `path` where none of `ecosystems` has a project.
pub fn not_a_project(path: &str, ecosystems: &[&dyn Ecosystem]) -> Error {
    let markers = ecosystems.iter().flat_map(|ecosystem| markers_of(*ecosystem));
    ErrorCode::FileNotFound
        .error(format!("'{}' is not a manifest, or a folder that has one", shown(path)))
        .with_hint(format!(
            "give the path of one of {}, or of its folder",
            Vec::from_iter(markers.copied()).join(", ")
        ))
}

/// The refusal of a `group` that the project lacks.
pub(super) fn unknown_group<'a>(group: &str, known: impl Iterator<Item = &'a str>) -> Stop {
    let known = Vec::from_iter(known.take(20).map(text::name));
    Stop::invalid(format!(
        "the project has no extra or group '{}' (it has: {})",
        text::name(group),
        if known.is_empty() { "none".into() } else { known.join(", ") }
    ))
}

/// The notice for each of `unread` that is in `folder`. `used` is what was read in its place.
pub(super) fn unread_notices(
    workspace: &Workspace,
    folder: &str,
    unread: &[&str],
    used: &str,
) -> Reading<Vec<String>> {
    let mut notices = Vec::new();
    for path in unread.iter().filter_map(|name| join(folder, name)) {
        if workspace.has(&path)? {
            notices.push(format!(
                "{} is not read, so {used} was used in its place and versions may differ",
                shown(&path)
            ));
        }
    }
    Ok(notices)
}
