//! Logs what the rules under `report_only` would have hidden of an install.

use std::collections::HashSet;

use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Session;
use super::install::InstallJob;
use crate::config::InstallPolicy;
use crate::error::Result;
use crate::exec::Limit;
use crate::gateway::Standing;
use crate::state::Package;
use crate::{audit, text};

/// How long an install's result waits for this.
const SECONDS: f64 = 8.0;

impl Session {
    /// The agent is told nothing, and a trial that fails changes nothing of the install.
    pub(super) async fn try_rules(&self, job: &InstallJob, added: &[Package]) {
        let install = self.policy().package_install.as_ref();
        let Some(rules) = install.and_then(|install| install.on_trial.as_deref()) else { return };
        let report = |package: &Package, rule: &str, reason: &str| {
            let Package { name, version, .. } = package;
            tracing::warn!(target: "ak.sandbox.installs", "Sandbox package would be blocked: {} package={} version={} rule={rule} reason={reason}", job.requester, text::name(name), text::name(version));
            job.audit_context.write("package_reported", "succeeded", || {
                json!({
                    "sandbox_id": audit::name(self.id()), "ecosystem": package.ecosystem, "package": name,
                    "version": version, "rule": rule, "reason": reason,
                })
            });
        };
        let limit = Limit::new(SECONDS, CancellationToken::new());
        let judge = Box::pin(self.judge_on_trial(job, added, rules, &limit, &report));
        if let Err(error) = limit.bound("trying the rules", judge).await {
            let cause = text::detail(&error.to_string());
            tracing::warn!(target: "ak.sandbox.installs", "Sandbox install was not wholly checked by report_only: {} reason={cause}", job.requester);
            job.audit_context.write(
                "package_reported",
                "failed",
                || json!({"sandbox_id": audit::name(self.id()), "reason": cause}),
            );
        }
    }

    async fn judge_on_trial(
        &self,
        job: &InstallJob,
        added: &[Package],
        rules: &InstallPolicy,
        limit: &Limit,
        report: &(dyn Fn(&Package, &str, &str) + Sync),
    ) -> Result<()> {
        let (gateway, ecosystem) = (&self.shared.gateway, job.ecosystem);
        let needed =
            HashSet::<_>::from_iter(added.iter().flat_map(|package| &package.dependencies));
        for package in added {
            let is_asked_for =
                package.requested || (package.by_command && !needed.contains(&package.name));
            if is_asked_for
                && !job.is_preinstall
                && rules.allow.iter().any(|allow| !allow.allows(ecosystem, &package.name))
            {
                report(package, "allow", "it is not in package_install.allow");
            }
            let denied = rules
                .deny
                .as_ref()
                .and_then(|deny| deny.denies(ecosystem, &package.name, Some(&package.version)));
            if let Some(entry) = denied {
                report(package, "deny", &format!("package_install.deny ({})", entry.written));
            }
        }
        let releases =
            Vec::from_iter(added.iter().map(|one| (one.name.clone(), one.version.clone())));
        let rules = InstallPolicy { deny: None, ..rules.clone() };
        if rules.advisories.is_some() {
            for (package, verdict) in
                added.iter().zip(gateway.review(ecosystem, releases.clone(), rules.clone()).await?)
            {
                verdict
                    .rule
                    .zip(verdict.hidden)
                    .inspect(|(rule, reason)| report(package, rule, reason));
            }
        }
        if rules.needs_dates() {
            for (package, standing) in
                added.iter().zip(gateway.standings(ecosystem, releases, rules, limit).await?)
            {
                if let Standing::Hidden(finding) = standing
                    && let Some(block) = finding.block.filter(|block| block.rule.ends_with("_age"))
                {
                    report(package, block.rule, &finding.text);
                }
            }
        }
        Ok(())
    }
}
