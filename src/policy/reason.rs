//! Why a call is refused, and how the agent and the operator are told.

use super::{Capability, Operation};
use crate::ecosystems::{BadSpec, Rejection};
use crate::error::{Error, ErrorCode};
use crate::text;

const MAX_LISTED: usize = 16;

/// Who asked, for the log.
#[derive(Debug, Clone, Default)]
pub struct Requester {
    /// The sandbox profile.
    pub profile: String,
    /// The agent's name.
    pub agent: String,
    /// The conversation.
    pub ak_session_id: String,
    /// The sandbox session, if the request named one.
    pub sandbox_session_id: String,
    /// The user that the application's request named, if it named one. Nothing is decided by it.
    pub acting_user: String,
}

/// How the operator's approver withheld its approval.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Withheld {
    /// It said no.
    No,
    /// It raised, or gave something other than yes or no.
    Crash,
    /// It did not answer in time.
    Silence,
    /// The call did not come by way of it.
    NotAsked,
}

/// Why a call may not run. Its text is one bounded line that holds no code and no spec.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reason {
    /// This release does not know the operation.
    UnknownOperation,
    /// The profile's `access` does not admit the caller.
    Access,
    /// The conversation has this many of the profile's sandboxes, which is its `max_sandboxes`.
    TooManySandboxes(usize),
    /// The language is outside `policy.languages`.
    Language {
        /// The request's.
        asked: String,
        /// The policy's.
        permitted: Vec<String>,
    },
    /// The policy has no `package_install`.
    InstallsOff,
    /// The ecosystem is outside `package_install.ecosystems`.
    Ecosystem {
        /// The request's.
        asked: String,
        /// The policy's.
        permitted: Vec<String>,
    },
    /// `allow` or `deny` forbids a package.
    Package {
        /// Its place in the request.
        index: usize,
        /// Its name, which the agent is told and the log is not.
        name: String,
        /// `allow` or `deny`.
        key: &'static str,
    },
    /// `package_install.approver` did not approve the install.
    NotApproved(Withheld),
    /// A spec breaks the baseline or a built-in rule.
    BadSpec(BadSpec),
    /// An argument is not of the right form.
    Malformed(Rejection),
    /// With no gateway, a package that `deny` covers in part is not pinned.
    MustPin {
        /// Its place in the request.
        index: usize,
    },
    /// The policy sets a key that only the gateway enforces, and the worker has none.
    NeedsGateway {
        /// The key.
        key: &'static str,
        /// The ecosystem that has no registry.
        ecosystem: String,
    },
    /// The policy sets `advisories`, and the worker has no source of them.
    NeedsAdvisories,
    /// The provider does not declare what the call needs.
    Undeclared {
        /// The provider's class, or its handle's.
        provider: String,
        /// What it lacks.
        capability: Capability,
    },
}

impl Reason {
    /// Whether the policy forbids the call. Any other refusal is of bad input or a provider's lack.
    pub fn is_denial(&self) -> bool {
        !matches!(
            self,
            Self::BadSpec(_)
                | Self::Malformed(_)
                | Self::MustPin { .. }
                | Self::NeedsGateway { .. }
                | Self::NeedsAdvisories
                | Self::Undeclared { .. }
        )
    }

    /// The rule that decided, as the manual names it.
    pub fn rule(&self) -> String {
        match self {
            Self::UnknownOperation
            | Self::Access
            | Self::TooManySandboxes(_)
            | Self::Language { .. }
            | Self::InstallsOff
            | Self::Ecosystem { .. }
            | Self::Package { .. } => "the guard".into(),
            Self::BadSpec(BadSpec { rule: None, .. }) | Self::Malformed(_) => "the baseline".into(),
            Self::BadSpec(BadSpec { rule: Some(ecosystem), .. }) => format!("the {ecosystem} rule"),
            Self::NotApproved(_) => "package_install.approver".into(),
            Self::NeedsAdvisories => "package_install.advisories".into(),
            Self::MustPin { .. } => "package_install.deny".into(),
            Self::NeedsGateway { key, .. } => format!("package_install.{key}"),
            Self::Undeclared { capability: Capability::Ecosystem(_), .. } => {
                "package_installers".into()
            }
            Self::Undeclared { .. } => "the provider".into(),
        }
    }

    /// The error for the caller. A denial also writes its audit record.
    pub fn into_error(self, operation: &Operation, requester: &Requester) -> Error {
        self.into_error_at(None, operation, requester)
    }

    /// The same, for a package that is written at `place` in a manifest and not in the request.
    pub fn into_error_at(
        self,
        place: Option<&str>,
        operation: &Operation,
        requester: &Requester,
    ) -> Error {
        let package = |index| {
            place.map_or_else(
                || format!("package {index}"),
                |place| format!("the package at {place}"),
            )
        };
        let (reason, named) = match &self {
            Self::Malformed(why) => return ErrorCode::BadRequest.error(*why),
            Self::BadSpec(BadSpec { index, .. }) | Self::MustPin { index } => {
                return ErrorCode::BadSpec.error(format!("{}: {self}", package(index)));
            }
            Self::NeedsGateway { .. } | Self::NeedsAdvisories => {
                return ErrorCode::Unenforceable.error(self.to_string());
            }
            Self::Undeclared { provider, capability } => {
                return Error::capability(provider, capability.to_string());
            }
            Self::Package { index, name, .. } => {
                (format!("{} is {self}", package(index)), format!(" ({})", text::name(name)))
            }
            Self::UnknownOperation
            | Self::Access
            | Self::TooManySandboxes(_)
            | Self::Language { .. }
            | Self::InstallsOff
            | Self::NotApproved(_)
            | Self::Ecosystem { .. } => (self.to_string(), String::new()),
        };
        let profile = text::name(&requester.profile);
        tracing::warn!(
            target: "ak.sandbox.broker",
            "Sandbox permission denied: operation={} profile={profile} agent={} ak_session_id={} sandbox_session_id={} reason={reason}",
            text::name(operation.name()),
            text::name(&requester.agent),
            text::name(&requester.ak_session_id),
            text::name(&requester.sandbox_session_id),
        );
        ErrorCode::NotPermitted
            .error(format!("sandbox profile '{profile}' denied the request: {reason}{named}"))
    }
}

impl std::fmt::Display for Reason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&match self {
            Self::UnknownOperation => {
                "the operation is not permitted, since this release of ak-sandbox does not know it".into()
            }
            Self::Access => "this caller is not permitted by the profile's access; use another profile, or tell the user".into(),
            Self::TooManySandboxes(most) => format!(
                "a new sandbox is not permitted, since this conversation has {most} already (max_sandboxes); use one of those, or first destroy one or let its call end"
            ),
            Self::Language { asked, permitted } => not_listed("language", asked, permitted),
            Self::InstallsOff => {
                "package installs are not permitted (policy.package_install is not set)".into()
            }
            Self::Ecosystem { asked, permitted } => not_listed("ecosystem", asked, permitted),
            Self::Package { key, .. } => format!("not permitted by package_install.{key}"),
            Self::NotApproved(how) => format!(
                "the install is not permitted, since package_install.approver {}",
                match how {
                    Withheld::No => "said no",
                    Withheld::Crash => "failed; tell the operator",
                    Withheld::Silence => "did not answer within approver_timeout",
                    Withheld::NotAsked => "has not approved it",
                }
            ),
            Self::NeedsAdvisories => "advisories cannot be enforced, since this worker has no package_advisories; add it to the worker's config".into(),
            Self::BadSpec(BadSpec { why, .. }) | Self::Malformed(why) => (*why).into(),
            Self::MustPin { .. } => "package_install.deny covers some versions of it, so pin one, as in name==1.2.3 (python) or name@1.2.3 (node)".into(),
            Self::NeedsGateway { key, ecosystem } => format!(
                "{key} cannot be enforced, since this worker has no package_registries.{}; add it to the worker's config",
                text::name(ecosystem)
            ),
            Self::Undeclared { provider, capability } => {
                Error::capability(provider, capability.to_string()).to_string()
            }
        })
    }
}

fn not_listed(kind: &str, asked: &str, permitted: &[String]) -> String {
    let listed: Vec<_> = permitted.iter().take(MAX_LISTED).map(|entry| text::name(entry)).collect();
    format!(
        "{kind} '{}' is not permitted (permitted: {})",
        text::name(asked),
        if listed.is_empty() { "none".into() } else { listed.join(", ") },
    )
}
