//! The one error type. An error has a kind, a code, a message and a hint, and becomes text only as it leaves the core.

mod code;

use std::fmt;

pub use self::code::ErrorCode;
use crate::notice::{Notice, Notices};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A value of the bindings that the core only passes along.
pub type Opaque = std::sync::Arc<dyn std::any::Any + Send + Sync>;

/// A failure of the machinery, by its kind. A program that fails is a result, never one of these.
///
/// [`ErrorCode::error`] makes one. The bindings turn each kind into one of the host's exceptions.
#[derive(Debug, Clone)]
pub enum Error {
    /// The operator's configuration cannot work.
    Config(Box<Problem>),
    /// The provider does not offer what was asked for.
    Capability {
        /// Who was asked.
        subject: String,
        /// What it lacks.
        capability: String,
    },
    /// A policy cannot be enforced, or the request is past a stated limit.
    Policy(Box<Problem>),
    /// The guard refused the request.
    Denied(Box<Problem>),
    /// The request is malformed.
    Invalid(Box<Problem>),
    /// The work outran its limit.
    Timeout(Box<Problem>),
    /// The caller gave up.
    Cancelled,
    /// A sandbox could not be made or reached.
    Provision(Box<Problem>),
    /// The sandbox no longer exists. The engine replaces it, so nothing else may use this kind.
    Gone(Box<Problem>),
    /// No file is at the path.
    FileNotFound(Box<Problem>),
    /// A directory is at the path.
    IsADirectory(Box<Problem>),
    /// The backend failed in the middle of a call.
    Backend(Box<Problem>),
}

/// What an error says.
#[derive(Debug, Clone)]
pub struct Problem {
    /// What it is about.
    pub code: ErrorCode,
    /// What happened, on one line.
    pub message: String,
    /// What to do about it.
    pub hint: Option<String>,
    /// What else the agent should know of the call, which has no result to say it in.
    pub notices: Notices,
    /// The standard output and the standard error of work that was cut short.
    pub output: Option<(String, String)>,
    /// The exception behind it.
    pub source: Option<Source>,
}

/// An exception of the bindings' language.
#[derive(Debug, Clone)]
pub enum Source {
    /// One that caused the error, such as an SDK's.
    Cause(Opaque),
    /// One that is the error, since a rule or another party's provider raised it. The caller gets it as it was.
    Raised {
        /// The name of its class.
        class: String,
        /// The exception.
        exception: Opaque,
    },
}

impl Problem {
    fn new(code: ErrorCode, message: String) -> Self {
        Self { code, message, hint: None, notices: Notices::default(), output: None, source: None }
    }
}

/// Matches an error of any kind that has a [`Problem`].
macro_rules! with_problem {
    ($problem:ident) => {
        Error::Config($problem)
            | Error::Policy($problem)
            | Error::Denied($problem)
            | Error::Invalid($problem)
            | Error::Timeout($problem)
            | Error::Provision($problem)
            | Error::Gone($problem)
            | Error::FileNotFound($problem)
            | Error::IsADirectory($problem)
            | Error::Backend($problem)
    };
}

impl Error {
    /// For a process whose backend reports that the limit has passed. The supervisor words it.
    pub fn timeout(cause: Option<Opaque>) -> Self {
        ErrorCode::TimedOut.error("").changed(|problem| problem.source = cause.map(Source::Cause))
    }

    /// Says that `subject` lacks `capability`.
    pub fn capability(subject: &str, capability: impl Into<String>) -> Self {
        Self::Capability { subject: subject.to_owned(), capability: capability.into() }
    }

    /// What it says, unless its kind says it all.
    pub fn problem(&self) -> Option<&Problem> {
        match self {
            with_problem!(problem) => Some(problem),
            Self::Capability { .. } | Self::Cancelled => None,
        }
    }

    /// The same error, after `change` to what it says.
    pub fn changed(mut self, change: impl FnOnce(&mut Problem)) -> Self {
        if let with_problem!(problem) = &mut self {
            change(problem);
        }
        self
    }

    /// The same error, with what to do about it.
    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        self.changed(|problem| problem.hint = Some(hint.into()))
    }

    /// The same error, with `notices` ahead of those that it has.
    pub fn with_notices(self, notices: impl IntoIterator<Item = Notice>) -> Self {
        self.changed(|problem| problem.notices.prepend(notices))
    }

    /// The stable name of its code.
    pub fn code(&self) -> &'static str {
        self.problem().map_or(self.kind(), |problem| problem.code.name())
    }

    /// Its kind in a word, for where its message must not go.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Config(_) => "config",
            Self::Capability { .. } => "capability",
            Self::Policy(_) => "policy",
            Self::Denied(_) => "denied",
            Self::Invalid(_) => "invalid",
            Self::Timeout(_) => "timeout",
            Self::Cancelled => "cancelled",
            Self::Provision(_) => "provision",
            Self::Gone(_) => "gone",
            Self::FileNotFound(_) | Self::IsADirectory(_) => "file",
            Self::Backend(_) => "backend",
        }
    }

    /// The class of the exception that a caller gets, which is also how the audit log names it.
    pub fn class(&self) -> &str {
        if let Some(Source::Raised { class, .. }) =
            self.problem().and_then(|problem| problem.source.as_ref())
        {
            return class;
        }
        match self {
            Self::Config(_) => "SandboxConfigError",
            Self::Capability { .. } => "SandboxCapabilityError",
            Self::Policy(_) => "SandboxPolicyError",
            Self::Denied(_) => "SandboxPermissionDeniedError",
            Self::Invalid(_) => "ValueError",
            Self::Timeout(_) => "SandboxTimeoutError",
            Self::Cancelled => "CancelledError",
            Self::Provision(_) => "SandboxProvisionError",
            Self::Gone(_) => "SandboxGoneError",
            Self::FileNotFound(_) => "FileNotFoundError",
            Self::IsADirectory(_) => "IsADirectoryError",
            Self::Backend(_) => "SandboxError",
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let notices = self.notices.text();
        let parts = [notices.as_deref(), Some(&self.message), self.hint.as_deref()];
        formatter.write_str(&Vec::from_iter(parts.into_iter().flatten()).join("; "))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            with_problem!(problem) => problem.fmt(formatter),
            Self::Capability { subject, capability } => {
                write!(formatter, "{subject} does not support capability: {capability}")
            }
            Self::Cancelled => formatter.write_str("the call was cancelled"),
        }
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::notice::Code;

    #[test]
    fn the_parts_of_an_error_stay_apart_until_it_is_shown() {
        let error = ErrorCode::TooLarge
            .error("it is too large")
            .with_hint("split it")
            .with_notices([Code::FilesLost.saying("its files are gone")]);

        assert_eq!((error.kind(), error.code()), ("policy", "too_large"));
        assert_eq!(error.class(), "SandboxPolicyError");
        assert_eq!(error.problem().unwrap().hint.as_deref(), Some("split it"));
        assert_eq!(error.to_string(), "its files are gone; it is too large; split it");
    }
}
