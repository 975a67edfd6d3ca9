//! What an approver must be asked, and what it has approved for a sandbox.

use indexmap::IndexSet;

use super::{ApprovalRequest, Caller, Session};
use crate::ecosystems::Ecosystem;
use crate::ecosystems::plan::Plan;
use crate::policy::{Decision, Operation};

/// For one sandbox. The oldest are forgotten.
const MAX_REMEMBERED: usize = 512;

impl Session {
    pub(super) fn has_approver(&self) -> bool {
        self.policy().package_install.as_ref().is_some_and(|install| install.approver.is_some())
    }

    /// What the approver must be asked, unless all of `plan` has been `approved`.
    pub(super) fn lacks_approval(
        &self,
        ecosystem: &dyn Ecosystem,
        plan: &Plan,
        approved: Option<&ApprovalRequest>,
    ) -> Option<ApprovalRequest> {
        let packages = IndexSet::<_>::from_iter(plan.specs.iter().chain(plan.others_to_approve()));
        let is_covered = approved.is_some_and(|approved| {
            approved.ecosystem == ecosystem.name()
                && packages.is_subset(&IndexSet::<_>::from_iter(&approved.packages))
        });
        (self.has_approver() && !is_covered).then(|| ApprovalRequest {
            ecosystem: ecosystem.name().into(),
            packages: packages.into_iter().cloned().collect(),
            is_partial: false,
        })
    }

    /// Remembers that `specs` are approved, and gives those that were before and that the policy still permits.
    ///
    /// An installer may have to fetch what an earlier install needs again, as npm does to move it aside.
    pub(super) fn note_approved(
        &self,
        ecosystem: &dyn Ecosystem,
        specs: &[String],
        caller: &Caller,
    ) -> Vec<String> {
        if !self.has_approver() {
            return Vec::new();
        }
        let mut earlier = self.shared.activity.with(self.id(), |entry| {
            let approved = entry.approved.entry(ecosystem.name()).or_default();
            let earlier = Vec::from_iter(approved.iter().cloned());
            approved.extend(specs.iter().cloned());
            approved.drain(..approved.len().saturating_sub(MAX_REMEMBERED));
            earlier
        });
        earlier.retain(|spec| {
            let named = Operation::InstallPackages {
                ecosystem: ecosystem.name().into(),
                specs: Ok(vec![spec.clone()]),
            };
            !matches!(self.decide(&named, caller), Decision::Refuse(_))
        });
        earlier
    }
}
