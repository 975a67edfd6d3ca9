//! The keys that provider blocks have in common.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::Deserialize;

use super::Registry;
use crate::error::{Error, Result};
use crate::packages::{Installer, check_prefixes};
use crate::text;

/// The shared keys of a provider block. The config models supply the operator-facing defaults.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The installer of each ecosystem.
    pub package_installers: Installer,
    /// The dotted path of the operator's rule for each ecosystem.
    pub package_rules: IndexMap<String, String>,
    /// The upstream of each ecosystem that goes through the gateway.
    pub package_registries: IndexMap<String, Registry>,
    /// Where the gateway keeps files. `None` is the user's cache directory.
    pub package_cache_dir: Option<PathBuf>,
    /// The most bytes that it keeps.
    pub package_cache_bytes: u64,
    /// The most bytes in one file of a package.
    pub max_package_bytes: u64,
    /// The most bytes of files in one install.
    pub max_install_bytes: u64,
    /// The argv prefix of each language, in a container.
    pub language_runtimes: IndexMap<String, Vec<String>>,
    /// Whether a container's image has /bin/sh.
    pub shell: bool,
    /// Whether a container's calls go through a runner that stays in it.
    pub resident_runner: bool,
    /// The seconds after which an unused runner's channel is closed.
    pub runner_idle_timeout: f64,
    /// The seconds after which a runner's channel takes no more calls.
    pub runner_max_age: f64,
    attach_to: Option<String>,
    /// Whether a pod gets its service account's token. `None` leaves it to the account.
    pub automount_service_account_token: Option<bool>,
    /// The most bytes kept of each output stream.
    pub max_output_bytes: usize,
    /// The most bytes in a file that is uploaded or downloaded.
    pub max_file_bytes: usize,
}

impl Settings {
    /// The existing environment to use, in place of making sandboxes.
    pub fn attach_to(&self) -> Option<&str> {
        self.attach_to.as_deref().filter(|target| !target.is_empty())
    }

    /// Runs Python source out of reach of the workspace, the environment and installed packages.
    pub fn isolated_python(&self) -> Vec<String> {
        let runtime = self.language_runtimes.get("python").into_iter().flatten();
        runtime
            .map(String::as_str)
            .filter(|token| *token != "-c")
            .chain(["-I", "-S", "-c"])
            .map(String::from)
            .collect()
    }

    /// Refuses keys that are malformed or contradict each other.
    pub fn check(&self) -> Result<()> {
        check_prefixes("language_runtimes", &self.language_runtimes)?;
        for ecosystem in self.package_rules.keys() {
            if !self.package_installers.ecosystems().any(|declared| declared == ecosystem) {
                return Err(Error::Config(format!(
                    "package_rules.{0} has no installer; add package_installers.{0}, or remove the rule",
                    text::name(ecosystem)
                )));
            }
        }
        self.check_registries()
    }
}
