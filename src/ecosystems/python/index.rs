//! The Python simple index, as the gateway reads and serves it.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read, Write};

use serde::Serialize;
use url::Url;

use super::listing::{self, Link};
use super::{metadata, normalise, spec, versions, wheel_tags};
use crate::ecosystems::Digest;
use crate::ecosystems::registry::{
    Content, Contents, Dependency, Filter, Hide, Layout, Page, PagedIndex, Platform, Protocol,
    RawPage, RegistryFile, Release, Route, SourceArchive,
};

pub(super) const METADATA_SUFFIX: &str = ".metadata";

/// The most that both forms of a page come to together.
const MAX_SERVED_BYTES: usize = 80 * 1024 * 1024;

pub(super) struct SimpleIndex;

impl PagedIndex for SimpleIndex {
    /// JSON is preferred because it has dates.
    fn accept(&self) -> &'static str {
        "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
    }

    fn page_path(&self, name: &str) -> String {
        format!("{name}/")
    }

    fn page_name(&self, path: &str) -> Option<String> {
        let name = path.strip_suffix('/').unwrap_or(path);
        (name.len() <= 256 && spec::is_name(name)).then(|| normalise(name))
    }

    fn release_at(&self, index: &Url, url: &Url) -> Option<(String, String)> {
        let (name, version) = super::release_page::route(index, url)?;
        Some((self.page_name(name)?, version))
    }

    fn release_page(&self, body: &[u8], page: &Url, best: &RegistryFile) -> Option<Vec<u8>> {
        super::release_page::write(body, page, best)
    }

    fn root_path(&self) -> &'static str {
        ""
    }

    fn packages_at_root(&self, raw: &RawPage) -> Option<Vec<String>> {
        Some(listing::projects(raw, 5))
    }
}

impl Protocol for SimpleIndex {
    fn layout(&self) -> Layout {
        Layout::Pages(&Self)
    }

    fn well_known_packages(&self) -> &'static [&'static str] {
        &["pip"]
    }

    fn route_file(&self, path: &str) -> Option<Route> {
        let (folder, last) = path.rsplit_once('/')?;
        // Such a folder has an npm tarball, whose name a source archive could have too.
        if folder.ends_with("/-") || folder.contains("/-/@") {
            return None;
        }
        let filename = last.strip_suffix(METADATA_SUFFIX).unwrap_or(last);
        Some(Route {
            name: self.page_name(listing::project_of(filename)?)?,
            filename: Some(filename.into()),
            is_metadata: filename != last,
        })
    }

    /// A mirror keeps the folder that a file is in, which is named by its hash.
    fn is_address_of(&self, path: &str, file: &RegistryFile) -> bool {
        let listed = file.url.split(['#', '?']).next().unwrap_or_default();
        path.rsplit('/').nth(1) == listed.rsplit('/').nth(1)
    }

    fn page_refusal(&self, raw: &RawPage) -> Option<&'static str> {
        super::page_status::refusal(raw)
    }

    fn read_page(&self, name: &str, raw: RawPage, filter: &dyn Filter) -> Option<Page> {
        let (mut links, base) = listing::parse(name, &raw)?;
        drop(raw);
        let mut seen = HashSet::new();
        links.retain(|link| seen.insert(link.file.filename.clone()));
        // Within a version, wheels come last and so stand for it.
        links.sort_by_cached_key(|link| {
            (link.file.version.parse::<pep440_rs::Version>().ok(), is_wheel(&link.file))
        });
        let platform = filter.platform();
        let python = filter.platform().get("python_full_version");
        let is_uv = platform.get("installer").is_some_and(|name| name == "uv");
        let supports = if is_uv { versions::reaches } else { versions::satisfies };
        for Link { file, requires_python, yanked } in &mut links {
            file.is_discouraged = yanked.is_some();
            file.is_usable = (!is_wheel(file)
                || wheel_tags::is_compatible(&file.filename, platform))
                && requires_python
                    .as_ref()
                    .zip(python)
                    .is_none_or(|(range, python)| supports(range, python));
            let own = match (!is_wheel(file)).then(|| filter.source_archive(&file.version)) {
                Some(SourceArchive::Hidden(why)) => Some(why),
                _ => None,
            };
            filter.apply(file, own);
        }
        let with_wheels = versions_with_wheels(&links);
        offer_builds(name, &mut links, with_wheels.clone(), filter);
        // A lock file should have the archive beside the wheels, and no installer prefers it. It is refused if asked for.
        let is_only_named = |file: &RegistryFile| {
            filter.keeps_addresses()
                && file.hidden == Some(Hide::NeedsBuild)
                && with_wheels.contains(&versions::key(&file.version))
        };
        let kept: Vec<_> = links
            .iter()
            .filter(|link| link.file.hidden.is_none() || is_only_named(&link.file))
            .collect();
        let address_size = |link: &Link| match address(&link.file, &base, filter) {
            Cow::Owned(url) => 2 * url.len() + 4 * url.matches('&').count(),
            Cow::Borrowed(_) => 0,
        };
        if kept.iter().map(|link| served_size(link) + address_size(link)).sum::<usize>()
            > MAX_SERVED_BYTES
        {
            return None;
        }
        let bodies = vec![
            ("text/html", html(&kept, &base, filter).ok()?),
            ("application/vnd.pypi.simple.v1+json", json(name, &kept, &base, filter)?),
        ];
        Some(Page {
            base,
            bodies,
            files: links.into_iter().map(|link| link.file).collect(),
            mentions: Vec::new(),
        })
    }

    fn lists_dependencies(&self) -> bool {
        false
    }

    fn listed_dependencies(&self, _: &RegistryFile) -> Vec<Dependency> {
        Vec::new()
    }

    fn read_cost(&self, file: &RegistryFile, size: u64) -> Option<u64> {
        Some(metadata::read_cost(&file.filename, size))
    }

    fn read_file(
        &self,
        file: &RegistryFile,
        content: &mut dyn Content,
        platform: &Platform,
    ) -> io::Result<Contents> {
        metadata::read_archive(&file.filename, content, platform)
    }

    fn read_metadata(&self, content: &mut dyn Read, platform: &Platform) -> io::Result<Contents> {
        metadata::read_metadata(content, platform)
    }

    fn dependency(&self, text: &str, platform: &Platform) -> Option<Dependency> {
        metadata::requirement(text, platform)
    }

    fn satisfies(&self, range: &str, version: &str) -> bool {
        versions::satisfies(range, version)
    }

    fn is_prerelease(&self, version: &str) -> bool {
        version.parse::<pep440_rs::Version>().is_ok_and(|version| version.any_prerelease())
    }

    fn version_key(&self, version: &str) -> String {
        versions::key(version)
    }

    fn pick<'a>(&self, releases: &[&'a Release], ranges: &[&str]) -> Option<&'a Release> {
        versions::pick(releases, ranges)
    }
}

/// The keys of the versions that have a wheel for the sandbox.
fn versions_with_wheels(links: &[Link]) -> HashSet<String> {
    let files = links.iter().map(|link| &link.file);
    let offered = files.filter(|file| is_wheel(file) && file.is_usable && file.hidden.is_none());
    offered.map(|file| versions::key(&file.version)).collect()
}

/// Lists a wheel in place of each source archive that may be built, where its release has no other for the sandbox.
fn offer_builds(
    name: &str,
    links: &mut Vec<Link>,
    mut covered: HashSet<String>,
    filter: &dyn Filter,
) {
    links.retain_mut(|Link { file, .. }| {
        if is_wheel(file)
            || file.hidden.is_some()
            || filter.source_archive(&file.version) != SourceArchive::Built
        {
            return true;
        }
        if filter.keeps_addresses() && covered.contains(&versions::key(&file.version)) {
            file.hidden = Some(Hide::NeedsBuild);
            return true;
        }
        let Ok(version) = file.version.parse::<pep440_rs::Version>() else { return false };
        // Its real tags are not known until it is built, which is for this very platform.
        let wheel = format!("{}-{version}-0built-py3-none-any.whl", name.replace('-', "_"));
        (file.archive, file.metadata) = (Some(std::mem::replace(&mut file.filename, wheel)), None);
        file.is_usable && covered.insert(versions::key(&file.version))
    });
}

/// The hash that an installer is told. A wheel that is yet to be built has none.
fn hash(file: &RegistryFile) -> Option<&Digest> {
    file.hashes.first().filter(|_| file.archive.is_none())
}

/// Whether an installer is told that it can read the metadata of `file` alone. `pip lock` needs a hash, and takes that of a wheel
/// which lists none only if it has to download it.
fn offers_metadata(file: &RegistryFile, filter: &dyn Filter) -> bool {
    is_wheel(file) && !(filter.keeps_addresses() && file.archive.is_some())
}

/// Where an installer is told that `file` is: at the registry's own address if that is plain, or else beside its page.
fn address<'a>(file: &'a RegistryFile, base: &Url, filter: &dyn Filter) -> Cow<'a, str> {
    let own =
        (filter.keeps_addresses() && file.archive.is_none()).then(|| plain_address(file, base));
    own.flatten().map_or(file.filename.as_str().into(), Cow::Owned)
}

/// The registry's own address of `file`, or of the archive that it is built from, if a sandbox may be told that.
pub(super) fn plain_address(file: &RegistryFile, base: &Url) -> Option<String> {
    let is_plain = |url: &Url| {
        let last =
            percent_encoding::percent_decode_str(url.path().rsplit('/').next().unwrap_or_default());
        // A login or a query may be a secret, and a sandbox's loopback is its own.
        url.scheme() == "https"
            && !url.authority().contains('@')
            && url.query().is_none()
            && !crate::ecosystems::address::is_loopback(url)
            && !crate::ecosystems::address::may_hold_a_token(base)
            && last.eq(file.archive.as_ref().unwrap_or(&file.filename).bytes())
    };
    let mut url = base.join(&file.url).ok().filter(is_plain)?;
    url.set_fragment(None);
    Some(url.into())
}

fn is_wheel(file: &RegistryFile) -> bool {
    file.filename.ends_with(".whl")
}

/// The most that a link takes in both forms of a page, since escaping can make a character eight bytes.
fn served_size(Link { file, requires_python, yanked }: &Link) -> usize {
    let attributes =
        [requires_python, yanked].into_iter().flatten().map(String::len).sum::<usize>();
    400 + 4 * file.filename.len() + 8 * attributes
}

/// For a pip before 22.2, which reads no JSON.
fn html(links: &[&Link], base: &Url, filter: &dyn Filter) -> io::Result<Vec<u8>> {
    let mut html = b"<!DOCTYPE html>\n<html><body>\n".to_vec();
    for Link { file, requires_python, yanked } in links {
        let fragment = hash(file).map(|digest| format!("#{}", digest.joined_by('=')));
        write!(
            html,
            "<a href=\"{}{}\"",
            address(file, base, filter).replace('&', "&amp;"),
            fragment.unwrap_or_default()
        )?;
        for (attribute, value) in [
            ("data-core-metadata", &offers_metadata(file, filter).then(|| "true".to_owned())),
            ("data-upload-time", &file.published.map(|time| time.to_string())),
            ("data-requires-python", requires_python),
            ("data-yanked", yanked),
        ] {
            let Some(value) = value else { continue };
            let escaped = value
                .replace('&', "&amp;")
                .replace('"', "&quot;")
                .replace('<', "&lt;")
                .replace('>', "&gt;");
            write!(html, " {attribute}=\"{escaped}\"")?;
        }
        writeln!(html, ">{}</a><br>", file.filename)?;
    }
    html.extend(b"</body></html>\n");
    Ok(html)
}

fn json(name: &str, links: &[&Link], base: &Url, filter: &dyn Filter) -> Option<Vec<u8>> {
    #[derive(Serialize)]
    struct Document<'a> {
        meta: BTreeMap<&'a str, &'a str>,
        name: &'a str,
        files: Vec<File<'a>>,
    }
    #[derive(Serialize)]
    #[serde(rename_all = "kebab-case")]
    struct File<'a> {
        filename: &'a str,
        url: Cow<'a, str>,
        #[serde(serialize_with = "as_map")]
        hashes: Option<&'a Digest>,
        /// The gateway makes the file if the registry has none. pip 23.0 crashes on this key's older name.
        core_metadata: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        upload_time: Option<String>,
        requires_python: Option<&'a str>,
        yanked: serde_json::Value,
    }
    let files = links.iter().map(|Link { file, requires_python, yanked }| File {
        filename: &file.filename,
        url: address(file, base, filter),
        hashes: hash(file),
        core_metadata: offers_metadata(file, filter),
        upload_time: file.published.map(|time| format!("{time:.6}")),
        requires_python: requires_python.as_deref(),
        yanked: match yanked.as_deref() {
            None | Some("") => yanked.is_some().into(),
            Some(reason) => reason.into(),
        },
    });
    serde_json::to_vec(&Document {
        meta: [("api-version", "1.0")].into(),
        name,
        files: files.collect(),
    })
    .ok()
}

fn as_map<S: serde::Serializer>(
    digest: &Option<&Digest>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(digest.map(|digest| (digest.algorithm(), digest.hex())))
}
