//! What a caller asks for, with all its arguments.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{JobId, Watch};
use crate::ecosystems::{BadSpec, Rejection};
use crate::error::Error;
use crate::policy::Operation;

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
    /// Start a shell command as a job.
    StartJob(JobId, String),
    /// Look at a job, or cancel it.
    WatchJob(JobId, Watch),
    /// Install packages from a registry.
    InstallPackages {
        /// Where they come from.
        ecosystem: String,
        /// Their specs, or why the request does not hold a list of strings.
        specs: Result<Vec<String>, BadSpec>,
        /// The folder of the project or the environment that they go into. `None` is the sandbox's own.
        path: Option<String>,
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
    /// Replace text in a file of the workspace. Its handle is asked for a download and an upload.
    EditFile {
        /// Which file.
        path: String,
        /// The text that goes.
        old: String,
        /// The text that takes its place.
        new: String,
    },
    /// Read the file at this path in the workspace.
    DownloadFile(String),
    /// Add the files of a tar archive to a folder in the workspace.
    UploadFolder {
        /// Where.
        path: String,
        /// The archive.
        archive: Bytes,
    },
    /// Read a folder in the workspace, as a tar archive.
    DownloadFolder {
        /// Where.
        path: String,
        /// Patterns of the names that are left out, at any depth.
        exclude: Vec<String>,
    },
    /// Remove the sandbox.
    Destroy,
    /// An operation whose arguments are not known or not of the right types. It is decided as any other, and then
    /// fails in this way, unless another party's provider can make sense of it.
    Unreadable(Operation, Error),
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
}

/// What an approver is asked about, or has approved.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApprovalRequest {
    /// Where they come from.
    pub ecosystem: String,
    /// Their specs.
    pub packages: Vec<String>,
    /// Whether more may follow, once the project has been built and says what it needs.
    pub is_partial: bool,
}

impl Call {
    /// Whether it moves a file or a folder.
    pub fn is_transfer(&self) -> bool {
        matches!(
            self,
            Self::UploadFile { .. }
                | Self::EditFile { .. }
                | Self::DownloadFile(_)
                | Self::UploadFolder { .. }
                | Self::DownloadFolder { .. }
        )
    }

    /// The part of the call that is authorized.
    pub fn operation(&self) -> Operation {
        match self {
            Self::ExecuteCode { language, .. } => {
                Operation::ExecuteCode { language: language.clone() }
            }
            Self::ExecuteCommand(_) | Self::StartJob(..) | Self::WatchJob(..) => {
                Operation::ExecuteCommand
            }
            Self::InstallPackages { ecosystem, specs, .. } => {
                Operation::InstallPackages { ecosystem: ecosystem.clone(), specs: specs.clone() }
            }
            Self::InstallProject(call) => Operation::InstallProject {
                ecosystem: call.ecosystem.clone(),
                malformed: call.malformed,
            },
            Self::UploadFile { .. } | Self::EditFile { .. } | Self::UploadFolder { .. } => {
                Operation::UploadFile
            }
            Self::DownloadFile(_) | Self::DownloadFolder { .. } => Operation::DownloadFile,
            Self::Destroy => Operation::Destroy,
            Self::Unreadable(operation, _) => operation.clone(),
        }
    }
}
