//! `pylock.toml`, the standard lock file (PEP 751).

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;

use super::collect::{Collector, Entry};
use super::locked::Pins;
use super::requirement;
use crate::ecosystems::Digest;
use crate::ecosystems::project::{self, NOT_IN_THE_REGISTRY, Reading, Source, parent};
use crate::ecosystems::python::normalise;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Document {
    lock_version: Spanned<String>,
    requires_python: Option<Spanned<String>>,
    environments: Option<Spanned<Vec<String>>>,
    #[serde(default)]
    extras: Vec<String>,
    #[serde(default)]
    dependency_groups: Vec<String>,
    #[serde(default)]
    default_groups: Vec<String>,
    #[serde(default)]
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: Spanned<String>,
    version: Option<String>,
    marker: Option<String>,
    vcs: Option<IgnoredAny>,
    archive: Option<IgnoredAny>,
    directory: Option<Directory>,
    sdist: Option<File>,
    #[serde(default)]
    wheels: Vec<File>,
}

#[derive(Deserialize)]
struct Directory {
    path: String,
}

#[derive(Deserialize)]
struct File {
    hashes: BTreeMap<String, String>,
}

/// Reads what is locked for `groups`. Unless it `is_alone`, the project's own groups can be among them.
pub(super) fn read(
    source: &Arc<Source>,
    groups: &[String],
    is_alone: bool,
    collector: &mut Collector<'_>,
) -> Reading<Pins> {
    let document: Document = collector.workspace.toml(source)?;
    if !document.lock_version.get_ref().starts_with("1.") {
        return Err(source
            .at(document.lock_version.span().start)
            .refuse("only lock-version 1 can be read; export a requirements file"));
    } else if let Some(range) = &document.requires_python {
        collector.check_python(range.get_ref(), &source.at(range.span().start))?;
    }
    let listed = || {
        document.extras.iter().chain(&document.dependency_groups).chain(&document.default_groups)
    };
    for group in groups {
        let is_listed = listed().any(|listed| normalise(listed) == normalise(group));
        if is_alone && !is_listed {
            return Err(project::unknown_group(group, listed().map(String::as_str)));
        } else if !is_listed {
            collector.add_groups(std::slice::from_ref(group))?;
        }
    }
    let chosen =
        groups.iter().chain(&document.default_groups).map(|group| normalise(group)).collect();
    let platform = collector.platform;
    if let Some(environments) =
        document.environments.as_ref().filter(|listed| !listed.get_ref().is_empty())
    {
        let place = source.at(environments.span().start);
        let suits = environments
            .get_ref()
            .iter()
            .map(|marker| requirement::applies(Some(marker), &place, platform));
        if !suits.collect::<Reading<Vec<_>>>()?.contains(&true) {
            return Err(place.refuse("it was made for other platforms than the sandbox's; make it again for Linux, or name pyproject.toml"));
        }
    }
    let mut pins = Pins::new(&source.path);
    for package in &document.packages {
        let place = source.at(package.name.span().start);
        if !requirement::applies_with(&chosen, package.marker.as_deref(), &place, platform)? {
            continue;
        } else if package.vcs.or(package.archive).is_some() {
            return Err(place.refuse(NOT_IN_THE_REGISTRY));
        } else if let Some(Directory { path }) = &package.directory {
            let folder = collector
                .workspace
                .resolve(parent(&source.path), path)
                .ok_or_else(|| place.refuse("that folder is outside the workspace"))?;
            collector.add_entry(&Entry::Folder { folder, extras: Vec::new(), place }, None)?;
            continue;
        }
        let mut hashes = Vec::new();
        for file in package.wheels.iter().chain(&package.sdist) {
            let known = file
                .hashes
                .iter()
                .filter_map(|(algorithm, value)| Digest::from_hex(algorithm, value));
            let strongest =
                known.max_by_key(|hash| (hash.algorithm() == "sha256", hash.hex().len()));
            hashes.push(strongest.ok_or_else(|| {
                place.refuse("one of its files has no sha256 hash; make the lock file again")
            })?);
        }
        if !pins.add(
            package.name.get_ref(),
            package.version.as_deref().unwrap_or_default(),
            hashes,
            &place,
        )? {
            return Err(place.refuse("the package is locked twice for this sandbox; ask for fewer groups, or make the lock file again"));
        }
    }
    Ok(pins)
}
