//! The agent's side of a call: it is admitted there, and then sent to a worker.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use pyo3::prelude::*;

use super::audit::{AuditContext, summarise};
use super::convert::{self, Model};
use super::profile::Profile;
use super::runtime::Cancellation;
use super::work::{Callee, Work};
use crate::admission::{Admission, Admitted, ApprovalRequest, Call, Clearance, Hooks};
use crate::config::Policy;
use crate::engine::Event;
use crate::error::{Error, Result};
use crate::policy::{self, Checkpoint, Requester, SpecRule, Withheld};

/// A `Submission` of `host/broker/submission.py`.
struct Submission {
    callee: Callee,
    call: Arc<Call>,
    began: Instant,
}

#[async_trait]
impl Hooks for Submission {
    async fn run_rule(
        &self,
        rule: &str,
        ecosystem: &str,
        specs: &[String],
        seconds: f64,
    ) -> Result<bool> {
        self.callee.run_rule(rule, ecosystem, specs, seconds).await
    }

    fn rule(&self, rule: &str, ecosystem: &str) -> Result<Arc<dyn SpecRule>> {
        self.callee.rule(rule, ecosystem)
    }

    async fn before_approver(&self) -> Result<()> {
        self.callee.wait("before_approver", (), |_| Ok(())).await
    }

    async fn ask_approver(
        &self,
        approver: &str,
        seconds: f64,
        request: &ApprovalRequest,
    ) -> Result<Result<(), Withheld>> {
        self.callee.ask_approver(approver, seconds, request).await
    }

    /// A call that gets as far as a worker is recorded there.
    async fn refused(&self, error: &Error, asked: Option<&ApprovalRequest>) {
        let seconds = self.began.elapsed().as_secs_f64();
        let event =
            Event { call: &self.call, about: asked, sandbox_id: None, ended: Err(error), seconds };
        drop(self.callee.call("call_ended", (event.outcome(), seconds)));
        let read = |context: &Bound<'_, PyAny>| Ok(context.cast::<AuditContext>()?.get().0.clone());
        if let Ok(context) = self.callee.wait("audit_context", (), read).await {
            event.write(&context, &summarise);
        }
    }
}

/// Admits the call that `submission` has, and has that send it. Gives what the last `send` gave.
#[pyfunction]
pub(super) fn submit(
    _cancellation: &Cancellation,
    submission: &Bound<'_, PyAny>,
    profile: &Profile,
) -> PyResult<Work> {
    let call = convert::call(&submission.getattr("operation")?, &submission.getattr("payload")?)?;
    let Model::<Policy>(policy) = submission.getattr("policy")?.extract()?;
    let requester: Requester = submission.getattr("requester")?.extract()?;
    let settings = Arc::clone(&profile.profile.settings);
    let callee = Callee::new(submission);
    let hooks =
        Submission { callee: callee.clone(), call: Arc::clone(&call), began: Instant::now() };
    Ok(Work::new(&callee, async move {
        let has_approver = policy::approver(&call.operation(), &policy).is_some();
        let admission = Admission {
            policy: &policy,
            checkpoint: Checkpoint::Agent(&settings),
            requester: &requester,
            hooks: &hooks,
        };
        let admitted = admission.admit(call, None, Clearance::default()).await?;
        let send = |admitted: Admitted, is_last: bool| {
            let approved = admitted
                .clearance()
                .approved
                .clone()
                .map(|approved| (approved.ecosystem, approved.packages));
            // An attempt that may end in a question must not become a task, which nobody would answer for.
            let must_wait = (!is_last).then(|| admitted.seconds());
            let read = |outcome: &Bound<'_, PyAny>| {
                Ok((outcome.clone().unbind(), convert::needs_approval(outcome)))
            };
            hooks.callee.wait("send", (has_approver, approved, must_wait), read)
        };
        Ok(admission.carry_out(admitted, send, |(_, needed)| needed.clone()).await?.0)
    }))
}
