//! The audit log for Python, whose worker and manager know when a call begins and ends.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::convert;
use super::runtime::ForkLocal;
use crate::audit::{self, Log};
use crate::ecosystems;
use crate::error::Result;
use crate::policy::{Operation, Requester};

/// Content of this size is hashed while other Python threads run.
const LARGE_BYTES: usize = 64 * 1024;
/// Above what a project may name.
const MAX_SPECS: usize = 20_000;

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
pub(super) struct AuditContext(pub audit::AuditContext);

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
        Ok(Self(audit::AuditContext { log, requester, subject, ..Default::default() }))
    }

    /// How far its call has got, if that is known.
    #[getter]
    fn progress(&self) -> Option<String> {
        self.0.progress.lock().ok()?.clone()
    }

    /// Writes that a sandbox has been made.
    fn created(&self, sandbox_id: &Bound<'_, PyAny>) {
        self.0.created(&convert::name(sandbox_id));
    }

    /// Writes that a sandbox has been removed.
    fn removed(&self, sandbox_id: &Bound<'_, PyAny>) {
        self.0.removed(&convert::name(sandbox_id));
    }

    /// Notes what a call that ended knows: its `exit_code`, and each of `names`.
    fn note(&self, exit_code: Option<i64>, names: Vec<(String, Option<Bound<'_, PyAny>>)>) {
        exit_code.into_iter().for_each(|code| self.0.note("exit_code", code));
        for (key, value) in names {
            value
                .into_iter()
                .for_each(|value| self.0.note(&key, audit::name(&convert::name(&value))));
        }
    }

    /// Writes the call's own event. `payload` is the request's, with the `content` of a download.
    fn finish(
        &self,
        operation: &Bound<'_, PyAny>,
        payload: &Bound<'_, PyAny>,
        outcome: &str,
        seconds: f64,
    ) -> PyResult<()> {
        let py = payload.py();
        let audit_context = &self.0;
        let operation = convert::operation(operation, payload)?;
        let argument =
            |key| Some(payload.call_method1("get", (key,)).ok()?).filter(|one| !one.is_none());
        match &operation {
            Operation::ExecuteCode { language } => {
                audit_context.note("language", audit::name(language))
            }
            Operation::InstallPackages { .. } | Operation::InstallProject { .. } => {
                let ecosystem = argument("ecosystem").map(|name| convert::name(&name));
                let is_plain = |spec: &String| {
                    let ecosystem = ecosystem.as_deref().unwrap_or(ecosystems::DEFAULT);
                    ecosystems::validate(&[spec], ecosystem).is_ok()
                        && !audit::may_hold_a_login(spec)
                };
                let specs =
                    argument("packages").and_then(|specs| specs.extract::<Vec<String>>().ok());
                let specs =
                    specs.filter(|specs| specs.len() <= MAX_SPECS && specs.iter().all(is_plain));
                audit_context.note("packages", specs);
                audit_context.note("ecosystem", ecosystem.as_deref().and_then(audit::name));
                audit_context.note("installed", ());
            }
            _ => {}
        }
        if let Some(path) = argument("path").map(|path| convert::name(&path)) {
            audit_context
                .note("path", audit::name(&path).filter(|_| !audit::may_hold_a_login(&path)));
        }
        for key in ["code", "command", "content"] {
            let Some(value) = argument(key) else { continue };
            let bytes = value
                .extract::<PyBackedBytes>()
                .map_or_else(|_| convert::name(&value).into(), bytes::Bytes::from_owner);
            let summarise = || audit::summary(&bytes);
            audit_context.note(
                key,
                if bytes.len() < LARGE_BYTES { summarise() } else { py.detach(summarise) },
            );
        }
        audit_context.note("seconds", (seconds * 1000.0).round() / 1000.0);
        audit_context.finish(operation.name(), outcome);
        Ok(())
    }
}
