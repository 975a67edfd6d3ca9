//! Package specs: which are accepted, and the command that installs them. No I/O.

pub mod baseline;
mod installer;
pub mod node;
pub mod python;

pub use installer::{Installer, check_prefixes, shell_command};

use crate::error::{Error, Result};

/// Why a spec is rejected and what to write. It is static, so it cannot repeat the spec.
pub type Rejection = &'static str;

/// An ecosystem that has a built-in rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ecosystem {
    /// pip and uv.
    Python,
    /// npm.
    Node,
}

impl Ecosystem {
    /// The ecosystem called `name`, if it has a built-in rule.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "python" => Some(Self::Python),
            "node" => Some(Self::Node),
            _ => None,
        }
    }

    /// The name that `spec` asks for, as written, and its version if it pins exactly one.
    pub fn request(self, spec: &str) -> Result<(&str, Option<String>), Rejection> {
        match self {
            Self::Python => python::parse(spec).map(|request| (request.name, request.pin())),
            Self::Node => node::parse(spec).map(|request| (request.name, request.pin())),
        }
    }

    /// `name` as the registry compares it. Python's ignores case and punctuation; npm's does not.
    pub fn normalise(self, name: &str) -> String {
        if self == Self::Node {
            return name.to_owned();
        }
        let words = name.split(['-', '_', '.']).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join("-").to_ascii_lowercase()
    }
}

/// Checks `specs` against the baseline and, where `ecosystem` has one, its built-in rule.
pub fn validate<S: AsRef<str>>(specs: &[S], ecosystem: &str) -> Result<()> {
    baseline::check_count(specs.len())?;
    let built_in = Ecosystem::named(ecosystem);
    for (index, spec) in specs.iter().enumerate() {
        let spec = spec.as_ref();
        baseline::check(spec)
            .and_then(|()| built_in.map_or(Ok(()), |rule| rule.request(spec).map(drop)))
            .map_err(|rejection| rejected(index, rejection))?;
    }
    Ok(())
}

/// The error for the spec at `index`.
pub fn rejected(index: usize, rejection: &str) -> Error {
    Error::Invalid(format!("package {index}: {rejection}"))
}
