//! `uv.lock`: a graph for every platform, which is followed from what the project wants.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;

use super::collect::Collector;
use super::locked::Pins;
use super::requirement;
use crate::ecosystems::Digest;
use crate::ecosystems::project::{NOT_IN_THE_REGISTRY, Reading, Source};
use crate::ecosystems::python::{normalise, versions};
use crate::text;

/// The most releases of one package, each for other platforms.
const MAX_FORKS: usize = 16;
const MAX_VERSION_BYTES: usize = 128;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Document {
    version: Spanned<i64>,
    #[serde(default)]
    conflicts: Vec<IgnoredAny>,
    #[serde(default)]
    manifest: Manifest,
    #[serde(default)]
    package: Vec<Package>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    overrides: Vec<Edge>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Package {
    name: Spanned<String>,
    #[serde(default)]
    version: String,
    source: Spanned<BTreeMap<String, IgnoredAny>>,
    #[serde(default)]
    resolution_markers: Vec<String>,
    #[serde(default)]
    dependencies: Vec<Edge>,
    #[serde(default)]
    optional_dependencies: HashMap<String, Vec<Edge>>,
    sdist: Option<File>,
    #[serde(default)]
    wheels: Vec<File>,
}

#[derive(Deserialize)]
struct Edge {
    name: String,
    version: Option<String>,
    marker: Option<String>,
    #[serde(default)]
    extra: Vec<String>,
}

#[derive(Deserialize)]
struct File {
    hash: Option<Digest>,
}

pub(super) fn read(source: &Arc<Source>, collector: &mut Collector<'_>) -> Reading<Pins> {
    collector.settle()?;
    let (document, platform): (Document, _) =
        (collector.workspace.toml(source)?, collector.platform);
    if *document.version.get_ref() != 1 {
        return Err(source
            .at(document.version.span().start)
            .refuse("only version 1 of uv.lock can be read; export a pylock.toml with uv"));
    }
    let mut releases: HashMap<String, Vec<(usize, &Package)>> = HashMap::new();
    for (index, package) in document.package.iter().enumerate() {
        let place = source.at(package.name.span().start);
        if package.version.len() > MAX_VERSION_BYTES {
            return Err(place.refuse("its version is too long to be one; make the lock file again"));
        }
        let forks = package
            .resolution_markers
            .iter()
            .map(|marker| requirement::applies(Some(marker), &place, platform));
        let known = releases.entry(normalise(package.name.get_ref())).or_default();
        if known.len() < MAX_FORKS
            && (package.resolution_markers.is_empty()
                || forks.collect::<Reading<Vec<_>>>()?.contains(&true))
        {
            known.push((index, package));
        }
    }
    let mut pins = Pins::new(&source.path);
    pins.overridden =
        document.manifest.overrides.iter().map(|edge| normalise(&edge.name)).collect();
    // Its markers then name extras in a form of uv's own.
    pins.doubt =
        (!document.conflicts.is_empty()).then(|| "it declares conflicting extras or groups".into());
    let mut queue = Vec::from_iter(
        collector
            .wanted
            .iter()
            .map(|wanted| (wanted.name.clone(), wanted.range.clone(), &wanted.extras)),
    );
    let mut followed = HashSet::new();
    while let Some((name, range, extras)) = queue.pop() {
        let choices = releases.get(&name).map(Vec::as_slice).unwrap_or_default();
        let fits = |(_, package): &&(usize, &Package)| {
            pins.overridden.contains(&name) || versions::satisfies(&range, &package.version)
        };
        let Some((index, package)) =
            choices.iter().rev().find(fits).filter(|_| collector.local_named(&name).is_none())
        else {
            if collector.local_named(&name).is_none() {
                pins.doubt.get_or_insert_with(|| {
                    format!("it has no release of {} that fits", text::name(&name))
                });
            }
            continue;
        };
        let place = source.at(package.name.span().start);
        if !package.source.get_ref().contains_key("registry") {
            return Err(source.at(package.source.span().start).refuse(NOT_IN_THE_REGISTRY));
        }
        for extra in [None]
            .into_iter()
            .chain(extras.iter().map(Some))
            .filter(|extra| followed.insert((*index, *extra)))
        {
            if extra.is_none() {
                let hashes = package
                    .wheels
                    .iter()
                    .chain(&package.sdist)
                    .filter_map(|file| file.hash.clone());
                if !pins.add(&name, &package.version, hashes.collect(), &place)? {
                    pins.doubt.get_or_insert_with(|| {
                        format!("it has two releases of {} for this sandbox", text::name(&name))
                    });
                }
            }
            let edges = extra.map_or(Some(&package.dependencies), |extra| {
                package.optional_dependencies.get(extra)
            });
            for edge in edges.into_iter().flatten() {
                if requirement::applies(edge.marker.as_deref(), &place, platform)? {
                    let range = edge.version.as_ref().map(|version| format!("=={version}"));
                    queue.push((normalise(&edge.name), range.unwrap_or_default(), &edge.extra));
                }
            }
        }
    }
    Ok(pins)
}
