//! The operator's config for Python: its defaults, its checks, and what a provider holds of it.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::prelude::*;
use pythonize::pythonize;

use super::convert::{self, Model};
use super::runtime::Pythonized;
use crate::config::{
    self, AdvisoryPolicy, AdvisorySource, Age, Callers, InstallPolicy, Policy, Registry, Settings,
};
use crate::error::{ErrorCode, Result};
use crate::policy::{self, Capabilities, Redelivery, Requester};
use crate::providers::container::WORKSPACE;
use crate::providers::{Backend, Principal};

/// The keys and defaults of each config block. `provider` is a provider's `type`.
#[pyfunction]
#[pyo3(signature = (provider=None))]
pub(super) fn defaults<'py>(
    py: Python<'py>,
    provider: Option<&str>,
) -> PyResult<Bound<'py, PyAny>> {
    #[derive(Default, serde::Serialize)]
    struct Defaults {
        callers: Callers,
        policy: Policy,
        package_install: InstallPolicy,
        settings: Settings,
        registry: Registry,
        advisories: AdvisoryPolicy,
        package_advisories: AdvisorySource,
    }
    let settings = default_settings(provider.map(Backend::named).transpose()?);
    Ok(pythonize(py, &Defaults { settings, ..Defaults::default() })?)
}

fn default_settings(backend: Option<&Backend>) -> Settings {
    backend.map_or_else(Settings::default, |backend| (backend.default_settings)())
}

/// Raises if a provider block's keys are malformed or contradict each other.
#[pyfunction]
pub(super) fn check_settings(settings: Model<Settings>) -> Result<()> {
    settings.0.check()
}

/// Raises if a key of a `package_install` block is malformed.
#[pyfunction]
pub(super) fn check_install_policy(_block: Model<InstallPolicy>) {}

/// The seconds in a length of time such as `7d`.
#[pyfunction]
pub(super) fn seconds_in(written: String) -> Result<u64> {
    Ok(Age::try_from(written)?.length.as_secs())
}

#[derive(serde::Deserialize)]
struct ProfileKeys {
    retain: Option<String>,
    #[serde(flatten)]
    callers: Callers,
}

/// One entry of `sandbox.profiles`.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Profile {
    pub backend: Option<&'static Backend>,
    pub profile: config::Profile,
}

fn named(operation: &str) -> policy::Operation {
    policy::Operation::new(operation, None, None, || Ok(Vec::new()))
}

impl Profile {
    /// The block as a stock worker would act on it.
    fn stock(&self) -> Settings {
        let mut stock = default_settings(self.backend);
        if self.backend.is_some_and(|backend| backend.has_own_env) {
            stock.env.clone_from(&self.profile.settings.env);
        }
        stock
    }
}

#[pymethods]
impl Profile {
    /// `provider` is the `type` of our provider, or `None` for another party's. `kind` is its scope, environment and identity.
    /// `keys` are the others that we add to a profile.
    #[new]
    fn new(
        provider: Option<&str>,
        kind: (String, String, String),
        keys: Model<ProfileKeys>,
        policy: Model<Policy>,
        settings: Option<Model<Settings>>,
        rules: HashMap<String, String>,
    ) -> Result<Self> {
        let (scope, environment, identity) = kind;
        let mut settings = settings.map_or_else(Settings::default, |Model(settings)| settings);
        settings.package_rules.extend(rules);
        let backend = provider.map(Backend::named).transpose()?;
        if let Some(backend) = backend {
            settings = backend.complete(settings);
        }
        let profile = config::Profile {
            scope: config::from_json(&serde_json::json!(scope).to_string())?,
            is_attached: environment == "attached",
            acts_as_user: identity == "user",
            retain: keys.0.retain.map(Age::try_from).transpose()?,
            callers: keys.0.callers,
            policy: policy.0,
            settings: Arc::new(settings),
        };
        Ok(Self { backend, profile })
    }

    /// Raises if the profile asks for something that cannot be honoured.
    fn check(&self) -> Result<()> {
        let policy = &self.profile.policy;
        policy::preinstall::policy(policy, &self.profile.settings)?;
        policy::egress::SecretRule::check_all(&self.profile.settings, Some(policy))?;
        // With strict off it is a warning, and the proxy still refuses.
        match self.enforcement(None).0.proxy.and_then(|rules| rules.problems.into_iter().next()) {
            Some(problem) if policy.strict => Err(ErrorCode::BadConfig.error(problem)),
            _ => self.profile.check(self.backend.is_some_and(|backend| backend.has_builds)),
        }
    }

    /// Raises unless its `access` admits `requester`, whose principal is this JSON. A denial is logged.
    fn admit(&self, operation: &str, requester: Requester, principal: &str) -> Result<()> {
        let principal: Principal = config::from_json(principal)?;
        let admitted = self.profile.admit(principal.behind(&requester.agent));
        admitted.map_err(|reason| reason.into_error(&named(operation), &requester))
    }

    /// Raises unless a conversation that has `held` of its sandboxes may have another. A denial is logged.
    fn require_room(&self, operation: &str, requester: Requester, held: usize) -> Result<()> {
        self.profile
            .require_room(held)
            .map_err(|reason| reason.into_error(&named(operation), &requester))
    }

    /// How many seconds old an export of advisories may be, if exports are its source.
    #[getter]
    fn max_export_age(&self) -> Option<f64> {
        let source = self.profile.settings.package_advisories.as_ref()?;
        source.path.is_some().then(|| source.max_age().length.as_secs_f64())
    }

    /// What a provider with `capabilities` holds of its policy.
    fn enforcement(&self, capabilities: Option<Model<Capabilities>>) -> Enforcement {
        let capabilities = capabilities.map(|Model(capabilities)| capabilities);
        Enforcement(
            Backend::enforcement(self.backend, self.profile.clone(), capabilities),
            self.backend,
        )
    }

    /// What a stock worker would get wrong about a request, if anything.
    fn needs_our_worker(
        &self,
        operation: &Bound<'_, PyAny>,
        payload: &Bound<'_, PyAny>,
    ) -> PyResult<Option<String>> {
        let operation = convert::operation(operation, payload)?;
        Ok(policy::needs_our_worker(&operation, &self.profile, &self.stock()))
    }

    /// The keys of its provider's block that a worker must have too.
    #[getter]
    fn required_keys(&self) -> Vec<String> {
        policy::required_keys(&self.profile, &self.stock())
    }
}

/// What a provider really holds of a policy, and its backend if it is one of ours.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Enforcement(policy::Enforcement, Option<&'static Backend>);

#[pymethods]
impl Enforcement {
    /// Raises if the policy is strict and the backend cannot hold it.
    fn require(&self) -> Result<()> {
        self.0.require()
    }

    /// The languages that are permitted and declared, or `None` if nothing is known to limit them.
    #[getter]
    fn languages(&self) -> Option<Vec<&String>> {
        self.0.languages()
    }

    /// The ecosystems that are permitted and declared.
    #[getter]
    fn ecosystems(&self) -> Vec<&String> {
        self.0.ecosystems()
    }

    /// Those of them whose projects can be installed.
    #[getter]
    fn project_ecosystems(&self) -> Vec<&String> {
        self.0.project_ecosystems()
    }

    /// Says what the policy permits and the provider does not declare, if there is any.
    #[getter]
    fn undeclared(&self) -> Option<String> {
        self.0.undeclared()
    }

    /// What else the model should know of the profile.
    #[getter]
    fn guidance(&self) -> Vec<String> {
        let workspace = self.1.filter(|backend| backend.has_proxy).map(|_| WORKSPACE);
        self.0.guidance(workspace, self.1.is_some_and(|backend| backend.has_jobs))
    }

    /// Each setting in words, and whether it is enforced.
    #[getter]
    fn claims<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.0.claims())?)
    }

    /// What to say if any caller can get more from it than from the `default` profile, which is called `name`.
    fn open_beside(&self, default: &Self, name: &str, others: Vec<String>) -> Option<String> {
        self.0.open_beside(&default.0, name, &others).map(|claim| claim.text)
    }

    /// What to warn the operator of. `redelivery` is the queue's key and its seconds.
    fn warnings(&self, redelivery: Option<(String, f64)>, backstop_seconds: f64) -> Vec<String> {
        self.0.warnings(
            redelivery.map(|(key, seconds)| Redelivery { key, seconds, backstop_seconds }).as_ref(),
        )
    }
}

/// What a provider of a `type` declares with a `block`, or with its defaults.
#[pyfunction]
#[pyo3(signature = (provider, block=None))]
pub(super) fn capabilities(
    provider: &str,
    block: Option<Model<Settings>>,
) -> Result<Pythonized<Capabilities>> {
    let backend = Backend::named(provider)?;
    Ok(Pythonized(match block {
        Some(Model(settings)) => backend.capabilities(&settings),
        None => backend.declared(&(backend.default_settings)()),
    }))
}

/// The folder that records are kept in if `state_dir` is not set, if this user has one.
#[pyfunction]
pub(super) fn default_state_dir() -> Option<std::path::PathBuf> {
    crate::state::default_dir()
}

/// Raises unless records can be kept in `state_dir`.
#[pyfunction]
pub(super) fn require_state_dir(state_dir: std::path::PathBuf) -> Result<()> {
    crate::state::require(&state_dir)
}

/// The name and the source of each program that a bubblewrap sandbox starts with.
#[pyfunction]
pub(super) fn bubblewrap_programs() -> Vec<(&'static str, String)> {
    crate::providers::bubblewrap::PROGRAMS.map(|program| (program.0, program.source())).into()
}

/// Raises unless the file at `path` is a whole export of the advisories of `ecosystem`, as OSV names that.
#[pyfunction]
pub(super) fn check_export(
    py: Python<'_>,
    path: std::path::PathBuf,
    ecosystem: &str,
) -> Result<()> {
    py.detach(|| crate::gateway::check_export(&path, ecosystem))
}
