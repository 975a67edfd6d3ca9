//! What one install does: the runs of its installer, and the lock that they are held to.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Digest;

/// An install, whether of named packages or of a project.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Whether the agent has started the installer itself, so that what it asks for is known only as it does.
    pub is_command: bool,
    /// The specs that are asked for.
    pub specs: Vec<String>,
    /// The names that must be in the sandbox afterwards.
    pub expected: Vec<String>,
    /// Whether a package that is there moves to the newest release in its spec.
    pub upgrades: bool,
    /// Specs that the installer is also given, and that no rule has accepted yet.
    pub indirect: Vec<String>,
    /// Specs that an approver has approved for earlier installs into the same sandbox.
    pub approved_earlier: Vec<String>,
    /// Specs that limit a package's version, if anything needs the package.
    pub constraints: Vec<String>,
    /// Names whose pages the installer reads, though it installs none of their files.
    pub looked_up: Vec<String>,
    /// Whether the specs do not say which extras were asked for.
    pub lacks_extras: bool,
    /// The releases that the project has locked.
    pub lock: Arc<Lock>,
    /// The folder of the workspace that it is for. Empty is the workspace itself.
    pub folder: String,
    /// The folders whose own code it installs, which no registry serves.
    pub own_folders: Vec<String>,
    /// The installer's runs, in order. The first that fails is the last.
    pub steps: Vec<Step>,
}

impl Plan {
    /// What an approver is shown beside `specs`: builds' tools, and all of a lock that does not say what is direct.
    pub fn others_to_approve(&self) -> impl Iterator<Item = &String> {
        let locked = self.indirect.iter().filter(|_| self.specs.is_empty());
        locked.chain(self.steps.iter().flat_map(|step| &step.tools))
    }
}

/// One command line of an installer.
#[derive(Debug, Clone, Default)]
pub struct Step {
    /// What follows the operator's prefix.
    pub arguments: Vec<String>,
    /// Variables that outrank the usual ones. An empty one is unset.
    pub variables: Vec<(String, String)>,
    /// Files of our own making that the gateway serves, by their paths.
    pub documents: BTreeMap<String, Vec<u8>>,
    /// Options whose value is the address of one of those, each with its path.
    pub document_options: Vec<(&'static str, &'static str)>,
    /// The specs that the installer fetches by itself, to build the project.
    pub tools: Vec<String>,
    /// How closely it is held to the lock.
    pub strictness: Strictness,
    /// The notice to give, and the step to take, if this one fails.
    pub fallback: Option<(String, Box<Step>)>,
}

impl Step {
    /// A step that has only `arguments`.
    pub fn new<S: Into<String>>(arguments: impl IntoIterator<Item = S>) -> Self {
        Self { arguments: arguments.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

/// What a lock decides. Each includes the one before.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Strictness {
    /// A locked release must have one of its locked hashes.
    #[default]
    Hashes,
    /// A locked package is served only in its locked versions.
    Versions,
    /// Only locked packages are served.
    Names,
}

/// The releases in a lock file, or in a requirements file that has hashes.
#[derive(Debug, Default)]
pub struct Lock {
    /// The file's path, safe to show.
    pub file: String,
    /// For each name and version key, the hashes of its files. With none, any file will do.
    pub hashes: HashMap<String, HashMap<String, Vec<Digest>>>,
}

impl Lock {
    /// Locks a release, or gives it more hashes.
    pub fn add(
        &mut self,
        name: &str,
        version_key: String,
        hashes: impl IntoIterator<Item = Digest>,
    ) {
        let versions = self.hashes.entry(name.to_owned()).or_default();
        versions.entry(version_key).or_default().extend(hashes);
    }
}
