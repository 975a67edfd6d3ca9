//! The permission guard. It decides from the request alone, and reads no configuration.

use super::{DEFAULT_KIND, INSTALL, InstallPolicy, Policy};
use crate::error::{Error, Result};
use crate::packages::Ecosystem;
use crate::text;

const MAX_LISTED: usize = 16;

/// The parts of a request that the guard looks at.
#[derive(Debug, Clone, Copy, Default)]
pub struct Request<'a> {
    /// The host's name for the operation.
    pub operation: &'a str,
    /// The language of `execute_code`.
    pub language: Option<&'a str>,
    /// The ecosystem of `install_packages`.
    pub ecosystem: Option<&'a str>,
    /// The specs of `install_packages`. Malformed ones are left to the spec rules.
    pub packages: &'a [String],
}

/// Who asked, for the audit record.
#[derive(Debug, Clone, Default, serde::Deserialize)]
pub struct Requester {
    /// The sandbox profile.
    pub profile: String,
    /// The agent's name.
    pub agent: String,
    /// The conversation.
    pub ak_session_id: String,
    /// The sandbox session, if the request named one.
    pub sandbox_session_id: String,
}

impl std::fmt::Display for Requester {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "profile={} agent={} ak_session_id={} sandbox_session_id={}",
            text::name(&self.profile),
            text::name(&self.agent),
            text::name(&self.ak_session_id),
            text::name(&self.sandbox_session_id),
        )
    }
}

/// The guard's verdict.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    /// The request may go on.
    Permit,
    /// It may not, for this reason: one bounded line that holds no code and no spec.
    Deny(String),
    /// The package at this index, with this name, may not be installed, by this key.
    DenyPackage(usize, String, &'static str),
}

/// Judges `request` without side effects.
pub fn decide(request: &Request<'_>, policy: &Policy) -> Decision {
    match request.operation {
        "execute_code" => match &policy.languages {
            Some(languages) => require_listed("language", request.language, languages),
            None => Decision::Permit,
        },
        INSTALL => match &policy.package_install {
            Some(install) => {
                match require_listed("ecosystem", request.ecosystem, &install.ecosystems) {
                    Decision::Permit => decide_packages(request, install),
                    denial => denial,
                }
            }
            None => Decision::Deny(
                "package installs are not permitted (policy.package_install is not set)".into(),
            ),
        },
        _ => Decision::Permit,
    }
}

/// Judges `request`. A denial writes the audit record and is returned as [`Error::Denied`].
pub fn check(request: &Request<'_>, policy: &Policy, requester: &Requester) -> Result<()> {
    // The agent is told the package's name, which the record must not hold.
    let (reason, for_agent) = match decide(request, policy) {
        Decision::Permit => return Ok(()),
        Decision::Deny(reason) => (reason, String::new()),
        Decision::DenyPackage(index, name, key) => (
            format!("package {index} is not permitted by package_install.{key}"),
            format!(" ({name})"),
        ),
    };
    tracing::warn!(
        target: "ak.sandbox.broker",
        "Sandbox permission denied: operation={} {requester} reason={reason}",
        text::name(request.operation),
    );
    Err(Error::Denied(format!(
        "sandbox profile '{}' denied the request: {reason}{for_agent}",
        text::name(&requester.profile)
    )))
}

fn decide_packages(request: &Request<'_>, install: &InstallPolicy) -> Decision {
    let Some(ecosystem) = Ecosystem::named(request.ecosystem.unwrap_or(DEFAULT_KIND)) else {
        return Decision::Permit;
    };
    for (index, spec) in request.packages.iter().enumerate() {
        let Ok((name, pin)) = ecosystem.request(spec) else { continue };
        if install
            .deny
            .as_ref()
            .is_some_and(|deny| deny.denies(ecosystem, name, pin.as_deref()).is_some())
        {
            return Decision::DenyPackage(index, text::name(name), "deny");
        } else if install.allow.as_ref().is_some_and(|allow| !allow.allows(ecosystem, name)) {
            return Decision::DenyPackage(index, text::name(name), "allow");
        }
    }
    Decision::Permit
}

fn require_listed(kind: &str, asked: Option<&str>, permitted: &[String]) -> Decision {
    let asked = asked.unwrap_or(DEFAULT_KIND);
    if permitted.iter().any(|entry| entry == asked) {
        return Decision::Permit;
    }
    let listed: Vec<_> = permitted.iter().take(MAX_LISTED).map(|entry| text::name(entry)).collect();
    Decision::Deny(format!(
        "{kind} '{}' is not permitted (permitted: {})",
        text::name(asked),
        if listed.is_empty() { "none".into() } else { listed.join(", ") },
    ))
}
