//! The one error type. The bindings turn each variant into one of the host's exceptions.

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A value of the bindings that the core only passes along.
pub type Opaque = std::sync::Arc<dyn std::any::Any + Send + Sync>;

/// A failure of the machinery. A program that fails is a result, never one of these.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The operator's configuration cannot work.
    #[error("{0}")]
    Config(String),
    /// The provider does not offer what was asked for.
    #[error("{subject} does not support capability: {capability}")]
    Capability {
        /// Who was asked.
        subject: String,
        /// What it lacks.
        capability: String,
    },
    /// A policy cannot be enforced, or the request is past a stated limit.
    #[error("{0}")]
    Policy(String),
    /// The guard refused the request.
    #[error("{0}")]
    Denied(String),
    /// The request is malformed.
    #[error("{0}")]
    Invalid(String),
    /// The work outran its limit.
    #[error("{message}")]
    Timeout {
        /// One line: the limit, whether the work was stopped, and an excerpt of its output.
        message: String,
        /// Standard output so far.
        stdout: String,
        /// Standard error so far.
        stderr: String,
        /// The exception of an SDK that kept the limit itself.
        cause: Option<Opaque>,
    },
    /// The caller gave up.
    #[error("the call was cancelled")]
    Cancelled,
    /// A sandbox could not be made or reached.
    #[error("{0}")]
    Provision(String),
    /// The sandbox no longer exists. The host replaces it, so nothing else may use this variant.
    #[error("{0}")]
    Gone(String),
    /// No file is at the path.
    #[error("{0}")]
    FileNotFound(String),
    /// A directory is at the path.
    #[error("{0}")]
    IsADirectory(String),
    /// The backend failed in the middle of a call.
    #[error("{0}")]
    Backend(String),
}

impl Error {
    /// For a process whose backend reports that the limit has passed. The supervisor words it.
    pub fn timeout(cause: Option<Opaque>) -> Self {
        Self::Timeout {
            message: String::new(),
            stdout: String::new(),
            stderr: String::new(),
            cause,
        }
    }

    /// Its kind in a word, for where its message must not go.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Config(_) => "config",
            Self::Capability { .. } => "capability",
            Self::Policy(_) => "policy",
            Self::Denied(_) => "denied",
            Self::Invalid(_) => "invalid",
            Self::Timeout { .. } => "timeout",
            Self::Cancelled => "cancelled",
            Self::Provision(_) => "provision",
            Self::Gone(_) => "gone",
            Self::FileNotFound(_) | Self::IsADirectory(_) => "file",
            Self::Backend(_) => "backend",
        }
    }

    /// Says that `subject` lacks `capability`.
    pub fn capability(subject: &str, capability: impl Into<String>) -> Self {
        Self::Capability { subject: subject.to_owned(), capability: capability.into() }
    }
}
