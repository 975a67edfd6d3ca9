//! The Python simple index, for pip and uv.

mod listing;
mod metadata;

use std::fmt::Write;
use std::sync::Arc;

pub use self::listing::{Link, parse_html, parse_json};
pub(super) use self::metadata::dependencies;
pub use self::metadata::requirement;
use super::report::Hidden;
use super::rules::Rules;
use super::upstream::RawPage;
use super::{Listed, Page};
use crate::packages::{Ecosystem, python};

/// JSON is preferred because it has dates.
pub(super) const ACCEPT: &str = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1";
pub(super) const METADATA_SUFFIX: &str = ".metadata";

pub(super) fn environment(address: &str) -> Vec<(String, String)> {
    let index = format!("{address}/simple/");
    // A file is verified whole before its first byte is sent, so installers must wait for it.
    let patient = "86400";
    [
        ("PIP_INDEX_URL", index.as_str()),
        ("PIP_CONFIG_FILE", "/dev/null"),
        ("PIP_EXTRA_INDEX_URL", ""),
        ("PIP_FIND_LINKS", ""),
        ("PIP_NO_CACHE_DIR", "1"),
        ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
        ("PIP_RETRIES", "0"),
        ("PIP_TIMEOUT", patient),
        ("PIP_DEFAULT_TIMEOUT", patient),
        ("PYTHONSAFEPATH", "1"),
        ("UV_DEFAULT_INDEX", &index),
        ("UV_INDEX_URL", &index),
        ("UV_INDEX", ""),
        ("UV_EXTRA_INDEX_URL", ""),
        ("UV_NO_CONFIG", "1"),
        ("UV_NO_CACHE", "1"),
        ("UV_HTTP_RETRIES", "0"),
        ("UV_HTTP_TIMEOUT", patient),
    ]
    .map(|(name, value)| (name.to_owned(), value.to_owned()))
    .into()
}

/// The package that `path` is about, and the file of it if it names one.
pub(super) fn route(path: &str) -> Option<(String, Option<&str>)> {
    let rest = path.strip_prefix("/simple/")?;
    let (name, filename) = rest.split_once('/').unwrap_or((rest, ""));
    (python::is_name(name) && name.len() <= 256).then(|| {
        (Ecosystem::Python.normalise(name), Some(filename).filter(|name| !name.is_empty()))
    })
}

/// The page of `name` without what `rules` hide. It is HTML, which every pip and uv reads.
pub(super) fn filter(
    name: &str,
    raw: &RawPage,
    rules: &Rules,
    hidden: &mut Hidden,
) -> Option<Page> {
    let mut links = if raw.is_json {
        parse_json(name, &raw.body, &raw.url)?
    } else {
        parse_html(name, &raw.body, &raw.url)
    };
    links.sort_by_cached_key(|link| link.file.version.parse::<pep440_rs::Version>().ok());
    let (mut page, mut html) = (Page::default(), String::from("<!DOCTYPE html>\n<html><body>\n"));
    for Link { file, metadata, requires_python, yanked } in links {
        let needs_a_build = || {
            (!file.filename.ends_with(".whl") && !rules.permits_scripts())
                .then(|| "by install_scripts: false, since there is no wheel".to_owned())
        };
        if let Some(reason) = rules.objection(name, &file).or_else(needs_a_build) {
            hidden.hide(&file.version, reason);
            continue;
        } else if page.files.contains_key(&file.filename) {
            continue;
        }
        hidden.keep(&file.version);
        let attributes = [
            ("href", Some(format!("{}#{}", file.filename, file.digest.as_ref()?.joined_by('=')))),
            ("data-core-metadata", metadata.as_ref().map(|digest| digest.joined_by('='))),
            ("data-requires-python", requires_python),
            ("data-yanked", yanked),
        ];
        html.push_str("<a");
        for (attribute, value) in
            attributes.iter().filter_map(|(attribute, value)| Some((attribute, value.as_ref()?)))
        {
            let escaped = value
                .replace('&', "&amp;")
                .replace('"', "&quot;")
                .replace('<', "&lt;")
                .replace('>', "&gt;");
            write!(html, " {attribute}=\"{escaped}\"").ok()?;
        }
        writeln!(html, ">{}</a><br>", file.filename).ok()?;
        let metadata = metadata.map(|digest| {
            let mut url = file.url.clone();
            url.set_path(&format!("{}{METADATA_SUFFIX}", file.url.path()));
            Listed {
                filename: format!("{}{METADATA_SUFFIX}", file.filename),
                url,
                digest: Some(digest),
                ..file.clone()
            }
        });
        for listed in [Some(file), metadata].into_iter().flatten().map(Arc::new) {
            page.files.insert(listed.filename.clone(), Arc::clone(&listed));
            page.newest = Some(listed);
        }
    }
    html.push_str("</body></html>\n");
    Some(Page { body: html.into(), ..page })
}
