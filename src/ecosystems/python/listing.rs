//! Reads a project's page, in JSON (PEP 691) or HTML (PEP 503).

use std::collections::BTreeMap;

use html5gum::emitters::callback::{CallbackEmitter, CallbackEvent};
use html5gum::{Span, Tokenizer};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::value::RawValue;
use url::Url;

use super::index::METADATA_SUFFIX;
use crate::ecosystems::Digest;
use crate::ecosystems::bounded::{self, List};
use crate::ecosystems::registry::{MAX_FILES, MAX_KEPT_BYTES, RawPage, RegistryFile};
use crate::text::{self, pattern};

const MAX_URL_BYTES: usize = 4096;
const MAX_ENTRY_BYTES: usize = 64 * 1024;
const MAX_ATTRIBUTE_CHARS: usize = 200;
const SOURCE_SUFFIXES: [&str; 6] = [".tar.gz", ".zip", ".tgz", ".tar.bz2", ".tar.xz", ".tar"];
const ATTRIBUTES: [&str; 6] = [
    "href",
    "data-upload-time",
    "data-core-metadata",
    "data-dist-info-metadata",
    "data-requires-python",
    "data-yanked",
];

/// One wheel or source archive of a project.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Link {
    pub file: RegistryFile,
    pub requires_python: Option<String>,
    /// Why it was yanked, if it was.
    pub yanked: Option<String>,
}

impl Link {
    /// `None` unless `url` is a plainly named wheel or source archive of `project`.
    fn new(project: &str, filename: Option<String>, url: &str) -> Option<Self> {
        let url = url.split('#').next()?.trim();
        let last_segment = || {
            Some(
                percent_decode_str(url.split('?').next()?.rsplit('/').next()?)
                    .decode_utf8()
                    .ok()?
                    .into_owned(),
            )
        };
        let filename = filename.or_else(last_segment)?;
        let is_plain =
            filename.len() <= 255 && pattern!(r"^[A-Za-z0-9._+!-]+$").is_match(&filename);
        let version = (is_plain && url.len() <= MAX_URL_BYTES)
            .then(|| version_in(&filename, project))??
            .to_owned();
        let file = RegistryFile { filename, version, url: url.into(), ..RegistryFile::default() };
        Some(Self { file, requires_python: None, yanked: None })
    }

    /// The bytes of its texts that can be long.
    fn size(&self) -> usize {
        let metadata = self.file.metadata.as_ref().map(|(url, _)| url);
        let texts = [metadata, self.requires_python.as_ref(), self.yanked.as_ref()];
        self.file.url.len() + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }

    fn add_hash(&mut self, algorithm: &str, value: &str) {
        let Some(digest) = Digest::from_hex(algorithm, value) else { return };
        match algorithm {
            "md5" | "sha1" => self.file.weak_hash = Some(digest),
            _ => self.file.hashes.push(digest),
        }
    }

    fn add_metadata(&mut self, digest: Option<Digest>) {
        let (path, query) =
            self.file.url.split_at(self.file.url.find('?').unwrap_or(self.file.url.len()));
        let digest = digest.filter(|digest| !matches!(digest.algorithm(), "md5" | "sha1"));
        self.file.metadata = Some((format!("{path}{METADATA_SUFFIX}{query}"), digest));
    }
}

pub(super) fn version_in<'a>(filename: &'a str, project: &str) -> Option<&'a str> {
    let is_project = |name: &str| super::normalise(name) == project;
    let version = match filename.strip_suffix(".whl") {
        Some(stem) => {
            stem.split_once('-').filter(|(name, _)| is_project(name))?.1.split_once('-')?.0
        }
        None => {
            let stem = SOURCE_SUFFIXES.iter().find_map(|suffix| filename.strip_suffix(suffix))?;
            let mut splits =
                stem.match_indices('-').take(32).map(|(position, _)| stem.split_at(position));
            splits.find(|(name, _)| is_project(name))?.1.strip_prefix('-')?
        }
    };
    version.parse::<pep440_rs::Version>().is_ok().then_some(version)
}

/// The project that a wheel or a source archive is named for.
pub(super) fn project_of(filename: &str) -> Option<&str> {
    let name = match filename.strip_suffix(".whl") {
        Some(stem) => stem.split_once('-')?.0,
        None => {
            SOURCE_SUFFIXES
                .iter()
                .find_map(|suffix| filename.strip_suffix(suffix))?
                .rsplit_once('-')?
                .0
        }
    };
    version_in(filename, &super::normalise(name)).map(|_| name)
}

fn short(value: &str) -> String {
    text::detail(&text::clip(value, MAX_ATTRIBUTE_CHARS))
}

#[derive(Deserialize)]
struct JsonPage<'a> {
    #[serde(borrow)]
    files: List<'a, MAX_FILES>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct JsonFile<'a> {
    filename: String,
    url: String,
    hashes: Option<BTreeMap<String, Option<String>>>,
    requires_python: Option<String>,
    upload_time: Option<String>,
    /// Each of these is a boolean or something more.
    #[serde(borrow)]
    yanked: Option<&'a RawValue>,
    core_metadata: Option<&'a RawValue>,
    dist_info_metadata: Option<&'a RawValue>,
}

/// The files of `project`, and what their addresses are relative to. Odd entries are left out.
pub(super) fn parse(project: &str, raw: &RawPage) -> Option<(Vec<Link>, Url)> {
    let mut kept_bytes = 0;
    let mut keep = |link: Link| {
        kept_bytes += link.size();
        (kept_bytes <= MAX_KEPT_BYTES).then_some(link)
    };
    if raw.is_json {
        let page: JsonPage<'_> = serde_json::from_slice(&raw.body).ok()?;
        let links = page.files.0.into_iter().filter_map(|entry| json_link(project, entry));
        return Some((links.map(keep).collect::<Option<_>>()?, raw.url.clone()));
    }
    let mut base = None;
    let mut links = Vec::new();
    for (count, (is_base, attributes)) in tags(&raw.body).enumerate() {
        match attributes.get("href") {
            _ if count > MAX_FILES => return None,
            Some(href) if is_base => base = base.or_else(|| raw.url.join(href).ok()),
            Some(href) => {
                if let Some(link) = html_link(project, href, &attributes) {
                    links.push(keep(link)?);
                }
            }
            None => {}
        }
    }
    Some((links, base.unwrap_or_else(|| raw.url.clone())))
}

fn json_link(project: &str, entry: &RawValue) -> Option<Link> {
    let entry: JsonFile<'_> =
        (entry.get().len() <= MAX_ENTRY_BYTES).then(|| bounded::read(entry))??;
    let mut link = Link::new(project, Some(entry.filename), &entry.url)?;
    for (algorithm, value) in entry.hashes.iter().flatten() {
        link.add_hash(algorithm, value.as_deref().unwrap_or_default());
    }
    link.file.published = entry.upload_time.and_then(|time| time.parse().ok());
    if let Some(metadata) =
        entry.core_metadata.or(entry.dist_info_metadata).filter(|value| value.get() != "false")
    {
        let hashes: BTreeMap<String, String> = bounded::read(metadata).unwrap_or_default();
        link.add_metadata(hashes.get("sha256").and_then(|value| Digest::from_hex("sha256", value)));
    }
    link.requires_python = entry.requires_python.as_deref().map(short);
    // To pip, an empty reason is not yanked.
    link.yanked = (entry.yanked.filter(|yanked| !matches!(yanked.get(), "false" | "\"\"")))
        .map(|reason| short(&bounded::read::<String>(reason).unwrap_or_default()));
    Some(link)
}

fn html_link(project: &str, href: &str, attributes: &Attributes) -> Option<Link> {
    let mut link = Link::new(project, None, href)?;
    for pair in href.split_once('#').map_or("", |(_, fragment)| fragment).split('&').take(4) {
        let (algorithm, value) = pair.split_once('=').unwrap_or_default();
        link.add_hash(algorithm, value);
    }
    link.file.published = attributes.get("data-upload-time").and_then(|time| time.parse().ok());
    let metadata =
        attributes.get("data-core-metadata").or(attributes.get("data-dist-info-metadata"));
    if let Some(metadata) = metadata.filter(|value| *value != "false") {
        link.add_metadata(
            metadata
                .split_once('=')
                .and_then(|(algorithm, value)| Digest::from_hex(algorithm, value)),
        );
    }
    link.requires_python = attributes.get("data-requires-python").map(|range| short(range));
    link.yanked = attributes.get("data-yanked").map(|reason| short(reason));
    Some(link)
}

/// The first `count` projects on an index's root page.
pub(super) fn projects(raw: &RawPage, count: usize) -> Vec<String> {
    let names: Vec<String> = if raw.is_json {
        let start = String::from_utf8_lossy(raw.body.get(..MAX_ENTRY_BYTES).unwrap_or(&raw.body));
        let found = pattern!(r#""name"\s*:\s*"([^"]+)""#).captures_iter(&start);
        found.filter_map(|name| Some(name.get(1)?.as_str().to_owned())).take(count).collect()
    } else {
        let last_segment =
            |href: &String| Some(href.trim_end_matches('/').rsplit('/').next()?.to_owned());
        tags(&raw.body)
            .filter_map(|(_, attributes)| last_segment(attributes.get("href")?))
            .take(count)
            .collect()
    };
    names
        .iter()
        .filter(|name| super::spec::is_name(name))
        .map(|name| super::normalise(name))
        .collect()
}

type Attributes = BTreeMap<&'static str, String>;

/// Each `a` and `base` tag, with whether it is a `base`. Only the attributes that are used are kept,
/// since a tag can have millions.
fn tags(html: &[u8]) -> impl Iterator<Item = (bool, Attributes)> {
    let mut tag = None;
    let mut attribute = None;
    let emitter = CallbackEmitter::new(move |event: CallbackEvent<'_>, _: Span<()>| {
        match (event, &mut tag) {
            (CallbackEvent::OpenStartTag { name }, _) => {
                tag = matches!(name, b"a" | b"base").then(|| (name == b"base", Attributes::new()));
            }
            (CallbackEvent::AttributeName { name }, Some((_, attributes))) => {
                attribute = ATTRIBUTES.into_iter().find(|known| known.as_bytes() == name);
                attributes.extend(attribute.map(|name| (name, String::new())));
            }
            (CallbackEvent::AttributeValue { value }, Some((_, attributes)))
                if value.len() <= MAX_ENTRY_BYTES =>
            {
                attributes.extend(
                    attribute.map(|name| (name, String::from_utf8_lossy(value).into_owned())),
                );
            }
            (CallbackEvent::CloseStartTag { .. }, _) => return tag.take(),
            _ => {}
        }
        None
    });
    Tokenizer::new_with_emitter(html, emitter).flatten()
}
