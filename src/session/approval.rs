//! What an approver must be asked, and what it has approved for a sandbox.

use indexmap::IndexSet;

use super::{Caller, Session};
use crate::admission::ApprovalRequest;
use crate::ecosystems::Ecosystem;
use crate::ecosystems::plan::Plan;
use crate::policy::{Decision, Operation};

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
    pub(super) async fn note_approved(
        &self,
        ecosystem: &dyn Ecosystem,
        specs: &[String],
        caller: &Caller,
    ) -> Vec<String> {
        if !self.has_approver() {
            return Vec::new();
        }
        let name = ecosystem.name();
        let specs = specs.to_vec();
        let mut earlier = self
            .shared
            .records()
            .update(self.id(), move |record| record.approve(name, &specs))
            .await;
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
