//! What a call asks for, as far as a decision needs to know.

use crate::config::{Policy, TimeLimit};
use crate::ecosystems::{self, BadSpec, Rejection};

/// An operation on a sandbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Operation {
    /// Run source code.
    ExecuteCode {
        /// Its language.
        language: String,
    },
    /// Run a shell command.
    ExecuteCommand,
    /// Install packages from a registry.
    InstallPackages {
        /// Where they come from.
        ecosystem: String,
        /// Their specs, or why the request does not hold a list of strings.
        specs: Result<Vec<String>, BadSpec>,
    },
    /// Install what a project in the workspace needs. Its dependencies are decided once it has been read.
    InstallProject {
        /// Where they come from, if that is known yet.
        ecosystem: Option<String>,
        /// Why the request's arguments are not a path and a list of groups, if they are not.
        malformed: Option<Rejection>,
    },
    /// Write a file.
    UploadFile,
    /// Read a file.
    DownloadFile,
    /// Remove the sandbox.
    Destroy,
    /// One that this release does not know, by its name. It is always denied.
    Unknown(String),
}

impl Operation {
    /// The operation that the host calls `name`. A missing language, or ecosystem of packages, means python.
    pub fn new(
        name: &str,
        language: Option<String>,
        ecosystem: Option<String>,
        specs: impl FnOnce() -> Result<Vec<String>, BadSpec>,
    ) -> Self {
        let or_default = |name: Option<String>| name.unwrap_or_else(|| ecosystems::DEFAULT.into());
        match name {
            "execute_code" => Self::ExecuteCode { language: or_default(language) },
            "execute_command" => Self::ExecuteCommand,
            "install_packages" => {
                Self::InstallPackages { ecosystem: or_default(ecosystem), specs: specs() }
            }
            "install_project" => Self::InstallProject { ecosystem, malformed: None },
            "upload_file" => Self::UploadFile,
            "download_file" => Self::DownloadFile,
            "destroy" => Self::Destroy,
            _ => Self::Unknown(name.to_owned()),
        }
    }

    /// The host's name for it.
    pub fn name(&self) -> &str {
        match self {
            Self::ExecuteCode { .. } => "execute_code",
            Self::ExecuteCommand => "execute_command",
            Self::InstallPackages { .. } => "install_packages",
            Self::InstallProject { .. } => "install_project",
            Self::UploadFile => "upload_file",
            Self::DownloadFile => "download_file",
            Self::Destroy => "destroy",
            Self::Unknown(name) => name,
        }
    }

    /// How long it may take under `policy`.
    pub fn time_limit(&self, policy: &Policy) -> TimeLimit {
        match self {
            Self::InstallPackages { .. } | Self::InstallProject { .. } => policy.install_limit(),
            Self::ExecuteCode { .. }
            | Self::ExecuteCommand
            | Self::UploadFile
            | Self::DownloadFile
            | Self::Destroy
            | Self::Unknown(_) => policy.call_limit(),
        }
    }
}
