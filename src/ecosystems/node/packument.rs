//! Reads a package's document from an npm registry.

use std::collections::{BTreeMap, HashMap};

use nodejs_semver::Version;
use serde::Deserialize;
use serde_json::value::RawValue;
use url::Url;

use super::spec;
use crate::ecosystems::Digest;
use crate::ecosystems::registry::{Dependency, RegistryFile};
use crate::text::pattern;

const MAX_RELEASES: usize = 50_000;
const MAX_TAGS: usize = 1000;
const MAX_MANIFEST_BYTES: usize = 1024 * 1024;
const DEPENDENCY_FIELDS: [&str; 3] = ["dependencies", "optionalDependencies", "peerDependencies"];
/// What npm needs besides, to choose and lay out a release. Nothing else reaches the sandbox.
const OTHER_FIELDS: [&str; 13] = [
    "peerDependenciesMeta",
    "bundleDependencies",
    "bundledDependencies",
    "bin",
    "directories",
    "engines",
    "os",
    "cpu",
    "libc",
    "deprecated",
    "scripts",
    "hasInstallScript",
    "_hasShrinkwrap",
];

/// A package's releases, oldest version first, and its tags.
#[derive(Debug)]
pub struct Packument<'a> {
    /// The releases that could be read.
    pub releases: Vec<Release<'a>>,
    /// Each tag's version.
    pub tags: Vec<(String, String)>,
}

/// One version of a package.
#[derive(Debug)]
pub struct Release<'a> {
    /// Its version.
    pub version: Version,
    /// Its tarball.
    pub file: RegistryFile,
    /// Its ordinary, optional and peer dependencies, each by its real name.
    pub dependencies: Vec<Dependency>,
    /// The dependencies that come inside its tarball.
    pub bundled: Vec<String>,
    pub(super) manifest: Vec<(&'a str, &'a RawValue)>,
}

#[derive(Deserialize)]
struct Document<'a> {
    #[serde(borrow, default)]
    versions: HashMap<String, &'a RawValue>,
    #[serde(default)]
    time: HashMap<String, &'a RawValue>,
    #[serde(default, rename = "dist-tags")]
    tags: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Dist {
    tarball: String,
    integrity: Option<String>,
    shasum: Option<String>,
}

/// The document of package `name`, or `None` if it is not one. Odd releases are left out.
pub fn parse<'a>(name: &str, page: &'a [u8], base: &Url) -> Option<Packument<'a>> {
    let document: Document<'a> = serde_json::from_slice(page).ok()?;
    let read = |(version, manifest): (&String, &&'a RawValue)| {
        let mut release = Release::parse(name, version, manifest, base)?;
        release.file.published = document
            .time
            .get(version)
            .and_then(|time| serde_json::from_str::<&str>(time.get()).ok()?.parse().ok());
        Some(release)
    };
    let mut releases: Vec<_> =
        document.versions.iter().filter_map(read).take(MAX_RELEASES).collect();
    releases.sort_by(|a, b| a.version.cmp(&b.version));
    Some(Packument { releases, tags: document.tags.into_iter().take(MAX_TAGS).collect() })
}

impl<'a> Release<'a> {
    fn parse(name: &str, version: &str, manifest: &'a RawValue, base: &Url) -> Option<Self> {
        let is_plain = version.len() <= 256 && pattern!(r"^[A-Za-z0-9.+-]+$").is_match(version);
        if !is_plain || manifest.get().len() > MAX_MANIFEST_BYTES {
            return None;
        }
        let fields: HashMap<String, &'a RawValue> = serde_json::from_str(manifest.get()).ok()?;
        let dist: Dist = serde_json::from_str(fields.get("dist")?.get()).ok()?;
        let mut dependencies = Vec::new();
        for list in DEPENDENCY_FIELDS
            .iter()
            .filter_map(|field| fields.get(*field))
            .filter(|list| !matches!(list.get(), "null" | "[]"))
        {
            // A list that cannot be read here could still mean something to npm.
            let list: BTreeMap<String, String> = serde_json::from_str(list.get()).ok()?;
            dependencies.extend(list.iter().map(|(name, wanted)| dependency(name, wanted)));
        }
        let bundled = match fields
            .get("bundleDependencies")
            .or(fields.get("bundledDependencies"))
            .map(|list| list.get())
        {
            Some("true") => dependencies.iter().map(|dependency| dependency.name.clone()).collect(),
            list => list.and_then(|list| serde_json::from_str(list).ok()).unwrap_or_default(),
        };
        let file = RegistryFile {
            filename: format!("{}-{version}.tgz", name.rsplit('/').next()?),
            version: version.to_owned(),
            url: base.join(&dist.tarball).ok()?,
            digest: dist
                .integrity
                .as_deref()
                .and_then(Digest::from_integrity)
                .or_else(|| Digest::from_hex("sha1", dist.shasum.as_ref()?)),
            published: None,
            is_metadata: false,
        };
        let kept = DEPENDENCY_FIELDS
            .iter()
            .chain(&OTHER_FIELDS)
            .filter_map(|field| Some((*field, *fields.get(*field)?)));
        Some(Self {
            version: Version::parse(version).ok()?,
            file,
            dependencies,
            bundled,
            manifest: kept.collect(),
        })
    }
}

/// One entry of a dependency list. An alias counts as the package that it stands for.
pub fn dependency(name: &str, wanted: &str) -> Dependency {
    let is_alias = wanted.get(..4).is_some_and(|scheme| scheme.eq_ignore_ascii_case("npm:"));
    let (name, selector) = match wanted.get(4..).filter(|_| is_alias) {
        Some(target) => spec::split_selector(target),
        None => (name, Some(wanted)),
    };
    let is_direct =
        !spec::is_name(name) || selector.is_some_and(|selector| spec::is_location(selector.trim()));
    Dependency { name: name.chars().take(256).collect(), is_direct, ..Dependency::default() }
}
