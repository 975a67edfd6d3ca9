//! A channel's records of one package, as the rules leave them, and what each needs.

use std::collections::HashSet;

use indexmap::IndexSet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::repodata::Repodata;
use super::spec::{self, Filename};
use crate::ecosystems::Digest;
use crate::ecosystems::registry::{
    Dependency, Filter, Layout, MAX_DEPENDENCIES, MAX_FILES, MAX_KEPT_BYTES, Page, Platform,
    Protocol, RawPage, RegistryFile, Release, Route,
};
use crate::text::pattern;

/// A real record has a few kilobytes.
const MAX_RECORD_BYTES: usize = 256 * 1024;
/// Early records count seconds, and later ones milliseconds. As seconds, this is the end of the year 9999.
const LAST_SECOND: i64 = 253_402_300_799;

pub(super) struct Channel;

/// The fields that an installer is given. Any other, such as a `url`, could lead it elsewhere.
#[derive(Deserialize, Serialize)]
struct Record {
    name: String,
    version: String,
    build: String,
    #[serde(default)]
    build_number: u64,
    #[serde(default)]
    depends: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    constrains: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    track_features: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    noarch: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    python_site_packages_path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    license: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    md5: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    /// When it was built, as its builder says.
    #[serde(skip_serializing_if = "Option::is_none")]
    timestamp: Option<i64>,
    /// When the channel first listed it.
    #[serde(skip_serializing)]
    indexed_timestamp: Option<i64>,
    #[serde(skip_deserializing)]
    subdir: String,
}

impl Record {
    /// `None` unless it is whole, and is what the name of its file says.
    fn read(name: &str, folder: &str, filename: &str, json: &RawValue) -> Option<Self> {
        let json = Some(json.get()).filter(|json| json.len() <= MAX_RECORD_BYTES)?;
        let mut record: Self = serde_json::from_str(json).ok()?;
        let named = Filename::parse(filename)?;
        record.subdir = folder.into();
        let depends = record.depends.get_or_insert_default();
        let is_whole = depends.len() <= MAX_DEPENDENCIES
            && depends.iter().all(|line| !line.contains(char::is_control));
        let own = [record.name.as_str(), &record.version, &record.build];
        (is_whole && own == [name, named.version, named.build]).then_some(record)
    }

    fn published(&self) -> Option<Timestamp> {
        match self.indexed_timestamp.or(self.timestamp)? {
            ..=0 => None,
            seconds @ ..=LAST_SECOND => Timestamp::from_second(seconds).ok(),
            milliseconds => Timestamp::from_millisecond(milliseconds).ok(),
        }
    }

    fn file(&self, filename: &str) -> RegistryFile {
        let hash = |algorithm, hex: &Option<String>| Digest::from_hex(algorithm, hex.as_ref()?);
        // conda's installers give every Python a pip.
        let pip = (self.name == "python").then_some("pip");
        let needs = self.depends.iter().flatten().map(String::as_str).chain(pip);
        RegistryFile {
            filename: filename.into(),
            version: self.version.clone(),
            url: format!("{}/{filename}", self.subdir),
            hashes: Vec::from_iter(hash("sha256", &self.sha256)),
            weak_hash: hash("md5", &self.md5),
            published: self.published(),
            is_usable: true,
            details: Vec::from_iter(needs).join("\n"),
            ..RegistryFile::default()
        }
    }
}

impl Protocol for Channel {
    fn layout(&self) -> Layout {
        Layout::Catalogue(&Repodata)
    }

    fn well_known_packages(&self) -> &'static [&'static str] {
        &[super::tooling::PACKAGE]
    }

    fn route_file(&self, path: &str) -> Option<Route> {
        let filename = path.rsplit('/').next()?;
        let name = Filename::parse(filename)?.name.to_ascii_lowercase();
        Some(Route { name, filename: Some(filename.into()), is_metadata: false })
    }

    fn read_page(&self, name: &str, raw: RawPage, filter: &dyn Filter) -> Option<Page> {
        let mut listed = Vec::new();
        let mut seen = HashSet::new();
        let mut mentions = IndexSet::new();
        let mut body = Vec::new();
        let mut kept_bytes = 0;
        for entry in serde_json::Deserializer::from_slice(&raw.body).into_iter() {
            let (folder, filename, json): (&str, &str, &RawValue) = entry.ok()?;
            let record = Record::read(name, folder, filename, json);
            let parsed = record.and_then(|record| Some((spec::version(&record.version)?, record)));
            let Some((version, record)) = parsed.filter(|_| seen.insert(filename)) else {
                continue;
            };
            kept_bytes += json.get().len();
            if listed.len() == MAX_FILES || kept_bytes > MAX_KEPT_BYTES {
                return None;
            }
            let mut file = record.file(filename);
            let needs = self.listed_dependencies(&file);
            filter.apply(&mut file, needs.iter().find_map(Dependency::hide_reason));
            if file.hidden.is_none() {
                // A value that is kept as it was written may have line breaks.
                let json = serde_json::to_string(&record).ok()?.replace(['\n', '\r'], " ");
                body.extend(format!("{folder} \"{filename}\":{json}\n").bytes());
                mentions.extend(needs.into_iter().map(|needed| needed.name));
            }
            listed.push(((version, record.build_number), file));
        }
        listed.sort_by(|(one, _), (other, _)| one.cmp(other));
        Some(Page {
            base: raw.url,
            bodies: vec![("text/plain", body)],
            files: listed.into_iter().map(|(_, file)| file).collect(),
            mentions: Vec::from_iter(mentions),
        })
    }

    fn lists_dependencies(&self) -> bool {
        true
    }

    fn listed_dependencies(&self, file: &RegistryFile) -> Vec<Dependency> {
        file.details.lines().filter_map(|line| self.dependency(line, &Platform::new())).collect()
    }

    /// A build string is left out, so the range may cover more than the solver would take.
    fn dependency(&self, text: &str, _: &Platform) -> Option<Dependency> {
        let text = text.trim();
        let is_of_name = |c: char| c.is_ascii_alphanumeric() || "_.+-".contains(c);
        let (name, rest) = text.split_at(text.find(|c| !is_of_name(c)).unwrap_or(text.len()));
        if name.starts_with("__") {
            return None;
        }
        let is_elsewhere = name.is_empty()
            || rest.contains([':', '/'])
            || (rest.contains('[') && pattern!(r"\b(channel|url|fn)\s*=").is_match(rest));
        let range = rest.split_whitespace().next().filter(|range| !range.contains('['));
        Some(Dependency {
            name: name.to_ascii_lowercase(),
            range: range.unwrap_or_default().into(),
            direct: is_elsewhere.then_some("another channel or a URL"),
            ..Dependency::default()
        })
    }

    fn satisfies(&self, range: &str, version: &str) -> bool {
        let parsed = spec::range(range).zip(spec::version(version));
        parsed.is_none_or(|(range, version)| range.matches(&version))
    }

    /// A solver takes the highest version, whatever it is called.
    fn is_prerelease(&self, _: &str) -> bool {
        false
    }

    fn version_key(&self, version: &str) -> String {
        version.trim_end_matches(".0").to_ascii_lowercase()
    }

    fn pick<'a>(&self, releases: &[&'a Release], ranges: &[&str]) -> Option<&'a Release> {
        let ranges = Vec::from_iter(ranges.iter().filter_map(|range| spec::range(range)));
        let fits = |release: &&Release| {
            let version = spec::version(&release.version);
            version.is_some_and(|version| ranges.iter().all(|range| range.matches(&version)))
        };
        releases.iter().copied().rfind(fits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dependency_is_read_as_channels_write_it() {
        let read = |line| {
            let Dependency { name, range, direct, .. } =
                Channel.dependency(line, &Platform::new())?;
            Some(format!("{name}|{range}|{}", direct.is_some()))
        };

        assert_eq!(read("python_abi 3.12.* *_cp312").unwrap(), "python_abi|3.12.*|false");
        assert_eq!(read("cuda-version>=12.0,<12.3").unwrap(), "cuda-version|>=12.0,<12.3|false");
        assert_eq!(read("tomli[when=\"python <3.11\"]").unwrap(), "tomli||false");
        assert_eq!(read("__glibc >=2.17"), None);
        for elsewhere in
            ["other::lib", "https://mirror.example.com/a-1-0.conda", "lib[channel=other]"]
        {
            assert!(read(elsewhere).unwrap().ends_with("true"), "{elsewhere}");
        }
    }
}
