//! The operator's config: every key's type, default and check. No I/O.
//!
//! The pydantic models are only the host's face of these structs, and take their defaults from here.

mod advisories;
mod age;
mod callers;
mod idle;
mod lists;
mod policy;
mod range;
mod registries;
mod secrets;
mod settings;
mod trial;

pub use advisories::{AdvisoryPolicy, AdvisorySource, Severity};
pub use age::Age;
pub use callers::{AccessList, Callers, Identity};
pub use idle::IdleLimit;
pub use lists::{Choice, PackageList, PackagePattern};
pub use policy::{Egress, InstallPolicy, Policy, TimeLimit};
pub use registries::{Registries, Registry};
pub use secrets::Secret;
pub use settings::{NetworkPolicies, Settings, Shell};
pub use trial::TrialRule;

use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{ErrorCode, Result};

/// Reads a config struct from a model's JSON. An error names the key.
pub fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    // Only a failure pays for tracking the path. A value has no line numbers to confuse the operator.
    serde_json::from_str(json).or_else(|error| {
        let value: serde_json::Value = serde_json::from_str(json)
            .map_err(|_| ErrorCode::BadConfig.error(error.to_string()))?;
        serde_path_to_error::deserialize(value)
            .map_err(|error| ErrorCode::BadConfig.error(error.to_string()))
    })
}

/// How long a profile's sandboxes live, and who shares them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// One for each call.
    PerCall,
    /// One for each conversation.
    #[default]
    PerSession,
    /// One for everybody.
    PerRuntime,
}

/// One entry of `sandbox.profiles`.
#[derive(Debug, Clone, Default)]
pub struct Profile {
    /// Who shares a sandbox.
    pub scope: Scope,
    /// Whether it uses an environment that exists apart from us.
    pub is_attached: bool,
    /// Whether its sandboxes are made as the user.
    pub acts_as_user: bool,
    /// How long the work of a sandbox that is removed as idle is kept.
    pub retain: Option<Age>,
    /// Who may use it, and how much.
    pub callers: Callers,
    /// What it permits.
    pub policy: Policy,
    /// Its provider's block.
    pub settings: Arc<Settings>,
}

impl Profile {
    /// Refuses combinations that cannot be honoured. `can_build` is whether its provider has sandboxes for builds.
    pub fn check(&self, can_build: bool) -> Result<()> {
        self.callers.check()?;
        if !can_build {
            self.settings.refuse_system_ecosystem()?;
        }
        if self.acts_as_user && self.settings.warm_pool > 0 {
            return Err(ErrorCode::BadConfig.error("warm_pool makes sandboxes before their user is known, so it cannot be set with identity.mode: user").with_hint("remove one of them"));
        }
        if self.retain.is_some() {
            let problem = match self.scope {
                _ if !can_build => Some("needs bubblewrap, docker or kubernetes"),
                _ if self.is_attached || self.settings.attach_to().is_some() => {
                    Some("has no effect on an attached environment, which is never removed")
                }
                Scope::PerCall => Some("has no effect with scope: per_call"),
                Scope::PerSession | Scope::PerRuntime => None,
            };
            problem.map_or(Ok(()), |problem| {
                Err(ErrorCode::BadConfig
                    .error(format!("retain {problem}"))
                    .with_hint("remove the key"))
            })?;
        }
        if self.settings.network.is_some() && self.policy.network_egress != Egress::Allow {
            return Err(ErrorCode::BadConfig
                .error("network has no effect unless network_egress is allow")
                .with_hint("remove one of them"));
        }
        let Some(install) = &self.policy.package_install else { return Ok(()) };
        // The providers that build in sealed sandboxes are those that have a proxy.
        let is_sealed = can_build
            && self.settings.can_limit_egress()
            && self.policy.network_egress != Egress::Allow;
        if install.commands == Some(true) && !is_sealed {
            return Err(ErrorCode::BadConfig
                .error("commands serves installers through the sandbox's only way out")
                .with_hint("set network_egress to deny or allowlist, on bubblewrap, docker, or kubernetes with network_policy: true; or remove the key"));
        }
        if self.is_attached {
            return Err(ErrorCode::BadConfig.error("policy.package_install cannot be set with environment: attached, because an install would change a system that the sandbox does not own").with_hint("remove one of them"));
        }
        install.check()?;
        let preinstalled = self.settings.preinstall.keys();
        install.refuse_unused_lists(install.ecosystems.iter().chain(preinstalled))?;
        self.settings.check_gateway_keys(install, self.policy.strict)?;
        let problem = match (can_build, self.settings.can_limit_egress()) {
            _ if !install.has_builds() => return Ok(()),
            (false, _) => {
                "which this provider cannot make; use bubblewrap, docker or kubernetes, or remove the key"
            }
            (_, false) => {
                "so set kubernetes.network_policy if the cluster enforces NetworkPolicies, or remove the key"
            }
            _ => return Ok(()),
        };
        Err(ErrorCode::BadConfig.error(format!(
            "build_from_source builds in a throw-away sandbox with no network, {problem}"
        )))
    }
}
