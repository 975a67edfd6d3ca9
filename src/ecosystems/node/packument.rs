//! Reads a package's document from an npm registry.

use std::collections::{BTreeMap, HashSet};

use nodejs_semver::Version;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::spec;
use crate::ecosystems::Digest;
use crate::ecosystems::bounded::{List, Map, read};
use crate::ecosystems::registry::{
    Dependency, MAX_DEPENDENCIES, MAX_FILES, Platform, RegistryFile,
};
use crate::text::pattern;

const MAX_TAGS: usize = 1000;
const MAX_FIELDS: usize = 1000;
const MAX_MANIFEST_BYTES: usize = 1024 * 1024;
const MAX_TEXT_BYTES: usize = 256;
const MAX_URL_BYTES: usize = 4096;
const BUNDLE_FIELDS: [&str; 2] = ["bundleDependencies", "bundledDependencies"];
/// What npm needs to choose and lay out a release. Nothing else reaches the sandbox.
const KEPT_FIELDS: [&str; 16] = [
    "dependencies",
    "optionalDependencies",
    "peerDependencies",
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

#[derive(Deserialize)]
pub(super) struct Packument<'a> {
    #[serde(borrow)]
    versions: Option<Map<'a, MAX_FILES>>,
    time: Option<Map<'a, { 2 * MAX_FILES }>>,
    #[serde(rename = "dist-tags")]
    tags: Option<Map<'a, MAX_FILES>>,
}

#[derive(Deserialize)]
struct Dist {
    tarball: String,
    integrity: Option<String>,
    shasum: Option<String>,
}

impl<'a> Packument<'a> {
    /// Each release's version and unread manifest, oldest first. One with an odd version is left out.
    pub fn releases(&self) -> Vec<(Version, &str, &'a RawValue)> {
        let is_plain = |version: &str| {
            version.len() <= MAX_TEXT_BYTES && pattern!(r"^[A-Za-z0-9.+-]+$").is_match(version)
        };
        let mut releases: Vec<_> = (self.versions.iter().flat_map(|versions| &versions.0))
            .filter(|(version, _)| is_plain(version))
            .filter_map(|(version, manifest)| {
                Some((Version::parse(version).ok()?, version.as_str(), *manifest))
            })
            .collect();
        releases.sort_by(|a, b| a.0.cmp(&b.0));
        releases
    }

    pub fn published(&self, version: &str) -> Option<jiff::Timestamp> {
        read::<&str>(self.time.as_ref()?.0.get(version)?)?.parse().ok()
    }

    /// `latest` comes first, so that no number of other tags can push it out.
    pub fn tags(&self) -> impl Iterator<Item = (&str, Version)> {
        let tags = self
            .tags
            .iter()
            .flat_map(|tags| &tags.0)
            .filter(|(tag, _)| tag.len() <= MAX_TEXT_BYTES);
        (tags
            .clone()
            .filter(|(tag, _)| *tag == "latest")
            .chain(tags.filter(|(tag, _)| *tag != "latest")))
        .filter_map(|(tag, version)| {
            Some((tag.as_str(), Version::parse(read::<&str>(version)?).ok()?))
        })
        .take(MAX_TAGS)
    }
}

/// The fields of one release.
pub(super) struct Manifest<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Manifest<'a> {
    pub fn parse(json: &'a str) -> Option<Self> {
        let fields: Map<'a, MAX_FIELDS> =
            (json.len() <= MAX_MANIFEST_BYTES).then(|| serde_json::from_str(json).ok())??;
        Some(Self(fields.0))
    }

    fn field(&self, name: &str) -> Option<&'a RawValue> {
        self.0
            .get(name)
            .copied()
            .filter(|value| !matches!(value.get(), "null" | "false" | "[]" | "\"\""))
    }

    /// The fields that are passed on to npm.
    pub fn kept(&self) -> BTreeMap<&'static str, &'a RawValue> {
        KEPT_FIELDS.iter().filter_map(|name| Some((*name, *self.0.get(*name)?))).collect()
    }

    /// Fills in what the manifest says of the release's tarball.
    pub fn describe(&self, file: &mut RegistryFile, platform: &Platform) -> Option<()> {
        let dist =
            read::<Dist>(self.field("dist")?).filter(|dist| dist.tarball.len() <= MAX_URL_BYTES)?;
        let integrity = dist
            .integrity
            .as_deref()
            .and_then(Digest::from_integrity)
            .filter(|digest| digest.algorithm() != "md5");
        let shasum = dist.shasum.and_then(|value| Digest::from_hex("sha1", &value));
        file.hashes = integrity.into_iter().chain(shasum).collect();
        file.url = dist.tarball;
        file.is_discouraged = self.field("deprecated").is_some();
        file.is_usable = ["os", "cpu", "libc"].iter().all(|key| self.suits(key, platform));
        let scripts =
            self.field("scripts").and_then(read::<Map<'_, MAX_FIELDS>>).unwrap_or_default();
        file.has_scripts = self.field("hasInstallScript").is_some()
            || ["preinstall", "install", "postinstall"]
                .iter()
                .any(|name| scripts.0.contains_key(*name));
        Some(())
    }

    /// Whether the platform's `key` is among those that the manifest lists, where `!name` excludes one.
    fn suits(&self, key: &str, platform: &Platform) -> bool {
        let listed = self
            .field(key)
            .and_then(|list| read::<Vec<&str>>(list).or_else(|| Some(vec![read(list)?])));
        let own = if key == "os" { Some("linux") } else { platform.get(key).map(String::as_str) };
        let (Some(listed), Some(own)) = (listed, own) else { return true };
        !listed.iter().any(|entry| entry.strip_prefix('!') == Some(own))
            && (listed.iter().all(|entry| entry.starts_with('!'))
                || listed.contains(&own)
                || listed == ["any"])
    }

    /// Its ordinary, optional and peer dependencies, by the names that it gives them.
    ///
    /// `None` if a list cannot be read, since that could still mean something to npm.
    pub fn dependencies(&self) -> Option<Vec<DependencyEntry>> {
        let optional_peers = self
            .field("peerDependenciesMeta")
            .and_then(read::<Map<'_, MAX_DEPENDENCIES>>)
            .unwrap_or_default();
        let mut listed = Vec::new();
        for field in ["dependencies", "optionalDependencies", "peerDependencies"] {
            let Some(list) = self.field(field) else { continue };
            for (alias, wanted) in read::<Map<'_, MAX_DEPENDENCIES>>(list)?.0 {
                let is_optional =
                    |meta: &&RawValue| read::<PeerMeta>(meta).is_some_and(|meta| meta.optional);
                let is_passive = field == "peerDependencies"
                    && optional_peers.0.get(&alias).is_some_and(is_optional);
                let dependency =
                    Dependency { is_passive, ..dependency(&alias, &read::<String>(wanted)?) };
                listed.push(DependencyEntry { dependency, alias, is_inside: false });
            }
        }
        // A folder that comes inside the tarball is never fetched.
        let bundled: HashSet<_> = self.bundled(&listed)?.into_iter().collect();
        for entry in &mut listed {
            if entry.dependency.range.starts_with("file:") && bundled.contains(&entry.alias) {
                entry.dependency.direct = None;
                entry.is_inside = true;
            }
        }
        Some(listed)
    }

    /// The names of the folders that come inside its tarball, or `None` if that cannot be read.
    pub fn bundled(&self, dependencies: &[DependencyEntry]) -> Option<Vec<String>> {
        let mut names = Vec::new();
        for list in BUNDLE_FIELDS.iter().filter_map(|field| self.field(field)) {
            if list.get() == "true" {
                names.extend(dependencies.iter().map(|listed| listed.alias.clone()));
            } else if let Some(map) = read::<Map<'_, MAX_DEPENDENCIES>>(list) {
                names.extend(map.0.into_keys());
            } else {
                for name in read::<List<'_, MAX_DEPENDENCIES>>(list)?.0 {
                    names.push(read(name)?);
                }
            }
        }
        Some(names)
    }

    /// Whether its tarball brings in packages that the manifest does not account for.
    pub fn has_more_inside(&self) -> bool {
        BUNDLE_FIELDS.iter().chain(&["_hasShrinkwrap"]).any(|field| self.field(field).is_some())
    }
}

#[derive(Deserialize)]
struct PeerMeta {
    optional: bool,
}

/// One entry of a dependency list.
pub(super) struct DependencyEntry {
    /// The name of the folder that it is installed in.
    pub alias: String,
    pub dependency: Dependency,
    /// Whether it is a folder that comes inside the tarball.
    pub is_inside: bool,
}

/// Reads `"name": "wanted"`. An alias counts as the package that it stands for.
pub(super) fn dependency(name: &str, wanted: &str) -> Dependency {
    let is_alias = wanted.get(..4).is_some_and(|scheme| scheme.eq_ignore_ascii_case("npm:"));
    let (name, selector) = match wanted.get(4..).filter(|_| is_alias) {
        Some(target) => spec::split_selector(target),
        None => (name, Some(wanted)),
    };
    let range = selector.unwrap_or_default().trim();
    Dependency {
        name: name.chars().take(MAX_TEXT_BYTES).collect(),
        range: if range.len() > MAX_TEXT_BYTES { String::new() } else { range.to_owned() },
        direct: (!spec::is_name(name) || spec::is_location(range))
            .then_some("outside the registry"),
        ..Dependency::default()
    }
}
