//! Reads a project's page, in JSON (PEP 691) or HTML (PEP 503).

use html5gum::{Token, Tokenizer};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

use crate::ecosystems::Digest;
use crate::ecosystems::registry::RegistryFile;
use crate::text::{self, pattern};

const MAX_LINKS: usize = 200_000;
/// A link is joined to the page's own URL, so a long base would be copied for every file.
const MAX_URL_BYTES: usize = 4096;
const MAX_ATTRIBUTE_CHARS: usize = 200;
const SOURCE_SUFFIXES: [&str; 2] = [".tar.gz", ".zip"];

/// One wheel or source archive of a project.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Link {
    /// The file.
    pub file: RegistryFile,
    /// The hash of its metadata file (PEP 658), if it has one.
    pub metadata: Option<Digest>,
    /// The Pythons that it is for.
    pub requires_python: Option<String>,
    /// Why it was yanked, if it was.
    pub yanked: Option<String>,
}

impl Link {
    /// `None` unless `url` is a plainly named wheel or source archive of `project`.
    fn new(project: &str, filename: Option<String>, mut url: Url) -> Option<Self> {
        url.set_fragment(None);
        let last_segment = || {
            Some(
                percent_decode_str(url.path_segments()?.next_back()?)
                    .decode_utf8()
                    .ok()?
                    .into_owned(),
            )
        };
        let filename = filename.or_else(last_segment)?;
        let is_plain =
            filename.len() <= 255 && pattern!(r"^[A-Za-z0-9._+!-]+$").is_match(&filename);
        let version = version_in(&filename, project)
            .filter(|_| is_plain && url.as_str().len() <= MAX_URL_BYTES)?
            .to_owned();
        let file = RegistryFile {
            filename,
            version,
            url,
            digest: None,
            published: None,
            is_metadata: false,
        };
        Some(Self { file, metadata: None, requires_python: None, yanked: None })
    }
}

fn version_in<'a>(filename: &'a str, project: &str) -> Option<&'a str> {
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

fn short(value: &str) -> String {
    text::detail(&text::clip(value, MAX_ATTRIBUTE_CHARS))
}

#[derive(Deserialize)]
struct JsonPage<'a> {
    #[serde(borrow)]
    files: Vec<&'a serde_json::value::RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct JsonFile<'a> {
    filename: String,
    url: String,
    hashes: Hashes,
    requires_python: Option<String>,
    upload_time: Option<String>,
    /// Each of these is a boolean or something more.
    #[serde(borrow)]
    yanked: Option<&'a serde_json::value::RawValue>,
    core_metadata: Option<&'a serde_json::value::RawValue>,
}

#[derive(Deserialize)]
struct Hashes {
    sha256: Option<String>,
    sha512: Option<String>,
}

impl Hashes {
    fn digest(&self) -> Option<Digest> {
        let read = |algorithm, value: &Option<String>| Digest::from_hex(algorithm, value.as_ref()?);
        read("sha256", &self.sha256).or_else(|| read("sha512", &self.sha512))
    }
}

/// The files of `project` in a JSON page, or `None` if it is not one. Odd entries are left out.
pub fn parse_json(project: &str, page: &[u8], base: &Url) -> Option<Vec<Link>> {
    let link = |entry: &serde_json::value::RawValue| {
        let entry: JsonFile<'_> = serde_json::from_str(entry.get()).ok()?;
        let mut link = Link::new(project, Some(entry.filename), base.join(&entry.url).ok()?)?;
        link.file.digest = entry.hashes.digest();
        link.file.published = entry.upload_time.and_then(|time| time.parse().ok());
        link.metadata = entry
            .core_metadata
            .and_then(|hashes| serde_json::from_str::<Hashes>(hashes.get()).ok()?.digest());
        link.requires_python = entry.requires_python.as_deref().map(short);
        link.yanked = entry
            .yanked
            .filter(|yanked| yanked.get() != "false")
            .map(|reason| short(&serde_json::from_str::<String>(reason.get()).unwrap_or_default()));
        Some(link)
    };
    Some(
        serde_json::from_slice::<JsonPage<'_>>(page)
            .ok()?
            .files
            .into_iter()
            .filter_map(link)
            .take(MAX_LINKS)
            .collect(),
    )
}

/// The files of `project` in an HTML page. Odd links are left out.
pub fn parse_html(project: &str, page: &[u8], base: &Url) -> Vec<Link> {
    let (mut base, mut links) = (base.clone(), Vec::new());
    for token in Tokenizer::new(page).flatten() {
        let Token::StartTag(tag) = token else { continue };
        let attribute = |name: &str| {
            tag.attributes
                .get(name.as_bytes())
                .map(|value| String::from_utf8_lossy(value).into_owned())
        };
        let Some(url) = attribute("href").and_then(|href| base.join(&href).ok()) else { continue };
        let digest = |pair: &str| {
            pair.split_once('=')
                .filter(|(name, _)| *name != "sha1")
                .and_then(|(name, value)| Digest::from_hex(name, value))
        };
        if tag.name.as_slice() == b"base" && url.as_str().len() <= MAX_URL_BYTES {
            base = url;
        } else if let (b"a", Some(mut link)) =
            (tag.name.as_slice(), Link::new(project, None, url.clone()))
        {
            link.file.digest = url.fragment().and_then(digest);
            link.file.published = attribute("data-upload-time").and_then(|time| time.parse().ok());
            let metadata =
                attribute("data-core-metadata").or_else(|| attribute("data-dist-info-metadata"));
            link.metadata = metadata.as_deref().and_then(digest);
            link.requires_python = attribute("data-requires-python").as_deref().map(short);
            link.yanked = attribute("data-yanked").as_deref().map(short);
            links.push(link);
        }
        if links.len() == MAX_LINKS {
            break;
        }
    }
    links
}
