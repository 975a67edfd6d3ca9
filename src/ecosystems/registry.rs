//! What the gateway needs from an ecosystem: how its registries and its installers speak.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use url::Url;

use super::Digest;

/// Says yes or no to a package's name and version.
pub type ReleaseTest = Box<dyn Fn(&str, &str) -> bool>;

/// One ecosystem's registry protocol. Methods that read pages or files block.
pub trait Protocol: Send + Sync {
    /// The `Accept` header of a request for a page.
    fn accept(&self) -> &'static str;

    /// The path of the page of package `name`, below the registry's URL.
    fn page_path(&self, name: &str) -> String;

    /// A package that a registry is likely to have.
    fn well_known_package(&self) -> &'static str;

    /// The options with which an installer would use another index.
    fn index_options(&self) -> &'static [&'static str];

    /// The variables that point an installer at the gateway's `address`.
    fn environment(&self, address: &str, permits_scripts: bool) -> Vec<(String, String)>;

    /// The package that an installer's request is about, and the file of it if it names one.
    fn route<'a>(&self, path: &'a str) -> Option<(String, Option<&'a str>)>;

    /// The package, with its extras, that an accepted spec asks for.
    fn requested(&self, spec: &str) -> Option<Dependency>;

    /// The page of `name` without what `filter` hides, or `None` if it cannot be read.
    fn filter(
        &self,
        name: &str,
        raw: &RawPage,
        filter: &mut dyn Filter,
        address: &str,
    ) -> Option<Page>;

    /// What the listed file called `filename` depends on, beyond what its page said.
    fn dependencies(&self, filename: &str, file: &File) -> std::io::Result<Vec<Dependency>>;

    /// Whether an installer that printed `output` kept the release that it was served.
    fn was_installed(&self, output: &str) -> ReleaseTest;
}

/// Decides which of a package's files an installer sees, and remembers the rest.
pub trait Filter {
    /// Whether packages may run code as they install.
    fn permits_scripts(&self) -> bool;

    /// The reason why every version of package `name` is denied, if it is.
    fn denial(&self, name: &str) -> Option<String>;

    /// Whether to list `file`. `hide_reason` is the ecosystem's own reason not to.
    fn keep(&mut self, file: &RegistryFile, hide_reason: Option<String>) -> bool;
}

/// A page as the registry sent it.
pub struct RawPage {
    /// Where it came from in the end, which its links are relative to.
    pub url: Url,
    /// Whether its content type is JSON.
    pub is_json: bool,
    /// Its bytes, decompressed.
    pub body: Vec<u8>,
}

/// A package's page, as the gateway serves it.
#[derive(Default)]
pub struct Page {
    /// Its content type.
    pub content_type: &'static str,
    /// Its bytes.
    pub body: bytes::Bytes,
    /// The files that it lists, by their names on the gateway.
    pub files: HashMap<String, Arc<RegistryFile>>,
    /// The file that says best what the package depends on.
    pub newest: Option<Arc<RegistryFile>>,
    /// The package's dependencies, if the page gives them.
    pub dependencies: Option<Vec<Dependency>>,
}

/// A file as the registry lists it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RegistryFile {
    /// Its name on the gateway.
    pub filename: String,
    /// The version that it is a file of.
    pub version: String,
    /// Where the registry has it.
    pub url: Url,
    /// What it must hash to.
    pub digest: Option<Digest>,
    /// When it was published.
    pub published: Option<jiff::Timestamp>,
    /// Whether it only describes a release, so that fetching it installs nothing.
    pub is_metadata: bool,
}

/// A package that another one needs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Dependency {
    /// Its normalised name.
    pub name: String,
    /// The extras of it that are needed.
    pub extras: Vec<String>,
    /// If any, it is needed only with one of these extras of the package that names it.
    pub only_with: Vec<String>,
    /// Whether it is to come from a URL and not from the registry.
    pub is_direct: bool,
}
