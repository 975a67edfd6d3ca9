//! One range of an OSV record.

use std::cmp::Ordering;

use super::record::Event;
use crate::ecosystems::{Ecosystem, Version};
use crate::text::pattern;

pub struct Range {
    starts_affected: bool,
    /// Sorted, with one for each version.
    steps: Vec<Step>,
    /// With none, there is no limit.
    limits: Vec<Version>,
}

/// Whether a bound is affected, and whether what comes after it is.
struct Step {
    bound: Version,
    at: bool,
    after: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Introduced,
    Fixed,
    LastAffected,
}

pub fn order(one: &Version, other: &Version) -> Ordering {
    one.partial_cmp(other).unwrap_or(Ordering::Equal)
}

/// The release that a bound such as `2.6.0-cu124` starts with. A commit's hash has none, though it may start with a digit.
fn leading_release(bound: &str, ecosystem: &dyn Ecosystem) -> Option<Version> {
    let found = pattern!(r"^\W*[vV]?(?:(\d+(?:\.\d+)+)|(\d+)\b)").captures(bound)?;
    let release = found.get(1).or(found.get(2))?.as_str();
    // A semantic version has three parts.
    ["", ".0", ".0.0"].iter().find_map(|padding| ecosystem.version(&format!("{release}{padding}")))
}

impl Range {
    /// An interval with a bound that is not a version is left to the record's list of versions. Unless it `has_list`,
    /// the bound is its leading release, and with none the interval reaches as far as the next bound that can be read.
    pub fn new(events: Vec<Event>, ecosystem: &dyn Ecosystem, has_list: bool) -> Self {
        // A bound of `None` is below every version.
        let mut changes = Vec::<(Option<Version>, Change)>::new();
        let mut limits = Vec::new();
        for event in events {
            let (bound, change) = match event {
                Event::Limit(bound) => {
                    limits.push(ecosystem.version(&bound));
                    continue;
                }
                Event::Introduced(bound) => (bound, Change::Introduced),
                Event::Fixed(bound) => (bound, Change::Fixed),
                Event::LastAffected(bound) => (bound, Change::LastAffected),
            };
            let is_start = change == Change::Introduced;
            let leading = || leading_release(&bound, ecosystem).filter(|_| !has_list);
            match ecosystem.version(&bound).or_else(leading) {
                _ if is_start && bound == "0" => changes.push((None, change)),
                Some(version) => changes.push((Some(version), change)),
                None if is_start && !has_list && changes.is_empty() => changes.push((None, change)),
                None if is_start != has_list => {
                    changes.pop_if(|(_, earlier)| (*earlier == Change::Introduced) == has_list);
                }
                None => {}
            }
        }
        let starts_affected = changes.iter().any(|(bound, _)| bound.is_none());
        let mut changes = Vec::from_iter(
            changes.into_iter().filter_map(|(bound, change)| Some((bound?, change))),
        );
        changes.sort_by(|(one, _), (other, _)| order(one, other));
        let limits = limits.into_iter().collect::<Option<_>>().unwrap_or_default();
        Self { starts_affected, steps: steps(changes, starts_affected), limits }
    }

    pub fn covers(&self, version: &Version) -> bool {
        let last = self.steps.iter().rev().find(|step| *version >= step.bound);
        (self.limits.is_empty() || self.limits.iter().any(|limit| version < limit))
            && last.map_or(self.starts_affected, |step| {
                if *version == step.bound { step.at } else { step.after }
            })
    }
}

/// Changes at one version are counted together, so that one interval may start where another ends in any order.
fn steps(changes: Vec<(Version, Change)>, mut is_affected: bool) -> Vec<Step> {
    let mut changes = changes.into_iter().peekable();
    let mut steps = Vec::new();
    while let Some((bound, first)) = changes.next() {
        let mut here = vec![first];
        while let Some((_, change)) = changes.next_if(|(next, _)| *next == bound) {
            here.push(change);
        }
        let starts = here.iter().filter(|change| **change == Change::Introduced).count();
        let open = usize::from(is_affected) + starts;
        is_affected = open > here.len() - starts;
        let at = is_affected || (open > 0 && here.contains(&Change::LastAffected));
        steps.push(Step { bound, at, after: is_affected });
    }
    steps
}
