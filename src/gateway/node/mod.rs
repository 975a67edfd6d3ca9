//! The npm registry.

mod packument;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nodejs_semver::Version;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

pub use self::packument::{Packument, Release, dependency, parse};
use super::report::Hidden;
use super::rules::Rules;
use super::upstream::RawPage;
use super::{Dependency, Page};
use crate::packages::node;

/// The full document, since the abbreviated one has no dates.
pub(super) const ACCEPT: &str = "application/json";

pub(super) fn environment(address: &str, permits_scripts: bool) -> Vec<(String, String)> {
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

/// The package that `path` is about, and the file of it if it names one.
pub(super) fn route(path: &str) -> Option<(String, Option<&str>)> {
    let path = path.strip_prefix('/')?;
    let (name, filename) =
        path.split_once("/-/").map_or((path, None), |(name, file)| (name, Some(file)));
    node::is_name(name).then(|| (name.to_owned(), filename))
}

#[derive(Serialize)]
struct Document<'a> {
    name: &'a str,
    #[serde(rename = "dist-tags")]
    tags: BTreeMap<&'a str, &'a str>,
    versions: BTreeMap<&'a str, Box<RawValue>>,
}

/// The document of `name` without what `rules` hide, and with its files at `address`.
pub(super) fn filter(
    name: &str,
    raw: &RawPage,
    rules: &Rules,
    address: &str,
    hidden: &mut Hidden,
) -> Option<Page> {
    let Packument { releases, tags } = parse(name, &raw.body, &raw.url)?;
    let (mut page, mut needed) = (Page::default(), BTreeSet::new());
    let mut document = Document { name, tags: BTreeMap::new(), versions: BTreeMap::new() };
    let mut kept = Vec::new();
    for release in &releases {
        let file = &release.file;
        if let Some(reason) = rules.objection(name, file).or_else(|| objection(release, rules)) {
            hidden.hide(&file.version, reason);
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
        hidden.keep(&file.version);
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
    page.dependencies = needed
        .into_iter()
        .map(|name| Dependency { name: name.to_owned(), ..Dependency::default() })
        .collect();
    Some(Page { body: serde_json::to_vec(&document).ok()?.into(), ..page })
}

/// What a release would bring in without asking the gateway for it.
fn objection(release: &Release<'_>, rules: &Rules) -> Option<String> {
    let direct = release.dependencies.iter().find(|dependency| dependency.is_direct);
    direct
        .map(|direct| {
            format!("since it takes {} from outside the registry", crate::text::name(&direct.name))
        })
        .or_else(|| {
            let bundled =
                |name: &String| Some(format!("{}, which it bundles", rules.denial(name, None)?));
            release.bundled.iter().find_map(bundled)
        })
}
