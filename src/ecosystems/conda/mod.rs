//! Conda packages: programs, libraries and runtimes that install with no root, by micromamba.

mod archive;
mod channel;
mod common_names;
mod repodata;
mod spec;
mod tooling;

use super::registry::Protocol;
use super::system::SystemPackages;
use super::tooling::Tooling;
use super::{Ecosystem, Pattern, Rejection, Spec};

/// The same in every sandbox, since a package's files have their prefix written into them. `conda_places.py` has it too.
const ROOT: &str = "/tmp/.ak-conda-1";

/// The `conda` ecosystem.
pub struct Conda;

impl Ecosystem for Conda {
    fn name(&self) -> &'static str {
        "conda"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["conda-forge"]
    }

    fn language_aliases(&self) -> &'static [&'static str] {
        &[]
    }

    fn parse_spec<'a>(&self, spec: &'a str) -> Result<Spec<'a>, Rejection> {
        spec::parse(spec)
    }

    fn normalise(&self, name: &str) -> String {
        name.to_ascii_lowercase()
    }

    fn parse_pattern(&self, entry: &str) -> Option<Pattern> {
        spec::pattern(entry)
    }

    fn pin(&self, name: &str, version: &str) -> String {
        format!("{name}=={version}")
    }

    fn osv_name(&self) -> Option<&'static str> {
        None
    }

    fn purl_type(&self) -> &'static str {
        "conda"
    }

    fn version(&self, text: &str) -> Option<super::Version> {
        spec::version(text).map(super::Version::new)
    }

    fn protocol(&self) -> &'static dyn Protocol {
        &channel::Channel
    }

    fn tooling(&self) -> &'static dyn Tooling {
        &tooling::Micromamba
    }

    fn system(&self) -> Option<&'static dyn SystemPackages> {
        Some(&Self)
    }
}

impl SystemPackages for Conda {
    fn runtime(&self, language: &str, version: &str) -> Option<(String, String)> {
        let package = match language {
            "python" => "python",
            "node" => "nodejs",
            _ => return None,
        };
        Some((format!("{package}={version}"), format!("{ROOT}/{package}-{version}")))
    }

    fn exact_argument(&self, file: &str) -> Option<String> {
        let spec::Filename { name, version, build } = spec::Filename::parse(file)?;
        Some(format!("{name}=={version}={build}"))
    }

    fn wanted_by(&self, command: &str, output: &str) -> Vec<String> {
        common_names::wanted_by(command, output)
    }
}
