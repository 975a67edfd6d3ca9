//! A sandbox, as the Python handles hold it.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::Either;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;

use super::convert;
use super::provider::Recipe;
use super::runtime::{Cancellation, ForkLocal, awaitable};
use crate::error::Result;
use crate::exec::Limit;
use crate::gateway::Installed;
use crate::policy::INSTALL;
use crate::providers::{Access, Handle, Outcome};

type Awaitable<'py> = PyResult<Bound<'py, PyAny>>;

/// One live sandbox.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Sandbox {
    /// The id that `attach` takes.
    #[pyo3(get)]
    id: String,
    recipe: Arc<Recipe>,
    access: Arc<Access>,
    handle: ForkLocal<Handle>,
}

impl Sandbox {
    pub(super) fn new(recipe: Arc<Recipe>, access: Arc<Access>, handle: Handle) -> Self {
        Self { id: handle.id().to_owned(), recipe, access, handle: ForkLocal::new(handle) }
    }

    fn call<'py, T, F>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        (operation, timeout): (&'static str, Option<f64>),
        work: impl FnOnce(Handle, Limit) -> F + Send + 'static,
    ) -> Awaitable<'py>
    where
        F: Future<Output = Result<T>> + Send,
        T: for<'a> IntoPyObject<'a> + Send + 'static,
    {
        awaitable(py, cancellation, |cancel| {
            let handle = match self.handle.get(py) {
                Some(handle) => Either::Left(std::future::ready(Ok(handle))),
                // A forked child reaches the sandbox over connections of its own.
                None => {
                    let (id, access) = (self.id.clone(), Arc::clone(&self.access));
                    Either::Right(self.recipe.attach(py, id, access, cancel.clone()))
                }
            };
            async move {
                let handle = handle.await?;
                let limit = handle.limit(operation, timeout, cancel);
                work(handle, limit).await
            }
        })
    }
}

#[pymethods]
impl Sandbox {
    /// Runs code.
    fn execute_code<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        code: String,
        language: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Awaitable<'py> {
        let language = convert::name(language);
        self.call(py, cancellation, ("execute_code", timeout), |handle, limit| async move {
            handle.execute_code(code, language, &limit).await
        })
    }

    /// Runs a shell command.
    fn execute_command<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        command: String,
        timeout: Option<f64>,
    ) -> Awaitable<'py> {
        self.call(py, cancellation, ("execute_command", timeout), |handle, limit| async move {
            handle.execute_command(command, &limit).await
        })
    }

    /// Runs the installer of an ecosystem.
    fn install_packages<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        packages: &Bound<'_, PyAny>,
        ecosystem: String,
        timeout: Option<f64>,
    ) -> Awaitable<'py> {
        let specs = convert::specs(packages)?;
        self.call(py, cancellation, (INSTALL, timeout), |handle, limit| async move {
            handle.install(specs, ecosystem, &limit).await
        })
    }

    /// Writes a file.
    fn upload_file<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        path: String,
        content: PyBackedBytes,
    ) -> Awaitable<'py> {
        let content = Bytes::from_owner(content);
        self.call(py, cancellation, ("upload_file", None), |handle, limit| async move {
            handle.upload(&path, content, &limit).await
        })
    }

    /// Reads a file.
    fn download_file<'py>(
        &self,
        py: Python<'py>,
        cancellation: &Cancellation,
        path: String,
    ) -> Awaitable<'py> {
        self.call(py, cancellation, ("download_file", None), |handle, limit| async move {
            handle.download(&path, &limit).await
        })
    }
}

/// The fields of the host's `SandboxResult`.
impl<'py> IntoPyObject<'py> for Outcome {
    type Target = PyDict;
    type Output = Bound<'py, PyDict>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let fields = PyDict::new(py);
        fields.set_item("stdout", self.stdout)?;
        fields.set_item("stderr", self.stderr)?;
        fields.set_item("exit_code", self.exit_code)?;
        fields.set_item("notice", self.notice)?;
        let line = |line: Installed| {
            HashMap::from([("name", line.name), ("version", line.version), ("hash", line.hash)])
        };
        fields.set_item(
            "installed",
            self.installed.map(|receipt| receipt.into_iter().map(line).collect::<Vec<_>>()),
        )?;
        Ok(fields)
    }
}
