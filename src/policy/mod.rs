//! What a profile permits, and the decisions that follow from that alone. No I/O.

pub mod age;
pub mod egress;
pub mod guard;
pub mod lists;
pub mod paths;

use serde::Deserialize;

use self::age::Age;
use self::lists::PackageList;
use crate::error::{Error, Result};

/// The language and the ecosystem of a request that names none.
pub const DEFAULT_KIND: &str = "python";

/// The operation that installs packages, as the host names it.
pub const INSTALL: &str = "install_packages";

/// The host's `SandboxPolicy`, with the fields that ak-sandbox adds.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Policy {
    /// Where the sandbox may connect to.
    pub network_egress: Egress,
    /// The domains and networks of an allowlist.
    pub network_allow: Vec<String>,
    /// Paths that may be read. Any entry makes the root read-only.
    pub fs_allow_read: Vec<String>,
    /// Paths that may be written. Any entry makes the root read-only.
    pub fs_allow_write: Vec<String>,
    /// Cores.
    pub cpu: Option<f64>,
    /// Memory, in MiB.
    pub memory_mb: Option<i64>,
    /// Seconds for one call. JSON has no infinity, so that arrives as `None`.
    pub timeout: Option<f64>,
    /// Whether a limit that cannot be enforced is an error.
    pub strict: bool,
    /// The languages that may run. `None` leaves it to the provider.
    pub languages: Option<Vec<String>>,
    /// What may be installed. `None` denies installs.
    pub package_install: Option<InstallPolicy>,
}

/// The host's three egress modes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Egress {
    /// Anywhere.
    #[default]
    Allow,
    /// Nowhere.
    Deny,
    /// Only to `network_allow`.
    Allowlist,
}

/// The `package_install` block.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InstallPolicy {
    /// The ecosystems that may be installed from.
    pub ecosystems: Vec<String>,
    /// Seconds for one install, in place of the policy's own limit.
    pub timeout: Option<f64>,
    /// The names that may be asked for. An ecosystem that it leaves out takes any.
    pub allow: Option<PackageList>,
    /// The packages and versions that may not be installed.
    pub deny: Option<PackageList>,
    /// How old a file must be.
    pub min_release_age: Option<Age>,
    /// Whether packages may run code as they install. Through the gateway, `None` is no.
    pub install_scripts: Option<bool>,
}

impl InstallPolicy {
    /// A key that is set, and that only the gateway can enforce.
    pub fn key_that_needs_the_gateway(&self) -> Option<&'static str> {
        let scripts = (self.install_scripts == Some(false)).then_some("install_scripts");
        self.min_release_age.as_ref().map(|_| "min_release_age").or(scripts)
    }
}

impl Policy {
    /// The seconds that `operation` may take.
    pub fn effective_timeout(&self, operation: &str) -> f64 {
        self.package_install
            .as_ref()
            .filter(|_| operation == INSTALL)
            .and_then(|install| install.timeout)
            .or(self.timeout)
            .unwrap_or(f64::INFINITY)
    }

    /// The seconds that the slowest operation may take.
    pub fn longest_call(&self) -> f64 {
        self.effective_timeout(INSTALL).max(self.effective_timeout("execute_code"))
    }

    /// Refuses a limit that a provider cannot enforce, or only warns of it if `strict` is off.
    pub fn cannot_enforce(&self, problem: &str, remedy: &str) -> Result<()> {
        if self.strict {
            return Err(Error::Policy(format!("{problem}; {remedy}, or set strict=false")));
        }
        tracing::warn!(target: "ak.sandbox.provider", "{problem}; going on because strict=false");
        Ok(())
    }

    /// Whether the root file system must be read-only.
    pub fn restricts_filesystem(&self) -> bool {
        !(self.fs_allow_read.is_empty() && self.fs_allow_write.is_empty())
    }
}
