//! A provider, as the Python classes hold it.

use std::sync::Arc;

use pyo3::prelude::*;
use tokio_util::sync::CancellationToken;

use super::convert::model;
use super::runtime::{Cancellation, ForkLocal, awaitable};
use super::sandbox::Sandbox;
use crate::error::{Error, Result};
use crate::profile::{ProviderKind, Settings};
use crate::providers::docker::DockerProvider;
use crate::providers::kubernetes::KubernetesProvider;
use crate::providers::local::LocalProvider;
use crate::providers::{self, Access, Handle};

/// All that is needed to build a provider, which each process does for itself.
pub(super) struct Recipe {
    kind: ProviderKind,
    config: String,
    settings: Arc<Settings>,
    built: ForkLocal<Arc<dyn providers::Provider>>,
}

impl Recipe {
    fn provider(&self, py: Python<'_>) -> Result<Arc<dyn providers::Provider>> {
        self.built.get_or_make(py, || match self.kind {
            ProviderKind::LocalSubprocess => {
                Ok(Arc::new(LocalProvider::new(model(&self.config)?, &self.settings)))
            }
            ProviderKind::Docker => {
                Ok(Arc::new(DockerProvider::new(model(&self.config)?, Arc::clone(&self.settings))))
            }
            ProviderKind::Kubernetes => {
                Ok(Arc::new(KubernetesProvider::new(model(&self.config)?, Arc::clone(&self.settings))))
            }
            _ => Err(Error::Config("ak-sandbox has no such provider".into())),
        })
    }

    /// Finds sandbox `id` through this process's provider.
    pub(super) fn attach(
        &self,
        py: Python<'_>,
        id: String,
        access: Arc<Access>,
        cancel: CancellationToken,
    ) -> impl Future<Output = Result<Handle>> + use<> {
        let (provider, settings) = (self.provider(py), Arc::clone(&self.settings));
        async move {
            let found = cancel.run_until_cancelled(provider?.attach(&id, &access)).await;
            Ok(Handle::new(found.ok_or(Error::Cancelled)??, settings, access.policy.clone()))
        }
    }
}

/// Makes, finds and removes sandboxes.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Provider(Arc<Recipe>);

#[pymethods]
impl Provider {
    #[new]
    fn new(py: Python<'_>, kind: &str, config: String) -> Result<Self> {
        let settings: Settings = model(&config)?;
        settings.check()?;
        let kind = model(&serde_json::Value::from(kind).to_string())?;
        let recipe =
            Recipe { kind, config, settings: Arc::new(settings), built: ForkLocal::empty() };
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
        let provider = recipe.provider(py)?;
        awaitable(py, cancellation, |cancel| async move {
            let sandbox = provider.create(&access, &cancel).await?;
            if cancel.is_cancelled() {
                // Nobody will learn its id.
                provider.destroy(sandbox.id()).await?;
                return Err(Error::Cancelled);
            }
            let handle = Handle::new(sandbox, Arc::clone(&recipe.settings), access.policy.clone());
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
