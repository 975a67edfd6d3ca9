//! `allow` and `deny`: which packages, and which versions of them.

use std::collections::BTreeMap;
use std::str::FromStr;

use pep440_rs::VersionSpecifier;
use wildmatch::WildMatch;

use crate::error::{Error, Result};
use crate::packages::{Ecosystem, node, python};
use crate::text;

/// An `allow` or a `deny` block: entries for each ecosystem.
#[derive(Debug, Clone, Default, serde::Deserialize)]
#[serde(try_from = "BTreeMap<String, Vec<String>>")]
pub struct PackageList(Vec<(Ecosystem, Vec<Entry>)>);

/// A name or a glob, with the versions that it is limited to.
#[derive(Debug, Clone)]
pub struct Entry {
    /// As the operator wrote it.
    pub written: String,
    name: WildMatch,
    folded_name: WildMatch,
    versions: Option<Versions>,
}

#[derive(Debug, Clone)]
enum Versions {
    Python(Vec<VersionSpecifier>),
    Node(nodejs_semver::Range),
}

impl TryFrom<BTreeMap<String, Vec<String>>> for PackageList {
    type Error = Error;

    fn try_from(block: BTreeMap<String, Vec<String>>) -> Result<Self> {
        let mut lists = Vec::new();
        for (name, entries) in block {
            let ecosystem = Ecosystem::named(&name).ok_or_else(|| {
                Error::Config(format!(
                    "allow and deny take python and node, not '{}'; for another ecosystem, write a package rule",
                    text::name(&name)
                ))
            })?;
            let parse = |written: &String| {
                Entry::parse(written, ecosystem).ok_or_else(|| {
                    Error::Config(format!(
                        "'{}' is not a {name} package; write a name, which may have * and ?, as in name, \
                         name==1.2.3 (python) or name@<2 (node)",
                        text::name(written)
                    ))
                })
            };
            lists.push((ecosystem, entries.iter().map(parse).collect::<Result<_>>()?));
        }
        Ok(Self(lists))
    }
}

impl PackageList {
    /// The entries for `ecosystem`, or `None` if the block does not name it.
    pub fn entries(&self, ecosystem: Ecosystem) -> Option<&[Entry]> {
        self.0.iter().find(|(named, _)| *named == ecosystem).map(|(_, entries)| entries.as_slice())
    }

    /// Every entry, of any ecosystem.
    pub fn all(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().flat_map(|(_, entries)| entries)
    }

    /// As an allowlist: whether `name` may be asked for.
    pub fn allows(&self, ecosystem: Ecosystem, name: &str) -> bool {
        let name = ecosystem.normalise(name);
        self.entries(ecosystem)
            .is_none_or(|entries| entries.iter().any(|entry| entry.name.matches(&name)))
    }

    /// As a denylist: the entries about `name`. npm's names differ by case, but are denied in any.
    pub fn about(&self, ecosystem: Ecosystem, name: &str) -> impl Iterator<Item = &Entry> {
        let name = ecosystem.normalise(name).to_lowercase();
        self.entries(ecosystem)
            .into_iter()
            .flatten()
            .filter(move |entry| entry.folded_name.matches(&name))
    }

    /// As a denylist: the entry that denies `version` of `name`, or with none, all its versions.
    pub fn denies(
        &self,
        ecosystem: Ecosystem,
        name: &str,
        version: Option<&str>,
    ) -> Option<&Entry> {
        self.about(ecosystem, name).find(|entry| entry.covers(version))
    }
}

impl Entry {
    fn parse(written: &str, ecosystem: Ecosystem) -> Option<Self> {
        let (name, versions) = match ecosystem {
            Ecosystem::Python => {
                let (name, versions) = written
                    .split_at(written.find(['=', '<', '>', '!', '~']).unwrap_or(written.len()));
                let specifiers = python::parse_specifiers(&versions.replace(' ', "")).ok()?;
                (name, (!specifiers.is_empty()).then_some(Versions::Python(specifiers)))
            }
            Ecosystem::Node => match node::split_selector(written) {
                (name, Some(range)) if node::is_range(range) => {
                    (name, Some(Versions::Node(range.parse().ok()?)))
                }
                (_, Some(_)) => return None,
                (name, None) => (name, None),
            },
        };
        let name = ecosystem.normalise(name.trim());
        let punctuation = if ecosystem == Ecosystem::Node { "*?._-@/" } else { "*?-" };
        if name.is_empty()
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        {
            return None;
        }
        Some(Self {
            written: written.to_owned(),
            name: WildMatch::new(&name),
            folded_name: WildMatch::new(&name.to_lowercase()),
            versions,
        })
    }

    /// Whether the entry is about only some versions.
    pub fn has_versions(&self) -> bool {
        self.versions.is_some()
    }

    /// A version that cannot be read counts as covered.
    fn covers(&self, version: Option<&str>) -> bool {
        match (&self.versions, version) {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(Versions::Python(specifiers)), Some(version)) => {
                pep440_rs::Version::from_str(version).ok().is_none_or(|version| {
                    // PEP 440 leaves 2.0rc1 out of <2.0, which would let it past a denial of what is older.
                    let is_below = |specifier: &VersionSpecifier| {
                        *specifier.operator() == pep440_rs::Operator::LessThan
                            && version < *specifier.version()
                    };
                    specifiers
                        .iter()
                        .all(|specifier| specifier.contains(&version) || is_below(specifier))
                })
            }
            (Some(Versions::Node(range)), Some(version)) => nodejs_semver::Version::parse(version)
                .ok()
                .is_none_or(|version| range.satisfies_with_prerelease(&version, true)),
        }
    }
}
