//! Runs an installer, through the gateway if its ecosystem has a registry, and records the result.

use std::sync::Arc;

use super::{Caller, Outcome, Session};
use crate::error::{Error, Result};
use crate::exec::{Limit, Program};
use crate::gateway::Installed;
use crate::providers::Task;
use crate::text;

impl Session {
    /// An installer that fails is an outcome, not an error.
    pub(super) async fn install(
        &self,
        ecosystem: &str,
        specs: &[String],
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Outcome> {
        let argv =
            self.shared.settings.package_installers.argv(specs, ecosystem, &caller.class_name)?;
        let policy = self.policy().package_install.clone().unwrap_or_default();
        let Some(proxy) = self.shared.gateway.open(ecosystem, specs, policy, limit).await? else {
            return self.execute(Task::Install(Program::new(argv)), limit).await;
        };
        let program = Program { loopback: Some(Arc::clone(&proxy) as _), ..Program::new(argv) };
        let mut outcome =
            self.execute(Task::Install(program), limit).await.map_err(|mut error| {
                if let (Error::Timeout { message, .. }, Some(notice)) =
                    (&mut error, proxy.notice(true))
                {
                    *message += &format!("; {notice}");
                }
                error
            })?;
        outcome.add_notice(proxy.notice(outcome.exit_code != 0));
        let receipt = outcome.installed.insert(Vec::new());
        if outcome.exit_code == 0 {
            *receipt = proxy.receipt(&format!("{}\n{}", outcome.stdout, outcome.stderr));
            self.record(ecosystem, receipt, caller);
        }
        Ok(outcome)
    }

    fn record(&self, ecosystem: &str, receipt: &[Installed], Caller { requester, .. }: &Caller) {
        tracing::info!(
            target: "ak.sandbox.installs",
            "Sandbox packages installed: profile={} agent={} subject={} ak_session_id={} sandbox_session_id={} ecosystem={} installed={}",
            text::name(&requester.profile),
            text::name(&requester.agent),
            text::name(&self.access.principal.subject),
            text::name(&requester.ak_session_id),
            text::name(&requester.sandbox_session_id),
            text::name(ecosystem),
            serde_json::to_string(receipt).unwrap_or_default(),
        );
    }
}
