//! A provider, as the Python classes hold it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use pyo3::prelude::*;

use super::adapter::PythonAdapter;
use super::audit::AuditContext;
use super::convert::Model;
use super::hooks::PythonRule;
use super::runtime::{
    Awaitable, Cancellation, ForkLocal, Pythonized, WORKER, awaitable, in_runtime,
};
use super::sandbox::Sandbox;
use crate::config::{IdleLimit, Policy, Settings, from_json};
use crate::ecosystems;
use crate::error::{ErrorCode, Result};
use crate::providers::{Access, Backend, Parts, cancellable};
use crate::session::{OwnProfile, Sessions, Sweep};

/// Builds the provider once in each process, since a forked child cannot use its parent's.
pub(super) struct ProviderFactory {
    backend: &'static Backend,
    pub parts: Parts,
    own: Arc<RwLock<OwnProfile>>,
    built: ForkLocal<Arc<Sessions>>,
}

impl ProviderFactory {
    pub(super) fn sessions(&self, py: Python<'_>) -> Result<Arc<Sessions>> {
        let worker = WORKER.get_or_make(py, || Ok(Default::default()))?;
        let build = || Sessions::new(self.backend, &self.parts, Arc::clone(&self.own), &worker);
        self.built.get_or_make(py, || build().map(Arc::new))
    }
}

impl Drop for ProviderFactory {
    /// Its pool would otherwise keep itself filled.
    fn drop(&mut self) {
        self.built.take().inspect(|sessions| sessions.background.stop.cancel());
    }
}

/// Makes, finds and removes sandboxes.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Provider(Arc<ProviderFactory>);

impl Provider {
    pub(super) fn sessions(&self, py: Python<'_>) -> Result<Arc<Sessions>> {
        self.0.sessions(py)
    }
}

#[pymethods]
impl Provider {
    #[new]
    fn new(py: Python<'_>, type_name: &str, block: String, adapter: Py<PyAny>) -> Result<Self> {
        let backend = Backend::named(type_name)?;
        let settings: Settings = backend.complete(from_json(&block)?);
        settings.check()?;
        crate::policy::egress::SecretRule::check_all(&settings, None)?;
        let adapter = Arc::new(PythonAdapter(Arc::new(adapter)));
        let factory = ProviderFactory {
            backend,
            parts: Parts { block, settings: Arc::new(settings), adapter },
            own: Arc::default(),
            built: ForkLocal::empty(),
        };
        // Built once now, so that a bad block fails at start-up.
        factory.sessions(py)?;
        Ok(Self(Arc::new(factory)))
    }

    /// Sets what the worker's own config says of its profile.
    fn set_profile(
        &self,
        policy: Option<Model<Policy>>,
        rules: HashMap<String, Py<PyAny>>,
        deployment: String,
        state_dir: Option<PathBuf>,
        idle_timeout: i64,
        retain: Option<u64>,
    ) {
        *self.0.own.write().unwrap_or_else(PoisonError::into_inner) = OwnProfile {
            policy: policy.map(|Model(policy)| policy),
            rules: rules
                .into_iter()
                .map(|(ecosystem, ask)| (ecosystem, PythonRule::of(ask)))
                .collect(),
            deployment,
            state_dir,
            idle_limit: IdleLimit::new(idle_timeout),
            retain: retain.map(Duration::from_secs),
        };
    }

    /// Starts to keep this process's pool filled.
    fn warm(
        &self,
        py: Python<'_>,
        audit_context: &AuditContext,
        policy: Model<Policy>,
        idle_timeout: i64,
    ) -> Result<()> {
        let sessions = self.0.sessions(py)?;
        in_runtime(py, || {
            sessions.warm(
                policy.0,
                IdleLimit::new(idle_timeout).length().unwrap_or(Duration::MAX),
                &audit_context.0,
            )
        })
    }

    /// Stops its background work for good, and removes the sandboxes of that.
    fn shut_down<'py>(&self, py: Python<'py>, cancellation: &Cancellation) -> Awaitable<'py> {
        let sessions = self.0.sessions(py)?;
        awaitable(py, cancellation, |_| async move {
            sessions.background.shut_down().await;
            Ok(())
        })
    }

    /// Makes a sandbox.
    fn create<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        audit_context: &AuditContext,
        principal: &str,
        policy: Model<Policy>,
    ) -> Awaitable<'py> {
        let factory = Arc::clone(&self.0);
        let sessions = self.0.sessions(py)?;
        let access = access(principal, policy)?;
        let audit_context = audit_context.0.clone();
        awaitable(py, cancellation, |cancel| async move {
            let session = sessions.create(Arc::clone(&access), &audit_context, &cancel).await?;
            Ok(Sandbox::new(factory, access, session))
        })
    }

    /// Finds a sandbox again.
    fn attach<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        audit_context: &AuditContext,
        sandbox_id: String,
        principal: &str,
        policy: Model<Policy>,
    ) -> Awaitable<'py> {
        let factory = Arc::clone(&self.0);
        let sessions = self.0.sessions(py)?;
        let access = access(principal, policy)?;
        let audit_context = audit_context.0.clone();
        awaitable(py, cancellation, |cancel| async move {
            let session = Arc::clone(&sessions)
                .attach(&sandbox_id, Arc::clone(&access), &audit_context, &cancel)
                .await?;
            // Where a runner is at hand, another look costs next to nothing.
            let has_runner = sessions.attach_now(session.id(), Arc::clone(&access)).is_some();
            let sandbox = Sandbox::new(factory, access, session);
            Ok(if has_runner { sandbox.checked_again() } else { sandbox })
        })
    }

    /// Raises if `create` would refuse `policy`.
    fn check_policy(&self, py: Python<'_>, policy: Model<Policy>) -> Result<()> {
        self.0.sessions(py)?.check_policy(&policy.0)
    }

    /// The sandboxes that carry this provider's labels, and if the deployment's `profiles` are given, the strays.
    fn list<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        policy: Model<Policy>,
        profiles: Option<Vec<String>>,
    ) -> Awaitable<'py> {
        let sessions = self.0.sessions(py)?;
        awaitable(py, cancellation, |cancel| async move {
            sessions.list(&policy.0, profiles.as_deref(), &cancel).await.map(Pythonized)
        })
    }

    /// Removes the sandboxes that are idle past their limit. `sweep` is the `idle_timeout`, all profiles, and the ids to spare.
    fn remove_idle<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        audit_context: &AuditContext,
        policy: Model<Policy>,
        sweep: (i64, Vec<String>, Vec<String>),
    ) -> Awaitable<'py> {
        let sessions = self.0.sessions(py)?;
        let (idle_timeout, profiles, spared) = sweep;
        let sweep = Sweep { idle_limit: IdleLimit::new(idle_timeout), profiles, spared };
        let audit_context = audit_context.0.clone();
        awaitable(py, cancellation, |cancel| async move {
            sessions.remove_idle(&policy.0, &sweep, &audit_context, &cancel).await
        })
    }

    /// Removes one sandbox that is idle, once its work is saved if it must be. Returns whether it was removed.
    fn retire<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        audit_context: &AuditContext,
        sandbox_id: String,
        is_stray: bool,
    ) -> Awaitable<'py> {
        let sessions = self.0.sessions(py)?;
        let audit_context = audit_context.0.clone();
        awaitable(py, cancellation, |cancel| async move {
            sessions.retire(&sandbox_id, is_stray, &audit_context, &cancel).await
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

    /// Why the secret called `name` has no value on this machine, if it has none.
    fn probe_secret<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        name: String,
    ) -> Awaitable<'py> {
        let secrets = Arc::clone(&self.0.sessions(py)?.secrets);
        awaitable(py, cancellation, |cancel| async move {
            cancellable(&cancel, async { Ok(secrets.problem(&name).await) }).await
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
        let sessions = self.0.sessions(py)?;
        let install = policy.0.package_install.unwrap_or_default();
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
        let sessions = self.0.sessions(py)?;
        let install = policy.0.package_install.unwrap_or_default();
        let ecosystem = ecosystems::named(ecosystem).ok_or_else(|| {
            ErrorCode::BadRequest
                .error(format!("only packages of {} can be checked", ecosystems::names()))
        })?;
        awaitable(py, cancellation, |cancel| async move {
            cancellable(&cancel, sessions.gateway().review(ecosystem, installed, install))
                .await
                .map(Pythonized)
        })
    }

    /// How many sandboxes this process has used and not seen removed. One idle for `expiry` seconds is left out.
    fn count_live(&self, py: Python<'_>, expiry: f64) -> Result<usize> {
        let expiry = Duration::try_from_secs_f64(expiry).unwrap_or(Duration::MAX);
        Ok(self.0.sessions(py)?.count_live(expiry))
    }

    /// Removes a sandbox. It finishes even if cancelled.
    fn destroy<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        audit_context: &AuditContext,
        sandbox_id: String,
    ) -> Awaitable<'py> {
        let sessions = self.0.sessions(py)?;
        let audit_context = audit_context.0.clone();
        awaitable(py, cancellation, |_| async move {
            sessions.destroy(&sandbox_id, &audit_context).await
        })
    }
}

pub(super) fn access(principal: &str, Model(policy): Model<Policy>) -> Result<Arc<Access>> {
    Ok(Arc::new(Access { principal: from_json(principal)?, policy }))
}
