//! The kinds of provider: what each declares, and what it is built from.

use std::sync::Arc;

use super::cloud::sdk::Adapter;
use super::{Provider, bubblewrap, cloud, docker, kubernetes, local};
use crate::config::{Policy, Profile, Settings};
use crate::error::{ErrorCode, Result};
use crate::policy::egress::EgressRules;
use crate::policy::{Capabilities, Claims, Enforcement, Gap};
use crate::text;

/// Every backend.
static BACKENDS: &[&Backend] = &[
    &local::BACKEND,
    &bubblewrap::BACKEND,
    &docker::BACKEND,
    &kubernetes::BACKEND,
    &cloud::e2b::BACKEND,
    &cloud::daytona::BACKEND,
    &cloud::ssm::BACKEND,
];

/// A kind of provider.
pub struct Backend {
    /// A profile's `type` for it.
    pub name: &'static str,
    /// The defaults of its block.
    pub default_settings: fn() -> Settings,
    /// What it can do with a block, apart from installs.
    pub declares: fn(&Settings) -> Capabilities,
    /// Whether this machine lets it limit cpu and memory, if it declares that.
    pub can_limit_resources: fn() -> bool,
    /// Whether the host's own block for it has `env`, so that a stock worker honours that.
    pub has_own_env: bool,
    /// Whether its providers have [`Provider::for_throwaways`].
    pub has_builds: bool,
    /// Whether its sandboxes can keep jobs.
    pub has_jobs: bool,
    /// Whether it holds an allowlist with the egress proxy.
    pub has_proxy: bool,
    /// What it cannot hold of a policy, beyond what its capabilities say.
    pub gaps: fn(&Settings, &Policy) -> Vec<Gap>,
    /// What `check` says of its own keys and limits.
    pub claims: Claims,
    /// Builds a provider. It reaches no backend.
    pub build: fn(&Parts) -> Result<Arc<dyn Provider>>,
}

impl Backend {
    /// Whether the egress proxy serves its sandboxes under `policy`.
    pub fn uses_proxy(&self, settings: &Settings, policy: &Policy) -> bool {
        self.has_proxy && policy.uses_proxy(settings)
    }

    /// What a provider with `settings` declares on this machine.
    pub fn capabilities(&self, settings: &Settings) -> Capabilities {
        let declared = self.declared(settings);
        Capabilities {
            policy_resources: declared.policy_resources && (self.can_limit_resources)(),
            ..declared
        }
    }

    /// The same on any machine that has all that it can use.
    pub fn declared(&self, settings: &Settings) -> Capabilities {
        let declared = (self.declares)(settings);
        // An installer is of no use where no file can be put.
        let installers = settings.installers();
        let package_ecosystems =
            Vec::from_iter(installers.ecosystems().filter(|_| declared.files).map(String::from));
        Capabilities {
            package_install: !package_ecosystems.is_empty(),
            package_ecosystems,
            ..declared
        }
    }

    /// What a provider that has `capabilities` holds of `profile`. With no `backend`, it is another party's.
    pub fn enforcement(
        backend: Option<&Self>,
        profile: Profile,
        capabilities: Option<Capabilities>,
    ) -> Enforcement {
        let Profile { settings, policy, .. } = &profile;
        let has_proxy = backend.is_some_and(|backend| backend.uses_proxy(settings, policy));
        Enforcement {
            gaps: backend.map(|backend| (backend.gaps)(settings, policy)),
            proxy: has_proxy.then(|| EgressRules::new(policy, settings)),
            backend_claims: backend.map(|backend| backend.claims),
            capabilities,
            profile,
        }
    }

    /// `settings`, with the facts of this backend that are not keys.
    pub fn complete(&self, settings: Settings) -> Settings {
        let Settings { proxies_open_egress, hardens_in_memory, .. } = (self.default_settings)();
        Settings { proxies_open_egress, hardens_in_memory, ..settings }
    }

    /// The backend whose `type` is `name`.
    pub fn named(name: &str) -> Result<&'static Self> {
        let found = BACKENDS.iter().copied().find(|backend| backend.name == name);
        found.ok_or_else(|| {
            ErrorCode::BadConfig.error(format!("ak-sandbox has no provider '{}'", text::name(name)))
        })
    }
}

/// What a provider is built from.
pub struct Parts {
    /// Its whole config block, as JSON.
    pub block: String,
    /// The keys of the block that all providers share.
    pub settings: Arc<Settings>,
    /// The adapter over its vendor's SDK. Only the cloud providers use it.
    pub adapter: Arc<dyn Adapter>,
}

impl Parts {
    pub(super) fn config<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        crate::config::from_json(&self.block)
    }
}
