//! A call on a sandbox, and its answer.

use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;

use crate::audit::AuditContext;
use crate::ecosystems::{BadSpec, Rejection};
use crate::gateway::{Installed, SpecRule};
use crate::notice::Notices;
use crate::policy::{Capabilities, Operation};
use crate::text;

const MAX_EARLIER_CHARS: usize = 64 * 1024;

/// An [`Operation`] with all its arguments.
#[derive(Clone)]
pub enum Call {
    /// Run source code.
    ExecuteCode {
        /// Its language.
        language: String,
        /// The code.
        source: String,
    },
    /// Run a shell command.
    ExecuteCommand(String),
    /// Install packages from a registry.
    InstallPackages {
        /// Where they come from.
        ecosystem: String,
        /// Their specs, or why the request does not hold a list of strings.
        specs: Result<Vec<String>, BadSpec>,
        /// The operator's rule, once the caller has seen it accept them. The gateway asks it of other names.
        rule: Option<Arc<dyn SpecRule>>,
        /// Whether the caller has seen the policy's approver approve them.
        is_approved: bool,
    },
    /// Install what a project in the workspace needs.
    InstallProject(ProjectCall),
    /// Write a file in the workspace.
    UploadFile {
        /// Where.
        path: String,
        /// With what.
        content: Bytes,
    },
    /// Read the file at this path in the workspace.
    DownloadFile(String),
}

/// The arguments of [`Call::InstallProject`].
#[derive(Clone, Default)]
pub struct ProjectCall {
    /// The project's folder, or a manifest.
    pub path: String,
    /// Its ecosystem. `None` goes by its files.
    pub ecosystem: Option<String>,
    /// The extras and groups to install too.
    pub groups: Vec<String>,
    /// Why the request's arguments are not those, if they are not.
    pub malformed: Option<Rejection>,
    /// The operator's rule for each ecosystem that has one.
    pub rules: Vec<(String, Arc<dyn SpecRule>)>,
    /// What the caller has seen the policy's approver approve for this install.
    pub approved: Option<ApprovalRequest>,
}

/// What an approver is asked about.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct ApprovalRequest {
    /// Where they come from.
    pub ecosystem: String,
    /// Their specs.
    pub packages: Vec<String>,
    /// Whether more may follow, once the project has been built and says what it needs.
    pub is_partial: bool,
}

impl Call {
    /// The part of the call that is authorized.
    pub fn operation(&self) -> Operation {
        match self {
            Self::ExecuteCode { language, .. } => {
                Operation::ExecuteCode { language: language.clone() }
            }
            Self::ExecuteCommand(_) => Operation::ExecuteCommand,
            Self::InstallPackages { ecosystem, specs, .. } => {
                Operation::InstallPackages { ecosystem: ecosystem.clone(), specs: specs.clone() }
            }
            Self::InstallProject(call) => Operation::InstallProject {
                ecosystem: call.ecosystem.clone(),
                malformed: call.malformed,
            },
            Self::UploadFile { .. } => Operation::UploadFile,
            Self::DownloadFile(_) => Operation::DownloadFile,
        }
    }
}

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
}

/// The answer to a [`Call`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(clippy::large_enum_variant)] // There is one for each call, and it is moved once.
pub enum Reply {
    /// A program ran.
    Ran(Outcome),
    /// A file was written.
    Written,
    /// A file was read.
    File(Vec<u8>),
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
