//! The rules that the operator's own packages are held to.

use super::{Capabilities, Checkpoint, Decision, Operation, Target, authorize};
use crate::config::{InstallPolicy, Policy, Settings};
use crate::error::{ErrorCode, Result};
use crate::text;

/// `policy` as it rules the block's `preinstall`, or why that cannot pass it.
///
/// Every rule holds. The operator needs no approver, and no permission to install from an ecosystem.
pub fn policy(policy: &Policy, settings: &Settings) -> Result<Policy> {
    let install = InstallPolicy {
        ecosystems: settings.preinstall.keys().cloned().collect(),
        approver: None,
        ..policy.package_install.clone().unwrap_or_default()
    };
    let policy = Policy { package_install: Some(install), ..policy.clone() };
    let package_ecosystems = settings.installers().ecosystems().map(String::from).collect();
    let capabilities =
        Capabilities { package_install: true, package_ecosystems, ..Capabilities::default() };
    let target = Target { name: "the provider", capabilities: &capabilities, settings };
    for (ecosystem, specs) in settings.preinstall.iter().filter(|(_, specs)| !specs.is_empty()) {
        let operation =
            Operation::InstallPackages { ecosystem: ecosystem.clone(), specs: Ok(specs.clone()) };
        if let Decision::Refuse(reason) = authorize(&operation, &policy, Checkpoint::Worker(target))
        {
            return Err(ErrorCode::BadConfig.error(format!(
                "preinstall.{} cannot be installed: {reason}",
                text::name(ecosystem)
            )));
        }
    }
    Ok(policy)
}
