//! The audit log for Python.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::convert;
use super::errors::raised;
use super::runtime::ForkLocal;
use crate::audit::{self, Log};
use crate::engine::Event;
use crate::error::Result;
use crate::exec::LiveOutput;
use crate::policy::Requester;

const LARGE_BYTES: usize = 64 * 1024;

/// The log that `sandbox.audit_log` names.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct AuditLog {
    target: String,
    log: ForkLocal<Arc<Log>>,
}

impl AuditLog {
    fn log(&self, py: Python<'_>) -> Result<Arc<Log>> {
        self.log.get_or_make(py, || Ok(Arc::new(Log::new(&self.target))))
    }
}

#[pymethods]
impl AuditLog {
    #[new]
    fn new(target: String) -> Self {
        Self { log: ForkLocal::new(Arc::new(Log::new(&target))), target }
    }

    /// Raises unless it can be written.
    fn require(&self, py: Python<'_>) -> Result<()> {
        self.log(py)?.require()
    }
}

/// Who makes a call, and where its events go.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct AuditContext(pub audit::AuditContext, Arc<LiveOutput>);

#[pymethods]
impl AuditContext {
    #[new]
    #[pyo3(signature = (log, requester, subject=None))]
    fn new(
        py: Python<'_>,
        log: Option<&AuditLog>,
        requester: Requester,
        subject: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let log = log.map(|log| log.log(py)).transpose()?;
        let subject = subject.map(convert::name);
        let live = Arc::default();
        let output = Arc::downgrade(&live);
        Ok(Self(
            audit::AuditContext { log, requester, subject, output, ..Default::default() },
            live,
        ))
    }

    /// How many bytes its call has printed so far.
    #[getter]
    fn output_size(&self) -> u64 {
        self.1.size()
    }

    /// What is kept of them from `offset` on, or from the end if that is negative, with where it starts.
    fn output<'py>(&self, py: Python<'py>, offset: i64) -> (u64, Bound<'py, PyBytes>) {
        let (start, bytes) = self.1.read(offset);
        (start, PyBytes::new(py, &bytes))
    }

    /// How far its call has got, if that is known.
    #[getter]
    fn progress(&self) -> Option<String> {
        self.0.progress.lock().ok()?.clone()
    }

    /// Has its call's event say who answered for the approver, and why.
    fn note_approval(&self, by: &Bound<'_, PyAny>, reason: &Bound<'_, PyAny>) {
        let bounded = |text| convert::optional_name(text).as_deref().and_then(audit::name);
        self.0.note("approval", serde_json::json!({"by": bounded(by), "reason": bounded(reason)}));
    }

    /// Writes that a sandbox has been made.
    fn created(&self, sandbox_id: &Bound<'_, PyAny>) {
        self.0.created(&convert::name(sandbox_id));
    }

    /// Writes that a sandbox has been removed.
    fn removed(&self, sandbox_id: &Bound<'_, PyAny>) {
        self.0.removed(&convert::name(sandbox_id));
    }

    /// Writes the event of a call that ended with `error` before any engine had it. Gives its outcome.
    fn record(
        &self,
        operation: &Bound<'_, PyAny>,
        payload: &Bound<'_, PyAny>,
        error: Bound<'_, PyAny>,
        seconds: f64,
    ) -> PyResult<&'static str> {
        let call = convert::call(operation, payload)?;
        let error = raised(payload.py(), PyErr::from_value(error));
        let about = convert::clearance(payload).approved;
        let event = Event {
            call: &call,
            about: about.as_ref(),
            sandbox_id: None,
            ended: Err(&error),
            seconds,
        };
        event.write(&self.0, &summarise);
        Ok(event.outcome())
    }
}

/// [`audit::summary`], while other Python threads run if `content` is large.
pub(super) fn summarise(content: &[u8]) -> serde_json::Value {
    match content.len() {
        0..LARGE_BYTES => audit::summary(content),
        _ => Python::attach(|py| py.detach(|| audit::summary(content))),
    }
}
