//! Where the engine gets sandboxes: from the core by way of tokio, or from a provider in Python.

use std::sync::Arc;

use async_trait::async_trait;
use pyo3::prelude::*;

use super::convert;
use super::runtime::{Cancellation, inline};
use super::sandbox::{Admitted, Sandbox};
use super::work::Callee;
use crate::admission::Call;
use crate::engine::{Handle, Need, Order, Supplier};
use crate::error::Result;
use crate::notice::Notices;
use crate::session::{Outcome, Reply, Session, Sessions};

/// One of our providers or handles, whose work is done on tokio's threads.
pub(super) struct OnTokio<T>(pub T, pub Cancellation);

impl OnTokio<Arc<Sessions>> {
    fn handle(&self, handle: Arc<dyn Handle>) -> Arc<dyn Handle> {
        Arc::new(OnTokio(handle, self.1.clone()))
    }
}

#[async_trait]
impl Supplier for OnTokio<Arc<Sessions>> {
    async fn create(&self, need: Need) -> Result<Arc<dyn Handle>> {
        let sessions = Arc::clone(&self.0);
        Ok(self.handle(self.1.run(async move { Supplier::create(&sessions, need).await }).await?))
    }

    async fn attach(&self, id: String, need: Need) -> Result<Arc<dyn Handle>> {
        let sessions = Arc::clone(&self.0);
        Ok(self
            .handle(self.1.run(async move { Supplier::attach(&sessions, id, need).await }).await?))
    }

    /// The short cut makes no span.
    fn attach_now(&self, id: &str, need: &Need) -> Option<Arc<dyn Handle>> {
        let attach = || Supplier::attach_now(&self.0, id, need).filter(|_| !self.1.is_traced());
        Python::attach(|py| inline(py, attach)).map(|handle| self.handle(handle))
    }

    async fn has_gone(&self, id: &str) -> bool {
        let (sessions, id) = (Arc::clone(&self.0), id.to_owned());
        self.1.run(async move { Ok(sessions.has_gone(&id).await) }).await.unwrap_or(false)
    }

    async fn destroy(&self, id: String, need: Need) -> Result<()> {
        let sessions = Arc::clone(&self.0);
        self.1.run(async move { Supplier::destroy(&sessions, id, need).await }).await
    }
}

#[async_trait]
impl Handle for OnTokio<Arc<dyn Handle>> {
    fn id(&self) -> &str {
        self.0.id()
    }

    fn has_notices(&self) -> bool {
        self.0.has_notices()
    }

    async fn take_notices(&self) -> Notices {
        let handle = Arc::clone(&self.0);
        self.1.run(async move { Ok(handle.take_notices().await) }).await.unwrap_or_default()
    }

    async fn run(&self, order: Order) -> Result<Option<Reply>> {
        let handle = Arc::clone(&self.0);
        self.1.run(async move { handle.run(order).await }).await
    }
}

/// Another party's provider, or one of ours whose methods have been overridden. A `WorkerCall` calls it.
pub(super) struct InPython(pub Callee, pub Cancellation);

struct PythonHandle {
    callee: Callee,
    cancellation: Cancellation,
    sandbox: Py<PyAny>,
    id: String,
    /// Set if it is one of ours below.
    session: Option<Session>,
}

impl InPython {
    fn handle(&self, sandbox: &Bound<'_, PyAny>) -> PyResult<Arc<dyn Handle>> {
        let native =
            sandbox.getattr("_native").ok().and_then(|native| native.cast_into::<Sandbox>().ok());
        Ok(Arc::new(PythonHandle {
            callee: self.0.clone(),
            cancellation: self.1.clone(),
            id: sandbox.getattr("id")?.str()?.to_string(),
            session: native.and_then(|native| native.get().session(sandbox.py())),
            sandbox: sandbox.clone().unbind(),
        }))
    }
}

#[async_trait]
impl Supplier for InPython {
    async fn create(&self, _: Need) -> Result<Arc<dyn Handle>> {
        self.0.wait("create", (), |sandbox| self.handle(sandbox)).await
    }

    async fn attach(&self, id: String, _: Need) -> Result<Arc<dyn Handle>> {
        self.0.wait("attach", (id,), |sandbox| self.handle(sandbox)).await
    }

    async fn destroy(&self, id: String, _: Need) -> Result<()> {
        self.0.wait("destroy", (id,), |_| Ok(())).await
    }
}

#[async_trait]
impl Handle for PythonHandle {
    fn id(&self) -> &str {
        &self.id
    }

    fn has_notices(&self) -> bool {
        self.session.as_ref().is_some_and(Session::has_notices)
    }

    async fn take_notices(&self) -> Notices {
        let Some(session) = self.session.clone() else { return Notices::default() };
        self.cancellation
            .run(async move { Ok(session.take_notices().await) })
            .await
            .unwrap_or_default()
    }

    async fn run(&self, order: Order) -> Result<Option<Reply>> {
        let read = |result: &Bound<'_, PyAny>| {
            if result.is_none() {
                return Ok(None);
            }
            let summary = match order.admitted.call() {
                Call::DownloadFile(_) | Call::DownloadFolder { .. }
                    if order.caller.audit_context.log.is_some() =>
                {
                    Reply::File(
                        result
                            .getattr("output_files")?
                            .get_item(0)?
                            .getattr("content")?
                            .extract()?,
                    )
                }
                call if call.is_transfer() => Reply::Written,
                _ => Reply::Ran(Outcome {
                    exit_code: result.getattr("exit_code")?.extract().unwrap_or(1),
                    needs_approval: convert::needs_approval(result),
                    ..Outcome::default()
                }),
            };
            Ok(Some(Reply::Other {
                summary: Box::new(summary),
                result: Arc::new(result.clone().unbind()),
            }))
        };
        let admitted = Admitted(order.admitted.clone());
        self.callee
            .wait("run", (&self.sandbox, admitted, order.admitted.seconds(), order.grace), read)
            .await
    }
}
