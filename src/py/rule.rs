//! Lets the gateway ask the operator's rule, which is Python.

use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use pyo3::prelude::*;
use tokio::sync::oneshot;

use super::runtime::on_python_thread;
use crate::gateway::SpecRule;

/// A callable that takes a spec and a [`RuleAnswer`], and returns at once.
pub(super) struct PythonRule(pub Arc<Py<PyAny>>);

#[async_trait]
impl SpecRule for PythonRule {
    async fn accepts(&self, spec: &str) -> bool {
        let (ask, spec, (sender, answer)) =
            (Arc::clone(&self.0), spec.to_owned(), oneshot::channel());
        // If the call fails, the sender is dropped, which is a no.
        on_python_thread(move || {
            Python::attach(|py| drop(ask.call1(py, (spec, RuleAnswer(Mutex::new(Some(sender)))))))
        });
        answer.await.unwrap_or(false)
    }
}

/// Where the rule's answer goes.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct RuleAnswer(Mutex<Option<oneshot::Sender<bool>>>);

#[pymethods]
impl RuleAnswer {
    /// Says whether the rule accepts the spec.
    fn send(&self, is_accepted: bool) {
        if let Some(sender) = self.0.lock().unwrap_or_else(PoisonError::into_inner).take() {
            let _ = sender.send(is_accepted);
        }
    }
}
