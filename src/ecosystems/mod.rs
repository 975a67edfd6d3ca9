//! Package ecosystems: their specs, names, versions and registry pages. Each has a folder.

pub mod address;
pub mod baseline;
mod bounded;
pub mod conda;
mod digest;
mod installer;
pub mod node;
pub mod pack;
pub mod plan;
pub mod project;
pub mod python;
pub mod recipe;
pub mod registry;
pub mod system;
pub mod tooling;
pub mod unpacking;
mod version;

pub use digest::Digest;
pub use installer::{Installer, check_prefixes, shell_command};
pub use version::Version;

use std::sync::Arc;

use self::project::Manifests;
use self::recipe::Recipe;
use self::registry::Protocol;
use self::system::SystemPackages;
use self::tooling::Tooling;
use crate::error::{Error, ErrorCode, Result};

/// Every ecosystem that has a built-in rule.
pub static ALL: &[&dyn Ecosystem] = &[&python::Python, &node::Node, &conda::Conda];

/// The ecosystem, and the language, of a request that names none.
pub const DEFAULT: &str = python::NAME;

/// Why a spec is rejected and what to write. It is static, so it cannot repeat the spec.
pub type Rejection = &'static str;

/// A family of packages with one kind of spec and one kind of registry.
pub trait Ecosystem: Send + Sync {
    /// Its name in config and in requests. It is also the name of its language.
    fn name(&self) -> &'static str;

    /// Other names that people and models use for the ecosystem.
    fn aliases(&self) -> &'static [&'static str];

    /// Other names that models use for its language.
    fn language_aliases(&self) -> &'static [&'static str];

    /// Reads a spec, or says why an installer would not look for it in the registry.
    fn parse_spec<'a>(&self, spec: &'a str) -> Result<Spec<'a>, Rejection>;

    /// `name` as the registry compares it.
    fn normalise(&self, name: &str) -> String;

    /// Reads an entry of `allow` or `deny`, or gives `None` if it is not one.
    fn parse_pattern(&self, entry: &str) -> Option<Pattern>;

    /// The spec of exactly one release.
    fn pin(&self, name: &str, version: &str) -> String;

    /// What OSV advisories call it, if any cover it.
    fn osv_name(&self) -> Option<&'static str>;

    /// Its type in a package URL.
    fn purl_type(&self) -> &'static str;

    /// Reads a version, or a bound of an advisory's range.
    fn version(&self, text: &str) -> Option<Version>;

    /// How its registries speak.
    fn protocol(&self) -> &'static dyn Protocol;

    /// How its installers are pointed at the gateway, and what they leave in a sandbox.
    fn tooling(&self) -> &'static dyn Tooling;

    /// How its projects say what they need, if it has any.
    fn manifests(&self) -> Option<&'static dyn Manifests> {
        None
    }

    /// How its source archives are built, if it has any.
    fn recipe(&self) -> Option<&'static dyn Recipe> {
        None
    }

    /// What it gives the other ecosystems, if its packages are programs and libraries for the whole sandbox.
    fn system(&self) -> Option<&'static dyn SystemPackages> {
        None
    }
}

impl std::fmt::Debug for dyn Ecosystem {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.name())
    }
}

/// What a spec asks for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec<'a> {
    /// The package's name, as written.
    pub name: &'a str,
    /// Its version, if the spec accepts exactly one.
    pub pin: Option<String>,
}

/// A name that may have `*` and `?`, with the versions that it is limited to.
#[derive(Debug, Clone)]
pub struct Pattern {
    /// The normalised name.
    pub name: String,
    /// `None` is every version.
    pub versions: Option<Arc<dyn VersionRange>>,
}

/// A set of versions, as `deny` reads it.
pub trait VersionRange: std::fmt::Debug + Send + Sync {
    /// Whether `version` is in the set. Pre-releases count, and so does one that cannot be read.
    fn covers(&self, version: &str) -> bool;
}

/// The ecosystem called `name`, if it has a built-in rule.
pub fn named(name: &str) -> Option<&'static dyn Ecosystem> {
    ALL.iter().copied().find(|ecosystem| ecosystem.name() == name)
}

/// The name of the ecosystem that `written` means, as `NPM` means `node`.
pub fn canonical_ecosystem(written: &str) -> Option<&'static str> {
    canonical(written, |ecosystem| ecosystem.aliases())
}

/// The name of the language that `written` means, as `JavaScript` means `node`.
pub fn canonical_language(written: &str) -> Option<&'static str> {
    canonical(written, |ecosystem| ecosystem.language_aliases())
}

fn canonical(
    written: &str,
    aliases: impl Fn(&dyn Ecosystem) -> &'static [&'static str],
) -> Option<&'static str> {
    let is_written = |name: &&str| name.eq_ignore_ascii_case(written);
    ALL.iter()
        .find(|ecosystem| {
            is_written(&ecosystem.name()) || aliases(**ecosystem).iter().any(is_written)
        })
        .map(|ecosystem| ecosystem.name())
}

/// The names of [`ALL`], for a message.
pub fn names() -> String {
    crate::text::list(ALL.iter().map(|ecosystem| ecosystem.name()))
}

/// A spec that is not accepted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("package {index}: {why}")]
pub struct BadSpec {
    /// Its place in the request, from 0.
    pub index: usize,
    /// The ecosystem whose rule rejected it, or `None` for the baseline.
    pub rule: Option<&'static str>,
    /// What is wrong, and what to write.
    pub why: Rejection,
}

impl From<BadSpec> for Error {
    fn from(spec: BadSpec) -> Self {
        ErrorCode::BadSpec.error(spec.to_string())
    }
}

/// Checks `specs` against the baseline and, where `ecosystem` has one, its built-in rule.
pub fn validate<S: AsRef<str>>(specs: &[S], ecosystem: &str) -> Result<(), BadSpec> {
    baseline::check_count(specs.len())?;
    let built_in = named(ecosystem);
    for (index, spec) in specs.iter().enumerate() {
        baseline::check(spec.as_ref()).map_err(|why| baseline::rejected(index, why))?;
        if let Some(ecosystem) = built_in {
            let rule = Some(ecosystem.name());
            ecosystem.parse_spec(spec.as_ref()).map_err(|why| BadSpec { index, rule, why })?;
        }
    }
    Ok(())
}
