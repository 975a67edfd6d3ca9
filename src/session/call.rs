//! Who makes a call on a sandbox, and its answer.

use serde::Serialize;

use crate::admission::ApprovalRequest;
use crate::audit::AuditContext;
use crate::error::Opaque;
use crate::gateway::Installed;
use crate::notice::Notices;
use crate::policy::Capabilities;
use crate::text;

const MAX_EARLIER_CHARS: usize = 64 * 1024;

/// Who makes a call, and through which handle.
#[derive(Debug, Clone, Default)]
pub struct Caller {
    /// Who asked, and where that is recorded.
    pub audit_context: AuditContext,
    /// The handle's class, which a capability error blames.
    pub class_name: String,
    /// What its provider declares now.
    pub capabilities: Capabilities,
    /// Whether it prepares a sandbox that nobody is waiting for.
    pub is_prewarm: bool,
    /// Whether it installs the operator's own packages.
    pub is_preinstall: bool,
}

/// The answer to a [`Call`].
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant)] // There is one for each call, and it is moved once.
pub enum Reply {
    /// A program ran.
    Ran(Outcome),
    /// A file was written, or a sandbox removed.
    Written,
    /// A file was read.
    File(Vec<u8>),
    /// A job was looked at.
    Job(super::JobReport),
    /// A handle that is not ours gave this result.
    Other {
        /// What the engine reads of it: an exit code, what needs approval, or a file.
        summary: Box<Self>,
        /// The result, which the caller gets as it is.
        result: Opaque,
    },
}

impl Reply {
    /// What the approver must be asked before the call is made again, if anything.
    pub fn needs_approval(&self) -> Option<ApprovalRequest> {
        match self {
            Self::Ran(outcome) => outcome.needs_approval.clone(),
            Self::Other { summary, .. } => summary.needs_approval(),
            Self::Written | Self::File(_) | Self::Job(_) => None,
        }
    }
}

/// What a finished program left: the fields of the host's `SandboxResult`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Outcome {
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// Its exit code.
    pub exit_code: i32,
    /// What the agent should know, such as that output was cut.
    #[serde(rename = "notice")]
    pub notices: Notices,
    /// The workspace's paths of the figures that the code showed.
    pub files: Option<Vec<String>>,
    /// Those of them that fit a result.
    pub output_files: Vec<super::program::Figure>,
    /// The receipt of an install through the gateway.
    pub installed: Option<Vec<Installed>>,
    /// Some of the names that a project asked for.
    pub requested: Option<Vec<String>>,
    /// Set if a project was not installed since these have to be approved first. The call is then made again.
    pub needs_approval: Option<ApprovalRequest>,
}

impl Outcome {
    /// Adds what the `next` program of the same call left. The first failure stands.
    pub(super) fn append(&mut self, next: Self) {
        for (stream, more) in [(&mut self.stdout, next.stdout), (&mut self.stderr, next.stderr)] {
            // However many programs a call has, it holds little more than one's output.
            *stream = text::clip(stream, MAX_EARLIER_CHARS).into_owned() + &more;
        }
        self.exit_code = if self.exit_code == 0 { next.exit_code } else { self.exit_code };
        self.notices.prepend(next.notices);
    }
}
