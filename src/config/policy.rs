//! A profile's `policy` block, which also travels with every request.

use serde::{Deserialize, Serialize};

use super::{AdvisoryPolicy, Age, Choice, PackageList, TrialRule, range, trial};
use crate::ecosystems::{self, Ecosystem};
use crate::error::{ErrorCode, Result};
use crate::text;

const CALL_SECONDS: f64 = 120.0;
const APPROVER_SECONDS: f64 = 300.0;

/// The host's `SandboxPolicy`, with the fields that ak-sandbox adds.
#[derive(Debug, Clone, Deserialize, Serialize)]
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
    #[serde(default, deserialize_with = "trial::enforced")]
    pub package_install: Option<InstallPolicy>,
    /// On a queue, the keys of the agent's provider block that the worker's must have too.
    pub provider_keys: Option<Vec<String>>,
    /// On a queue, whether the request is really an `install_project`, which a stock worker could not decode.
    pub install_project: Option<bool>,
}

impl Default for Policy {
    /// The host's defaults, which a test compares these with.
    fn default() -> Self {
        Self {
            network_egress: Egress::Allow,
            network_allow: Vec::new(),
            fs_allow_read: Vec::new(),
            fs_allow_write: Vec::new(),
            cpu: None,
            memory_mb: None,
            timeout: Some(CALL_SECONDS),
            strict: true,
            languages: None,
            package_install: None,
            provider_keys: None,
            install_project: None,
        }
    }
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
    /// How old a package's first release must be.
    pub min_project_age: Option<Age>,
    /// The packages and versions that neither age rule holds back.
    pub min_release_age_exempt: Option<PackageList>,
    /// Which advisories hide a release.
    pub advisories: Option<AdvisoryPolicy>,
    /// The dotted path of the operator's class that must approve each install.
    pub approver: Option<String>,
    /// The seconds that it has to answer.
    #[serde(deserialize_with = "range::optional_seconds")]
    pub approver_timeout: Option<f64>,
    /// Whether packages may run code as they install. Through the gateway, `None` is no.
    pub install_scripts: Option<bool>,
    /// The packages whose source archives are built in a throw-away sandbox.
    pub build_from_source: Option<Choice>,
    /// The packages whose install scripts run, while all others' stay off.
    pub allow_scripts: Option<PackageList>,
    /// Whether installers that a command or code starts get the gateway too.
    pub commands: Option<bool>,
    /// The rules that log what they would hide, and hide nothing.
    pub report_only: Option<Vec<TrialRule>>,
    /// Those rules alone. They are not in the other fields.
    #[serde(skip)]
    pub on_trial: Option<Box<InstallPolicy>>,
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
            min_project_age: None,
            min_release_age_exempt: None,
            advisories: None,
            approver: None,
            approver_timeout: None,
            install_scripts: None,
            build_from_source: None,
            allow_scripts: None,
            commands: None,
            report_only: None,
            on_trial: None,
        }
    }
}

impl InstallPolicy {
    pub(super) fn check(&self) -> Result<()> {
        self.advisories.iter().try_for_each(AdvisoryPolicy::check)?;
        self.on_trial.iter().try_for_each(|trial| trial.check())?;
        for ecosystem in ecosystems::ALL {
            let (list, problem) = match (ecosystem.recipe(), &self.build_from_source) {
                (Some(_), _) => (
                    self.allow_scripts.as_ref(),
                    "allow_scripts cannot list {} packages, which run code only as they are built; use build_from_source",
                ),
                (None, Some(Choice::Listed(list))) => (
                    Some(list),
                    "build_from_source cannot list {} packages, which have no source archives; use allow_scripts",
                ),
                (None, _) => continue,
            };
            if list.is_some_and(|list| list.entries(ecosystem.name()).is_some()) {
                return Err(ErrorCode::BadConfig.error(problem.replace("{}", ecosystem.name())));
            }
        }
        match self.allow.iter().flat_map(PackageList::all).find(|entry| entry.has_versions()) {
            Some(entry) => Err(ErrorCode::BadConfig
                .error(format!(
                    "allow takes names, and '{}' has a version",
                    text::name(&entry.written)
                ))
                .with_hint("limit versions under deny")),
            None => Ok(()),
        }
    }

    /// Fails if `allow` or `deny` has packages, and none of an ecosystem that is `installed_from`. One that also has
    /// others passes, so that profiles can share it.
    pub(super) fn refuse_unused_lists<'a>(
        &self,
        installed_from: impl Iterator<Item = &'a String> + Clone,
    ) -> Result<()> {
        for (key, list) in [("allow", &self.allow), ("deny", &self.deny)] {
            let Some(list) = list.as_ref().filter(|list| list.all().next().is_some()) else {
                continue;
            };
            if installed_from.clone().all(|ecosystem| list.entries(ecosystem).is_none()) {
                return Err(ErrorCode::BadConfig.error(format!("{key} has no effect, since it lists nothing for the ecosystems that are permitted ({})", text::detail(&self.ecosystems.join(", ")))).with_hint("set ecosystems to those that it lists, or remove it"));
            }
        }
        Ok(())
    }

    /// The seconds that the approver has to answer.
    pub fn approver_seconds(&self) -> f64 {
        self.approver_timeout.unwrap_or(APPROVER_SECONDS)
    }

    /// Whether `deny` has an entry for `ecosystem`.
    pub fn has_denials(&self, ecosystem: &str) -> bool {
        let entries = self.deny.as_ref().and_then(|deny| deny.entries(ecosystem));
        entries.is_some_and(|entries| !entries.is_empty())
    }

    /// Whether a rule goes by the dates of files.
    pub fn needs_dates(&self) -> bool {
        self.min_release_age.is_some() || self.min_project_age.is_some()
    }

    /// Whether any source archive may be built in a throw-away sandbox.
    pub fn has_builds(&self) -> bool {
        match &self.build_from_source {
            Some(Choice::Listed(list)) => list.all().next().is_some(),
            choice => matches!(choice, Some(Choice::All(true))),
        }
    }

    /// Whether the source archive of this release may.
    pub fn builds(&self, ecosystem: &dyn Ecosystem, name: &str, version: &str) -> bool {
        match &self.build_from_source {
            Some(Choice::Listed(list)) => list.includes(ecosystem, name, version),
            _ => self.has_builds(),
        }
    }

    /// The keys that concern only one ecosystem, and whether each has an effect on an install from `ecosystem`.
    pub fn keys_by_ecosystem(&self, ecosystem: &str) -> [(&'static str, bool); 2] {
        let scripts = self.allow_scripts.as_ref().and_then(|list| list.entries(ecosystem));
        [
            (
                "build_from_source",
                self.has_builds()
                    && ecosystems::named(ecosystem).is_some_and(|named| named.recipe().is_some()),
            ),
            ("allow_scripts", scripts.is_some_and(|entries| !entries.is_empty())),
        ]
    }

    /// A key that is set, and that only the gateway can enforce on an install from `ecosystem`.
    pub fn key_that_needs_the_gateway(&self, ecosystem: &str) -> Option<&'static str> {
        let everywhere = [
            ("min_release_age", self.min_release_age.is_some()),
            ("min_project_age", self.min_project_age.is_some()),
            ("advisories", self.advisories.is_some()),
            ("install_scripts", self.install_scripts == Some(false)),
            ("commands", self.commands == Some(true)),
            ("report_only", self.on_trial.is_some()),
        ];
        everywhere
            .into_iter()
            .chain(self.keys_by_ecosystem(ecosystem))
            .find_map(|(key, is_set)| is_set.then_some(key))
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
        let call = self.call_limit();
        let install = self.install_limit();
        if install.seconds > call.seconds { install } else { call }
    }

    /// Whether the root file system must be read-only.
    pub fn restricts_filesystem(&self) -> bool {
        !(self.fs_allow_read.is_empty() && self.fs_allow_write.is_empty())
    }
}
