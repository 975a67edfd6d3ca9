//! One request to the engine, and the sandbox session that it brings and takes back.

use std::sync::Arc;

use crate::admission::{Call, Clearance};
use crate::audit::AuditContext;
use crate::notice::Notices;
use crate::providers::Access;
use crate::text::pattern;

/// The host's `ExecutionRequest`.
pub struct Request {
    /// What is asked for.
    pub call: Arc<Call>,
    /// As whom, and under what policy.
    pub access: Arc<Access>,
    /// Who asks, and where that is recorded.
    pub audit_context: AuditContext,
    /// What its sender has had approved.
    pub clearance: Clearance,
    /// Whether an absolute path means itself, as it does to a model. Otherwise it is below the workspace.
    pub takes_path_as_given: bool,
    /// Its sandbox session.
    pub session: SandboxSession,
}

/// The part of the host's `SandboxSession` that a call reads and changes.
#[derive(Debug, Clone, Default)]
pub struct SandboxSession {
    /// A name that no other user's session has, unless they are meant to share it.
    pub key: String,
    /// Its sandbox, if it has one.
    pub sandbox_id: Option<String>,
    /// When it was last used, in seconds since 1970.
    pub last_used_at: f64,
    /// What was lost or changed in acquiring its sandbox for this call.
    pub changes: Notices,
}

impl SandboxSession {
    /// The name that agents know the session of `key` by. Every conversation has a `default:<profile>`, so the key of that
    /// ends with a digest of the conversation.
    pub fn name(key: &str) -> &str {
        let found = pattern!(r"(?s)^(default:.*)@[0-9a-f]{20}$").captures(key);
        found.and_then(|found| found.get(1)).map_or(key, |name| name.as_str())
    }

    pub(super) fn touch(&mut self) {
        self.last_used_at = jiff::Timestamp::now().as_microsecond() as f64 / 1e6;
    }
}
