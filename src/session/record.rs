//! The operator's log of an install through the gateway.

use std::sync::Arc;

use crate::gateway::{Finding, Install, Installed};
use crate::policy::Requester;
use crate::providers::Principal;
use crate::text;

const MAX_WARNINGS: usize = 50;

/// Writes its one record when it is dropped, so that it does however the install ends.
pub(super) struct Record {
    pub install: Arc<Install>,
    requester: String,
    heading: &'static str,
    installed: Vec<Installed>,
}

impl Record {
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

    pub fn new(install: Arc<Install>, requester: String) -> Self {
        Self { install, requester, heading: "Sandbox install interrupted", installed: Vec::new() }
    }

    /// Warns of the packages that were blocked.
    pub fn warn(&self, findings: &[Finding]) {
        for Finding { package, text, .. } in
            findings.iter().filter(|finding| finding.is_block).take(MAX_WARNINGS)
        {
            tracing::warn!(target: "ak.sandbox.installs", "Sandbox package blocked: {} package={package} reason={text}", self.requester);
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

impl Drop for Record {
    fn drop(&mut self) {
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
