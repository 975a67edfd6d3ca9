//! Carries the cloud providers' requests to their adapters in Python, and the answers back.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use pythonize::pythonize;
use tokio::sync::mpsc::UnboundedSender;

use super::runtime::on_python_thread;
use crate::config::from_json;
use crate::error::{Opaque, Result};
use crate::exec::Stream;
use crate::providers::cloud::sdk::{Adapter, Answer, Failure, Reply, Request};

/// The Python object in `opaque`.
pub(super) fn object<'py>(py: Python<'py>, opaque: &Opaque) -> Option<Bound<'py, PyAny>> {
    opaque.downcast_ref::<Py<PyAny>>().map(|object| object.bind(py).clone())
}

pub(super) struct PythonAdapter(pub Arc<Py<PyAny>>);

impl Adapter for PythonAdapter {
    fn send(&self, request: Request, answers: UnboundedSender<Answer>) {
        let adapter = Arc::clone(&self.0);
        let runtime = tokio::runtime::Handle::current();
        on_python_thread(move || {
            let submitted = Python::attach(|py| {
                let sandbox = request.sandbox.as_ref().and_then(|sandbox| object(py, sandbox));
                let content = request.content.map(|content| PyBytes::new(py, &content));
                let fields =
                    pythonize(py, &request.arguments).map_err(|error| error.to_string())?;
                let arguments =
                    (request.method, fields, sandbox, content, Answers(answers.clone()));
                adapter.call_method1(py, "submit", arguments).map_err(|error| error.to_string())
            });
            match submitted {
                Ok(future) => drop(runtime.spawn(async move {
                    answers.closed().await;
                    // This does nothing to a request that has ended.
                    on_python_thread(move || {
                        Python::attach(|py| drop(future.call_method0(py, "cancel")))
                    });
                })),
                Err(message) => drop(answers.send(Answer::Done(Err(Failure::new(message))))),
            }
        });
    }
}

/// Where an adapter reports on one request. What comes after the request is abandoned is dropped.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Answers(UnboundedSender<Answer>);

#[pymethods]
impl Answers {
    /// Reports standard output, or part of a file.
    fn stdout(&self, chunk: &[u8]) {
        drop(self.0.send(Answer::Output(Stream::Stdout, chunk.to_vec())));
    }

    /// Reports standard error.
    fn stderr(&self, chunk: &[u8]) {
        drop(self.0.send(Answer::Output(Stream::Stderr, chunk.to_vec())));
    }

    /// Ends the request with a JSON value, and the SDK's object for a sandbox.
    fn succeed(&self, value: &str, sandbox: Option<Py<PyAny>>) -> Result<()> {
        let reply = Reply {
            value: from_json(value)?,
            sandbox: sandbox.map(|sandbox| Arc::new(sandbox) as _),
        };
        drop(self.0.send(Answer::Done(Ok(reply))));
        Ok(())
    }

    /// Ends the request with an exception, and its description in JSON.
    fn fail(&self, description: &str, exception: Py<PyAny>) {
        let described = from_json(description).unwrap_or_else(|_| Failure::new("the SDK failed"));
        drop(
            self.0
                .send(Answer::Done(Err(Failure { cause: Some(Arc::new(exception)), ..described }))),
        );
    }
}
