//! The npm registry, as the gateway reads and serves it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read, Write};

use nodejs_semver::Version;
use serde_json::json;
use serde_json::value::to_raw_value;

use super::packument::{self, Manifest, Packument};
use super::{spec, tarball, versions};
use crate::ecosystems::registry::{
    Content, Contents, Dependency, Filter, Hide, Layout, MAX_DEPENDENCIES, MAX_KEPT_BYTES, Page,
    PagedIndex, Platform, Protocol, RawPage, RegistryFile, Release, Route,
};
use crate::text::pattern;

pub(super) struct NpmRegistry;

impl PagedIndex for NpmRegistry {
    /// The full document, since the abbreviated one has no dates.
    fn accept(&self) -> &'static str {
        "application/json"
    }

    fn page_path(&self, name: &str) -> String {
        name.replace('/', "%2f")
    }

    fn page_name(&self, path: &str) -> Option<String> {
        spec::is_name(path).then(|| path.to_owned())
    }

    fn root_path(&self) -> &'static str {
        "-/ping"
    }

    fn packages_at_root(&self, _: &RawPage) -> Option<Vec<String>> {
        None
    }
}

impl Protocol for NpmRegistry {
    fn layout(&self) -> Layout {
        Layout::Pages(&Self)
    }

    fn well_known_packages(&self) -> &'static [&'static str] {
        &["is-number"]
    }

    /// A lock file's addresses keep the path that they had at their own registry, so any may come first.
    fn route_file(&self, path: &str) -> Option<Route> {
        let conventional = pattern!(r"/((?:@[^/]+/)?[^/]+)/-/(?:@[^/]+/)?([^/]+)$").captures(path);
        let (name, filename) = match conventional.map(|found| found.extract()) {
            Some((_, [name, file])) => (name, file.to_owned()),
            None => {
                let by_version = pattern!(r"/download/(@[^/]+/[^/]+)/([^/]+)/[0-9a-f]+$");
                let (_, [name, version]) = by_version.captures(path)?.extract();
                (name, filename(name, version))
            }
        };
        spec::is_name(name).then(|| Route {
            name: name.into(),
            filename: Some(filename),
            is_metadata: false,
        })
    }

    /// Only a lock file has such an address, and its hash is beside it.
    fn is_address_of(&self, _: &str, _: &RegistryFile) -> bool {
        true
    }

    fn read_page(&self, name: &str, raw: RawPage, filter: &dyn Filter) -> Option<Page> {
        let packument: Packument<'_> = serde_json::from_slice(&raw.body).ok()?;
        let releases = packument.releases();
        let mut files = Vec::new();
        let mut mentions = HashSet::new();
        let mut kept_bytes = 0;
        for (_, version, manifest) in &releases {
            let mut file = RegistryFile {
                filename: filename(name, version),
                version: (*version).to_owned(),
                published: packument.published(version),
                is_usable: true,
                ..RegistryFile::default()
            };
            match read_release(&mut file, manifest.get(), filter) {
                Some(names) if file.hidden.is_none() => mentions.extend(
                    names.into_iter().take(MAX_DEPENDENCIES.saturating_sub(mentions.len())),
                ),
                Some(_) => {}
                None => file.hidden = Some(Hide::Unreadable),
            }
            kept_bytes += file.details.len();
            (kept_bytes <= MAX_KEPT_BYTES).then(|| files.push(file))?;
        }
        let versions: Vec<_> = releases.into_iter().map(|(version, ..)| version).collect();
        for (tag, version) in packument.tags() {
            move_tag(tag, &version, &versions, &mut files);
        }
        drop(packument);
        drop(raw.body);
        let body = document(name, &files, filter).ok()?;
        Some(Page {
            base: raw.url,
            bodies: vec![("application/json", body)],
            files,
            mentions: mentions.into_iter().collect(),
        })
    }

    fn mirror_path(&self, name: &str, file: &RegistryFile) -> Option<String> {
        Some(format!("{name}/-/{}", file.filename))
            .filter(|path| file.url.ends_with(&format!("/{path}")))
    }

    fn lists_dependencies(&self) -> bool {
        true
    }

    fn listed_dependencies(&self, file: &RegistryFile) -> Vec<Dependency> {
        let entries = Manifest::parse(&file.details).and_then(|manifest| manifest.dependencies());
        entries
            .into_iter()
            .flatten()
            .filter(|entry| !entry.is_inside)
            .map(|entry| entry.dependency)
            .collect()
    }

    fn read_cost(&self, file: &RegistryFile, _: u64) -> Option<u64> {
        Manifest::parse(&file.details)?.has_more_inside().then_some(tarball::READ_COST)
    }

    fn read_file(
        &self,
        _: &RegistryFile,
        content: &mut dyn Content,
        _: &Platform,
    ) -> io::Result<Contents> {
        tarball::read(content, |_| true)
    }

    fn bundle_search_cost(&self) -> Option<u64> {
        Some(tarball::READ_COST)
    }

    /// Not those deeper down, which are tests' fixtures.
    fn undeclared_bundles(&self, content: &mut dyn Read) -> Vec<(String, String)> {
        let is_installed = |path: &str| pattern!(r"^[^/]+/node_modules/").is_match(path);
        tarball::read(content, is_installed).unwrap_or_default().bundled
    }

    fn dependency(&self, text: &str, _: &Platform) -> Option<Dependency> {
        let (name, selector) = spec::split_selector(text);
        Some(packument::dependency(name, selector.unwrap_or_default()))
            .filter(|found| found.direct.is_none())
    }

    fn satisfies(&self, range: &str, version: &str) -> bool {
        versions::satisfies(range, version)
    }

    fn is_prerelease(&self, version: &str) -> bool {
        Version::parse(version).is_ok_and(|version| version.is_prerelease())
    }

    fn version_key(&self, version: &str) -> String {
        versions::key(version)
    }

    fn pick<'a>(&self, releases: &[&'a Release], ranges: &[&str]) -> Option<&'a Release> {
        versions::pick(releases, ranges)
    }
}

fn filename(name: &str, version: &str) -> String {
    format!("{}-{version}.tgz", name.rsplit('/').next().unwrap_or(name))
}

/// Fills in `file` and applies the rules. Returns the names of its dependencies, or `None` if it cannot be read.
fn read_release(
    file: &mut RegistryFile,
    manifest: &str,
    filter: &dyn Filter,
) -> Option<Vec<String>> {
    let manifest = Manifest::parse(manifest)?;
    manifest.describe(file, filter.platform())?;
    let entries = manifest.dependencies()?;
    let real_names: HashMap<_, _> =
        entries.iter().map(|entry| (&entry.alias, &entry.dependency.name)).collect();
    // These would come in without being asked of the gateway.
    let bundles_denied = manifest.bundled(&entries)?.iter().find_map(|folder| {
        filter
            .denial(real_names.get(folder).copied().unwrap_or(folder), None)
            .map(Hide::BundlesDenied)
    });
    filter.apply(
        file,
        entries.iter().find_map(|entry| entry.dependency.hide_reason()).or(bundles_denied),
    );
    if file.hidden.is_none() {
        file.details = to_raw_value(&manifest.kept()).ok()?.get().to_owned();
    }
    Some(entries.into_iter().map(|entry| entry.dependency.name).collect())
}

/// Puts `tag` on its release. If that is hidden, it also goes on the nearest one below of its kind.
fn move_tag(tag: &str, tagged: &Version, versions: &[Version], files: &mut [RegistryFile]) {
    let at_most = versions.partition_point(|version| version <= tagged);
    let mut below = files.iter_mut().zip(versions).take(at_most).rev().peekable();
    if let Some((own, _)) = below.next_if(|(_, version)| *version == tagged) {
        own.tags.push(tag.to_owned());
        if own.hidden.is_none() {
            return;
        }
    }
    let mut deprecated = None;
    for (file, _) in below.filter(|(file, version)| {
        file.hidden.is_none() && (tagged.is_prerelease() || !version.is_prerelease())
    }) {
        if !file.is_discouraged {
            return file.tags.push(tag.to_owned());
        }
        deprecated.get_or_insert(file);
    }
    deprecated.into_iter().for_each(|file| file.tags.push(tag.to_owned()));
}

/// The document of the releases that are kept.
fn document(name: &str, files: &[RegistryFile], filter: &dyn Filter) -> io::Result<Vec<u8>> {
    let kept = || files.iter().filter(|file| file.hidden.is_none());
    let tags: BTreeMap<_, _> =
        kept().flat_map(|file| file.tags.iter().map(|tag| (tag, &file.version))).collect();
    let mut times: BTreeMap<_, _> =
        kept().filter_map(|file| Some((file.version.as_str(), file.published?))).collect();
    times.extend(times.values().max().map(|newest| ("modified", *newest)));
    let mut body = Vec::new();
    write!(body, r#"{{"name":{},"dist-tags":{},"time":"#, json!(name), json!(tags))?;
    serde_json::to_writer(&mut body, &times)?;
    body.extend(br#","versions":{"#);
    for (index, file) in kept().enumerate() {
        let mut dist =
            json!({"tarball": filter.address_of(&format!("/{name}/-/{}", file.filename))});
        if let (Some(dist), Some(digest)) = (dist.as_object_mut(), file.hashes.first()) {
            dist.insert("integrity".into(), digest.integrity().into());
        }
        // `details` is a JSON object, whose fields follow our own.
        let rest = file
            .details
            .strip_prefix('{')
            .filter(|rest| *rest != "}")
            .map_or("}".into(), |rest| format!(",{rest}"));
        let separator = if index == 0 { "" } else { "," };
        let version = json!(file.version);
        write!(
            body,
            r#"{separator}{version}:{{"name":{},"version":{version},"dist":{dist}{rest}"#,
            json!(name)
        )?;
    }
    body.extend(b"}}");
    Ok(body)
}
