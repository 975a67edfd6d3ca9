//! `allow`, `deny` and their like: which packages, and which versions of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use wildmatch::WildMatch;

use crate::ecosystems::{self, Ecosystem, Pattern, VersionRange};
use crate::error::{Error, ErrorCode, Result};
use crate::text;

/// A block such as `allow` or `deny`: entries for each ecosystem.
#[derive(Debug, Clone, Default, serde::Deserialize, serde::Serialize)]
#[serde(try_from = "BTreeMap<String, Vec<String>>")]
pub struct PackageList(BTreeMap<&'static str, Vec<PackagePattern>>);

/// A name or a glob, with the versions that it is limited to.
#[derive(Debug, Clone)]
pub struct PackagePattern {
    /// As the operator wrote it.
    pub written: String,
    name: WildMatch,
    folded_name: WildMatch,
    versions: Option<Arc<dyn VersionRange>>,
}

impl serde::Serialize for PackagePattern {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.written)
    }
}

impl TryFrom<BTreeMap<String, Vec<String>>> for PackageList {
    type Error = Error;

    fn try_from(block: BTreeMap<String, Vec<String>>) -> Result<Self> {
        let mut lists = BTreeMap::new();
        for (name, entries) in block {
            let ecosystem = ecosystems::named(&name).ok_or_else(|| {
                ErrorCode::BadConfig
                    .error(format!(
                        "lists of packages take {}, not '{}'",
                        ecosystems::names(),
                        text::name(&name)
                    ))
                    .with_hint("for another ecosystem, write a package rule")
            })?;
            let parse = |written: &String| {
                ecosystem.parse_pattern(written).map(|pattern| PackagePattern::new(written, pattern)).ok_or_else(|| {
                    ErrorCode::BadConfig.error(format!("'{}' is not a {name} package", text::name(written).trim_matches('"'))).with_hint("write a name, which may have * and ?, as in name, name==1.2.3 (python) or name@<2 (node)")
                })
            };
            lists.insert(ecosystem.name(), entries.iter().map(parse).collect::<Result<_>>()?);
        }
        Ok(Self(lists))
    }
}

/// Every package, none, or those listed.
#[derive(Debug, Clone, serde::Deserialize, serde::Serialize)]
#[serde(untagged, try_from = "WrittenChoice")]
pub enum Choice {
    /// `true` or `false`.
    All(bool),
    /// A bare list is of the default ecosystem's packages.
    Listed(PackageList),
}

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum WrittenChoice {
    All(bool),
    Bare(Vec<String>),
    ByEcosystem(BTreeMap<String, Vec<String>>),
}

impl TryFrom<WrittenChoice> for Choice {
    type Error = Error;

    fn try_from(written: WrittenChoice) -> Result<Self> {
        match written {
            WrittenChoice::All(all) => Ok(Self::All(all)),
            WrittenChoice::Bare(names) => {
                BTreeMap::from([(ecosystems::DEFAULT.into(), names)]).try_into().map(Self::Listed)
            }
            WrittenChoice::ByEcosystem(block) => block.try_into().map(Self::Listed),
        }
    }
}

impl PackageList {
    /// The entries for `ecosystem`, or `None` if the block does not name it.
    pub fn entries(&self, ecosystem: &str) -> Option<&[PackagePattern]> {
        self.0.get(ecosystem).map(Vec::as_slice)
    }

    /// Every entry, of any ecosystem.
    pub fn all(&self) -> impl Iterator<Item = &PackagePattern> {
        self.0.values().flatten()
    }

    /// As an allowlist: whether `name` may be asked for.
    pub fn allows(&self, ecosystem: &dyn Ecosystem, name: &str) -> bool {
        let name = ecosystem.normalise(name);
        self.entries(ecosystem.name())
            .is_none_or(|entries| entries.iter().any(|entry| entry.name.matches(&name)))
    }

    /// As a list of exceptions: whether it has `version` of `name`.
    pub fn includes(&self, ecosystem: &dyn Ecosystem, name: &str, version: &str) -> bool {
        let name = ecosystem.normalise(name);
        let mut entries = self.entries(ecosystem.name()).into_iter().flatten();
        entries.any(|entry| entry.name.matches(&name) && entry.covers(Some(version)))
    }

    /// The entries for `ecosystem` as the operator wrote them, if the block names it.
    pub fn written(&self, ecosystem: &str) -> Option<String> {
        Some(format!(
            "[{}]",
            Vec::from_iter(self.entries(ecosystem)?.iter().map(|entry| entry.written.as_str()))
                .join(", ")
        ))
    }

    /// As a denylist: the entries about `name`. Case is ignored, even where names differ by it.
    pub fn about(
        &self,
        ecosystem: &dyn Ecosystem,
        name: &str,
    ) -> impl Iterator<Item = &PackagePattern> + use<'_> {
        let name = ecosystem.normalise(name).to_lowercase();
        self.entries(ecosystem.name())
            .into_iter()
            .flatten()
            .filter(move |entry| entry.folded_name.matches(&name))
    }

    /// As a denylist: the entry that denies `version` of `name`, or with none, all its versions.
    pub fn denies(
        &self,
        ecosystem: &dyn Ecosystem,
        name: &str,
        version: Option<&str>,
    ) -> Option<&PackagePattern> {
        self.about(ecosystem, name).find(|entry| entry.covers(version))
    }
}

impl PackagePattern {
    fn new(written: &str, Pattern { name, versions }: Pattern) -> Self {
        Self {
            written: written.to_owned(),
            name: WildMatch::new(&name),
            folded_name: WildMatch::new(&name.to_lowercase()),
            versions,
        }
    }

    /// Whether the entry is about only some versions.
    pub fn has_versions(&self) -> bool {
        self.versions.is_some()
    }

    fn covers(&self, version: Option<&str>) -> bool {
        self.versions
            .as_ref()
            .is_none_or(|range| version.is_some_and(|version| range.covers(version)))
    }
}
