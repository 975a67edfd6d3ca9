//! A provider, as the Python classes hold it.

use std::sync::Arc;

use pyo3::prelude::*;

use super::adapter::PythonAdapter;
use super::audit::Trail;
use super::convert::Model;
use super::runtime::{Awaitable, Cancellation, ForkLocal, Pythonized, awaitable, inline};
use super::sandbox::Sandbox;
use crate::config::{Policy, Settings, from_json};
use crate::ecosystems;
use crate::error::{Error, Result};
use crate::gateway::Budget;
use crate::providers::{Access, Backend, Parts, cancellable};
use crate::session::Sessions;

/// The memory that all of this process's installs share.
static BUDGET: ForkLocal<Arc<Budget>> = ForkLocal::empty();

/// Builds the provider once in each process, since a forked child cannot use its parent's.
pub(super) struct ProviderFactory {
    backend: &'static Backend,
    pub parts: Parts,
    built: ForkLocal<Arc<Sessions>>,
}

impl ProviderFactory {
    pub(super) fn sessions(&self, py: Python<'_>) -> Result<Arc<Sessions>> {
        let budget = BUDGET.get_or_make(py, || Ok(Arc::default()))?;
        self.built
            .get_or_make(py, || Sessions::new(self.backend, &self.parts, budget).map(Arc::new))
    }
}

/// Makes, finds and removes sandboxes.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Provider(Arc<ProviderFactory>);

#[pymethods]
impl Provider {
    #[new]
    fn new(py: Python<'_>, type_name: &str, block: String, adapter: Py<PyAny>) -> Result<Self> {
        let settings: Settings = from_json(&block)?;
        settings.check()?;
        let adapter = Arc::new(PythonAdapter(Arc::new(adapter)));
        let factory = ProviderFactory {
            backend: Backend::named(type_name)?,
            parts: Parts { block, settings: Arc::new(settings), adapter },
            built: ForkLocal::empty(),
        };
        // Built once now, so that a bad block fails at start-up.
        factory.sessions(py)?;
        Ok(Self(Arc::new(factory)))
    }

    /// Makes a sandbox.
    fn create<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        trail: &Trail,
        principal: &str,
        policy: Model<Policy>,
    ) -> Awaitable<'py> {
        let (factory, sessions, access) =
            (Arc::clone(&self.0), self.0.sessions(py)?, access(principal, policy)?);
        let trail = trail.0.clone();
        awaitable(py, cancellation, |cancel| async move {
            let session = sessions.create(Arc::clone(&access), &trail, &cancel).await?;
            Ok(Sandbox::new(factory, access, session))
        })
    }

    /// Finds a sandbox again.
    fn attach<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        trail: &Trail,
        sandbox_id: String,
        principal: &str,
        policy: Model<Policy>,
    ) -> Awaitable<'py> {
        let (factory, sessions, access) =
            (Arc::clone(&self.0), self.0.sessions(py)?, access(principal, policy)?);
        let trail = trail.0.clone();
        awaitable(py, cancellation, |cancel| async move {
            let session =
                sessions.attach(&sandbox_id, Arc::clone(&access), &trail, &cancel).await?;
            Ok(Sandbox::new(factory, access, session))
        })
    }

    /// `attach`, if that takes no waiting. It saves a busy sandbox's calls a trip through two threads.
    fn attach_now(
        &self,
        py: Python<'_>,
        sandbox_id: &str,
        principal: &str,
        policy: Model<Policy>,
    ) -> Result<Option<Sandbox>> {
        let (sessions, access) = (self.0.sessions(py)?, access(principal, policy)?);
        let session = inline(py, || sessions.attach_now(sandbox_id, Arc::clone(&access)));
        Ok(session.map(|session| Sandbox::new(Arc::clone(&self.0), access, session)))
    }

    /// Raises if `create` would refuse `policy`.
    fn check_policy(&self, py: Python<'_>, policy: Model<Policy>) -> Result<()> {
        self.0.sessions(py)?.check_policy(&policy.0)
    }

    /// The sandboxes that carry this provider's labels.
    fn list<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        policy: Model<Policy>,
    ) -> Awaitable<'py> {
        let sessions = self.0.sessions(py)?;
        awaitable(py, cancellation, |cancel| async move {
            sessions.list(&policy.0, &cancel).await.map(Pythonized)
        })
    }

    /// Removes the sandboxes that have been idle for `seconds`, but for those that `spared` names.
    fn remove_idle<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        trail: &Trail,
        policy: Model<Policy>,
        seconds: u64,
        spared: Vec<String>,
    ) -> Awaitable<'py> {
        let (sessions, period) = (self.0.sessions(py)?, std::time::Duration::from_secs(seconds));
        let trail = trail.0.clone();
        awaitable(py, cancellation, |cancel| async move {
            sessions.remove_idle(&policy.0, period, &spared, &trail, &cancel).await
        })
    }

    /// Raises unless the indexes of `ecosystem` can serve installs. Returns what could not be checked.
    fn probe_registry<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        ecosystem: String,
        policy: Model<Policy>,
    ) -> Awaitable<'py> {
        let sessions = self.0.sessions(py)?;
        awaitable(py, cancellation, |cancel| async move {
            let install = policy.0.package_install.unwrap_or_default();
            cancellable(&cancel, sessions.gateway().probe(&ecosystem, install)).await
        })
    }

    /// The releases that satisfy `spec`, and what the rules make of each.
    fn explain<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        ecosystem: String,
        spec: String,
        policy: Model<Policy>,
    ) -> Awaitable<'py> {
        let (sessions, install) =
            (self.0.sessions(py)?, policy.0.package_install.unwrap_or_default());
        awaitable(py, cancellation, |cancel| async move {
            cancellable(&cancel, sessions.gateway().explain(&ecosystem, &spec, install))
                .await
                .map(Pythonized)
        })
    }

    /// What `deny` and the advisories make of each name and version now.
    fn review<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        ecosystem: &str,
        installed: Vec<(String, String)>,
        policy: Model<Policy>,
    ) -> Awaitable<'py> {
        let (sessions, install) =
            (self.0.sessions(py)?, policy.0.package_install.unwrap_or_default());
        let ecosystem = ecosystems::named(ecosystem).ok_or_else(|| {
            Error::Invalid(format!("only packages of {} can be checked", ecosystems::names()))
        })?;
        awaitable(py, cancellation, |cancel| async move {
            cancellable(&cancel, sessions.gateway().review(ecosystem, installed, install))
                .await
                .map(Pythonized)
        })
    }

    /// How many sandboxes this process has used and not seen removed. One idle for `expiry` seconds is left out.
    fn count_live(&self, py: Python<'_>, expiry: f64) -> Result<usize> {
        let expiry =
            std::time::Duration::try_from_secs_f64(expiry).unwrap_or(std::time::Duration::MAX);
        Ok(self.0.sessions(py)?.count_live(expiry))
    }

    /// Removes a sandbox. It finishes even if cancelled.
    fn destroy<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        trail: &Trail,
        sandbox_id: String,
    ) -> Awaitable<'py> {
        let (sessions, trail) = (self.0.sessions(py)?, trail.0.clone());
        awaitable(py, cancellation, |_| async move { sessions.destroy(&sandbox_id, &trail).await })
    }
}

fn access(principal: &str, Model(policy): Model<Policy>) -> Result<Arc<Access>> {
    Ok(Arc::new(Access { principal: from_json(principal)?, policy }))
}
