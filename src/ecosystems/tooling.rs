//! What the gateway needs to know of an ecosystem's installers, and of a sandbox that they run in.

use std::collections::BTreeMap;

use serde::Deserialize;
use url::Url;

use super::plan::Target;
use super::registry::{Content, Platform};
use super::unpacking::Unpacking;
use crate::guest::GuestProgram;

/// The file in an install's temporary folder that has the certificate of the gateway's authority.
pub const CERTIFICATE: &str = "ca.pem";
/// The folder there that takes the installer's own temporary files, so that they go with it.
pub const SCRATCH: &str = "tmp";
/// How many requests an installer may make at once. With more, its idle connections could take every place at the proxy.
pub const CONCURRENT_REQUESTS: &str = "16";

/// Where, below an index's address, the gateway serves the program of a [`FetchedInstaller`].
pub const INSTALLER_PATH: &str = "-/installer";

/// An installer that is a package of its own registry, so that neither the image nor the config needs one.
pub trait FetchedInstaller: Send + Sync {
    /// The argv prefix that stands for it, until [`Tooling::adapt`] has seen that.
    fn prefix(&self) -> Vec<String>;

    /// The name of its package.
    fn package(&self) -> &'static str;

    /// The most memory that [`Self::extract`] takes.
    fn cost(&self) -> u64;

    /// Writes the program that is in the package's file. It blocks.
    fn extract(
        &self,
        filename: &str,
        content: &mut dyn Content,
        program: &mut dyn std::io::Write,
    ) -> std::io::Result<()>;
}

/// One ecosystem's installers.
pub trait Tooling: Send + Sync {
    /// The installer that the gateway brings, if the operator declares none for this ecosystem.
    fn fetched_installer(&self) -> Option<&'static dyn FetchedInstaller> {
        None
    }

    /// The packages whose scripts run without `allow_scripts`, since common tools do not work otherwise.
    fn known_scripts(&self) -> &'static [&'static str] {
        &[]
    }

    /// The argument of an installer's `prefix` with which it would not use the gateway, if any.
    fn bypass<'a>(&self, prefix: &'a [String]) -> Option<&'a str>;

    /// A Python program that reads a [`SurveyRequest`] on its input and prints a [`SandboxInventory`].
    fn survey_program(&self) -> GuestProgram;

    /// How the store keeps its files one by one, if it does.
    fn unpacking(&self) -> Option<&'static dyn Unpacking> {
        None
    }

    /// Adapts an installer's command line to the sandbox.
    fn adapt(&self, _argv: &mut Vec<String>, _survey: &SandboxInventory) {}

    /// Whether asking for a package that is already there moves it to the newest release in range.
    fn upgrades_requested(&self) -> bool {
        false
    }

    /// Whether an install takes in every package that is there, and not only those that its request needs.
    fn keeps_whole_tree(&self) -> bool {
        false
    }

    /// The argument that has an installer replace `version` of `name` with any other that fits, if it takes one.
    fn exclusion(&self, _name: &str, _version: &str) -> Option<String> {
        None
    }

    /// The option with which an installer installs only the releases that it is given, if packages can be outside the workspace.
    fn without_dependencies(&self) -> Option<&'static str> {
        None
    }

    /// The commands that run the install scripts of the packages in `folders`, if this installer has any.
    fn script_commands(&self, _prefix: &[String], _folders: &[String]) -> Option<Vec<Vec<String>>> {
        None
    }

    /// Adds the arguments that point an installer at the index at `address`, where no variable can.
    fn add_arguments(&self, _argv: &mut Vec<String>, _address: &Url, _survey: &SandboxInventory) {}

    /// The variables that point an installer at the index at `address`. An empty one is unset.
    fn environment(
        &self,
        address: &Url,
        permits_scripts: bool,
        survey: &SandboxInventory,
    ) -> Vec<(String, String)>;

    /// What points installers that an agent starts at the index at `address`, unless a project names another.
    /// Its files will be in `folder`.
    fn command_setup(&self, _address: &Url, _permits_scripts: bool, _folder: &str) -> CommandSetup {
        CommandSetup::default()
    }

    /// The way forward for an installer that the agent started, and whose `output` ends so.
    fn command_hint(&self, _output: &str) -> Option<&'static str> {
        None
    }

    /// What the agent may have meant by a `name` that did not install.
    fn hint(&self, name: &str, survey: &SandboxInventory) -> Option<String>;

    /// The variables with which its installers fail at once where no registry can be reached.
    fn without_retries(&self) -> &'static [(&'static str, &'static str)];

    /// A tiny package, and a registry at `url` that has it.
    fn sample(&self, url: &str) -> std::io::Result<Sample>;
}

/// What a sandbox is given for the installers that an agent starts.
#[derive(Debug, Clone, Default)]
pub struct CommandSetup {
    /// Variables. An empty one is unset.
    pub variables: Vec<(String, String)>,
    /// Config files, by their paths in a folder of ours. One below `~` gets a link in the home folder.
    pub files: Vec<(String, String)>,
}

/// What a survey is told.
#[derive(Debug, Clone, serde::Serialize)]
pub struct SurveyRequest<'a> {
    /// Whether the install is still to come, so that the sandbox must be prepared for it.
    pub is_before: bool,
    /// Whether it must change nothing.
    pub only_looks: bool,
    /// Whether the install may have to be undone, so that what it can change is saved first.
    pub has_journal: bool,
    /// The installer's argv prefix.
    pub installer: &'a [String],
    /// The project's own tool, if that installs in its place.
    pub program: Option<&'a str>,
    /// The folder of the runtime that a project has asked for, in place of the sandbox's own.
    pub runtime: Option<&'a str>,
    /// See [`Plan::runtime`](super::plan::Plan::runtime).
    pub runtime_of_tool: Option<&'a str>,
    /// Whether it adds named packages, and so has not read which runtime a project asks for.
    pub is_addition: bool,
    /// The specs that are asked for.
    pub specs: &'a [String],
    /// See [`Plan::first_requested`](super::plan::Plan::first_requested).
    pub first_requested: Option<&'a [String]>,
    /// The packages of `specs`.
    pub names: &'a [String],
    /// What `folder` is.
    pub target: Target,
    /// The folder that the install is for, from the workspace.
    pub folder: &'a str,
    /// Whether the install has succeeded, so that the agent is now to use it.
    pub has_succeeded: bool,
    /// The name of the install's temporary folder.
    pub temporary: &'a str,
    /// The name and the text of each file to write there.
    pub files: &'a [(String, String)],
    /// The files to put back afterwards as they were before.
    pub kept_files: &'a [String],
    /// The folders of the project's own code.
    pub own_folders: &'a [String],
    /// The folders of packages whose scripts did not finish. They are removed, so that the next install tries again.
    pub discard: &'a [String],
    /// In a rehearsal, the [`SandboxInventory::state`] of the sandbox that this one is to be made like.
    pub rehearses: Option<&'a str>,
}

/// What a sandbox says of itself. It may be lying, so nothing here may widen what is served.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct SandboxInventory {
    /// What markers and platform tags are compared with.
    pub platform: Platform,
    /// The packages that are there.
    pub installed: Vec<InstalledPackage>,
    /// The name and the version of each package in a lock file.
    pub locked: Vec<(String, String)>,
    /// The usual path for each other address by which a lock file names a release.
    pub addresses: BTreeMap<String, String>,
    /// The specs in a manifest that the installer also installs.
    pub manifest: Vec<String>,
    /// Variables that the installer needs in this sandbox.
    pub variables: BTreeMap<String, String>,
    /// Variables that must hold the gateway's address, since the sandbox names another registry there.
    pub registry_variables: Vec<String>,
    /// Groups of packages for which the sandbox names a registry of their own.
    pub scopes: Vec<String>,
    /// Those of the names asked for that come with the language.
    pub built_in: Vec<String>,
    /// All of the sandbox that the installer's outcome depends on, if another sandbox can be made like it. Only the survey reads it.
    pub state: Option<String>,
    /// The folders that the installer may put modules in, if the store's bytecode suits it.
    pub module_folders: Vec<String>,
    /// Whether its interpreter keeps no bytecode of its own, so that every import would compile again.
    pub writes_no_bytecode: bool,
    /// Whether what a file will replace must be saved before the installer gets that file.
    pub saves_by_name: bool,
    /// The install scripts of the project and its workspaces.
    pub own_scripts: Vec<String>,
    /// After an install, what the agent must know to use it.
    pub notes: Vec<String>,
}

impl SandboxInventory {
    /// The public index that the sandbox's installer was built with, for which the operator's stands in.
    pub fn default_index(&self) -> Option<Url> {
        Url::parse(self.platform.get("default_index")?).ok()
    }

    /// The path of `name` in the install's temporary folder.
    pub fn temporary(&self, name: &str) -> String {
        format!("{}/{name}", self.platform.get("temporary").map_or("", String::as_str))
    }

    /// The environment that the install goes into, from the workspace, if that is not the sandbox's own.
    pub fn environment(&self) -> Option<&str> {
        self.platform.get("environment").map(String::as_str)
    }
}

/// A package in a sandbox.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct InstalledPackage {
    /// Its name, as it gives it.
    pub name: String,
    /// Its version, as it gives it.
    pub version: String,
    /// The name and the version that its installer recorded, if they differ from those.
    pub recorded_as: Option<(String, String)>,
    /// Changes whenever it is installed again.
    pub stamp: String,
    /// Whether its own files have a script or a build for an installer to run.
    pub has_build: bool,
    /// The workspace's folder that it is an editable install of, if it is one.
    pub folder: Option<String>,
    /// Its own folder, if its installer's record says for certain which release is in it.
    pub recorded_at: Option<String>,
    /// What it says that it depends on, if an installer would go by that and not ask the registry.
    pub requires: Option<Vec<String>>,
}

/// A package of our own making, for `check --live`.
#[derive(Debug, Clone)]
pub struct Sample {
    /// Its name.
    pub name: &'static str,
    /// Code, in the ecosystem's language, that fails unless the package loads.
    pub code: &'static str,
    /// The registry's files, by their paths.
    pub files: BTreeMap<String, Vec<u8>>,
}
