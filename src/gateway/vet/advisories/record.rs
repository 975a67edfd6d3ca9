//! An OSV record, cut down to what a decision needs.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::config::Severity;
use crate::ecosystems::Ecosystem;
use crate::text::pattern;

/// The weakness "Embedded Malicious Code".
const MALICIOUS_CODE: &str = "CWE-506";
/// About two sentences. Further on, a record describes what an attacker might do.
const OPENING_WORDS: usize = 50;

/// What one record says of one package. A package's entries are kept as JSON, one after another.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AffectedReleases {
    pub id: String,
    pub aliases: Vec<String>,
    pub severity: Option<Severity>,
    pub versions: Vec<String>,
    pub ranges: Vec<Vec<Event>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Introduced(String),
    Fixed(String),
    LastAffected(String),
    Limit(String),
}

/// Databases write `null` for what they leave out, so most fields are options.
#[derive(Deserialize)]
pub struct Record {
    id: String,
    withdrawn: Option<String>,
    aliases: Option<Vec<String>>,
    summary: Option<Box<RawValue>>,
    details: Option<Box<RawValue>>,
    references: Option<Box<RawValue>>,
    severity: Option<Vec<Score>>,
    affected: Option<Vec<Affected>>,
    database_specific: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Score {
    #[serde(default)]
    score: Value,
}

#[derive(Deserialize)]
struct Affected {
    package: Option<Package>,
    severity: Option<Vec<Score>>,
    versions: Option<Vec<String>>,
    ranges: Option<Vec<Range>>,
    database_specific: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Package {
    ecosystem: String,
    name: String,
}

#[derive(Deserialize)]
struct Range {
    #[serde(rename = "type")]
    kind: String,
    events: Option<Vec<HashMap<String, Option<String>>>>,
}

impl Record {
    /// Whether it stands, and yet does not say what it affects.
    pub fn is_stub(&self) -> bool {
        self.affected.is_none() && !self.is_withdrawn()
    }

    /// Whether it names any package of `ecosystem`.
    pub fn is_about(&self, ecosystem: &dyn Ecosystem) -> bool {
        let mut packages = self.affected.iter().flatten().filter_map(|one| one.package.as_ref());
        packages.any(|package| Some(&*package.ecosystem) == ecosystem.osv_name())
    }

    fn is_withdrawn(&self) -> bool {
        self.withdrawn.as_ref().is_some_and(|time| !time.is_empty())
    }

    /// Only some databases mark malware, so the words and the evidence of the others are read.
    fn is_malware(&self) -> bool {
        let mut ids = self.aliases.iter().flatten().chain([&self.id]);
        ids.any(|id| id.starts_with("MAL-"))
            || self.has_malicious_weakness()
            || prose(&self.summary).as_str().is_some_and(is_title_of_malware)
            || self.links_to_a_published_file()
            || prose(&self.details).as_str().is_some_and(is_account_of_malware)
    }

    fn has_malicious_weakness(&self) -> bool {
        let specific = prose(&self.database_specific);
        let weaknesses = specific.get("cwe_ids").and_then(Value::as_array);
        weaknesses.is_some_and(|all| all.iter().any(|one| one == MALICIOUS_CODE))
    }

    /// A report of malware points into the index's file inspector, where a vulnerability's points to a repository.
    fn links_to_a_published_file(&self) -> bool {
        let inspector = pattern!(r"^https://inspector\.[^/]+/project/");
        let references = prose(&self.references);
        let mut urls =
            references.as_array().into_iter().flatten().filter_map(|one| one.get("url")?.as_str());
        urls.any(|url| inspector.is_match(url))
    }

    /// What it says of each package of `ecosystem`, by its normalised name in lower case.
    pub fn entries(mut self, ecosystem: &dyn Ecosystem) -> Vec<(String, AffectedReleases)> {
        if self.is_withdrawn() {
            return Vec::new();
        }
        let overall = rate(&self.severity, &self.database_specific)
            .max(self.is_malware().then_some(Severity::Malware));
        let affected = self.affected.take().into_iter().flatten();
        let entry = |affected: Affected| {
            let package =
                affected.package.filter(|one| Some(&*one.ecosystem) == ecosystem.osv_name())?;
            let ranges = affected.ranges.into_iter().flatten().filter(|range| range.kind != "GIT");
            let entry = AffectedReleases {
                id: self.id.clone(),
                aliases: self.aliases.clone().unwrap_or_default(),
                severity: overall.max(rate(&affected.severity, &affected.database_specific)),
                versions: affected.versions.unwrap_or_default(),
                ranges: ranges.map(Range::events).collect(),
            };
            Some((ecosystem.normalise(&package.name).to_lowercase(), entry))
        };
        affected.filter_map(entry).collect()
    }
}

impl Range {
    fn events(self) -> Vec<Event> {
        let kinds: [(_, fn(_) -> _); 4] = [
            ("introduced", Event::Introduced),
            ("fixed", Event::Fixed),
            ("last_affected", Event::LastAffected),
            ("limit", Event::Limit),
        ];
        let read = |mut event: HashMap<String, Option<String>>| {
            kinds.map(|(key, kind)| event.remove(key)?.filter(|at| !at.is_empty()).map(kind))
        };
        self.events.into_iter().flatten().flat_map(read).flatten().collect()
    }
}

/// The word alone is not enough, since tools that analyse malware have vulnerabilities too.
fn is_title_of_malware(title: &str) -> bool {
    pattern!(
        r"(?ix) ^(embedded\s)? (malware | malicious\s(code|package)) \sin\s
        | \b contain(s|ed|ing)? \s ([\w-]+\s){0,3} (malware | malicious\s(code|[\w\s]{0,20}software) | backdoor) \b
        | ^compromise\sof\s .* \s package \b"
    )
    .is_match(title)
}

/// Whether a record's text opens by saying that the release itself is harmful. Older records have no title.
fn is_account_of_malware(details: &str) -> bool {
    let opening = Vec::from_iter(details.split_whitespace().take(OPENING_WORDS)).join(" ");
    pattern!(
        r"(?ix) ^malicious\spackage\.
        | \b (include[sd] | contain(s|ed)? | vulnerable\sto) \s a \s (potential\s)? code[-\s]execution \s backdoor
        | \b project\son\s\w+\swas\staken\sover\b
        | \b attacker\spublished\s(a\s)?malicious\s(version|release)"
    )
    .is_match(&opening)
}

/// A field of free form. What cannot be read of it must not spoil the record.
fn prose(field: &Option<Box<RawValue>>) -> Value {
    field.as_ref().and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

/// The worst of the CVSS vectors and the database's own word.
fn rate(
    scores: &Option<Vec<Score>>,
    database_specific: &Option<Box<RawValue>>,
) -> Option<Severity> {
    let by_vector = scores.iter().flatten().filter_map(|one| {
        Some(match one.score.as_str()?.parse::<cvss::Cvss>().ok()?.score() {
            9.0.. => Severity::Critical,
            7.0.. => Severity::High,
            4.0.. => Severity::Moderate,
            _ => Severity::Low,
        })
    });
    let word =
        prose(database_specific).get("severity").and_then(Value::as_str).map(str::to_lowercase);
    by_vector.chain(word.and_then(|word| serde_json::from_value(word.into()).ok())).max()
}
