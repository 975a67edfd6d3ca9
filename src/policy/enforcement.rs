//! What a provider really holds of a policy. Start-up, `check` and the worker all read this report.

use super::egress::EgressRules;
use super::{Capabilities, Capability, Claims, Redelivery, warnings};
use crate::config::{Policy, Profile};
use crate::error::{Error, ErrorCode, Result};
use crate::text;

/// A part of a policy that a backend or one sandbox does not hold, though the provider declares that it can.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gap {
    /// What it cannot do.
    pub problem: String,
    /// What the operator can change.
    pub remedy: &'static str,
}

impl Gap {
    /// The error under `strict`.
    pub fn error(&self) -> Error {
        ErrorCode::Unenforceable
            .error(&self.problem)
            .with_hint(format!("{}, or set strict=false", self.remedy))
    }

    /// Fails under `strict`, and otherwise warns.
    pub fn accept(&self, policy: &Policy) -> Result<()> {
        if policy.strict {
            return Err(self.error());
        }
        tracing::warn!(target: "ak.sandbox.provider", "{}; going on because strict=false", self.problem);
        Ok(())
    }
}

/// A profile, and what is known of its provider.
#[derive(Debug, Clone)]
pub struct Enforcement {
    /// The profile, with the policy that is asked about.
    pub profile: Profile,
    /// What the provider declares. Another party's declares nothing until it is built.
    pub capabilities: Option<Capabilities>,
    /// What the backend cannot hold of the policy, or `None` if the provider is not ours.
    pub gaps: Option<Vec<Gap>>,
    /// The rules of the egress proxy, if that serves its sandboxes.
    pub proxy: Option<EgressRules>,
    /// What the backend says of its own keys and limits.
    pub backend_claims: Option<Claims>,
}

impl Enforcement {
    /// Fails if no call may run, because the policy is strict and the backend cannot hold it.
    pub fn require(&self) -> Result<()> {
        let gap = self.gaps.iter().flatten().next().filter(|_| self.profile.policy.strict);
        gap.map_or(Ok(()), |gap| Err(gap.error()))
    }

    /// Fails if the profile needs what `provider` does not declare, or acts as the user and the request has none.
    pub fn require_declared(&self, provider: &str, has_user: bool) -> Result<()> {
        let Some(declared) = &self.capabilities else { return Ok(()) };
        let lacking = declared.lacking(&self.profile.policy);
        if self.profile.acts_as_user && !declared.principal_user {
            Err(Error::capability(provider, "principal_user"))
        } else if self.profile.acts_as_user && !has_user {
            Err(ErrorCode::Identity
                .error("the profile requires user identity, and the request has none"))
        } else if self.profile.policy.strict && !lacking.is_empty() {
            let problem = format!("provider '{provider}' cannot enforce {}", lacking.join(", "));
            Err(Gap { problem, remedy: "relax the policy" }.error())
        } else {
            Ok(())
        }
    }

    /// The languages that are both permitted and declared, or `None` if nothing limits them.
    pub fn languages(&self) -> Option<Vec<&String>> {
        let permitted = self.profile.policy.languages.as_ref();
        match &self.capabilities {
            Some(declared) => Some(
                (declared.languages.iter())
                    .filter(|language| {
                        permitted.is_none_or(|permitted| permitted.contains(language))
                    })
                    .collect(),
            ),
            None => permitted.map(|permitted| permitted.iter().collect()),
        }
    }

    /// The ecosystems that are both permitted and declared.
    pub fn ecosystems(&self) -> Vec<&String> {
        self.permitted_ecosystems()
            .filter(|name| !self.lacks(&Capability::Ecosystem((*name).clone())))
            .collect()
    }

    /// Those of them whose projects can be installed, which takes the gateway.
    pub fn project_ecosystems(&self) -> Vec<&String> {
        self.ecosystems()
            .into_iter()
            .filter(|name| self.profile.settings.has_gateway(name))
            .collect()
    }

    /// Says what the policy permits and the provider does not declare, if there is any.
    pub fn undeclared(&self) -> Option<String> {
        let languages = (self.profile.policy.languages.iter().flatten())
            .filter(|name| self.lacks(&Capability::Language((*name).clone())))
            .map(|name| format!("language '{}'", text::name(name)));
        let ecosystems = (self.permitted_ecosystems())
            .filter(|name| self.lacks(&Capability::Ecosystem((*name).clone())))
            .map(|name| format!("ecosystem '{}'", text::name(name)));
        let missing: Vec<_> = languages.chain(ecosystems).collect();
        (!missing.is_empty()).then(|| {
            format!(
                "does not declare {}, which the policy permits; such requests fail until it is added to \
                 the provider's language_runtimes or package_installers",
                missing.join(", ")
            )
        })
    }

    /// Settings that load, but may not do what the operator expects. Each names its remedy.
    pub fn warnings(&self, queue: Option<&Redelivery>) -> Vec<String> {
        let mut found = warnings::about_installs(self);
        found.extend(self.proxy.iter().flat_map(|rules| rules.problems.clone()));
        found.extend(queue.and_then(|queue| queue.warning(&self.profile)));
        found
    }

    pub(super) fn permitted_ecosystems(&self) -> impl Iterator<Item = &String> {
        self.profile.policy.package_install.iter().flat_map(|install| &install.ecosystems)
    }

    fn lacks(&self, capability: &Capability) -> bool {
        self.capabilities.as_ref().is_some_and(|declared| !declared.has(capability))
    }
}
