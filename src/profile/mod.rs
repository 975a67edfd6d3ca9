//! A profile as the operator wrote it: what must be refused at load, and what to warn of. No I/O.

mod fleet;
mod registries;
mod settings;
mod warnings;

pub use registries::Registry;
pub use settings::Settings;

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::policy::Policy;

/// Which provider serves a profile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProviderKind {
    /// Processes on the worker's own machine.
    LocalSubprocess,
    /// Docker containers.
    Docker,
    /// Kubernetes pods.
    Kubernetes,
    /// E2B's micro-VMs.
    E2b,
    /// Daytona's containers.
    Daytona,
    /// An EC2 instance, through SSM.
    Ec2Ssm,
    /// One that is not ours.
    #[serde(other)]
    Foreign,
}

/// One entry of `sandbox.profiles`.
#[derive(Debug, Clone, Deserialize)]
pub struct Profile {
    /// Its provider.
    pub provider: ProviderKind,
    /// `per_call`, `per_session` or `per_runtime`.
    pub scope: String,
    /// `managed` or `attached`.
    pub environment: String,
    /// What it permits.
    pub policy: Policy,
    /// Its provider's block.
    pub settings: Settings,
}

impl Profile {
    /// Refuses combinations that cannot be honoured.
    pub fn check(&self) -> Result<()> {
        let Some(install) = &self.policy.package_install else { return Ok(()) };
        if self.environment == "attached" {
            return Err(Error::Config(
                "policy.package_install cannot be set with environment: attached, because an \
                 install would change a system that the sandbox does not own; remove one of them"
                    .into(),
            ));
        }
        self.check_gateway_keys(install)
    }
}
