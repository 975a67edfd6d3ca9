//! `uv.lock`: a graph for every platform, which is followed from what the project wants.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;

use super::collect::Collector;
use super::locked::Pins;
use super::requirement::{self, Requirement};
use crate::ecosystems::Digest;
use crate::ecosystems::project::{MAX_GROUPS, NOT_IN_THE_REGISTRY, Reading, Source};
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
    manifest: Manifest,
    #[serde(default)]
    package: Vec<Package>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    overrides: Vec<Edge>,
}

/// What a folder of the project asked for when it was locked.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Metadata {
    requires_dist: Vec<Edge>,
    requires_dev: HashMap<String, Vec<Edge>>,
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
    #[serde(default)]
    dev_dependencies: HashMap<String, Vec<Edge>>,
    #[serde(default)]
    metadata: Metadata,
    sdist: Option<File>,
    #[serde(default)]
    wheels: Vec<File>,
}

#[derive(Deserialize)]
struct Edge {
    name: String,
    version: Option<String>,
    marker: Option<String>,
    #[serde(default, alias = "extras")]
    extra: Vec<String>,
}

#[derive(Deserialize)]
struct File {
    hash: Option<Digest>,
}

/// What the lock file has for the project's own folders, with the extras and groups that are chosen.
#[derive(Default)]
struct Own<'a> {
    /// Those extras and groups, as markers name them where some conflict.
    chosen: HashSet<String>,
    /// Each direct dependency, with its version if it has several.
    versions: HashMap<String, Option<&'a String>>,
    /// The name and the extra of each dependency that had one when it was locked.
    asked: HashSet<(String, String)>,
}

impl<'a> Own<'a> {
    fn read(
        document: &'a Document,
        collector: &Collector<'_>,
        source: &Arc<Source>,
    ) -> Reading<Self> {
        let (mut own, mut edges) = (Self::default(), Vec::new());
        let locals = collector
            .locals
            .values()
            .filter_map(|local| Some((local.project.name.clone()?, local)));
        let mut locals: HashMap<_, _> = locals.collect();
        for package in &document.package {
            let name = normalise(package.name.get_ref());
            let Some(local) = locals.remove(&name) else { continue };
            let place = source.at(package.name.span().start);
            let extras =
                local.extras.iter().map(|extra| ("extra", extra, &package.optional_dependencies));
            let groups =
                collector.groups.keys().map(|group| ("group", group, &package.dev_dependencies));
            edges.push((package.dependencies.as_slice(), place.clone()));
            for (kind, chosen, lists) in extras.chain(groups.take(MAX_GROUPS * 4)) {
                own.chosen.insert(normalise(&format!(
                    "{kind}-{}-{name}-{}",
                    name.len(),
                    text::clip(chosen, 256)
                )));
                edges.extend(lists.get(chosen).map(|list| (list.as_slice(), place.clone())));
            }
            let Metadata { requires_dist, requires_dev } = &package.metadata;
            for edge in requires_dist
                .iter()
                .chain(requires_dev.values().flatten())
                .filter(|edge| edge.name.len() <= 256)
            {
                own.asked.extend(
                    edge.extra.iter().map(|extra| (normalise(&edge.name), normalise(extra))),
                );
            }
        }
        for (edge, place) in
            edges.iter().flat_map(|(list, place)| list.iter().map(move |edge| (edge, place)))
        {
            if requirement::applies_with(
                &own.chosen,
                edge.marker.as_deref(),
                place,
                collector.platform,
            )? {
                own.versions.insert(
                    normalise(&edge.name),
                    edge.version.as_ref().filter(|version| version.len() <= MAX_VERSION_BYTES),
                );
            }
        }
        Ok(own)
    }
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
    let own = Own::read(&document, collector, source)?;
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
    // An override can take a dependency away.
    collector.wanted.retain(|wanted| {
        !pins.overridden.contains(&wanted.name) || own.versions.contains_key(&wanted.name)
    });
    let range = |wanted: &Requirement| match own.versions.get(&wanted.name) {
        Some(Some(version)) => format!("=={version}"),
        _ => wanted.range.clone(),
    };
    let mut queue = Vec::from_iter(
        collector.wanted.iter().map(|wanted| (wanted.name.clone(), range(wanted), &wanted.extras)),
    );
    let mut followed = HashSet::new();
    while let Some((name, range, extras)) = queue.pop() {
        let choices = releases.get(&name).map(Vec::as_slice).unwrap_or_default();
        let fits = |(_, package): &&(usize, &Package)| {
            (choices.len() == 1 && pins.overridden.contains(&name))
                || versions::satisfies(&range, &package.version)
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
            // An extra that needs nothing is not listed either, but then the lock file shows that it was asked for.
            if let Some(extra) = extra.filter(|extra| {
                edges.is_none() && !own.asked.contains(&(name.clone(), normalise(extra)))
            }) {
                pins.doubt.get_or_insert_with(|| {
                    format!("it lacks the extra {} of {}", text::name(extra), text::name(&name))
                });
            }
            for edge in edges.into_iter().flatten() {
                if requirement::applies_with(&own.chosen, edge.marker.as_deref(), &place, platform)?
                {
                    let range = edge.version.as_ref().map(|version| format!("=={version}"));
                    queue.push((normalise(&edge.name), range.unwrap_or_default(), &edge.extra));
                }
            }
        }
    }
    Ok(pins)
}
