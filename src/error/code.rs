//! What went wrong, by a name that stays the same when the words change.

use super::{Error, Problem};

macro_rules! codes {
    ($($(#[$doc:meta])* $code:ident: $name:literal, $kind:ident;)*) => {
        /// What an error is about. Code that must tell errors apart goes by this or by the kind, and never by their words.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum ErrorCode {
            $($(#[$doc])* $code,)*
        }

        impl ErrorCode {
            /// Its stable name, which an exception has as `code`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$code => $name,)*
                }
            }

            /// An error with this code, of the kind that the code belongs to.
            pub fn error(self, message: impl Into<String>) -> Error {
                let problem = Box::new(Problem::new(self, message.into()));
                match self {
                    $(Self::$code => Error::$kind(problem),)*
                }
            }
        }
    };
}

codes! {
    /// A key is malformed, or contradicts another.
    BadConfig: "bad_config", Config;
    /// The audit log cannot be written.
    AuditLog: "audit_log", Config;
    /// The folder of the sandboxes' records cannot be written.
    StateDir: "state_dir", Config;
    /// A login for a registry or a service cannot be had.
    Credentials: "credentials", Config;
    /// The address of an engine, or the client for a service, cannot be used.
    BadEndpoint: "bad_endpoint", Config;
    /// An install has not come by way of the operator's rule.
    RuleNotAsked: "rule_not_asked", Config;
    /// The provider, or this worker, cannot hold the policy.
    Unenforceable: "unenforceable", Policy;
    /// A file or an output is past its limit.
    TooLarge: "too_large", Policy;
    /// The sandbox has as many jobs as it may.
    TooManyJobs: "too_many_jobs", Policy;
    /// A path or a link leaves the workspace.
    OutsideWorkspace: "outside_workspace", Policy;
    /// The principal is not one that the provider can act as.
    Identity: "identity", Policy;
    /// A sandbox is looser than its policy, and its files do not fit another.
    NotReplaced: "not_replaced", Policy;
    /// The operator's rule rejects the operator's own packages.
    PreinstallRejected: "preinstall_rejected", Policy;
    /// The guard or the approver refused.
    NotPermitted: "not_permitted", Denied;
    /// An argument is not of the right form.
    BadRequest: "bad_request", Invalid;
    /// A spec breaks a rule.
    BadSpec: "bad_spec", Invalid;
    /// A project's files cannot be installed as they are.
    BadProject: "bad_project", Invalid;
    /// Code or a command is past its limit.
    SourceTooLong: "source_too_long", Invalid;
    /// The work outran its limit.
    TimedOut: "timed_out", Timeout;
    /// The worker has too many open files.
    NoDescriptors: "no_descriptors", Provision;
    /// The backend could not make or start the sandbox.
    NotStarted: "not_started", Provision;
    /// The sandbox's replacement has not come about.
    Replacing: "replacing", Provision;
    /// The worker cannot hold the archive of a sandbox's files.
    Archive: "archive", Provision;
    /// A conversation's saved work could not be brought back.
    NotRestored: "not_restored", Provision;
    /// The call needs the runner or the interpreter, which is absent or busy.
    NoRunner: "no_runner", Provision;
    /// A registry, or the source of advisories, cannot be used.
    Registry: "registry", Provision;
    /// What the sandbox says of its packages or its files cannot be read.
    UnreadableSandbox: "unreadable_sandbox", Provision;
    /// The operator's own packages could not be installed.
    Preinstall: "preinstall", Provision;
    /// The sandbox no longer exists.
    Gone: "gone", Gone;
    /// The sandbox was removed, since a recalled package could not be taken out of it.
    NotCleaned: "not_cleaned", Gone;
    /// The sandbox session was destroyed while the call waited.
    Destroyed: "destroyed", Gone;
    /// No file is at the path.
    FileNotFound: "file_not_found", FileNotFound;
    /// A directory is at the path.
    IsADirectory: "is_a_directory", IsADirectory;
    /// The stream to the sandbox ended in the middle of a call.
    ConnectionLost: "connection_lost", Backend;
    /// The backend did not remove a sandbox.
    NotRemoved: "not_removed", Backend;
    /// A file could not be copied to or from the sandbox.
    Transfer: "transfer", Backend;
    /// The backend failed in another way.
    BackendFailed: "backend_failed", Backend;
    /// A project kept changing while it was being approved.
    ProjectChanged: "project_changed", Backend;
    /// A call has no result, since the process that had it has stopped.
    Interrupted: "interrupted", Backend;
    /// The worker itself failed.
    Internal: "internal", Backend;
}
