//! Which advisories cover a version of one package, as the OSV schema evaluates them.

use std::cmp::{Ordering, Reverse};
use std::collections::HashMap;

use serde::Serialize;

use super::record::{Entry, Event};
use crate::config::{AdvisoryPolicy, Severity};
use crate::ecosystems::registry::Flagged;
use crate::ecosystems::{Ecosystem, Version};
use crate::text;

/// How many of a release's advisories are named.
const MAX_NAMED: usize = 4;

/// One package's advisories, under one policy.
pub(in crate::gateway) struct Advisories {
    ecosystem: &'static dyn Ecosystem,
    /// The worst first.
    all: Vec<Advisory>,
}

/// Records that are aliases of each other.
struct Advisory {
    rank: Severity,
    is_rated: bool,
    is_ignored: bool,
    blocks: bool,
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
    /// Whether the policy hides the release for it.
    #[serde(skip)]
    pub blocks: bool,
}

impl std::fmt::Display for Match {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ignored = if self.ignored { ", ignored" } else { "" };
        write!(formatter, "{} ({}{ignored})", self.id, self.severity)
    }
}

struct Affected {
    id: String,
    /// Sorted.
    versions: Vec<Version>,
    unreadable_versions: Vec<String>,
    ranges: Vec<Range>,
}

#[derive(Default)]
struct Range {
    starts_affected: bool,
    /// Sorted.
    changes: Vec<(Version, Change)>,
    /// With none, there is no limit.
    limits: Vec<Version>,
    has_unreadable_bound: bool,
}

enum Change {
    Introduced,
    Fixed,
    LastAffected,
}

fn order(one: &Version, other: &Version) -> Ordering {
    one.partial_cmp(other).unwrap_or(Ordering::Equal)
}

impl Range {
    /// A bound that cannot be read is taken in the way that covers the most.
    fn new(events: Vec<Event>, ecosystem: &dyn Ecosystem) -> Self {
        let (mut range, mut is_unlimited) = (Self::default(), false);
        for event in events {
            let (bound, change) = match event {
                Event::Introduced(bound) if bound == "0" => {
                    range.starts_affected = true;
                    continue;
                }
                Event::Limit(bound) => {
                    match ecosystem.version(&bound) {
                        Some(limit) => range.limits.push(limit),
                        None => is_unlimited = true,
                    }
                    continue;
                }
                Event::Introduced(bound) => (bound, Change::Introduced),
                Event::Fixed(bound) => (bound, Change::Fixed),
                Event::LastAffected(bound) => (bound, Change::LastAffected),
            };
            match ecosystem.version(&bound) {
                Some(version) => range.changes.push((version, change)),
                None => {
                    range.has_unreadable_bound = true;
                    range.starts_affected |= matches!(change, Change::Introduced);
                }
            }
        }
        range.changes.sort_by(|(one, _), (other, _)| order(one, other));
        range.limits.retain(|_| !is_unlimited);
        range
    }

    fn covers(&self, version: &Version) -> bool {
        let last = self.changes.iter().rev().find(|(bound, change)| match change {
            Change::Introduced | Change::Fixed => version >= bound,
            Change::LastAffected => version > bound,
        });
        (self.limits.is_empty() || self.limits.iter().any(|limit| version < limit))
            && last.map_or(self.starts_affected, |(_, change)| matches!(change, Change::Introduced))
    }
}

impl Affected {
    fn new(entry: Entry, ecosystem: &dyn Ecosystem) -> Self {
        let mut ranges =
            Vec::from_iter(entry.ranges.into_iter().map(|events| Range::new(events, ecosystem)));
        // The list says exactly what such a range leaves open.
        ranges.retain(|range| !range.has_unreadable_bound || entry.versions.is_empty());
        let (mut versions, mut unreadable_versions) = (Vec::new(), Vec::new());
        for written in entry.versions {
            match ecosystem.version(&written) {
                Some(version) => versions.push(version),
                None => unreadable_versions.push(written),
            }
        }
        versions.sort_by(order);
        Self { id: entry.id, versions, unreadable_versions, ranges }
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
fn group(entries: Vec<Entry>) -> Vec<Vec<Entry>> {
    let mut holders: HashMap<String, Vec<usize>> = HashMap::new();
    let ids = |entry: &Entry| {
        Vec::from_iter(entry.aliases.iter().chain([&entry.id]).map(|id| id.to_lowercase()))
    };
    for (index, entry) in entries.iter().enumerate() {
        ids(entry).into_iter().for_each(|id| holders.entry(id).or_default().push(index));
    }
    let (count, mut left) = (entries.len(), Vec::from_iter(entries.into_iter().map(Some)));
    let gather = |first| {
        let (mut group, mut next) = (Vec::new(), vec![first]);
        while let Some(index) = next.pop() {
            let Some(entry) = left.get_mut(index).and_then(Option::take) else { continue };
            next.extend(ids(&entry).iter().filter_map(|id| holders.remove(id)).flatten());
            group.push(entry);
        }
        group
    };
    (0..count).map(gather).filter(|group| !group.is_empty()).collect()
}

impl Advisories {
    /// Reads a package's entries as they are kept.
    pub fn new(
        kept: &[u8],
        ecosystem: &'static dyn Ecosystem,
        policy: &AdvisoryPolicy,
    ) -> serde_json::Result<Self> {
        let entries = serde_json::Deserializer::from_slice(kept).into_iter();
        let advisory = |mut group: Vec<Entry>| {
            group.sort_by(|one, other| (other.severity, &one.id).cmp(&(one.severity, &other.id)));
            let severity = group.first().and_then(|worst| worst.severity);
            let is_ignored = group
                .iter()
                .flat_map(|entry| entry.aliases.iter().chain([&entry.id]))
                .any(|id| policy.ignore.iter().any(|listed| listed.eq_ignore_ascii_case(id)));
            let rank = severity.unwrap_or(policy.unrated);
            Advisory {
                rank,
                is_rated: severity.is_some(),
                is_ignored,
                blocks: rank >= policy.block && !is_ignored,
                records: group.into_iter().map(|entry| Affected::new(entry, ecosystem)).collect(),
            }
        };
        let mut all =
            Vec::from_iter(group(entries.collect::<Result<_, _>>()?).into_iter().map(advisory));
        all.sort_by_key(|advisory| Reverse(advisory.rank));
        Ok(Self { ecosystem, all })
    }

    /// The advisories that cover `version`, the worst first.
    pub fn about(&self, version: &str) -> Vec<Match> {
        if self.all.is_empty() {
            return Vec::new();
        }
        // `2.0+cpu` is a build of `2.0`, and has its faults.
        let spellings = [Some(version), version.split_once('+').map(|(public, _)| public)];
        let readings =
            Vec::from_iter(spellings.into_iter().filter_map(|text| self.ecosystem.version(text?)));
        let found = |advisory: &Advisory| {
            let record = advisory.records.iter().find(|one| one.covers(version, &readings))?;
            Some(Match {
                id: text::name(&record.id),
                severity: if advisory.is_rated { advisory.rank.name() } else { "unrated" },
                ignored: advisory.is_ignored,
                blocks: advisory.blocks,
            })
        };
        self.all.iter().filter_map(found).collect()
    }

    /// Those that hide `version`, if any do.
    pub fn against(&self, version: &str) -> Option<Box<Flagged>> {
        let mut blocking = self.about(version).into_iter().filter(|found| found.blocks);
        let named = blocking.by_ref().take(MAX_NAMED).map(|one| (one.id, one.severity.into()));
        let advisories = Vec::from_iter(named);
        (!advisories.is_empty()).then(|| {
            Box::new(Flagged { advisories, others: blocking.count(), ..Flagged::default() })
        })
    }
}
