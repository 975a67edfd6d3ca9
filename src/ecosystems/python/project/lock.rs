//! The releases that a lock file names, and their hashes. Its tool decides which of them the sandbox gets.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::{Spanned, Value};

use super::collect::Collector;
use super::manager::Manager;
use super::requirement::Requirement;
use crate::ecosystems::Digest;
use crate::ecosystems::bounded::{List, Map, read};
use crate::ecosystems::plan::Lock;
use crate::ecosystems::project::{MAX_LOCKED, Place, Reading, Size, Source, shown};
use crate::ecosystems::python::{normalise, spec, versions};

const MAX_HASHES: usize = 2000;

/// What the TOML lock files of uv, Poetry, PDM and the standard have in common.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Document {
    #[serde(alias = "packages")]
    package: Vec<Package>,
    /// A table to Poetry, and a list to the standard.
    extras: Option<Value>,
    dependency_groups: Vec<String>,
    default_groups: Vec<String>,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Metadata {
    groups: Vec<String>,
    requires_dist: Vec<Edge>,
    requires_dev: BTreeMap<String, Vec<Edge>>,
}

#[derive(Deserialize)]
struct Edge {
    name: String,
    #[serde(default)]
    extras: Vec<String>,
}

#[derive(Deserialize)]
struct Package {
    name: Spanned<String>,
    version: Option<String>,
    source: Option<BTreeMap<String, Value>>,
    directory: Option<IgnoredAny>,
    sdist: Option<File>,
    #[serde(default, alias = "files")]
    wheels: Vec<File>,
    #[serde(default)]
    metadata: Metadata,
}

#[derive(Deserialize)]
struct File {
    hash: Option<String>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

impl Package {
    fn is_from_an_index(&self) -> bool {
        let is_index = |source: &BTreeMap<String, Value>| {
            source.contains_key("registry")
                || source.get("type").and_then(Value::as_str) == Some("legacy")
        };
        self.directory.is_none() && self.source.as_ref().is_none_or(is_index)
    }

    fn hashes(&self) -> impl Iterator<Item = String> {
        self.wheels.iter().chain(&self.sdist).flat_map(|file| {
            let by_kind =
                file.hashes.iter().map(|(algorithm, value)| format!("{algorithm}:{value}"));
            file.hash.clone().into_iter().chain(by_kind)
        })
    }
}

/// A project's lock file.
#[derive(Default)]
pub(super) struct Locked {
    pub path: String,
    pub lock: Lock,
    /// The extras and the groups that it says that it has, and those that it installs unasked.
    pub extras: Vec<String>,
    pub groups: Vec<String>,
    pub default_groups: Vec<String>,
    /// The name and the extra of each direct dependency that had one, if the file says so.
    asked_extras: Option<HashSet<(String, String)>>,
}

impl Locked {
    pub fn read(path: &str, manager: Manager, collector: &Collector<'_>) -> Reading<Self> {
        let source = collector.workspace.require(path, Size::Lock)?;
        let lock = Lock { file: shown(path), ..Lock::default() };
        let mut locked = Self { path: path.into(), lock, ..Self::default() };
        if manager == Manager::Pipenv {
            let unreadable =
                "it is not JSON as Pipenv writes it; look for a merge conflict, or run pipenv lock";
            locked.add_pipenvs(&source).ok_or_else(|| source.whole().refuse(unreadable))??;
            return Ok(locked);
        }
        let document: Document = collector.workspace.toml(&source)?;
        let mut asked_extras = HashSet::new();
        for package in &document.package {
            let Metadata { requires_dist, requires_dev, .. } = &package.metadata;
            for edge in requires_dist.iter().chain(requires_dev.values().flatten()) {
                let name = normalise(&crate::text::clip(&edge.name, 256));
                asked_extras
                    .extend(edge.extras.iter().map(|extra| (name.clone(), normalise(extra))));
            }
            if let Some(version) = package.version.as_ref().filter(|_| package.is_from_an_index()) {
                let place = source.at(package.name.span().start);
                locked.add(package.name.get_ref(), version, package.hashes(), &place)?;
            }
        }
        let names = |names: &[String]| Vec::from_iter(names.iter().map(|name| normalise(name)));
        let extras = document.extras.as_ref().and_then(Value::as_array).into_iter().flatten();
        locked.extras = extras.filter_map(Value::as_str).map(normalise).collect();
        locked.default_groups = names(&document.default_groups);
        locked.groups = names(&[document.dependency_groups, document.metadata.groups].concat());
        locked.asked_extras = (manager == Manager::Uv).then_some(asked_extras);
        Ok(locked)
    }

    /// `None` if the file cannot be read.
    fn add_pipenvs(&mut self, source: &Arc<Source>) -> Option<Reading<()>> {
        let Map(sections) = serde_json::from_str::<Map<'_, 1000>>(&source.text).ok()?;
        for (_, section) in sections.into_iter().filter(|(name, _)| name != "_meta") {
            for (name, entry) in read::<Map<'_, MAX_LOCKED>>(section)?.0 {
                // The earliest form has only the pin.
                let Map(fields) = read::<Map<'_, 100>>(entry).unwrap_or_default();
                let Some(version) = read::<String>(fields.get("version").unwrap_or(&entry)) else {
                    continue;
                };
                let hashes =
                    fields.get("hashes").and_then(|list| read::<List<'_, MAX_HASHES>>(list));
                let hashes = hashes.unwrap_or_default().0.into_iter().filter_map(read);
                let added = self.add(
                    &name,
                    version.trim_start_matches('='),
                    hashes,
                    &source.of(entry.get()),
                );
                if added.is_err() {
                    return Some(added);
                }
            }
        }
        Some(Ok(()))
    }

    fn add(
        &mut self,
        name: &str,
        version: &str,
        hashes: impl Iterator<Item = String>,
        place: &Place,
    ) -> Reading<()> {
        let is_release = name.len() + version.len() <= 256
            && spec::is_name(name)
            && version.parse::<pep440_rs::Version>().is_ok();
        if !is_release {
            return Err(place.refuse(
                "a locked package needs a name and one version; make the lock file again",
            ));
        } else if self.lock.releases.len() == MAX_LOCKED
            || self.lock.versions(&normalise(name)).count() == 64
        {
            return Err(place.refuse(&format!(
                "it locks over {MAX_LOCKED} packages or 64 releases of one, which is the limit"
            )));
        }
        let strong = hashes.filter_map(|hash| Digest::try_from(hash).ok()).filter(is_strong);
        self.lock.add(&normalise(name), version.trim(), versions::key(version), strong);
        Ok(())
    }

    /// Whether it has what `wanted` asks for.
    pub fn covers(&self, wanted: &Requirement) -> bool {
        let has_extra = |extra: &String| {
            let edge = (wanted.name.clone(), extra.clone());
            self.asked_extras.as_ref().is_none_or(|asked| asked.contains(&edge))
        };
        wanted.extras.iter().all(has_extra)
            && self
                .lock
                .versions(&wanted.name)
                .any(|version| versions::satisfies(&wanted.range, version))
    }

    /// The spec of each of its releases, in order.
    pub fn pins(&self) -> impl Iterator<Item = String> + use<> {
        let pins = self.lock.releases.keys().flat_map(|name| {
            self.lock.versions(name).map(move |version| format!("{name}=={version}"))
        });
        std::collections::BTreeSet::from_iter(pins).into_iter()
    }
}

pub(super) fn is_strong(hash: &Digest) -> bool {
    !matches!(hash.algorithm(), "md5" | "sha1")
}

/// The releases that requirements files give hashes for.
pub(super) fn of_hashes(collector: &Collector<'_>) -> Lock {
    let mut lock = Lock::default();
    for wanted in collector.constraints.iter().chain(&collector.wanted) {
        if let Some(pin) = wanted.pin.as_ref().filter(|_| !wanted.hashes.is_empty()) {
            lock.add(&wanted.name, pin, versions::key(pin), wanted.hashes.iter().cloned());
            lock.file = shown(wanted.place.path());
        }
    }
    lock
}
