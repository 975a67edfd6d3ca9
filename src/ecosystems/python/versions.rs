//! PEP 440 versions and ranges, as pip and uv choose among them.

use pep440_rs::{Operator, Version, VersionSpecifiers};

use crate::ecosystems::registry::Release;

pub(super) fn satisfies(range: &str, version: &str) -> bool {
    match (range.parse::<VersionSpecifiers>(), version.parse()) {
        (Ok(range), Ok(version)) => range.contains(&version),
        _ => true,
    }
}

/// Whether `python` reaches the lower bounds of `range`, which is all that uv asks of `Requires-Python`.
pub(super) fn reaches(range: &str, python: &str) -> bool {
    let (Ok(range), Ok(python)) = (range.parse::<VersionSpecifiers>(), python.parse::<Version>())
    else {
        return true;
    };
    range.iter().all(|one| {
        one.contains(&python)
            || matches!(one.operator(), Operator::NotEqual | Operator::NotEqualStar)
            || python > *one.version()
    })
}

/// `2024.01.05.0` is the same version as `2024.1.5`.
pub(super) fn key(version: &str) -> String {
    let Ok(parsed) = version.parse::<Version>() else { return version.to_owned() };
    let release = parsed.release().to_vec();
    let length = release.iter().rposition(|part| *part != 0).map_or(1, |last| last + 1);
    parsed.with_release(release.into_iter().take(length)).to_string()
}

pub(super) fn pick<'a>(releases: &[&'a Release], ranges: &[&str]) -> Option<&'a Release> {
    let specifiers: Vec<_> = ranges
        .iter()
        .filter_map(|range| range.parse::<VersionSpecifiers>().ok())
        .flatten()
        .collect();
    let is_pinned = specifiers
        .iter()
        .any(|one| matches!(one.operator(), Operator::Equal | Operator::ExactEqual));
    let wants_prereleases =
        specifiers.iter().any(|one| one.any_prerelease() && *one.operator() != Operator::NotEqual);
    let mut prerelease = None;
    for release in releases.iter().rev().filter(|release| is_pinned || !release.is_discouraged) {
        let Ok(version) = release.version.parse::<Version>() else { continue };
        if !specifiers.iter().all(|specifier| specifier.contains(&version)) {
            continue;
        } else if wants_prereleases || !version.any_prerelease() {
            return Some(release);
        }
        prerelease.get_or_insert(*release);
    }
    prerelease
}
