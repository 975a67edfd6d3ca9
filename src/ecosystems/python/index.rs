//! The Python simple index, for pip and uv.

use std::collections::HashSet;
use std::fmt::Write;
use std::fs::File;
use std::sync::Arc;

use super::{Link, metadata, normalise, parse_html, parse_json, spec};
use crate::ecosystems::registry::{Dependency, Filter, Page, Protocol, RawPage, RegistryFile};

pub(super) const METADATA_SUFFIX: &str = ".metadata";

pub(super) struct SimpleIndex;

impl Protocol for SimpleIndex {
    /// JSON is preferred because it has dates.
    fn accept(&self) -> &'static str {
        "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
    }

    fn page_path(&self, name: &str) -> String {
        format!("{name}/")
    }

    fn well_known_package(&self) -> &'static str {
        "pip"
    }

    fn index_options(&self) -> &'static [&'static str] {
        &[
            "-i",
            "--index",
            "--index-url",
            "--default-index",
            "--extra-index-url",
            "-f",
            "--find-links",
        ]
    }

    fn environment(&self, address: &str, _: bool) -> Vec<(String, String)> {
        environment(address)
    }

    fn route<'a>(&self, path: &'a str) -> Option<(String, Option<&'a str>)> {
        let rest = path.strip_prefix("/simple/")?;
        let (name, filename) = rest.split_once('/').unwrap_or((rest, ""));
        (spec::is_name(name) && name.len() <= 256)
            .then(|| (normalise(name), Some(filename).filter(|name| !name.is_empty())))
    }

    fn requested(&self, spec: &str) -> Option<Dependency> {
        metadata::requirement(spec)
    }

    fn filter(&self, name: &str, raw: &RawPage, filter: &mut dyn Filter, _: &str) -> Option<Page> {
        page(name, raw, filter)
    }

    fn dependencies(&self, filename: &str, file: &File) -> std::io::Result<Vec<Dependency>> {
        metadata::dependencies(filename, file)
    }

    fn was_installed(&self, output: &str) -> Box<dyn Fn(&str, &str) -> bool> {
        let summaries = output.lines().filter_map(|line| {
            line.strip_prefix("Successfully installed ").or(line.strip_prefix(" + "))
        });
        let reported: HashSet<_> = summaries
            .flat_map(str::split_whitespace)
            .map(|release| normalise(&release.replace("==", "-")))
            .collect();
        Box::new(move |name, version| {
            reported.is_empty() || reported.contains(&normalise(&format!("{name}-{version}")))
        })
    }
}

fn environment(address: &str) -> Vec<(String, String)> {
    let index = format!("{address}/simple/");
    // A file is verified whole before its first byte is sent, so installers must wait for it.
    let one_day = "86400";
    [
        ("PIP_INDEX_URL", index.as_str()),
        ("PIP_CONFIG_FILE", "/dev/null"),
        ("PIP_EXTRA_INDEX_URL", ""),
        ("PIP_FIND_LINKS", ""),
        ("PIP_NO_CACHE_DIR", "1"),
        ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
        ("PIP_RETRIES", "0"),
        ("PIP_TIMEOUT", one_day),
        ("PIP_DEFAULT_TIMEOUT", one_day),
        ("PYTHONSAFEPATH", "1"),
        ("UV_DEFAULT_INDEX", &index),
        ("UV_INDEX_URL", &index),
        ("UV_INDEX", ""),
        ("UV_EXTRA_INDEX_URL", ""),
        ("UV_NO_CONFIG", "1"),
        ("UV_NO_CACHE", "1"),
        ("UV_HTTP_RETRIES", "0"),
        ("UV_HTTP_TIMEOUT", one_day),
    ]
    .map(|(name, value)| (name.to_owned(), value.to_owned()))
    .into()
}

/// The page of `name` without what `filter` hides. It is HTML, which every pip and uv reads.
fn page(name: &str, raw: &RawPage, filter: &mut dyn Filter) -> Option<Page> {
    let mut links = if raw.is_json {
        parse_json(name, &raw.body, &raw.url)?
    } else {
        parse_html(name, &raw.body, &raw.url)
    };
    links.sort_by_cached_key(|link| link.file.version.parse::<pep440_rs::Version>().ok());
    let (mut page, mut html) = (Page::default(), String::from("<!DOCTYPE html>\n<html><body>\n"));
    for Link { file, metadata, requires_python, yanked } in links {
        let needs_a_build = (!file.filename.ends_with(".whl") && !filter.permits_scripts())
            .then(|| "by install_scripts: false, since there is no wheel".to_owned());
        if !filter.keep(&file, needs_a_build) || page.files.contains_key(&file.filename) {
            continue;
        }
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
            RegistryFile {
                filename: format!("{}{METADATA_SUFFIX}", file.filename),
                url,
                digest: Some(digest),
                is_metadata: true,
                ..file.clone()
            }
        });
        for listed in [Some(file), metadata].into_iter().flatten().map(Arc::new) {
            page.files.insert(listed.filename.clone(), Arc::clone(&listed));
            page.newest = Some(listed);
        }
    }
    html.push_str("</body></html>\n");
    Some(Page { content_type: "text/html", body: html.into(), ..page })
}
