//! The keys that provider blocks have in common.

use indexmap::IndexMap;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::packages::Installer;
use crate::text;

/// The shared keys of a provider block. The config models supply the operator-facing defaults.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The installer of each ecosystem.
    pub package_installers: Installer,
    /// The dotted path of the operator's rule for each ecosystem.
    pub package_rules: IndexMap<String, String>,
    /// The most bytes kept of each output stream.
    pub max_output_bytes: usize,
    /// The most bytes in a file that is uploaded or downloaded.
    pub max_file_bytes: usize,
}

impl Settings {
    /// Refuses keys that contradict each other.
    pub fn check(&self) -> Result<()> {
        for ecosystem in self.package_rules.keys() {
            if !self.package_installers.ecosystems().any(|declared| declared == ecosystem) {
                return Err(Error::Config(format!(
                    "package_rules.{0} has no installer; add package_installers.{0}, or remove the rule",
                    text::name(ecosystem)
                )));
            }
        }
        Ok(())
    }
}
