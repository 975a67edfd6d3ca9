//! One requirement of a project, as people write it.

use crate::ecosystems::Digest;
use crate::ecosystems::baseline::MAX_SPEC_CHARS;
use crate::ecosystems::project::{NOT_IN_THE_REGISTRY, Place, Reading};
use crate::ecosystems::python::{marker, normalise, spec};
use crate::ecosystems::registry::Platform;
use crate::text::pattern;

/// A package from the registry that the sandbox needs.
#[derive(Debug, Clone)]
pub(super) struct Requirement {
    /// Its normalised name.
    pub name: String,
    pub extras: Vec<String>,
    /// PEP 440 specifiers with no spaces. Empty is any version.
    pub range: String,
    /// The one version in that range, if there is only one.
    pub pin: Option<String>,
    pub hashes: Vec<Digest>,
    /// Whether it is wanted for a dependency group, which no file that pip is given has.
    pub is_of_a_group: bool,
    pub place: Place,
}

impl Requirement {
    /// Reads a PEP 508 line. `None` if its marker rules the sandbox out.
    pub fn parse(line: &str, place: &Place, platform: &Platform) -> Reading<Option<Self>> {
        let (line, condition) = split_marker(line);
        if !applies(condition, place, platform)? {
            return Ok(None);
        } else if line.contains(['@', ':', '/', '\\']) {
            return Err(place.refuse(NOT_IN_THE_REGISTRY));
        }
        let malformed = || {
            place.refuse("that is not a requirement; write one to a line, as in name, name==1.2.3 or name[extra]>=1.2,<2")
        };
        let form = pattern!(
            r"^([A-Za-z0-9._-]+)\s*(?:\[([^\]]*)\])?\s*\(?((?:\s*[<>=!~]=*\s*[^\s,()]+\s*(?:,|\)?$))*)\)?$"
        );
        let found = (line.len() <= MAX_SPEC_CHARS)
            .then(|| form.captures(line))
            .flatten()
            .ok_or_else(malformed)?;
        let part = |index| found.get(index).map_or("", |part| part.as_str());
        let range = part(3)
            .replace(|c: char| c.is_whitespace() || c == ')', "")
            .trim_end_matches(',')
            .to_owned();
        let extras = extras(part(2)).ok_or_else(malformed)?;
        let pin =
            spec::parse(&format!("{}{range}", part(1))).map_err(|why| place.refuse(why))?.pin();
        Ok(Some(Self {
            name: normalise(part(1)),
            extras,
            range,
            pin,
            hashes: Vec::new(),
            is_of_a_group: false,
            place: place.clone(),
        }))
    }

    /// The spec by which the agent could have asked for it.
    pub fn spec(&self) -> String {
        self.spec_in(&self.range)
    }

    /// Its spec, with `range` in place of its own.
    pub fn spec_in(&self, range: &str) -> String {
        spec::write(&self.name, &self.extras, range)
    }
}

/// The normalised names in `one, two`, or `None` if one is not a name.
pub(super) fn extras(list: &str) -> Option<Vec<String>> {
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    names.map(|name| spec::is_name(name).then(|| normalise(name))).collect()
}

/// Splits a line from its marker. A URL may hold a semicolon, so there one starts a marker only beside a space.
pub(super) fn split_marker(line: &str) -> (&str, Option<&str>) {
    let separator = if line.contains("://") { pattern!(r"\s;|;\s") } else { pattern!(";") };
    let mut parts = separator.splitn(line, 2).map(str::trim);
    (parts.next().unwrap_or_default(), parts.next().filter(|marker| !marker.is_empty()))
}

/// Whether the sandbox meets `condition`, which is a marker.
pub(super) fn applies(
    condition: Option<&str>,
    place: &Place,
    platform: &Platform,
) -> Reading<bool> {
    condition.map_or(Some(true), |condition| marker::holds(condition, platform)).ok_or_else(|| {
        place.refuse("its marker cannot be read; write one as in python_version >= \"3.9\" and sys_platform == \"linux\"")
    })
}

/// The normalised name that a requirement's `line` starts with.
pub(super) fn name_in(line: &str) -> String {
    normalise(
        pattern!(r"^[A-Za-z0-9._-]{0,256}").find(line.trim()).map_or("", |name| name.as_str()),
    )
}
