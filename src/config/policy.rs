//! A profile's `policy` block, which also travels with every request.

use serde::{Deserialize, Serialize};

use super::{Age, PackageList, range};
use crate::ecosystems;
use crate::error::{Error, Result};
use crate::text;

/// The host's `SandboxPolicy`, with the fields that ak-sandbox adds.
#[derive(Debug, Clone, Default, Deserialize, Serialize)]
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
    /// On a queue, the keys of the agent's provider block that the worker's must have too.
    pub provider_keys: Option<Vec<String>>,
}

/// The host's three egress modes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize)]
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
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct InstallPolicy {
    /// The ecosystems that may be installed from.
    #[serde(deserialize_with = "range::not_empty")]
    pub ecosystems: Vec<String>,
    /// Seconds for one install, in place of the policy's own limit.
    #[serde(deserialize_with = "range::optional_seconds")]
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

impl Default for InstallPolicy {
    /// A key that is added later defaults to `None`, since an earlier worker refuses one that is set.
    fn default() -> Self {
        Self {
            ecosystems: vec![ecosystems::DEFAULT.into()],
            timeout: None,
            allow: None,
            deny: None,
            min_release_age: None,
            install_scripts: None,
        }
    }
}

impl InstallPolicy {
    pub(super) fn check(&self) -> Result<()> {
        match self.allow.iter().flat_map(PackageList::all).find(|entry| entry.has_versions()) {
            Some(entry) => Err(Error::Config(format!(
                "allow takes names, and '{}' has a version; limit versions under deny",
                text::name(&entry.written)
            ))),
            None => Ok(()),
        }
    }

    /// A key that is set, and that only the gateway can enforce.
    pub fn key_that_needs_the_gateway(&self) -> Option<&'static str> {
        let scripts = (self.install_scripts == Some(false)).then_some("install_scripts");
        self.min_release_age.as_ref().map(|_| "min_release_age").or(scripts)
    }
}

/// How long a call may take.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimeLimit {
    /// The limit.
    pub seconds: f64,
    /// The config key that set it.
    pub key: &'static str,
}

impl Policy {
    /// The limit of every call but an install.
    pub fn call_limit(&self) -> TimeLimit {
        TimeLimit { seconds: self.timeout.unwrap_or(f64::INFINITY), key: "policy.timeout" }
    }

    /// The limit of an install.
    pub fn install_limit(&self) -> TimeLimit {
        match self.package_install.as_ref().and_then(|install| install.timeout) {
            Some(seconds) => TimeLimit { seconds, key: "policy.package_install.timeout" },
            None => self.call_limit(),
        }
    }

    /// The limit of the slowest call.
    pub fn longest_call(&self) -> TimeLimit {
        let (call, install) = (self.call_limit(), self.install_limit());
        if install.seconds > call.seconds { install } else { call }
    }

    /// Whether the root file system must be read-only.
    pub fn restricts_filesystem(&self) -> bool {
        !(self.fs_allow_read.is_empty() && self.fs_allow_write.is_empty())
    }
}
