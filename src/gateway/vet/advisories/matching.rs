//! Which advisories cover a version of one package, as the OSV schema evaluates them.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;

use super::range::{Range, order};
use super::record::AffectedReleases;
use crate::config::{AdvisoryPolicy, Severity};
use crate::ecosystems::registry::Flagged;
use crate::ecosystems::{Ecosystem, Version};
use crate::text;

/// How many of a release's advisories are named.
const MAX_NAMED: usize = 4;

/// One package's advisories, under one policy.
pub struct Advisories {
    ecosystem: &'static dyn Ecosystem,
    /// The worst first.
    all: Vec<Advisory>,
}

/// Records that are aliases of each other.
struct Advisory {
    is_ignored: bool,
    /// The worst first.
    records: Vec<Affected>,
}

/// An advisory that covers a release.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Match {
    /// The id of its record, safe to show.
    pub id: String,
    /// `malware`, `critical`, `high`, `moderate`, `low` or `unrated`.
    pub severity: &'static str,
    /// Whether `ignore` names it.
    pub ignored: bool,
}

impl std::fmt::Display for Match {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ignored = if self.ignored { ", ignored" } else { "" };
        write!(formatter, "{} ({}{ignored})", self.id, self.severity)
    }
}

/// What one record says.
struct Affected {
    id: String,
    severity: Option<Severity>,
    blocks: bool,
    /// Sorted.
    versions: Vec<Version>,
    unreadable_versions: Vec<String>,
    ranges: Vec<Range>,
}

impl Affected {
    fn new(entry: AffectedReleases, ecosystem: &dyn Ecosystem, blocks: bool) -> Self {
        let has_list = !entry.versions.is_empty();
        let ranges = entry
            .ranges
            .into_iter()
            .map(|events| Range::new(events, ecosystem, has_list))
            .collect();
        let mut versions = Vec::new();
        let mut unreadable_versions = Vec::new();
        for written in entry.versions {
            match ecosystem.version(&written) {
                Some(version) => versions.push(version),
                None => unreadable_versions.push(written),
            }
        }
        versions.sort_by(order);
        Self {
            id: text::name(&entry.id),
            severity: entry.severity,
            blocks,
            versions,
            unreadable_versions,
            ranges,
        }
    }

    fn severity_name(&self) -> &'static str {
        self.severity.map_or("unrated", Severity::name)
    }

    /// A version that cannot be read is in every range.
    fn covers(&self, written: &str, readings: &[Version]) -> bool {
        let has = |version: &Version| {
            self.versions.binary_search_by(|listed| order(listed, version)).is_ok()
                || self.ranges.iter().any(|range| range.covers(version))
        };
        match readings {
            [] => {
                !self.ranges.is_empty() || self.unreadable_versions.iter().any(|one| one == written)
            }
            _ => readings.iter().any(has),
        }
    }
}

/// Puts together the entries that share an id or an alias, directly or through others.
fn group(entries: Vec<AffectedReleases>) -> Vec<Vec<AffectedReleases>> {
    let mut holders: HashMap<String, Vec<usize>> = HashMap::new();
    let ids = |entry: &AffectedReleases| {
        Vec::from_iter(entry.aliases.iter().chain([&entry.id]).map(|id| id.to_lowercase()))
    };
    for (index, entry) in entries.iter().enumerate() {
        ids(entry).into_iter().for_each(|id| holders.entry(id).or_default().push(index));
    }
    let count = entries.len();
    let mut left = Vec::from_iter(entries.into_iter().map(Some));
    let gather = |first| {
        let mut group = Vec::new();
        let mut next = vec![first];
        while let Some(index) = next.pop() {
            let Some(entry) = left.get_mut(index).and_then(Option::take) else { continue };
            next.extend(ids(&entry).iter().filter_map(|id| holders.remove(id)).flatten());
            group.push(entry);
        }
        group
    };
    (0..count).map(gather).filter(|group| !group.is_empty()).collect()
}

/// Lets the rated records of one advisory decide, each by its own ranges. The others are often never updated with a fix.
///
/// If no rated record says which versions it is about, the unrated ones do, under the worst rating.
fn share_ratings(group: &mut Vec<AffectedReleases>) {
    let has_versions =
        |entry: &AffectedReleases| !(entry.versions.is_empty() && entry.ranges.is_empty());
    if group.iter().any(|entry| entry.severity.is_some() && has_versions(entry)) {
        group.retain(|entry| entry.severity.is_some());
    } else {
        let worst = group.iter().filter_map(|entry| entry.severity).max();
        group.iter_mut().for_each(|entry| entry.severity = worst);
    }
}

impl Advisories {
    /// Reads a package's entries as they are kept.
    pub fn new(
        kept: &[u8],
        ecosystem: &'static dyn Ecosystem,
        policy: &AdvisoryPolicy,
    ) -> serde_json::Result<Self> {
        let entries = serde_json::Deserializer::from_slice(kept).into_iter();
        let advisory = |mut group: Vec<AffectedReleases>| {
            let is_ignored = group
                .iter()
                .flat_map(|entry| entry.aliases.iter().chain([&entry.id]))
                .any(|id| policy.ignore.iter().any(|listed| listed.eq_ignore_ascii_case(id)));
            share_ratings(&mut group);
            group.sort_by(|one, other| (other.severity, &one.id).cmp(&(one.severity, &other.id)));
            let record = |entry: AffectedReleases| {
                let blocks =
                    !is_ignored && entry.severity.unwrap_or(policy.unrated) >= policy.block;
                Affected::new(entry, ecosystem, blocks)
            };
            Advisory { is_ignored, records: group.into_iter().map(record).collect() }
        };
        let mut all =
            Vec::from_iter(group(entries.collect::<Result<_, _>>()?).into_iter().map(advisory));
        all.sort_by_key(|advisory| {
            Reverse(
                advisory.records.first().and_then(|worst| worst.severity).unwrap_or(policy.unrated),
            )
        });
        Ok(Self { ecosystem, all })
    }

    /// The advisories that cover `version`, the worst first.
    pub fn about(&self, version: &str) -> Vec<Match> {
        let found = |(advisory, record): (&Advisory, &Affected)| Match {
            id: record.id.clone(),
            severity: record.severity_name(),
            ignored: advisory.is_ignored,
        };
        self.covering(version, |_| true).map(found).collect()
    }

    /// Those that hide `version`, if any do.
    pub fn against(&self, version: &str) -> Option<Box<Flagged>> {
        let mut blocking = self.covering(version, |record| record.blocks);
        let named = blocking.by_ref().take(MAX_NAMED);
        let advisories = Vec::from_iter(
            named.map(|(_, record)| (record.id.clone(), record.severity_name().into())),
        );
        (!advisories.is_empty()).then(|| {
            Box::new(Flagged { advisories, others: blocking.count(), ..Flagged::default() })
        })
    }

    /// The ids of all that hide any version.
    pub fn blocking(&self) -> Vec<String> {
        let blocking =
            self.all.iter().filter_map(|one| one.records.iter().find(|record| record.blocks));
        blocking
            .take(MAX_NAMED)
            .map(|record| format!("{} ({})", record.id, record.severity_name()))
            .collect()
    }

    fn covering<'a>(
        &'a self,
        version: &'a str,
        is_wanted: fn(&Affected) -> bool,
    ) -> impl Iterator<Item = (&'a Advisory, &'a Affected)> {
        // `2.0+cpu` is a build of `2.0`, and has its faults.
        let spellings = [Some(version), version.split_once('+').map(|(public, _)| public)];
        let spellings = spellings.into_iter().flatten().filter(|_| !self.all.is_empty());
        let readings = Vec::from_iter(spellings.filter_map(|text| self.ecosystem.version(text)));
        self.all.iter().filter_map(move |advisory| {
            let mut records = advisory.records.iter();
            Some((advisory, records.find(|one| is_wanted(one) && one.covers(version, &readings))?))
        })
    }
}
