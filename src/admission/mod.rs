//! Admits a call: the policy, then the operator's rule, then the approver.
//!
//! The agent's side, the engine and a handle that is called directly all come through here, each at its own [`Checkpoint`].

mod call;
mod hooks;
mod job;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

pub use self::call::{ApprovalRequest, Call, ProjectCall};
pub use self::hooks::Hooks;
pub use self::job::{JobId, Watch};
use crate::config::Policy;
use crate::error::{Error, ErrorCode, Result};
use crate::policy::{
    self, Checkpoint, Decision, Operation, Reason, Requester, SpecRule, authorize,
};

/// A project that is built to learn what it needs is asked about twice. One more allows for an edit.
const MAX_QUESTIONS: usize = 3;

/// What has been done for a call before it came here.
#[derive(Clone, Default)]
pub struct Clearance {
    /// What the approver has approved.
    pub approved: Option<ApprovalRequest>,
    /// Whether the sender asks the approver about a project, once it is told what that needs.
    pub sender_asks: bool,
    /// The rule that has accepted the specs, with their ecosystem.
    accepted: Option<(String, String, Vec<String>)>,
    rules: HashMap<String, Arc<dyn SpecRule>>,
}

impl Clearance {
    /// That of a request whose sender asks the approver itself, and has had this much `approved`.
    pub fn from_sender(approved: Option<ApprovalRequest>) -> Self {
        Self { approved, sender_asks: true, ..Self::default() }
    }
}

/// A call that may run. Only [`Admission::admit`] makes one, and nothing runs without one.
#[derive(Clone)]
pub struct Admitted {
    call: Arc<Call>,
    seconds: f64,
    clearance: Clearance,
}

impl Admitted {
    /// What was admitted.
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// What is left of its time limit.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// What has been done for it, which need not be done again.
    pub fn clearance(&self) -> &Clearance {
        &self.clearance
    }

    /// The operator's rule for `ecosystem`, if there is one.
    pub fn rule(&self, ecosystem: &str) -> Option<Arc<dyn SpecRule>> {
        self.clearance.rules.get(ecosystem).cloned()
    }
}

/// One place where calls are admitted, and for whom.
pub struct Admission<'a> {
    /// What the request may do.
    pub policy: &'a Policy,
    /// How much is known here.
    pub checkpoint: Checkpoint<'a>,
    /// Who asks.
    pub requester: &'a Requester,
    /// The operator's code.
    pub hooks: &'a dyn Hooks,
}

impl Admission<'_> {
    /// Admits `call`, which has `seconds` or else the policy's limit.
    pub async fn admit(
        &self,
        call: Arc<Call>,
        seconds: Option<f64>,
        clearance: Clearance,
    ) -> Result<Admitted> {
        let seconds = seconds.unwrap_or_else(|| call.operation().time_limit(self.policy).seconds);
        let mut admitted = Admitted { call, seconds, clearance };
        if let Err(error) = self.check(&mut admitted).await {
            self.hooks.refused(&error, None).await;
            return Err(error);
        }
        if let Call::InstallPackages { ecosystem, specs: Ok(packages), .. } = admitted.call() {
            let wanted = ApprovalRequest {
                ecosystem: ecosystem.clone(),
                packages: packages.clone(),
                is_partial: false,
            };
            if self.approver(&admitted).is_some()
                && admitted.clearance.approved.as_ref() != Some(&wanted)
            {
                self.ask(&admitted, &wanted).await?;
                admitted.clearance.approved = Some(wanted);
            }
        }
        Ok(admitted)
    }

    /// Makes the call with `attempt`, which is told whether its answer should be the last.
    ///
    /// Only the sandbox can tell what a project needs. So that is read first, left free while the approver thinks, and read again.
    pub async fn carry_out<T, F: Future<Output = Result<T>>>(
        &self,
        mut admitted: Admitted,
        attempt: impl Fn(Admitted, bool) -> F,
        needs_approval: fn(&T) -> Option<ApprovalRequest>,
    ) -> Result<T> {
        let is_project = matches!(admitted.call(), Call::InstallProject(_));
        if !is_project || admitted.clearance.sender_asks || self.approver(&admitted).is_none() {
            return attempt(admitted, true).await;
        }
        admitted.clearance.sender_asks = true;
        let mut answer = attempt(admitted.clone(), false).await?;
        for _ in 0..MAX_QUESTIONS {
            let Some(needed) = needs_approval(&answer) else { return Ok(answer) };
            self.ask(&admitted, &needed).await?;
            let earlier = admitted
                .clearance
                .approved
                .take()
                .filter(|earlier| earlier.ecosystem == needed.ecosystem);
            let both = earlier.unwrap_or_default().packages.into_iter().chain(needed.packages);
            let packages = Vec::from_iter(indexmap::IndexSet::<_>::from_iter(both));
            admitted.clearance.approved =
                Some(ApprovalRequest { ecosystem: needed.ecosystem, packages, is_partial: false });
            answer = attempt(admitted.clone(), !needed.is_partial).await?;
        }
        match needs_approval(&answer) {
            None => Ok(answer),
            Some(_) => Err(ErrorCode::ProjectChanged
                .error("the project's dependencies kept changing while they were being approved")
                .with_hint("stop what edits them, and try again")),
        }
    }

    fn approver(&self, admitted: &Admitted) -> Option<(&str, f64)> {
        policy::approver(&admitted.call.operation(), self.policy)
    }

    /// All that comes before the approver.
    async fn check(&self, admitted: &mut Admitted) -> Result<()> {
        let operation = admitted.call.operation();
        match (authorize(&operation, self.policy, self.checkpoint), &operation) {
            (Decision::Refuse(reason), _) => {
                return Err(reason.into_error(&operation, self.requester));
            }
            (Decision::AskRule(rule), Operation::InstallPackages { ecosystem, specs }) => {
                let asked = (rule, ecosystem.clone(), specs.clone()?);
                if admitted.clearance.accepted.as_ref() != Some(&asked) {
                    admitted.seconds = self.run_rule(&asked, admitted.seconds).await?;
                    admitted.clearance.accepted = Some(asked);
                }
            }
            _ => {}
        }
        if !matches!(
            operation,
            Operation::InstallPackages { .. } | Operation::InstallProject { .. }
        ) {
            return Ok(());
        }
        if let Checkpoint::Worker(target) | Checkpoint::Handle(target) = self.checkpoint {
            for (ecosystem, rule) in &target.settings.package_rules {
                if !admitted.clearance.rules.contains_key(ecosystem) {
                    admitted
                        .clearance
                        .rules
                        .insert(ecosystem.clone(), self.hooks.rule(rule, ecosystem)?);
                }
            }
        }
        match self.approver(admitted) {
            Some(_) => self.hooks.before_approver().await,
            None => Ok(()),
        }
    }

    /// Gives what is left of `seconds`.
    async fn run_rule(
        &self,
        (rule, ecosystem, specs): &(String, String, Vec<String>),
        seconds: f64,
    ) -> Result<f64> {
        let began = Instant::now();
        if !self.hooks.run_rule(rule, ecosystem, specs, seconds).await? {
            let class = rule.rsplit('.').next().unwrap_or(rule);
            return Err(ErrorCode::TimedOut
                .error(format!(
                    "package rule {class} did not answer within the install's timeout of {seconds}s, so nothing was installed"
                ))
                .with_hint("tell the operator"));
        }
        // In tenths, so that after a quick rule messages still quote the configured limit.
        let spent = (began.elapsed().as_secs_f64() * 10.0).round() / 10.0;
        Ok(((seconds - spent) * 1000.0).round() / 1000.0)
    }

    async fn ask(&self, admitted: &Admitted, request: &ApprovalRequest) -> Result<()> {
        let Some((approver, seconds)) = self.approver(admitted) else { return Ok(()) };
        let error: Error = match self.hooks.ask_approver(approver, seconds, request).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(withheld)) => {
                Reason::NotApproved(withheld).into_error(&admitted.call.operation(), self.requester)
            }
            Err(error) => error,
        };
        self.hooks.refused(&error, Some(request)).await;
        Err(error)
    }
}
