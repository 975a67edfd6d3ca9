//! The engine, as the host's worker holds it. A `WorkerCall` of `host/broker/worker.py` is the other end.

use std::sync::Arc;

use async_trait::async_trait;
use pyo3::prelude::*;

use super::audit::{AuditContext, summarise};
use super::convert::{self, Model};
use super::profile::Profile;
use super::provider::{Provider, access};
use super::runtime::{Cancellation, ForkLocal};
use super::suppliers::{InPython, OnTokio};
use super::work::{Callee, Work};
use crate::engine::{self, Application, Bindings, Request, Route, SandboxSession, Supplier};
use crate::error::Result;
use crate::notice::Notice;
use crate::policy::Capabilities;

impl Application for Callee {
    fn check_request(&self) -> Result<()> {
        self.call("check_request", ()).map(drop)
    }

    fn session_changed(&self, session: &SandboxSession) {
        let changes = Vec::from_iter(
            session.changes.clone().into_iter().map(|notice: Notice| notice.to_string()),
        );
        drop(self.call("session_changed", (&session.sandbox_id, session.last_used_at, changes)));
    }

    fn call_ended(&self, outcome: &str, seconds: f64) {
        drop(self.call("call_ended", (outcome, seconds)));
    }

    fn summarise(&self, content: &[u8]) -> serde_json::Value {
        summarise(content)
    }
}

/// A fleet's are in its response store.
#[async_trait]
impl Bindings for Callee {
    async fn find(&self, key: &str, claimed: Option<&str>) -> Result<Option<String>> {
        let found = self.call("find_binding", (key, claimed))?;
        Ok(Python::attach(|py| convert::optional_name(found.bind(py))))
    }

    async fn record(&self, session: &SandboxSession, _: Option<&str>, busy_for: f64) -> Result<()> {
        self.call("record_binding", (&session.key, busy_for)).map(drop)
    }
}

/// All that a [`Route`] borrows.
struct OwnedRoute {
    profile: Py<Profile>,
    class_names: (String, String),
    capabilities: Capabilities,
    supplier: Box<dyn Supplier>,
    has_bindings: bool,
    callee: Callee,
    grace: f64,
}

impl OwnedRoute {
    fn of(call: &Bound<'_, PyAny>, cancellation: &Cancellation) -> PyResult<Self> {
        let callee = Callee::new(call);
        let supplier: Box<dyn Supplier> = match call.getattr("native")?.cast::<Provider>() {
            Ok(provider) => {
                Box::new(OnTokio(provider.get().sessions(call.py())?, cancellation.clone()))
            }
            Err(_) => Box::new(InPython(callee.clone(), cancellation.clone())),
        };
        Ok(Self {
            profile: call.getattr("profile")?.extract()?,
            class_names: call.getattr("class_names")?.extract()?,
            capabilities: call.getattr("capabilities")?.extract::<Model<_>>()?.0,
            supplier,
            has_bindings: !call.getattr("inventory")?.is_none(),
            callee,
            grace: call.getattr("grace")?.extract()?,
        })
    }

    fn borrow(&self) -> Route<'_> {
        Route {
            profile: &self.profile.get().profile,
            backend: self.profile.get().backend,
            class_names: (&self.class_names.0, &self.class_names.1),
            capabilities: &self.capabilities,
            supplier: self.supplier.as_ref(),
            bindings: self.has_bindings.then_some(&self.callee),
            application: &self.callee,
            grace: self.grace,
        }
    }
}

fn request(call: &Bound<'_, PyAny>) -> PyResult<Request> {
    let request = call.getattr("request")?;
    let payload = request.getattr("payload")?;
    let principal: String = call.getattr("principal_json")?.extract()?;
    Ok(Request {
        call: convert::call(&request.getattr("operation")?, &payload)?,
        access: access(&principal, request.getattr("policy")?.extract()?)?,
        audit_context: call.getattr("audit_context")?.cast::<AuditContext>()?.get().0.clone(),
        clearance: convert::clearance(&payload),
        takes_path_as_given: payload.contains("as_given")?,
        session: SandboxSession {
            key: convert::name(&call.getattr("key")?),
            sandbox_id: convert::optional_name(
                &request.getattr("sandbox_session")?.getattr("sandbox_id")?,
            )
            .filter(|id| !id.is_empty()),
            ..SandboxSession::default()
        },
    })
}

/// Runs one worker's calls. A forked child gets its own, since whoever had a turn at the fork is not in it.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Engine(ForkLocal<Arc<engine::Engine>>);

impl Engine {
    fn engine(&self, py: Python<'_>) -> Result<Arc<engine::Engine>> {
        self.0.get_or_make(py, || Ok(Arc::default()))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new() -> Self {
        Self(ForkLocal::empty())
    }

    /// Carries `call` out.
    fn call(&self, cancellation: &Cancellation, call: &Bound<'_, PyAny>) -> PyResult<Work> {
        let engine = self.engine(call.py())?;
        let mut request = request(call)?;
        let route = OwnedRoute::of(call, cancellation)?;
        let cancel = cancellation.token();
        Ok(Work::new(&route.callee.clone(), async move {
            engine.call(&mut request, &route.borrow(), &cancel).await
        }))
    }

    /// Raises unless `call` may be carried out, as far as that is known without the operator's rule and approver.
    fn check(&self, call: &Bound<'_, PyAny>) -> PyResult<()> {
        let route = OwnedRoute::of(call, &Cancellation::new(false))?;
        Ok(self.engine(call.py())?.check(&request(call)?, &route.borrow())?)
    }
}

/// Raises the error of a call whose sandbox session, called `name`, was destroyed while it waited.
#[pyfunction]
pub(super) fn raise_destroyed(name: &Bound<'_, PyAny>) -> Result<()> {
    Err(engine::destroyed_meanwhile(&convert::name(name)))
}
