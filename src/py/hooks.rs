//! Lets the core ask the operator's rule and approver, which are Python. `_hooks.py` is the other end.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use pyo3::prelude::*;
use pyo3::types::PyBool;
use tokio::sync::oneshot;

use super::runtime::on_python_thread;
use super::work::Callee;
use crate::admission::{ApprovalRequest, Hooks};
use crate::error::Result;
use crate::policy::{SpecRule, Withheld};
use crate::sync::lock;

#[async_trait]
impl Hooks for Callee {
    async fn run_rule(
        &self,
        rule: &str,
        ecosystem: &str,
        specs: &[String],
        seconds: f64,
    ) -> Result<bool> {
        self.wait("run_rule", (rule, ecosystem, specs, seconds), |is_in_time| is_in_time.extract())
            .await
    }

    fn rule(&self, rule: &str, ecosystem: &str) -> Result<Arc<dyn SpecRule>> {
        self.call("rule", (rule, ecosystem)).map(PythonRule::of)
    }

    async fn ask_approver(
        &self,
        approver: &str,
        seconds: f64,
        request: &ApprovalRequest,
    ) -> Result<Result<(), Withheld>> {
        let read = |answer: &Bound<'_, PyAny>| {
            Ok(match answer.cast::<PyBool>().map(|answer| answer.is_true()) {
                Ok(true) => Ok(()),
                Ok(false) => Err(Withheld::No),
                Err(_) if answer.is_none() => Err(Withheld::Silence),
                Err(_) => Err(Withheld::Crash),
            })
        };
        self.wait("ask_approver", (approver, seconds, &request.ecosystem, &request.packages), read)
            .await
    }
}

/// A callable that takes a list of specs and a [`RuleAnswer`], and returns at once.
pub(super) struct PythonRule(Arc<Py<PyAny>>);

impl PythonRule {
    pub(super) fn of(ask: Py<PyAny>) -> Arc<dyn SpecRule> {
        Arc::new(Self(Arc::new(ask)))
    }
}

#[async_trait]
impl SpecRule for PythonRule {
    async fn check(&self, specs: Vec<String>) -> Result<(), String> {
        let (ask, (sender, answer)) = (Arc::clone(&self.0), oneshot::channel());
        // If the call fails, the sender is dropped, which is a no.
        on_python_thread(move || {
            Python::attach(|py| drop(ask.call1(py, (specs, RuleAnswer(Mutex::new(Some(sender)))))))
        });
        answer.await.unwrap_or_else(|_| {
            Err("the operator's package rule could not be asked; try again later".into())
        })
    }
}

/// Where the rule's answer goes.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct RuleAnswer(Mutex<Option<oneshot::Sender<Result<(), String>>>>);

#[pymethods]
impl RuleAnswer {
    /// Says why the rule rejects the specs, or with `None`, that it accepts them.
    fn send(&self, rejection: Option<String>) {
        if let Some(sender) = lock(&self.0).take() {
            let _ = sender.send(rejection.map_or(Ok(()), Err));
        }
    }
}
