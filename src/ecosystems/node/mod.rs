//! Node packages, for npm.

mod index;
mod packument;
mod project;
pub mod spec;
mod tarball;
mod tooling;
mod versions;

use std::sync::Arc;

use nodejs_semver::{Range, Version};

use super::project::Manifests;
use super::registry::Protocol;
use super::tooling::Tooling;
use super::{Ecosystem, Pattern, Rejection, Spec, VersionRange};
use crate::text::pattern;

/// The `node` ecosystem.
pub struct Node;

impl Ecosystem for Node {
    fn name(&self) -> &'static str {
        "node"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["npm", "nodejs"]
    }

    fn language_aliases(&self) -> &'static [&'static str] {
        &["javascript", "js", "nodejs"]
    }

    fn parse_spec<'a>(&self, spec: &'a str) -> Result<Spec<'a>, Rejection> {
        spec::parse(spec).map(|request| Spec { name: request.name, pin: request.pin() })
    }

    /// npm's names differ by case and by punctuation.
    fn normalise(&self, name: &str) -> String {
        name.to_owned()
    }

    fn parse_pattern(&self, entry: &str) -> Option<Pattern> {
        let (name, versions) = match spec::split_selector(entry) {
            (name, Some(range)) if spec::is_range(range) => {
                (name, Some(Arc::new(range.parse::<Range>().ok()?) as _))
            }
            (_, Some(_)) => return None,
            (name, None) => (name, None),
        };
        let name = name.trim().to_owned();
        pattern!(r"^[A-Za-z0-9*?._@/-]+$").is_match(&name).then_some(Pattern { name, versions })
    }

    fn pin(&self, name: &str, version: &str) -> String {
        format!("{name}@{version}")
    }

    fn osv_name(&self) -> Option<&'static str> {
        Some("npm")
    }

    fn purl_type(&self) -> &'static str {
        "npm"
    }

    /// Advisories write bounds such as `4.17`, which mean `4.17.0`.
    fn version(&self, text: &str) -> Option<super::Version> {
        let zeros = match pattern!(r"^\d+(\.\d+)?$").captures(text) {
            Some(short) if short.get(1).is_some() => ".0",
            Some(_) => ".0.0",
            None => "",
        };
        Version::parse(format!("{text}{zeros}")).ok().map(super::Version::new)
    }

    fn protocol(&self) -> &'static dyn Protocol {
        &index::NpmRegistry
    }

    fn tooling(&self) -> &'static dyn Tooling {
        &tooling::Npm
    }

    fn manifests(&self) -> Option<&'static dyn Manifests> {
        Some(&project::NodeManifests)
    }
}

impl VersionRange for Range {
    fn covers(&self, version: &str) -> bool {
        Version::parse(version)
            .ok()
            .is_none_or(|version| self.satisfies_with_prerelease(&version, true))
    }
}
