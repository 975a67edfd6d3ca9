//! The permission guard. It decides from the request alone, and reads no configuration.

use super::{DEFAULT_KIND, INSTALL, Policy};
use crate::error::{Error, Result};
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
}

/// Judges `request` without side effects.
pub fn decide(request: &Request<'_>, policy: &Policy) -> Decision {
    match request.operation {
        "execute_code" => match &policy.languages {
            Some(languages) => require_listed("language", request.language, languages),
            None => Decision::Permit,
        },
        INSTALL => match &policy.package_install {
            Some(install) => require_listed("ecosystem", request.ecosystem, &install.ecosystems),
            None => Decision::Deny(
                "package installs are not permitted (policy.package_install is not set)".into(),
            ),
        },
        _ => Decision::Permit,
    }
}

/// Judges `request`. A denial writes the audit record and is returned as [`Error::Denied`].
pub fn check(request: &Request<'_>, policy: &Policy, requester: &Requester) -> Result<()> {
    let Decision::Deny(reason) = decide(request, policy) else {
        return Ok(());
    };
    tracing::warn!(
        target: "ak.sandbox.broker",
        "Sandbox permission denied: operation={} {requester} reason={reason}",
        text::name(request.operation),
    );
    Err(Error::Denied(format!(
        "sandbox profile '{}' denied the request: {reason}",
        text::name(&requester.profile)
    )))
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
