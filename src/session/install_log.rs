//! The operator's log of an install through the gateway.

use std::sync::Arc;

use serde_json::json;

use super::install::InstallJob;
use crate::audit::AuditContext;
use crate::gateway::{Finding, Install, Installed, Match};
use crate::policy::Requester;
use crate::providers::Principal;
use crate::text;

const MAX_WARNINGS: usize = 50;
/// Of one release.
const MAX_ADVISORIES: usize = 20;

/// Writes its one record when it is dropped, so that it does however the install ends.
pub(super) struct InstallLog {
    pub install: Arc<Install>,
    requester: String,
    audit_context: AuditContext,
    ecosystem: &'static str,
    /// Whether it installs the tools of a build, and not into the agent's sandbox.
    is_for_build: bool,
    heading: &'static str,
    installed: Vec<Installed>,
}

impl InstallLog {
    /// Who asked, as every record of an install says it.
    pub fn requester(requester: &Requester, principal: &Principal, ecosystem: &str) -> String {
        format!(
            "profile={} agent={} subject={} ak_session_id={} sandbox_session_id={} ecosystem={ecosystem}",
            text::name(&requester.profile),
            text::name(&requester.agent),
            text::name(&principal.subject),
            text::name(&requester.ak_session_id),
            text::name(&requester.sandbox_session_id),
        )
    }

    pub fn new(install: Arc<Install>, job: &InstallJob) -> Self {
        Self {
            install,
            requester: job.requester.clone(),
            audit_context: job.audit_context.clone(),
            ecosystem: job.ecosystem.name(),
            is_for_build: !job.building.is_empty(),
            heading: "Sandbox install interrupted",
            installed: Vec::new(),
        }
    }

    /// Records what was blocked, and a source of advisories that failed.
    pub fn warn(&self, findings: &[Finding]) {
        log_blocked(findings, self.ecosystem, &self.requester, &self.audit_context);
        if let Some(cause) = self.install.advisory_failure_text().filter(|_| !self.is_for_build) {
            tracing::error!(target: "ak.sandbox.installs", "Sandbox install stopped: {} reason={cause}", self.requester);
            self.audit_context.note("reason", cause);
        }
    }

    /// Records the advisories on what was installed.
    pub fn note_advisories(&self, found: &[(&Installed, Vec<Match>)]) {
        for (Installed { name, version, .. }, matches) in found {
            let listed = Vec::from_iter(matches.iter().take(MAX_ADVISORIES).map(Match::to_string));
            tracing::warn!(
                target: "ak.sandbox.installs",
                "Sandbox package has advisories: {} package={name} version={} count={} advisories={}",
                self.requester, text::name(version), matches.len(), listed.join(", "),
            );
            let worst = Vec::from_iter(matches.iter().take(MAX_ADVISORIES));
            self.audit_context.note(
                "advisories",
                [json!({"name": name, "version": version, "advisories": worst})],
            );
        }
    }

    /// `doubt` is why the receipt may not be all that was installed.
    pub fn finish(&mut self, exit_code: i32, installed: &[Installed], doubt: Option<&str>) {
        self.heading =
            if exit_code == 0 { "Sandbox packages installed" } else { "Sandbox install failed" };
        self.installed = installed.to_vec();
        if let Some(doubt) = doubt {
            tracing::warn!(target: "ak.sandbox.installs", "Sandbox install not verified: {} reason={doubt}", self.requester);
        }
    }
}

/// Records the packages that were blocked, and warns of those that are unsafe or not permitted.
pub(super) fn log_blocked(
    findings: &[Finding],
    ecosystem: &str,
    requester: &str,
    audit_context: &AuditContext,
) {
    let mut warnings = 0..MAX_WARNINGS;
    for Finding { package, text, block, .. } in findings {
        let Some(block) = block else { continue };
        if block.is_unsafe && warnings.next().is_some() {
            tracing::warn!(target: "ak.sandbox.installs", "Sandbox package blocked: {requester} package={package} reason={text}");
        }
        audit_context.write("package_blocked", "denied", || {
            json!({
                "ecosystem": ecosystem, "package": package, "version": block.version,
                "rule": block.rule, "advisories": block.advisories, "reason": text,
            })
        });
    }
}

impl Drop for InstallLog {
    fn drop(&mut self) {
        self.audit_context.note("ecosystem", self.ecosystem);
        self.audit_context
            .note(if self.is_for_build { "build_tools" } else { "installed" }, &self.installed);
        // Such a file may still have run, as a build's tool or by a script, or be missing from a receipt that was cut short.
        let is_in_receipt =
            |served: &Installed| self.installed.iter().any(|line| line.hash == served.hash);
        let others =
            Vec::from_iter(self.install.served().into_iter().filter(|line| !is_in_receipt(line)));
        if !others.is_empty() {
            self.audit_context.note("served", others);
        }
        let json = |lines: &[Installed]| serde_json::to_string(lines).unwrap_or_default();
        tracing::info!(
            target: "ak.sandbox.installs",
            "{}: {} served={} installed={}",
            self.heading,
            self.requester,
            json(&self.install.served()),
            json(&self.installed),
        );
    }
}
