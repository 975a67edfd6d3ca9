//! A sandbox, as the Python handles hold it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tokio_util::sync::CancellationToken;

use super::adapter::object;
use super::audit::AuditContext;
use super::convert::{self, Model};
use super::provider::ProviderFactory;
use super::runtime::{Cancellation, ForkLocal, Pythonized};
use super::work::{Callee, Work};
use crate::admission::{self, Admission};
use crate::policy::{Capabilities, Checkpoint, Target};
use crate::providers::Access;
use crate::session::{Caller, Reply, Session, Sessions};

/// One live sandbox.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Sandbox {
    /// The id that `attach` takes.
    #[pyo3(get)]
    id: String,
    factory: Arc<ProviderFactory>,
    access: Arc<Access>,
    session: ForkLocal<Session>,
    /// Whether a call must first attach to it, since it has been replaced or may be.
    needs_attach: Arc<AtomicBool>,
}

impl Sandbox {
    pub(super) fn new(
        factory: Arc<ProviderFactory>,
        access: Arc<Access>,
        session: Session,
    ) -> Self {
        let id = session.id().to_owned();
        let needs_attach = Arc::default();
        Self { id, factory, access, session: ForkLocal::new(session), needs_attach }
    }

    /// The same, whose first call follows it if it has been replaced by then.
    pub(super) fn checked_again(self) -> Self {
        self.needs_attach.store(true, Ordering::Relaxed);
        self
    }

    pub(super) fn session(&self, py: Python<'_>) -> Option<Session> {
        self.session.get(py)
    }
}

/// A call that the engine has admitted, on its way through a handle's overridden method.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Admitted(pub admission::Admitted);

#[pymethods]
impl Sandbox {
    /// Raises if a file transfer would take `path` for another file than a command would.
    fn require_as_given(&self, py: Python<'_>, path: &str) -> crate::error::Result<()> {
        self.session(py).map_or(Ok(()), |session| session.require_as_given(path))
    }

    /// Admits a call and runs it. What was done for the `earlier` one that it is a part of is not done again.
    fn call(
        &self,
        cancellation: &Cancellation,
        hooks: &Bound<'_, PyAny>,
        operation: &Bound<'_, PyAny>,
        payload: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        earlier: Option<&Admitted>,
    ) -> PyResult<Work> {
        let py = hooks.py();
        let call = convert::call(operation, payload)?;
        let caller: Caller = hooks.extract()?;
        let clearance = earlier.map(|earlier| earlier.0.clearance().clone()).unwrap_or_default();
        let callee = Callee::new(hooks);
        let settings = Arc::clone(&self.factory.parts.settings);
        let reach = Arc::new(Reach {
            session: self.session(py),
            sessions: self.factory.sessions(py)?,
            id: self.id.clone(),
            access: Arc::clone(&self.access),
            needs_attach: Arc::clone(&self.needs_attach),
            caller,
        });
        let cancellation = cancellation.clone();
        Ok(Work::new(&callee.clone(), async move {
            let caller = &reach.caller;
            let target = Target {
                name: &caller.class_name,
                capabilities: &caller.capabilities,
                settings: &settings,
            };
            let admission = Admission {
                policy: &reach.access.policy,
                checkpoint: Checkpoint::Handle(target),
                requester: &caller.audit_context.requester,
                hooks: &callee,
            };
            let admitted = admission.admit(call, timeout, clearance).await?;
            let attempt = |admitted, _| {
                cancellation.run(Arc::clone(&reach).call(admitted, cancellation.token()))
            };
            admission.carry_out(admitted, attempt, Reply::needs_approval).await
        }))
    }
}

/// What one call needs to reach its sandbox.
struct Reach {
    /// `None` in a forked child, which reaches the sandbox over connections of its own.
    session: Option<Session>,
    sessions: Arc<Sessions>,
    id: String,
    access: Arc<Access>,
    needs_attach: Arc<AtomicBool>,
    caller: Caller,
}

impl Reach {
    async fn call(
        self: Arc<Self>,
        admitted: admission::Admitted,
        cancel: CancellationToken,
    ) -> crate::error::Result<Reply> {
        let session =
            match self.session.clone().filter(|_| !self.needs_attach.load(Ordering::Relaxed)) {
                Some(session) => session,
                None => {
                    let access = Arc::clone(&self.access);
                    let session = Arc::clone(&self.sessions)
                        .attach(&self.id, access, &self.caller.audit_context, &cancel)
                        .await?;
                    self.needs_attach.store(session.id() != self.id, Ordering::Relaxed);
                    session
                }
            };
        session.call(&admitted, &self.caller, cancel).await
    }
}

impl FromPyObject<'_, '_> for Caller {
    type Error = PyErr;

    fn extract(caller: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            audit_context: caller.getattr("audit_context")?.cast::<AuditContext>()?.get().0.clone(),
            is_prewarm: false,
            is_preinstall: false,
            class_name: caller.getattr("class_name")?.extract()?,
            capabilities: caller.getattr("capabilities")?.extract::<Model<Capabilities>>()?.0,
        })
    }
}

impl<'py> IntoPyObject<'py> for Reply {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::Ran(outcome) => Pythonized(outcome).into_pyobject(py),
            Self::Job(report) => {
                Pythonized(serde_json::json!({"provider_data": {"job": report}})).into_pyobject(py)
            }
            Self::Written => Ok(py.None().into_bound(py)),
            Self::File(content) => Ok(PyBytes::new(py, &content).into_any()),
            Self::Other { result, .. } => Ok(object(py, &result).into_pyobject(py)?),
        }
    }
}
