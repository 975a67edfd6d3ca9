//! Installs the operator's packages into a new sandbox.

use std::collections::HashMap;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{Caller, Outcome, Session};
use crate::audit::AuditContext;
use crate::config::{IdleLimit, Policy};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::Limit;
use crate::notice::Code;
use crate::policy::{SpecRule, preinstall};
use crate::providers::Access;
use crate::text;

/// What the worker's own config says of a profile. A request's policy may lack rules that its operation does not need.
#[derive(Clone, Default)]
pub struct OwnProfile {
    /// `None` for a provider that was built by itself, which goes by each request's.
    pub policy: Option<Policy>,
    /// The operator's rule for each ecosystem that has one.
    pub rules: HashMap<String, Arc<dyn SpecRule>>,
    /// `sandbox.deployment`.
    pub deployment: String,
    /// `sandbox.state_dir`, if that is set.
    pub state_dir: Option<std::path::PathBuf>,
    /// The profile's `idle_timeout`.
    pub idle_limit: IdleLimit,
    /// The profile's `retain`.
    pub retain: Option<std::time::Duration>,
}

impl Session {
    /// Gives the audit context of each ecosystem's install, whose event has been written.
    pub(super) async fn preinstall(
        &self,
        audit_context: &AuditContext,
        is_prewarm: bool,
        cancel: &CancellationToken,
    ) -> Result<Vec<AuditContext>> {
        let shared = &self.shared;
        let mut installs = Vec::new();
        if shared.settings.preinstall.is_empty() {
            return Ok(installs);
        }
        let own = shared.own_profile();
        let ruling =
            preinstall::policy(own.policy.as_ref().unwrap_or(self.policy()), &shared.settings)?;
        let limit = Limit::new(ruling.install_limit().seconds, cancel.clone());
        let policy = Policy { package_install: ruling.package_install, ..self.policy().clone() };
        let access = Arc::new(Access { policy, principal: self.access.principal.clone() });
        let session = Self { access, ..self.clone() };
        let _in_use = shared.activity.start_using(self.id());
        for (ecosystem, specs) in
            shared.settings.preinstall.iter().filter(|(_, specs)| !specs.is_empty())
        {
            let caller = Caller {
                audit_context: audit_context.apart(),
                is_prewarm,
                is_preinstall: true,
                ..Caller::default()
            };
            let rule = own.rules.get(ecosystem).cloned();
            let installed = session.install_unasked(ecosystem, specs, rule, &caller, &limit).await;
            let audit_context = caller.audit_context;
            self.audit_unasked(&audit_context, "preinstall", ecosystem, specs, installed.is_ok());
            installed.map_err(|error| match error {
                Error::Cancelled => error,
                error => ErrorCode::Preinstall.error(format!(
                    "the sandbox's preinstall.{} failed, which the operator must mend: {}",
                    text::name(ecosystem),
                    text::detail(&error.to_string())
                )),
            })?;
            installs.push(audit_context);
        }
        Ok(installs)
    }

    /// For a sandbox that has lost them. If that is cancelled, the next call on any worker takes it up.
    pub(super) async fn preinstall_again(
        &self,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) {
        let said = match self.preinstall(audit_context, false, cancel).await {
            Ok(_) => "the preinstalled packages are there again".into(),
            Err(Error::Cancelled) => return,
            Err(error) => error.to_string(),
        };
        self.note_use(audit_context, move |record| {
            record.lacks_preinstall = false;
            record.add_notices([Code::Preinstall.saying(&said)]);
        })
        .await;
    }

    async fn install_unasked(
        &self,
        ecosystem: &str,
        specs: &[String],
        rule: Option<Arc<dyn SpecRule>>,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<()> {
        if let Some(rule) = &rule {
            limit
                .bound("the package rule", async {
                    rule.check(specs.to_vec())
                        .await
                        .map_err(|message| ErrorCode::PreinstallRejected.error(message))
                })
                .await?;
        }
        let route = self.route(caller).await?;
        let session = self.through(route.as_deref(), limit).await?;
        match session.install(ecosystem, specs, None, rule, caller, limit).await? {
            Outcome { exit_code: 0, .. } => Ok(()),
            Outcome { notices, stderr, .. } => {
                Err(ErrorCode::Preinstall.error(notices.text().unwrap_or(stderr)))
            }
        }
    }
}
