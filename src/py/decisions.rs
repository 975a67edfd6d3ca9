//! `authorize` for Python. It runs on the calling thread, so its log records do too.

use std::time::Duration;

use pyo3::prelude::*;

use super::convert::{self, Model};
use super::profile::Profile;
use crate::config::{IdleLimit, Policy};
use crate::error::Result;
use crate::policy::{self, Capabilities, Checkpoint, Operation, Requester, Target};

/// Whether a call may run. Nothing is raised or logged until `enforce` is called.
#[pyclass(frozen, module = "ak_sandbox._native")]
pub(super) struct Decision {
    operation: Operation,
    decision: policy::Decision,
    /// The seconds that the call may take.
    #[pyo3(get)]
    timeout: f64,
    /// The dotted path of the approver that must approve the call, and its seconds, if there is one.
    #[pyo3(get)]
    approver: Option<(String, f64)>,
}

impl Decision {
    fn new(operation: Operation, policy: &Policy, checkpoint: Checkpoint<'_>) -> Self {
        let decision = policy::authorize(&operation, policy, checkpoint);
        let approver =
            policy::approver(&operation, policy).map(|(path, seconds)| (path.into(), seconds));
        Self { timeout: operation.time_limit(policy).seconds, approver, operation, decision }
    }
}

#[pymethods]
impl Decision {
    /// The rule that refuses the call and its reason, if one does.
    #[getter]
    fn refusal(&self) -> Option<(String, String)> {
        match &self.decision {
            policy::Decision::Refuse(reason) => Some((reason.rule(), reason.to_string())),
            _ => None,
        }
    }

    /// The dotted path of the operator's rule, if that must still accept the specs.
    #[getter]
    fn rule(&self) -> Option<&str> {
        match &self.decision {
            policy::Decision::AskRule(path) => Some(path),
            _ => None,
        }
    }

    /// Raises if the call is refused. A denial also writes its audit record.
    fn enforce(&self, requester: Requester) -> Result<()> {
        match &self.decision {
            policy::Decision::Refuse(reason) => {
                Err(reason.clone().into_error(&self.operation, &requester))
            }
            _ => Ok(()),
        }
    }
}

/// Decides as the guard, or as the worker: with its profile, the class of its provider, and what that declares.
#[pyfunction]
#[pyo3(signature = (operation, payload, policy, worker=None))]
pub(super) fn authorize(
    operation: &Bound<'_, PyAny>,
    payload: &Bound<'_, PyAny>,
    policy: Model<Policy>,
    worker: Option<(Py<Profile>, String, Model<Capabilities>)>,
) -> PyResult<Decision> {
    let checkpoint =
        worker.as_ref().map_or(Checkpoint::Guard, |(profile, name, Model(capabilities))| {
            Checkpoint::Worker(Target {
                name,
                capabilities,
                settings: &profile.get().profile.settings,
            })
        });
    Ok(Decision::new(convert::operation(operation, payload)?, &policy.0, checkpoint))
}

/// The seconds that `operation` may take under `policy`, and the config key that says so.
#[pyfunction]
pub(super) fn time_limit(operation: &str, policy: Model<Policy>) -> (f64, &'static str) {
    let limit = Operation::new(operation, None, None, || Ok(Vec::new())).time_limit(&policy.0);
    (limit.seconds, limit.key)
}

/// Whether a sandbox that has had no call for `seconds` is past `idle_timeout`.
#[pyfunction]
pub(super) fn is_idle(idle_timeout: i64, seconds: f64) -> bool {
    Duration::try_from_secs_f64(seconds)
        .is_ok_and(|idle| IdleLimit::new(idle_timeout).has_passed(idle))
}

/// The seconds between two searches for sandboxes that are.
#[pyfunction]
pub(super) fn search_interval(idle_timeout: i64) -> f64 {
    IdleLimit::new(idle_timeout).search_interval().as_secs_f64()
}
