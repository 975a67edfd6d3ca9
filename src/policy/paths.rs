//! Paths that agents give, mapped into a sandbox's workspace.

use crate::error::{Error, ErrorCode, Result};
use crate::text;

const MAX_PATH_BYTES: usize = 4096;

/// A normalised path below the workspace. Links are followed later, where the files are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkspacePath(String);

impl WorkspacePath {
    /// Maps `path` into the workspace at `root`.
    ///
    /// An absolute path inside `root` means itself. Any other absolute path is taken as relative
    /// to `root`, as the host's providers take it.
    pub fn new(path: &str, root: &str) -> Result<Self> {
        Self::as_given(path)?;
        let relative = path
            .strip_prefix(root)
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
            .unwrap_or(path);
        let mut parts = Vec::new();
        for part in relative.split('/') {
            match part {
                "" | "." => {}
                ".." => drop(parts.pop().ok_or_else(|| FileFault::Escapes.at(path))?),
                name => parts.push(name),
            }
        }
        if parts.is_empty() {
            return Err(FileFault::IsADirectory.at(path));
        }
        Ok(Self(parts.join("/")))
    }

    /// For a service whose whole file system is the agent's, and that resolves paths itself.
    pub fn as_given(path: &str) -> Result<Self> {
        if path.contains('\0') || path.len() > MAX_PATH_BYTES {
            return Err(ErrorCode::BadRequest.error(format!(
                "a path must have no NUL character and at most {MAX_PATH_BYTES} bytes"
            )));
        }
        Ok(Self(path.to_owned()))
    }

    /// The path, relative to the workspace unless it was taken as given.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Why a file cannot be transferred. Every provider words these the same.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileFault {
    /// Nothing is there.
    Missing,
    /// A directory is there.
    IsADirectory,
    /// A pipe, a socket or a device is there.
    NotRegular,
    /// The path, or a link on it, leaves the workspace.
    Escapes,
    /// The path is absolute, and not in the workspace.
    Outside,
    /// The file is larger than this many bytes.
    TooLarge(usize),
    /// The operating system refused, in these words.
    Other(String),
}

impl FileFault {
    /// The error for this fault at `path`.
    pub fn at(self, path: &str) -> Error {
        // The messages have quotes of their own.
        let name = text::name(path);
        let path = name.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(&name);
        match self {
            Self::Missing => ErrorCode::FileNotFound.error(format!("no file at '{path}' in the workspace")),
            Self::IsADirectory => {
                ErrorCode::IsADirectory.error(format!("'{path}' is a directory")).with_hint("name a file in it")
            }
            Self::NotRegular => ErrorCode::BadRequest.error(format!("'{path}' is not a regular file")),
            Self::Escapes => ErrorCode::OutsideWorkspace.error(format!("path '{path}' escapes the sandbox working directory")).with_hint("use a path inside it"),
            Self::Outside => ErrorCode::BadRequest.error(format!("'{path}' is outside the workspace, and this tool reaches only the workspace")).with_hint("give a path relative to it, such as 'out/result.txt', or use run_command to read, write or copy a file elsewhere"),
            Self::TooLarge(limit) => ErrorCode::TooLarge.error(format!("'{path}' is over the limit of {limit} bytes")).with_hint("split it, or raise max_file_bytes"),
            Self::Other(cause) => {
                ErrorCode::Transfer.error(format!("could not transfer '{path}': {}", text::detail(&cause)))
            }
        }
    }
}
