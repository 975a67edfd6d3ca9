//! `authorize` for Python. It runs on the calling thread, so its log records do too.

use pyo3::prelude::*;
use pyo3::types::PyBool;

use super::convert::{self, Model};
use super::profile::Profile;
use crate::config::Policy;
use crate::error::Result;
use crate::policy::{
    self, Capabilities, Checkpoint, Operation, Reason, Requester, Target, Withheld,
};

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
    pub(super) fn new(operation: Operation, policy: &Policy, checkpoint: Checkpoint<'_>) -> Self {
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

    /// Whether the guard refuses it, which is audited.
    #[getter]
    fn is_denial(&self) -> bool {
        matches!(&self.decision, policy::Decision::Refuse(reason) if reason.is_denial())
    }

    /// The dotted path of the operator's rule, if that must still accept the specs.
    #[getter]
    fn rule(&self) -> Option<&str> {
        match &self.decision {
            policy::Decision::AskRule(path) => Some(path),
            _ => None,
        }
    }

    /// Raises unless the approver's `answer` is yes. `None` is no answer; any but a bool is a crash.
    fn enforce_approval(&self, answer: &Bound<'_, PyAny>, requester: Requester) -> Result<()> {
        let withheld = match answer.cast::<PyBool>().map(|answer| answer.is_true()) {
            Ok(true) => return Ok(()),
            Ok(false) => Withheld::No,
            Err(_) if answer.is_none() => Withheld::Silence,
            Err(_) => Withheld::Crash,
        };
        Err(Reason::NotApproved(withheld).into_error(&self.operation, &requester))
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

/// Decides as the guard; with `profile`, as the agent's side; with `provider` too, as the worker.
#[pyfunction]
#[pyo3(signature = (operation, payload, policy, profile=None, provider=None))]
pub(super) fn authorize(
    operation: &Bound<'_, PyAny>,
    payload: &Bound<'_, PyAny>,
    policy: Model<Policy>,
    profile: Option<&Profile>,
    provider: Option<(String, Model<Capabilities>)>,
) -> PyResult<Decision> {
    let checkpoint = match (profile.map(Profile::settings), &provider) {
        (None, _) => Checkpoint::Guard,
        (Some(settings), None) => Checkpoint::Agent(settings),
        (Some(settings), Some((name, Model(capabilities)))) => {
            Checkpoint::Worker(Target { name, capabilities, settings })
        }
    };
    Ok(Decision::new(convert::operation(operation, payload)?, &policy.0, checkpoint))
}

/// The seconds that `operation` may take under `policy`, and the config key that says so.
#[pyfunction]
pub(super) fn time_limit(operation: &str, policy: Model<Policy>) -> (f64, &'static str) {
    let limit = Operation::new(operation, None, None, || Ok(Vec::new())).time_limit(&policy.0);
    (limit.seconds, limit.key)
}
