//! What one install does: where it goes, the runs of its installer, and the lock that they are held to.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;

use super::Digest;

/// An install, whether of named packages or of a project.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Whether the agent has started the installer itself, so that what it asks for is known only as it does.
    pub is_command: bool,
    /// Whether its steps' command lines say all that is asked for, so that the installer reads none of a project's files.
    pub is_self_contained: bool,
    /// The specs that are asked for.
    pub specs: Vec<String>,
    /// If `specs` are the releases that another sandbox had, the names among them that were asked for there.
    pub first_requested: Option<Vec<String>>,
    /// The names that must be in the sandbox afterwards.
    pub expected: Vec<String>,
    /// Whether a package that is there moves to the newest release in its spec.
    pub upgrades: bool,
    /// Specs that the installer is also given, and that no rule has accepted yet.
    pub indirect: Vec<String>,
    /// The names of standard tools, which are served though nothing permits them.
    pub standard_tools: Vec<String>,
    /// Specs that an approver has approved for earlier installs into the same sandbox.
    pub approved_earlier: Vec<String>,
    /// Specs that limit a package's version, if anything needs the package.
    pub constraints: Vec<String>,
    /// Names whose pages the installer reads, though it installs none of their files.
    pub looked_up: Vec<String>,
    /// Whether the installer resolves for every platform and group, as it would to write a lock file.
    pub resolves_for_all: bool,
    /// Whether the specs do not say which extras were asked for.
    pub lacks_extras: bool,
    /// The releases that the project has locked.
    pub lock: Arc<Lock>,
    /// What its `folder` is.
    pub target: Target,
    /// The folder that it is for, from the workspace. Empty is the workspace itself.
    pub folder: String,
    /// For a tool, the folder of the runtime that it is installed for, if that is not the image's.
    pub runtime: Option<String>,
    /// The folders whose own code it installs, which no registry serves.
    pub own_folders: Vec<String>,
    /// The workspace's files that are put back as they were, or removed if they were not there.
    pub kept_files: Vec<String>,
    /// The name and the text of each file that its steps need in the install's temporary folder.
    pub files: Vec<(String, String)>,
    /// The installer's runs, in order. The first that fails is the last.
    pub steps: Vec<Step>,
}

impl Plan {
    /// What an approver is shown beside `specs`: builds' tools, and all of a lock that does not say what is direct.
    pub fn others_to_approve(&self) -> impl Iterator<Item = &String> {
        self.indirect.iter().chain(self.steps.iter().flat_map(|step| &step.tools))
    }
}

/// Where an install goes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind", content = "program")]
pub enum Target {
    /// Where the agent's code looks.
    #[default]
    Sandbox,
    /// The environment of a folder.
    Folder,
    /// The environment of a project, which the agent's code then uses.
    Project,
    /// A folder of ours, which then has this program in its `bin`.
    Tool(&'static str),
}

/// One command line of an installer.
#[derive(Debug, Clone, Default)]
pub struct Step {
    /// The project's own tool. `None` is the operator's installer.
    pub program: Option<String>,
    /// What follows the program, or the operator's prefix.
    pub arguments: Vec<String>,
    /// The option that follows them unless the policy permits install scripts.
    pub without_scripts: Option<&'static str>,
    /// Variables that outrank the usual ones. An empty one is unset.
    pub variables: Vec<(String, String)>,
    /// Where it runs, from the workspace.
    pub folder: String,
    /// The specs that the installer fetches by itself, to build the project.
    pub tools: Vec<String>,
    /// What is done if it fails since its lock file is out of date.
    pub fallback: Option<Box<Fallback>>,
}

impl Step {
    /// A step that has only `arguments`.
    pub fn new<S: Into<String>>(arguments: impl IntoIterator<Item = S>) -> Self {
        Self { arguments: arguments.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// The same step, with these `variables` too.
    pub fn with<'a>(mut self, variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        self.variables
            .extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        self
    }
}

/// A step that takes the place of one that has failed.
#[derive(Debug, Clone)]
pub struct Fallback {
    /// What the tool prints when it fails for the reason that this mends.
    pub sign: &'static str,
    /// What the agent is told.
    pub notice: String,
    /// The step.
    pub step: Step,
}

/// The releases in a lock file, or in a requirements file that has hashes.
#[derive(Debug, Default)]
pub struct Lock {
    /// The file's path, safe to show.
    pub file: String,
    /// For each name and version key, the release.
    pub releases: HashMap<String, HashMap<String, LockedRelease>>,
}

/// One release of a [`Lock`].
#[derive(Debug, Default)]
pub struct LockedRelease {
    /// Its version, as the file has it.
    pub version: String,
    /// The hashes of its files. With none, any file will do.
    pub hashes: Vec<Digest>,
}

impl Lock {
    /// Locks a release, or gives it more hashes.
    pub fn add(
        &mut self,
        name: &str,
        version: &str,
        key: String,
        hashes: impl IntoIterator<Item = Digest>,
    ) {
        let release = self.releases.entry(name.to_owned()).or_default().entry(key).or_default();
        release.version = version.to_owned();
        release.hashes.extend(hashes);
    }

    /// The hashes that the release with this version `key` must have one of. They are empty if any will do.
    pub fn hashes(&self, name: &str, key: &str) -> &[Digest] {
        let release = self.releases.get(name).and_then(|releases| releases.get(key));
        release.map_or(&[], |release| &release.hashes)
    }

    /// Whether any release has hashes.
    pub fn has_hashes(&self) -> bool {
        self.releases.values().flat_map(HashMap::values).any(|release| !release.hashes.is_empty())
    }

    /// The locked versions of `name`.
    pub fn versions(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        let releases = self.releases.get(name).into_iter().flat_map(HashMap::values);
        releases.map(|release| release.version.as_str())
    }

    /// The locked version of `name` that `fits`, if exactly one does.
    pub fn only_version(&self, name: &str, fits: impl Fn(&str) -> bool) -> Option<&str> {
        let mut fitting = self.versions(name).filter(|version| fits(version));
        fitting.next().filter(|_| fitting.next().is_none())
    }
}
