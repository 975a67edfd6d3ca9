//! Sandboxes that are made for one piece of the worker's own work, and that no agent reaches.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{Session, Sessions};
use crate::audit::AuditContext;
use crate::config::{Egress, Policy};
use crate::error::Result;
use crate::providers::container::WORKSPACE;
use crate::providers::{Access, Principal, Provider};

impl Session {
    /// The worker's own identity is used, since a user who could reach the sandbox could change its work for all others.
    pub(super) fn throwaway_access(&self, strict: bool) -> Arc<Access> {
        let policy = Policy {
            network_egress: Egress::Deny,
            network_allow: Vec::new(),
            fs_allow_write: vec![WORKSPACE.into()],
            strict,
            ..self.policy().clone()
        };
        Arc::new(Access { principal: Principal::default(), policy })
    }
}

impl Sessions {
    /// Does `work` in a new sandbox of `provider`, and removes that.
    pub(super) async fn in_throwaway<F: Future>(
        self: &Arc<Self>,
        provider: &dyn Provider,
        access: Arc<Access>,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
        work: impl FnOnce(Session) -> F,
    ) -> Result<F::Output> {
        let sandbox = self.make(provider, &access, audit_context, cancel).await?;
        let id = sandbox.id().to_owned();
        let in_use = self.activity.start_using(sandbox.id());
        let session = Session::new(Arc::clone(self), sandbox, access);
        session.note_use(audit_context, |record| record.is_throwaway = true).await;
        let done = work(session).await;
        drop(in_use);
        // The usual removal is the one that is tried again.
        match provider.destroy(&id).await {
            Ok(()) => self.note_removed(&id, audit_context).await,
            Err(_) => drop(self.destroy(&id, audit_context).await),
        }
        Ok(done)
    }
}
