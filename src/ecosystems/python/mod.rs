//! Python packages, for pip and uv.

mod index;
mod listing;
mod marker;
mod metadata;
mod page_status;
mod project;
mod recipe;
mod release_page;
pub mod spec;
mod tooling;
mod unpacking;
mod versions;
mod wheel;
mod wheel_tags;

use std::str::FromStr;
use std::sync::Arc;

use pep440_rs::{Operator, Version, VersionSpecifier};

use super::project::Manifests;
use super::recipe::Recipe;
use super::registry::Protocol;
use super::tooling::Tooling;
use super::{Ecosystem, Pattern, Rejection, Spec, VersionRange};
use crate::text::pattern;

pub use self::tooling::without_working_directory;

pub(super) const NAME: &str = "python";

/// The `python` ecosystem.
pub struct Python;

impl Ecosystem for Python {
    fn name(&self) -> &'static str {
        NAME
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["pip", "pypi"]
    }

    fn language_aliases(&self) -> &'static [&'static str] {
        &["py", "python3"]
    }

    fn parse_spec<'a>(&self, spec: &'a str) -> Result<Spec<'a>, Rejection> {
        spec::parse(spec).map(|request| Spec { name: request.name, pin: request.pin() })
    }

    fn normalise(&self, name: &str) -> String {
        normalise(name)
    }

    fn parse_pattern(&self, entry: &str) -> Option<Pattern> {
        let (name, versions) =
            entry.split_at(entry.find(['=', '<', '>', '!', '~']).unwrap_or(entry.len()));
        let specifiers = spec::parse_specifiers(&versions.replace(' ', "")).ok()?;
        let name = normalise(name.trim());
        pattern!(r"^[a-z0-9*?-]+$").is_match(&name).then(|| Pattern {
            name,
            versions: (!specifiers.is_empty()).then(|| Arc::new(Specifiers(specifiers)) as _),
        })
    }

    fn pin(&self, name: &str, version: &str) -> String {
        format!("{name}=={version}")
    }

    fn osv_name(&self) -> Option<&'static str> {
        Some("PyPI")
    }

    fn purl_type(&self) -> &'static str {
        "pypi"
    }

    fn version(&self, text: &str) -> Option<super::Version> {
        Version::from_str(text).ok().map(super::Version::new)
    }

    fn protocol(&self) -> &'static dyn Protocol {
        &index::SimpleIndex
    }

    fn tooling(&self) -> &'static dyn Tooling {
        &tooling::PipAndUv
    }

    fn manifests(&self) -> Option<&'static dyn Manifests> {
        Some(&project::PythonManifests)
    }

    fn recipe(&self) -> Option<&'static dyn Recipe> {
        Some(&recipe::Pep517)
    }
}

/// `name` as PEP 503 compares it: in lower case, with a dash for each run of punctuation.
fn normalise(name: &str) -> String {
    let words = name.split(['-', '_', '.']).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_ascii_lowercase()
}

#[derive(Debug)]
struct Specifiers(Vec<VersionSpecifier>);

impl VersionRange for Specifiers {
    fn covers(&self, version: &str) -> bool {
        let Ok(version) = Version::from_str(version) else { return true };
        // PEP 440 leaves 2.0rc1 out of <2.0, which would let it past a denial of what is older.
        self.0.iter().all(|specifier| {
            specifier.contains(&version)
                || (*specifier.operator() == Operator::LessThan && version < *specifier.version())
        })
    }
}
