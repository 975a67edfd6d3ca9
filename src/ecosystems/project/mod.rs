//! Reads a project's manifests, which are untrusted, into a [`Plan`]. No I/O.
//!
//! A reader that lacks a file stops and names it. It is run again once the file has been fetched.

mod groups;
mod source;
mod tool;
mod workspace;

pub use self::groups::{Groups, MAIN};
pub use self::source::{Place, Source};
pub use self::tool::Tool;
pub use self::workspace::{Kind, Needs, Size, Workspace, ancestors, join, parent, shown};

use url::Url;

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

    /// How the project's own tool adds `specs` to it, where the operator's installer would spoil what that has made.
    fn addition(
        &self,
        _query: &Query,
        _specs: &[String],
        _workspace: &Workspace,
    ) -> Reading<Option<Project>> {
        Ok(None)
    }

    /// The runtime that the project asks for, unless the sandbox's own will do.
    fn runtime(&self, query: &Query, workspace: &Workspace) -> Reading<Option<Runtime>>;

    /// Reads the project.
    fn read(&self, query: &Query, workspace: &Workspace) -> Reading<Project>;
}

/// A Python or a node that a project asks for.
#[derive(Debug, Clone)]
pub struct Runtime {
    /// Where it does.
    pub place: Place,
    /// What is written there, safe to show.
    pub asked: String,
    /// How the versions that will do begin, such as `3.13`. `None` if no version that we can use will.
    pub version: Option<String>,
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
    /// The addresses that the operator's indexes answer for, the one that installers are told first.
    pub indexes: Vec<Url>,
    /// The name of the install's temporary folder.
    pub temporary: String,
}

impl Query {
    /// The address that installers are told.
    pub fn index(&self) -> &str {
        self.indexes.first().map_or("", Url::as_str)
    }

    /// Fails unless the index that is `written` at `place` is the operator's, or the public one that theirs stands in for.
    pub fn check_index(&self, written: &str, place: &Place, workspace: &Workspace) -> Reading<()> {
        let address = |url: &Url| (url.origin(), url.path().trim_end_matches('/').to_owned());
        let named = Url::parse(written).ok().filter(Url::has_host);
        let public = workspace.survey()?.default_index();
        if named.iter().any(|named| {
            self.indexes.iter().chain(&public).any(|known| address(known) == address(named))
        }) {
            return Ok(());
        }
        // Only the host, since the rest may hold a password.
        let host =
            named.as_ref().and_then(Url::host_str).map(|host| format!(" at {}", text::name(host)));
        let same_host = self
            .indexes
            .iter()
            .chain(&public)
            .find(|known| named.as_ref().is_some_and(|named| known.origin() == named.origin()));
        let remedy = same_host.map_or(
            "ask for it under package_registries or mirror_of, or remove that setting, from a lock file too".into(),
            |known| format!("theirs on that host has the path {}", text::name(known.path())),
        );
        Err(place.refuse(&format!(
            "the index{} is not one of the operator's, and no other is used in its place; {remedy}",
            host.unwrap_or_default()
        )))
    }
}

/// A project that has been read.
#[derive(Debug, Default)]
pub struct Project {
    /// How to install it. Its `specs` are those of `direct`.
    pub plan: Plan,
    /// How to fetch its tool first, if the image has no copy that will do.
    pub tool: Option<Plan>,
    /// The spec of each direct dependency, and where it is written.
    pub direct: Vec<(String, Place)>,
    /// What the agent should know.
    pub notices: Vec<String>,
    /// What it should also know if the install succeeds.
    pub notices_on_success: Vec<String>,
    /// What to say, if it succeeds, of the groups that it leaves out.
    pub left_out: Option<String>,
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

/// The notice that the lock files at `paths` were passed over for `used`.
pub(super) fn unused_notice(paths: &[String], used: &str) -> Option<String> {
    let unused = Vec::from_iter(paths.iter().filter(|path| *path != used).map(|path| shown(path)));
    (!unused.is_empty()).then(|| {
        format!(
            "{} was used and {} was not, so versions may differ from that",
            shown(used),
            unused.join(" and ")
        )
    })
}

/// The notice that `lock` lacks something, for which the tool has resolved.
pub(super) fn outdated_notice(lock: &str) -> String {
    format!(
        "{} is out of date, so its versions were kept where they fit and the rest was resolved; the file is unchanged",
        shown(lock)
    )
}
