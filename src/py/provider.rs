//! A provider, as the Python classes hold it.

use std::sync::Arc;

use pyo3::prelude::*;
use tokio_util::sync::CancellationToken;

use super::adapter::PythonAdapter;
use super::convert::model;
use super::runtime::{Cancellation, ForkLocal, awaitable};
use super::sandbox::Sandbox;
use crate::error::{Error, Result};
use crate::gateway::Gateway;
use crate::profile::{ProviderKind, Settings};
use crate::providers::cloud::daytona::DaytonaProvider;
use crate::providers::cloud::e2b::E2bProvider;
use crate::providers::cloud::ssm::SsmProvider;
use crate::providers::docker::DockerProvider;
use crate::providers::kubernetes::KubernetesProvider;
use crate::providers::local::LocalProvider;
use crate::providers::{self, Access, Handle};

/// All that is needed to build a provider, which each process does for itself.
pub(super) struct Recipe {
    kind: ProviderKind,
    config: String,
    settings: Arc<Settings>,
    /// The adapter over a vendor's SDK, or Python's `None`.
    adapter: Arc<Py<PyAny>>,
    built: ForkLocal<Arc<dyn providers::Provider>>,
    gateway: ForkLocal<Arc<Gateway>>,
}

impl Recipe {
    fn provider(&self, py: Python<'_>) -> Result<Arc<dyn providers::Provider>> {
        self.built.get_or_make(py, || {
            let (config, settings) = (&self.config, Arc::clone(&self.settings));
            let adapter = || Arc::new(PythonAdapter(Arc::clone(&self.adapter)));
            Ok(match self.kind {
                ProviderKind::LocalSubprocess => {
                    Arc::new(LocalProvider::new(model(config)?, settings))
                }
                ProviderKind::Docker => Arc::new(DockerProvider::new(model(config)?, settings)),
                ProviderKind::Kubernetes => {
                    Arc::new(KubernetesProvider::new(model(config)?, settings))
                }
                ProviderKind::E2b => Arc::new(E2bProvider::new(model(config)?, adapter())),
                ProviderKind::Daytona => Arc::new(DaytonaProvider::new(model(config)?, adapter())),
                ProviderKind::Ec2Ssm => Arc::new(SsmProvider::new(settings, adapter())),
                ProviderKind::Foreign => {
                    return Err(Error::Config("ak-sandbox has no such provider".into()));
                }
            })
        })
    }

    fn gateway(&self, py: Python<'_>) -> Result<Arc<Gateway>> {
        self.gateway.get_or_make(py, || Ok(Arc::new(Gateway::new(Arc::clone(&self.settings)))))
    }

    /// Finds sandbox `id` through this process's provider.
    pub(super) fn attach(
        &self,
        py: Python<'_>,
        id: String,
        access: Arc<Access>,
        cancel: CancellationToken,
    ) -> impl Future<Output = Result<Handle>> + use<> {
        let (provider, gateway, settings) =
            (self.provider(py), self.gateway(py), Arc::clone(&self.settings));
        async move {
            let found = cancel.run_until_cancelled(provider?.attach(&id, &access)).await;
            Ok(Handle::new(
                found.ok_or(Error::Cancelled)??,
                settings,
                gateway?,
                access.policy.clone(),
            ))
        }
    }
}

/// Makes, finds and removes sandboxes.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Provider(Arc<Recipe>);

#[pymethods]
impl Provider {
    #[new]
    fn new(py: Python<'_>, kind: &str, config: String, adapter: Py<PyAny>) -> Result<Self> {
        let settings: Settings = model(&config)?;
        settings.check()?;
        let kind = model(&serde_json::Value::from(kind).to_string())?;
        let recipe = Recipe {
            kind,
            config,
            settings: Arc::new(settings),
            adapter: Arc::new(adapter),
            built: ForkLocal::empty(),
            gateway: ForkLocal::empty(),
        };
        // Built once now, so that a bad block fails at start-up.
        recipe.provider(py)?;
        Ok(Self(Arc::new(recipe)))
    }

    /// Makes a sandbox.
    fn create<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        principal: &str,
        policy: &str,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (recipe, access) = (Arc::clone(&self.0), access(principal, policy)?);
        let (provider, gateway) = (recipe.provider(py)?, recipe.gateway(py)?);
        awaitable(py, cancellation, |cancel| async move {
            let sandbox = provider.create(&access, &cancel).await?;
            if cancel.is_cancelled() {
                // Nobody will learn its id.
                provider.destroy(sandbox.id()).await?;
                return Err(Error::Cancelled);
            }
            let handle =
                Handle::new(sandbox, Arc::clone(&recipe.settings), gateway, access.policy.clone());
            Ok(Sandbox::new(recipe, access, handle))
        })
    }

    /// Finds a sandbox again.
    fn attach<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        sandbox_id: String,
        principal: &str,
        policy: &str,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (recipe, access) = (Arc::clone(&self.0), access(principal, policy)?);
        awaitable(py, cancellation, |cancel| {
            let handle = recipe.attach(py, sandbox_id, Arc::clone(&access), cancel);
            async move { Ok(Sandbox::new(recipe, access, handle.await?)) }
        })
    }

    /// Raises if `create` would refuse `policy`.
    fn check_policy(&self, py: Python<'_>, policy: &str) -> Result<()> {
        self.0.provider(py)?.check_policy(&model(policy)?)
    }

    /// The sandboxes that carry this provider's labels, as JSON.
    fn find<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        policy: &str,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (provider, policy) = (self.0.provider(py)?, model(policy)?);
        awaitable(py, cancellation, |cancel| async move {
            let found = cancel
                .run_until_cancelled(provider.find(&policy))
                .await
                .ok_or(Error::Cancelled)??;
            Ok(serde_json::json!(found).to_string())
        })
    }

    /// Raises unless the registry of `ecosystem` answers.
    fn probe_registry<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        ecosystem: String,
    ) -> PyResult<Bound<'py, PyAny>> {
        let gateway = self.0.gateway(py)?;
        awaitable(py, cancellation, |cancel| async move {
            cancel.run_until_cancelled(gateway.probe(&ecosystem)).await.ok_or(Error::Cancelled)?
        })
    }

    /// Removes a sandbox. It finishes even if cancelled, since half of it would be a leak.
    fn destroy<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        sandbox_id: String,
    ) -> PyResult<Bound<'py, PyAny>> {
        let provider = self.0.provider(py)?;
        awaitable(py, cancellation, |_| async move { provider.destroy(&sandbox_id).await })
    }
}

fn access(principal: &str, policy: &str) -> Result<Arc<Access>> {
    Ok(Arc::new(Access { principal: model(principal)?, policy: model(policy)? }))
}
