//! The npm registry.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

use nodejs_semver::Version;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::{Packument, Release, parse, spec};
use crate::ecosystems::registry::{Dependency, Filter, Page, Protocol, RawPage};

pub(super) struct NpmRegistry;

impl Protocol for NpmRegistry {
    /// The full document, since the abbreviated one has no dates.
    fn accept(&self) -> &'static str {
        "application/json"
    }

    fn page_path(&self, name: &str) -> String {
        name.replace('/', "%2f")
    }

    fn well_known_package(&self) -> &'static str {
        "is-number"
    }

    fn index_options(&self) -> &'static [&'static str] {
        &["--registry"]
    }

    fn environment(&self, address: &str, permits_scripts: bool) -> Vec<(String, String)> {
        environment(address, permits_scripts)
    }

    fn route<'a>(&self, path: &'a str) -> Option<(String, Option<&'a str>)> {
        let path = path.strip_prefix('/')?;
        let (name, filename) =
            path.split_once("/-/").map_or((path, None), |(name, file)| (name, Some(file)));
        spec::is_name(name).then(|| (name.to_owned(), filename))
    }

    fn requested(&self, spec: &str) -> Option<Dependency> {
        Some(Dependency { name: spec::parse(spec).ok()?.name.into(), ..Dependency::default() })
    }

    fn filter(
        &self,
        name: &str,
        raw: &RawPage,
        filter: &mut dyn Filter,
        address: &str,
    ) -> Option<Page> {
        page(name, raw, filter, address)
    }

    fn dependencies(&self, _: &str, _: &File) -> std::io::Result<Vec<Dependency>> {
        Ok(Vec::new())
    }

    fn was_installed(&self, _: &str) -> Box<dyn Fn(&str, &str) -> bool> {
        Box::new(|_, _| true)
    }
}

fn environment(address: &str, permits_scripts: bool) -> Vec<(String, String)> {
    let settings = [
        ("registry", format!("{address}/")),
        ("ignore_scripts", (!permits_scripts).to_string()),
        // The port differs each time, so no lock file may hold it or be followed to another host.
        ("omit_lockfile_registry_resolved", "true".into()),
        ("replace_registry_host", "always".into()),
        // Otherwise a file in npm's own cache would miss the receipt.
        ("prefer_online", "true".into()),
        ("noproxy", "127.0.0.1".into()),
        ("audit", "false".into()),
        ("fund", "false".into()),
        ("update_notifier", "false".into()),
        ("fetch_retries", "0".into()),
        ("fetch_timeout", "86400000".into()),
    ];
    // npm reads both spellings, and an image may have set either.
    let names =
        |key: &str| [format!("npm_config_{key}"), format!("NPM_CONFIG_{}", key.to_uppercase())];
    settings.iter().flat_map(|(key, value)| names(key).map(|name| (name, value.clone()))).collect()
}

#[derive(Serialize)]
struct Document<'a> {
    name: &'a str,
    #[serde(rename = "dist-tags")]
    tags: BTreeMap<&'a str, &'a str>,
    versions: BTreeMap<&'a str, Box<RawValue>>,
}

/// The document of `name` without what `filter` hides, and with its files at `address`.
fn page(name: &str, raw: &RawPage, filter: &mut dyn Filter, address: &str) -> Option<Page> {
    let Packument { releases, tags } = parse(name, &raw.body, &raw.url)?;
    let (mut page, mut needed) = (Page::default(), BTreeSet::new());
    let mut document = Document { name, tags: BTreeMap::new(), versions: BTreeMap::new() };
    let mut kept = Vec::new();
    for release in &releases {
        let file = &release.file;
        if !filter.keep(file, hide_reason(release, filter)) {
            continue;
        }
        let dist = serde_json::json!({
            "tarball": format!("{address}/{name}/-/{}", file.filename),
            "integrity": file.digest.as_ref()?.integrity(),
        });
        let own = [
            ("name", to_raw_value(name).ok()?),
            ("version", to_raw_value(&file.version).ok()?),
            ("dist", to_raw_value(&dist).ok()?),
        ];
        let fields = release
            .manifest
            .iter()
            .map(|(key, value)| (*key, *value))
            .chain(own.iter().map(|(key, value)| (*key, &**value)));
        document
            .versions
            .insert(&file.version, to_raw_value(&fields.collect::<BTreeMap<_, _>>()).ok()?);
        needed.extend(release.dependencies.iter().map(|dependency| dependency.name.as_str()));
        page.files.insert(file.filename.clone(), Arc::new(file.clone()));
        kept.push(release);
    }
    // A tag on a hidden version moves down to the nearest one of its kind.
    for (tag, tagged) in &tags {
        let Ok(tagged) = Version::parse(tagged) else { continue };
        let at_most = kept.split_at(kept.partition_point(|release| release.version <= tagged)).0;
        if let Some(release) = at_most
            .iter()
            .rfind(|release| tagged.is_prerelease() || !release.version.is_prerelease())
        {
            document.tags.insert(tag, &release.file.version);
        }
    }
    page.dependencies = Some(
        needed
            .into_iter()
            .map(|name| Dependency { name: name.to_owned(), ..Dependency::default() })
            .collect(),
    );
    Some(Page {
        content_type: "application/json",
        body: serde_json::to_vec(&document).ok()?.into(),
        ..page
    })
}

/// Hides a release that would bring in a package without asking the gateway for it.
fn hide_reason(release: &Release<'_>, filter: &dyn Filter) -> Option<String> {
    let direct = release.dependencies.iter().find(|dependency| dependency.is_direct);
    direct
        .map(|direct| {
            format!("since it takes {} from outside the registry", crate::text::name(&direct.name))
        })
        .or_else(|| {
            let bundled =
                |name: &String| Some(format!("{}, which it bundles", filter.denial(name)?));
            release.bundled.iter().find_map(bundled)
        })
}
