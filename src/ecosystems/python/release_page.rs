//! A release's page in the public index's JSON API, where Poetry looks for its files.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::{listing, versions};
use crate::ecosystems::registry::RegistryFile;

#[derive(Deserialize)]
struct Page {
    name: String,
    files: Vec<File>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct File {
    filename: String,
    url: String,
    hashes: BTreeMap<String, String>,
    requires_python: Option<String>,
    yanked: Value,
}

/// The name and the version in `url`, if it is such a page beside the simple index at `index`.
pub(super) fn route<'a>(index: &Url, url: &'a Url) -> Option<(&'a str, String)> {
    let rest = url.path().strip_prefix(index.path().strip_suffix("simple/")?)?;
    let (name, version) = rest.strip_prefix("pypi/")?.strip_suffix("/json")?.split_once('/')?;
    let version = percent_decode_str(version).decode_utf8().ok()?;
    (version.len() <= 256 && version.parse::<pep440_rs::Version>().is_ok())
        .then(|| (name, version.into()))
}

/// The page of the release of `best`, from the JSON `body` of the simple page at `address`.
///
/// It leaves the dependencies open, so that the client reads them from a file's metadata, which the gateway vets.
pub(super) fn write(body: &[u8], address: &Url, best: &RegistryFile) -> Option<Vec<u8>> {
    let version = &best.version;
    let Page { name, mut files } = serde_json::from_slice(body).ok()?;
    let key = versions::key(version);
    files.retain(|file| {
        listing::version_in(&file.filename, &name).map(versions::key).as_ref() == Some(&key)
    });
    // A lock file must have the registry's own archive, and not the wheel that is built from it.
    if let Some((archive, built)) =
        best.archive.as_ref().zip(files.iter_mut().find(|file| file.filename == best.filename))
    {
        (built.filename, built.url) = (archive.clone(), archive.clone());
        built.hashes =
            best.hashes.iter().map(|hash| (hash.algorithm().into(), hash.hex())).collect();
    }
    let is_yanked = |file: &File| file.yanked != Value::Bool(false);
    let entry = |file: &File| {
        Some(json!({
            "filename": file.filename,
            "url": address.join(&file.url).ok()?.as_str(),
            "packagetype": if file.filename.ends_with(".whl") { "bdist_wheel" } else { "sdist" },
            "digests": {"sha256": file.hashes.get("sha256").map_or("", String::as_str)},
            "yanked": is_yanked(file),
        }))
    };
    let info = json!({
        "name": name,
        "version": version,
        "summary": "",
        "requires_dist": null,
        "requires_python": files.last()?.requires_python,
        "yanked": files.iter().all(is_yanked),
    });
    Some(
        json!({"info": info, "urls": Vec::from_iter(files.iter().filter_map(entry))})
            .to_string()
            .into(),
    )
}
