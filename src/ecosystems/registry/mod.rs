//! What the gateway needs to know of an ecosystem's registries: their pages, files and versions.

mod hide;
mod layout;

use std::collections::BTreeMap;
use std::io::{self, Read, Seek};

use serde::{Deserialize, Serialize};
use url::Url;

pub use self::hide::{Denial, Flagged, Hide};
pub use self::layout::{Catalogue, Layout, List, PagedIndex};
use super::Digest;

/// The most files or releases on one page.
pub const MAX_FILES: usize = 100_000;
/// The most text that is kept of a page's files. The largest real pages come to tens of megabytes.
pub const MAX_KEPT_BYTES: usize = 64 * 1024 * 1024;
/// The most dependencies of one release.
pub const MAX_DEPENDENCIES: usize = 20_000;

/// Facts about a sandbox, such as its processor. Each ecosystem's survey chooses the keys.
pub type Platform = BTreeMap<String, String>;

/// The key of a [`Platform`] for which a dependency counts if any platform has it. A sandbox cannot set it.
pub const ANY_PLATFORM: &str = "any_platform";

/// One ecosystem's registry protocol. Methods that read pages or files block.
pub trait Protocol: Send + Sync {
    /// How its indexes list their packages.
    fn layout(&self) -> Layout;

    /// Packages that a mirror of the public registry has.
    fn well_known_packages(&self) -> &'static [&'static str];

    /// The package whose file is at `path`, going by the file's name, on any host.
    fn route_file(&self, path: &str) -> Option<Route>;

    /// Whether `path`, on a host that is no index's, can be taken to mean `file` and not another of its name.
    fn is_address_of(&self, _path: &str, _file: &RegistryFile) -> bool {
        false
    }

    /// The page of `name`, with what `filter` hides left out of its bodies. `None` if it cannot be read.
    ///
    /// It frees `raw` before it writes the bodies, since each can be as large.
    fn read_page(&self, name: &str, raw: RawPage, filter: &dyn Filter) -> Option<Page>;

    /// Why nothing on a page may be installed, if the page itself says so.
    fn page_refusal(&self, _raw: &RawPage) -> Option<&'static str> {
        None
    }

    /// Where a mirror has `file`, if its page may still give the address at the registry that it copies.
    fn mirror_path(&self, _name: &str, _file: &RegistryFile) -> Option<String> {
        None
    }

    /// Whether its pages give each release's dependencies, so that an installer resolves before it fetches.
    fn lists_dependencies(&self) -> bool;

    /// What its page says that `file` depends on.
    fn listed_dependencies(&self, file: &RegistryFile) -> Vec<Dependency>;

    /// The most memory that [`Self::read_file`] takes for `size` bytes, or `None` if `file` need not be read.
    fn read_cost(&self, _file: &RegistryFile, _size: u64) -> Option<u64> {
        None
    }

    /// Reads `file`, without running any of it.
    fn read_file(
        &self,
        _file: &RegistryFile,
        _content: &mut dyn Content,
        _platform: &Platform,
    ) -> io::Result<Contents> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The most memory that [`Self::undeclared_bundles`] takes, or `None` if files can have none.
    fn bundle_search_cost(&self) -> Option<u64> {
        None
    }

    /// The releases that a file would install from inside itself, though its page tells of none.
    fn undeclared_bundles(&self, _content: &mut dyn Read) -> Vec<(String, String)> {
        Vec::new()
    }

    /// Reads the metadata file that a registry has beside a file.
    fn read_metadata(&self, _content: &mut dyn Read, _platform: &Platform) -> io::Result<Contents> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Reads a spec, or a dependency of an installed package. `None` if `platform` does not need it.
    fn dependency(&self, text: &str, platform: &Platform) -> Option<Dependency>;

    /// Whether `version` could satisfy `range`. A range that cannot be read takes any.
    fn satisfies(&self, range: &str, version: &str) -> bool;

    /// Whether `version` is a pre-release.
    fn is_prerelease(&self, version: &str) -> bool;

    /// `version` in a form that is equal for equal versions.
    fn version_key(&self, version: &str) -> String;

    /// The release that an installer would try first for all of `ranges`. `releases` come oldest first.
    fn pick<'a>(&self, releases: &[&'a Release], ranges: &[&str]) -> Option<&'a Release>;
}

/// A file that can be read in any order.
pub trait Content: Read + Seek {}

impl<T: Read + Seek> Content for T {}

/// One install's rules, as a page is filtered by them.
pub trait Filter {
    /// The sandbox that the page is for.
    fn platform(&self) -> &Platform;

    /// Where that sandbox's installer is told that the index's `path` is. pnpm wants the address that its lock file has.
    fn address_of(&self, path: &str) -> String;

    /// Whether files keep the addresses that the registry gives them, so that a lock file has those.
    fn keeps_addresses(&self) -> bool;

    /// What becomes of a source archive of `version`.
    fn source_archive(&self, version: &str) -> SourceArchive;

    /// The entry that covers `version` of package `name`, or with none, all its versions.
    fn denial(&self, name: &str, version: Option<&str>) -> Option<Denial>;

    /// Sets why `file` is hidden, if it is. `own` is the ecosystem's reason, which the rules come before.
    fn apply(&self, file: &mut RegistryFile, own: Option<Hide>);
}

/// What the rules do with a file that must be built.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SourceArchive {
    /// The agent's sandbox builds it.
    Served,
    /// What another sandbox builds from it is served in its place.
    Built,
    /// Neither, for this reason.
    Hidden(Hide),
}

/// What an installer asks the gateway for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Route {
    /// The package's normalised name.
    pub name: String,
    /// A file of it, or `None` for its page.
    pub filename: Option<String>,
    /// Whether it wants only the file's metadata.
    pub is_metadata: bool,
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
pub struct Page {
    /// What the addresses of its files are relative to.
    pub base: Url,
    /// Its bytes in each content type. The first is for a client that asks for none of them.
    pub bodies: Vec<(&'static str, Vec<u8>)>,
    /// All its files, hidden or not, oldest version first.
    pub files: Vec<RegistryFile>,
    /// The packages whose pages an installer may need before it fetches any file of this one.
    pub mentions: Vec<String>,
}

/// A file as the registry lists it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegistryFile {
    /// Its name on the gateway.
    pub filename: String,
    /// The version that it is a file of.
    pub version: String,
    /// Where the registry has it, which may be relative to its page.
    pub url: String,
    /// The hashes that identify it, the preferred first.
    pub hashes: Vec<Digest>,
    /// A hash that shows only that a download is whole.
    pub weak_hash: Option<Digest>,
    /// When it was published.
    pub published: Option<jiff::Timestamp>,
    /// The registry's metadata file for it, if there is one: its address, and its hash if that is given.
    pub metadata: Option<(String, Option<Digest>)>,
    /// Whether it can be installed on the sandbox's platform.
    pub is_usable: bool,
    /// Whether it is yanked or deprecated.
    pub is_discouraged: bool,
    /// Whether it has install scripts that an installer can skip.
    pub has_scripts: bool,
    /// The tags that point to it.
    pub tags: Vec<String>,
    /// If it is to be built, the name of its source archive, whose address and hashes it has.
    pub archive: Option<String>,
    /// Whatever else its ecosystem keeps of the page.
    pub details: String,
    /// Why it is hidden, if it is.
    pub hidden: Option<Hide>,
}

/// One version of a package, as its best file for the sandbox stands for it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    /// Its version.
    pub version: String,
    /// That file's name on the gateway.
    pub filename: String,
    /// The name of the source archive that it is to be built from, if it is.
    pub archive: Option<String>,
    /// Whether it can be installed on the sandbox's platform.
    pub is_usable: bool,
    /// Whether it is yanked or deprecated.
    pub is_discouraged: bool,
    /// The tags that point to it.
    pub tags: Vec<String>,
    /// Why it is hidden, if it is.
    pub hidden: Option<Hide>,
}

/// What a file says of itself.
#[derive(Debug, Default)]
pub struct Contents {
    /// What it needs, to run and to build.
    pub dependencies: Vec<Dependency>,
    /// The name and the version of each package that it carries inside itself.
    pub bundled: Vec<(String, String)>,
    /// Its metadata file, for a registry that has none.
    pub metadata: Option<Vec<u8>>,
}

/// A package that another one needs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Dependency {
    /// Its normalised name.
    pub name: String,
    /// The versions that will do. Empty is any.
    pub range: String,
    /// The extras of it that are needed.
    pub extras: Vec<String>,
    /// If any, it is needed only with one of these extras of the package that names it.
    pub only_with: Vec<String>,
    /// Where it is to come from, in words, if that is not the registry.
    pub direct: Option<&'static str>,
    /// Whether it counts only once something else needs the package, as an optional peer does.
    pub is_passive: bool,
}

impl Dependency {
    /// Why a release that needs this dependency is hidden, if it is.
    pub fn hide_reason(&self) -> Option<Hide> {
        self.direct
            .map(|from| Hide::Direct { name: crate::text::name(&self.name), from: from.into() })
    }
}
