//! The keys that provider blocks have in common.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Registries, range};
use crate::ecosystems::{Installer, check_prefixes};
use crate::error::{Error, Result};
use crate::text;

const MEBIBYTE: u64 = 1024 * 1024;

/// The keys that ak-sandbox adds to provider blocks, and the two of the host's that all providers read.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(default)]
pub struct Settings {
    /// The installer of each ecosystem.
    pub package_installers: Installer,
    /// The dotted path of the operator's rule for each ecosystem.
    pub package_rules: IndexMap<String, String>,
    /// The indexes of each ecosystem that goes through the gateway.
    pub package_registries: IndexMap<String, Registries>,
    /// Where the gateway keeps files. `None` is the user's cache directory.
    pub package_cache_dir: Option<PathBuf>,
    /// The most bytes that it keeps.
    #[serde(deserialize_with = "range::count")]
    pub package_cache_bytes: u64,
    /// The most bytes in one file of a package.
    #[serde(deserialize_with = "range::positive")]
    pub max_package_bytes: u64,
    /// The most bytes of files in one install.
    #[serde(deserialize_with = "range::positive")]
    pub max_install_bytes: u64,
    /// The argv prefix of each language, in a container.
    pub language_runtimes: IndexMap<String, Vec<String>>,
    /// Whether a container's image has /bin/sh.
    pub shell: bool,
    /// Whether a container's calls go through a runner that stays in it.
    pub resident_runner: bool,
    /// The seconds after which an unused runner's channel is closed.
    #[serde(deserialize_with = "range::up_to_a_day")]
    pub runner_idle_timeout: f64,
    /// The seconds after which a runner's channel takes no more calls.
    #[serde(deserialize_with = "range::up_to_a_day")]
    pub runner_max_age: f64,
    /// Whether a pod gets its service account's token. `None` leaves it to the account.
    pub automount_service_account_token: Option<bool>,
    /// The most bytes kept of each output stream.
    #[serde(deserialize_with = "range::positive")]
    pub max_output_bytes: usize,
    /// The most bytes in a file that is uploaded or downloaded.
    #[serde(deserialize_with = "range::positive")]
    pub max_file_bytes: usize,
    /// The host's key: the existing environment to use.
    #[serde(skip_serializing)]
    pub attach_to: Option<String>,
    /// The host's key: the seconds that a sandbox may take to start.
    #[serde(skip_serializing)]
    pub create_timeout: Option<f64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            package_installers: Installer::stock(),
            package_rules: IndexMap::new(),
            package_registries: IndexMap::new(),
            package_cache_dir: None,
            package_cache_bytes: 5120 * MEBIBYTE,
            max_package_bytes: 1024 * MEBIBYTE,
            max_install_bytes: 4096 * MEBIBYTE,
            language_runtimes: [("python".into(), vec!["python".into(), "-c".into()])].into(),
            shell: true,
            resident_runner: true,
            runner_idle_timeout: 60.0,
            runner_max_age: 300.0,
            automount_service_account_token: None,
            max_output_bytes: 8 * MEBIBYTE as usize,
            max_file_bytes: 256 * MEBIBYTE as usize,
            attach_to: None,
            create_timeout: None,
        }
    }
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
        self.package_installers.check()?;
        check_prefixes("language_runtimes", &self.language_runtimes)?;
        if !self.language_runtimes.contains_key("python") {
            return Err(Error::Config(
                "language_runtimes lacks python, which the host requires of every provider; add python: [python, -c]".into(),
            ));
        }
        for ecosystem in self.package_rules.keys() {
            if self.package_installers.get(ecosystem).is_none() {
                return Err(Error::Config(format!(
                    "package_rules.{0} has no installer; add package_installers.{0}, or remove the rule",
                    text::name(ecosystem)
                )));
            }
        }
        self.check_registries()
    }
}
