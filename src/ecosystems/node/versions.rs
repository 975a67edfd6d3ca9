//! Semver ranges and tags, as npm chooses among releases by them.

use nodejs_semver::{Range, Version};

use crate::ecosystems::registry::Release;
use crate::text::pattern;

enum Selector<'a> {
    Any,
    Tag(&'a str),
    Range(Range),
}

fn selector(text: &str) -> Selector<'_> {
    match text.trim() {
        "" | "*" | "x" => Selector::Any,
        tag if pattern!(r"^[A-Za-z][\w.-]*$").is_match(tag)
            && !pattern!(r"^(v\d|[xX]\.)").is_match(tag) =>
        {
            Selector::Tag(tag)
        }
        range => range.parse().map_or(Selector::Any, Selector::Range),
    }
}

/// A tag moves, so whatever it once pointed to may be installed.
pub(super) fn satisfies(range: &str, version: &str) -> bool {
    match (selector(range), Version::parse(version)) {
        (Selector::Range(range), Ok(version)) => range.satisfies(&version),
        _ => true,
    }
}

pub(super) fn key(version: &str) -> String {
    version.trim_start_matches(['v', '=']).split('+').next().unwrap_or_default().to_owned()
}

pub(super) fn pick<'a>(releases: &[&'a Release], ranges: &[&str]) -> Option<&'a Release> {
    // A tag that was moved off a hidden release is on both, and the higher is the registry's.
    let tagged = |tag: &str| {
        releases.iter().rev().copied().find(|release| release.tags.iter().any(|own| own == tag))
    };
    let selectors: Vec<_> = ranges.iter().map(|range| selector(range)).collect();
    if let Some(Selector::Tag(tag)) =
        selectors.iter().find(|selector| matches!(selector, Selector::Tag(_)))
    {
        return tagged(tag);
    }
    let is_any = selectors.iter().all(|selector| matches!(selector, Selector::Any));
    let fits = |release: &&Release| {
        Version::parse(&release.version).is_ok_and(|version| {
            !(is_any && version.is_prerelease())
                && selectors.iter().all(|selector| !matches!(selector, Selector::Range(range) if !range.satisfies(&version)))
        })
    };
    let latest = tagged("latest").filter(|latest| is_any || fits(latest));
    let fitting = || releases.iter().rev().copied().filter(fits);
    (latest.filter(|latest| !latest.is_discouraged))
        .or_else(|| fitting().find(|release| !release.is_discouraged))
        .or_else(|| fitting().next())
        .or(latest)
}
