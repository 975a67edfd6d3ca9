//! The one decision on whether a call may run.

use super::{Capabilities, Capability, Operation, Reason};
use crate::config::{InstallPolicy, Policy, Settings};
use crate::ecosystems::{self, BadSpec, Rejection};

/// The provider that would carry a call out.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a> {
    /// The class that a capability error blames.
    pub name: &'a str,
    /// What it declares now.
    pub capabilities: &'a Capabilities,
    /// Its config block.
    pub settings: &'a Settings,
}

/// Where on its way a call is decided. Each checks all that the one before does, and knows more.
#[derive(Debug, Clone, Copy)]
pub enum Checkpoint<'a> {
    /// The permission guard, which reads only the request and its policy.
    Guard,
    /// The agent's process, which also checks specs. The worker's provider may differ from its own.
    Agent(&'a Settings),
    /// The worker, before it acquires a sandbox. It also checks that the provider can do the install.
    Worker(Target<'a>),
    /// One of our handles, which also checks every other capability.
    ///
    /// It installs under a policy with no `package_install`, as the host's provider contract needs.
    Handle(Target<'a>),
}

/// The outcome of [`authorize`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    /// The call may go on.
    Permit,
    /// It may go on if the operator's rule, at this dotted path, accepts its specs.
    AskRule(String),
    /// It may not.
    Refuse(Reason),
}

/// Decides whether `operation` may run under `policy`. It has no side effects.
pub fn authorize(operation: &Operation, policy: &Policy, checkpoint: Checkpoint<'_>) -> Decision {
    decide(operation, policy, checkpoint).unwrap_or_else(Decision::Refuse)
}

/// The dotted path of the approver that a permitted `operation` must still pass, and its seconds.
pub fn approver<'a>(operation: &Operation, policy: &'a Policy) -> Option<(&'a str, f64)> {
    let is_install =
        matches!(operation, Operation::InstallPackages { .. } | Operation::InstallProject { .. });
    let install = policy.package_install.as_ref().filter(|_| is_install)?;
    Some((install.approver.as_deref()?, install.approver_seconds()))
}

fn decide(
    operation: &Operation,
    policy: &Policy,
    checkpoint: Checkpoint<'_>,
) -> Result<Decision, Reason> {
    let needed = match operation {
        Operation::InstallPackages { ecosystem, specs } => {
            return decide_install(ecosystem, specs, policy, checkpoint);
        }
        Operation::InstallProject { ecosystem, malformed } => {
            return decide_project(ecosystem.as_deref(), *malformed, policy, checkpoint);
        }
        Operation::ExecuteCode { language } => {
            if let Some(permitted) =
                policy.languages.as_ref().filter(|permitted| !permitted.contains(language))
            {
                return Err(Reason::Language {
                    asked: language.clone(),
                    permitted: permitted.clone(),
                });
            }
            Capability::Language(language.clone())
        }
        Operation::ExecuteCommand => Capability::Shell,
        Operation::UploadFile | Operation::DownloadFile => Capability::Files,
        Operation::Destroy => return Ok(Decision::Permit),
        Operation::Unknown(_) => return Err(Reason::UnknownOperation),
    };
    // Another party's handle answers for these itself, and may do more than it declares.
    if let Checkpoint::Handle(target) = checkpoint {
        require(target, needed)?;
    }
    Ok(Decision::Permit)
}

fn decide_install(
    ecosystem: &str,
    specs: &Result<Vec<String>, BadSpec>,
    policy: &Policy,
    checkpoint: Checkpoint<'_>,
) -> Result<Decision, Reason> {
    match (&policy.package_install, checkpoint) {
        (Some(install), _) => {
            check_permission(install, ecosystem, specs.as_deref().unwrap_or_default())?
        }
        (None, Checkpoint::Handle(_)) => {}
        (None, _) => return Err(Reason::InstallsOff),
    }
    let (settings, target) = match checkpoint {
        Checkpoint::Guard => return Ok(Decision::Permit),
        Checkpoint::Agent(settings) => (settings, None),
        Checkpoint::Worker(target) | Checkpoint::Handle(target) => (target.settings, Some(target)),
    };
    // First, so that a spec is not blamed for an ecosystem that the provider lacks.
    if let Some(target) = target {
        require(target, Capability::Ecosystem(ecosystem.to_owned()))?;
    }
    let specs = specs.as_ref().map_err(|bad| Reason::BadSpec(*bad))?;
    ecosystems::validate(specs, ecosystem).map_err(Reason::BadSpec)?;
    if let Some(install) = policy.package_install.as_ref().filter(|_| target.is_some()) {
        match settings.has_gateway(ecosystem) {
            true => require_advisories(install, settings)?,
            false => check_without_gateway(install, policy.strict, ecosystem, specs)?,
        }
    }
    Ok(settings.package_rules.get(ecosystem).cloned().map_or(Decision::Permit, Decision::AskRule))
}

/// With no `ecosystem`, a project in any that is permitted will do.
fn decide_project(
    ecosystem: Option<&str>,
    malformed: Option<Rejection>,
    policy: &Policy,
    checkpoint: Checkpoint<'_>,
) -> Result<Decision, Reason> {
    let install = policy.package_install.as_ref().ok_or(Reason::InstallsOff)?;
    ecosystem.map(|ecosystem| check_permission(install, ecosystem, &[])).transpose()?;
    if let Some(why) = malformed.filter(|_| !matches!(checkpoint, Checkpoint::Guard)) {
        return Err(Reason::Malformed(why));
    }
    let (Checkpoint::Worker(target) | Checkpoint::Handle(target)) = checkpoint else {
        return Ok(Decision::Permit);
    };
    let mut permitted = install.ecosystems.iter().map(String::as_str);
    let ecosystem = ecosystem
        .or(permitted.clone().find(|name| target.settings.has_gateway(name)))
        .or(permitted.next())
        .unwrap_or_default();
    require(target, Capability::Ecosystem(ecosystem.to_owned()))?;
    match target.settings.has_gateway(ecosystem) {
        true => require_advisories(install, target.settings).map(|()| Decision::Permit),
        false => Err(Reason::NeedsGateway {
            key: "the rules for a project's dependencies",
            ecosystem: ecosystem.to_owned(),
        }),
    }
}

/// Malformed specs pass, and are left to the spec rules.
fn check_permission(
    install: &InstallPolicy,
    ecosystem: &str,
    specs: &[String],
) -> Result<(), Reason> {
    if !install.ecosystems.iter().any(|permitted| permitted == ecosystem) {
        return Err(Reason::Ecosystem {
            asked: ecosystem.to_owned(),
            permitted: install.ecosystems.clone(),
        });
    }
    let Some(ecosystem) = ecosystems::named(ecosystem) else { return Ok(()) };
    for (index, spec) in specs.iter().enumerate() {
        let Ok(spec) = ecosystem.parse_spec(spec) else { continue };
        let refuse = |key| Err(Reason::Package { index, name: spec.name.to_owned(), key });
        if install
            .deny
            .iter()
            .any(|deny| deny.denies(ecosystem, spec.name, spec.pin.as_deref()).is_some())
        {
            return refuse("deny");
        } else if install.allow.iter().any(|allow| !allow.allows(ecosystem, spec.name)) {
            return refuse("allow");
        }
    }
    Ok(())
}

/// Refuses an install that only the gateway could hold to its policy.
fn check_without_gateway(
    install: &InstallPolicy,
    is_strict: bool,
    ecosystem: &str,
    specs: &[String],
) -> Result<(), Reason> {
    let deny = (is_strict && install.has_denials(ecosystem)).then_some("deny");
    if let Some(key) = install.key_that_needs_the_gateway(ecosystem).or(deny) {
        return Err(Reason::NeedsGateway { key, ecosystem: ecosystem.to_owned() });
    }
    let (Some(deny), Some(ecosystem)) = (&install.deny, ecosystems::named(ecosystem)) else {
        return Ok(());
    };
    // Only the gateway can steer an installer away from a version.
    let is_unpinned = |spec: &String| {
        ecosystem.parse_spec(spec).is_ok_and(|spec| {
            spec.pin.is_none() && deny.about(ecosystem, spec.name).next().is_some()
        })
    };
    specs.iter().position(is_unpinned).map_or(Ok(()), |index| Err(Reason::MustPin { index }))
}

fn require_advisories(install: &InstallPolicy, settings: &Settings) -> Result<(), Reason> {
    match (&install.advisories, &settings.package_advisories) {
        (Some(_), None) => Err(Reason::NeedsAdvisories),
        _ => Ok(()),
    }
}

fn require(target: Target<'_>, capability: Capability) -> Result<(), Reason> {
    if target.capabilities.has(&capability) {
        Ok(())
    } else {
        Err(Reason::Undeclared { provider: target.name.to_owned(), capability })
    }
}
