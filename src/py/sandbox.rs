//! A sandbox, as the Python handles hold it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use super::audit::AuditContext;
use super::convert::{self, Model};
use super::decisions::Decision;
use super::provider::ProviderFactory;
use super::rule::PythonRule;
use super::runtime::{Awaitable, Cancellation, ForkLocal, Pythonized, awaitable};
use crate::policy::{Capabilities, Checkpoint, Target};
use crate::providers::Access;
use crate::session::{ApprovalRequest, Call, Caller, ProjectCall, Reply, Session};

/// One live sandbox.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Sandbox {
    /// The id that `attach` takes.
    #[pyo3(get)]
    id: String,
    factory: Arc<ProviderFactory>,
    access: Arc<Access>,
    session: ForkLocal<Session>,
    /// Whether a call must first attach to it, since none has yet or since it has been replaced.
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

    pub(super) fn attaching_later(self) -> Self {
        Self { needs_attach: Arc::new(true.into()), ..self }
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        caller: Caller,
        call: Call,
        timeout: Option<f64>,
    ) -> Awaitable<'py> {
        let needs_attach = Arc::clone(&self.needs_attach);
        let session = self.session.get(py).filter(|_| !needs_attach.load(Ordering::Relaxed));
        let sessions = self.factory.sessions(py)?;
        let id = self.id.clone();
        let access = Arc::clone(&self.access);
        awaitable(py, cancellation, |cancel| async move {
            let session = match session {
                Some(session) => session,
                // Also in a forked child, which reaches the sandbox over connections of its own.
                None => {
                    let session =
                        sessions.attach(&id, access, &caller.audit_context, &cancel).await?;
                    needs_attach.store(session.id() != id, Ordering::Relaxed);
                    session
                }
            };
            session.call(call, &caller, timeout, cancel).await
        })
    }
}

#[pymethods]
impl Sandbox {
    /// Decides a call without making it.
    fn authorize(
        &self,
        caller: Caller,
        operation: &Bound<'_, PyAny>,
        payload: &Bound<'_, PyAny>,
    ) -> PyResult<Decision> {
        let name = &caller.class_name;
        let settings = &self.factory.parts.settings;
        let checkpoint =
            Checkpoint::Handle(Target { name, capabilities: &caller.capabilities, settings });
        Ok(Decision::new(convert::operation(operation, payload)?, &self.access.policy, checkpoint))
    }

    /// Raises if a file transfer would take `path` for another file than a command would.
    fn require_as_given(&self, py: Python<'_>, path: &str) -> crate::error::Result<()> {
        self.session.get(py).map_or(Ok(()), |session| session.require_as_given(path))
    }

    /// What was done to the sandbox that no result has told yet.
    fn take_notice(&self, py: Python<'_>) -> Option<String> {
        self.session.get(py)?.take_notices().text()
    }

    /// Runs code.
    fn execute_code<'py>(
        &self,
        cancellation: &Cancellation,
        caller: Caller,
        code: String,
        language: &Bound<'py, PyAny>,
        timeout: Option<f64>,
    ) -> Awaitable<'py> {
        let call = Call::ExecuteCode { language: convert::name(language), source: code };
        self.call(language.py(), cancellation, caller, call, timeout)
    }

    /// Runs a shell command.
    fn execute_command<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        caller: Caller,
        command: String,
        timeout: Option<f64>,
    ) -> Awaitable<'py> {
        self.call(py, cancellation, caller, Call::ExecuteCommand(command), timeout)
    }

    /// Runs the installer of an ecosystem.
    fn install_packages<'py>(
        &self,
        cancellation: &Cancellation,
        caller: Caller,
        request: (String, Bound<'py, PyAny>),
        timeout: Option<f64>,
        rule: Option<Py<PyAny>>,
        is_approved: bool,
    ) -> Awaitable<'py> {
        let (ecosystem, packages) = request;
        let rule = rule.map(PythonRule::of);
        let specs = convert::specs(&packages);
        let call = Call::InstallPackages { ecosystem, specs, rule, is_approved };
        self.call(packages.py(), cancellation, caller, call, timeout)
    }

    /// Installs what a project in the workspace needs. `rules` has the operator's for each ecosystem.
    fn install_project<'py>(
        &self,
        cancellation: &Cancellation,
        caller: Caller,
        payload: &Bound<'py, PyAny>,
        timeout: Option<f64>,
        rules: HashMap<String, Py<PyAny>>,
        approved: Option<(String, Vec<String>)>,
    ) -> Awaitable<'py> {
        let rules =
            rules.into_iter().map(|(ecosystem, ask)| (ecosystem, PythonRule::of(ask))).collect();
        let approved = approved.map(|(ecosystem, packages)| ApprovalRequest {
            ecosystem,
            packages,
            is_partial: false,
        });
        let call =
            Call::InstallProject(ProjectCall { rules, approved, ..convert::project(payload)? });
        self.call(payload.py(), cancellation, caller, call, timeout)
    }

    /// Writes a file.
    fn upload_file<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        caller: Caller,
        path: String,
        content: PyBackedBytes,
    ) -> Awaitable<'py> {
        self.call(
            py,
            cancellation,
            caller,
            Call::UploadFile { path, content: Bytes::from_owner(content) },
            None,
        )
    }

    /// Reads a file.
    fn download_file<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        caller: Caller,
        path: String,
    ) -> Awaitable<'py> {
        self.call(py, cancellation, caller, Call::DownloadFile(path), None)
    }
}

impl FromPyObject<'_, '_> for Caller {
    type Error = PyErr;

    fn extract(caller: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            audit_context: caller.getattr("audit_context")?.cast::<AuditContext>()?.get().0.clone(),
            is_prewarm: false,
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
            Self::Written => Ok(py.None().into_bound(py)),
            Self::File(content) => Ok(PyBytes::new(py, &content).into_any()),
        }
    }
}
