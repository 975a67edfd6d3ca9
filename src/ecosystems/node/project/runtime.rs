//! Which node a project asks for.

use super::json::Object;
use super::{MANIFEST, in_folder};
use crate::ecosystems::node::versions;
use crate::ecosystems::project::{Reading, Runtime, Size, Workspace, ancestors};
use crate::text::{self, pattern};

const VERSION_FILES: [&str; 2] = [".nvmrc", ".node-version"];
const MAJOR_VERSIONS: std::ops::RangeInclusive<u32> = 8..=60;
/// Above any minor or patch release, so that it stands for the newest of its series.
const NEWEST: u32 = 99;
/// What a sandbox with no node counts as, so that a range with no lower bound does not get the oldest.
const USUAL_MAJOR: u32 = 22;

pub(super) fn asked_for(root: &str, workspace: &Workspace) -> Reading<Option<Runtime>> {
    let files =
        ancestors(root).flat_map(|folder| VERSION_FILES.map(|name| in_folder(folder, name)));
    let files = Vec::from_iter(files);
    workspace.want(files.iter().map(|path| (path.clone(), Size::Manifest)))?;
    let mut wishes = Vec::new();
    if let Some(source) = workspace.read(&in_folder(root, MANIFEST), Size::Manifest)? {
        let engines = Object::parse(&source)?.object("engines")?;
        let range = engines.text("node").filter(|range| range.len() <= 200);
        wishes.extend(range.map(|range| (engines.place("node"), range)));
    }
    for path in files {
        if let Some(source) = workspace.read(&path, Size::Manifest)? {
            // Only the major version is held to, since a channel has only some releases.
            let major = pattern!(r"(?m)^\s*v?(\d{1,2})\b").captures(&source.text);
            wishes.extend(major.map(|major| (source.whole(), major.extract::<1>().1[0].into())));
            break;
        }
    }
    if wishes.is_empty() {
        return Ok(None);
    }
    let own = workspace.program("node")?.map(|(_, version)| version.as_str());
    // A version file counts only if it agrees with `engines`.
    while let Some((place, written)) = wishes.last() {
        let ranges = Vec::from_iter(wishes.iter().map(|(_, range)| range.as_str()));
        match choose(&ranges, own) {
            Some(version) if Some(version.as_str()) == own => break,
            Some(version) => {
                let asked = format!("node {}", text::detail(written));
                return Ok(Some(Runtime { place: place.clone(), asked, version: Some(version) }));
            }
            None => drop(wishes.pop()),
        }
    }
    Ok(None)
}

/// `own` if all `ranges` take it. Otherwise the nearest series that they take, with long-term support if there is one.
fn choose(ranges: &[&str], own: Option<&str>) -> Option<String> {
    let is_taken = |version: &str| ranges.iter().all(|range| versions::satisfies(range, version));
    if let Some(own) = own.filter(|own| is_taken(own)) {
        return Some(own.into());
    }
    let own_major = own.and_then(|own| own.split('.').next()?.parse().ok()).unwrap_or(USUAL_MAJOR);
    let mut majors = Vec::from_iter(MAJOR_VERSIONS);
    majors.sort_by_key(|major| (major % 2, major.abs_diff(own_major), *major < own_major));
    let whole = majors.iter().find(|major| is_taken(&format!("{major}.{NEWEST}.{NEWEST}")));
    whole.map(u32::to_string).or_else(|| {
        let mut named =
            ranges.iter().flat_map(|range| pattern!(r"\d+\.\d+(\.\d+)?").find_iter(range));
        named.find_map(|named| {
            let parts = Vec::from_iter(named.as_str().split('.').chain(["0"]).take(3));
            is_taken(&parts.join(".")).then(|| named.as_str().into())
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_node_with_long_term_support_is_chosen() {
        let chosen = |range| choose(&[range], Some("18.19.0")).unwrap();

        assert_eq!(chosen(">=16"), "18.19.0");
        assert_eq!(chosen(">=21"), "22");
        assert_eq!(chosen("^18.20 || >=22"), "18");
        assert_eq!(chosen("<17"), "16");
        assert_eq!(chosen("23"), "23");
        assert_eq!(chosen("20.11.x"), "20.11");
        assert_eq!(choose(&[">=10"], None).unwrap(), "22");
    }
}
