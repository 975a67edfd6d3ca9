//! Why the proxy did not carry a request.

use hyper::StatusCode;

use super::MAX_CONNECTIONS;
use crate::policy::egress::Refusal;

/// Its text goes to the agent and to the audit log, so it has no path, header or login.
#[derive(Debug, Clone, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "the proxy takes CONNECT host:port or a request for an http:// URL, and this was neither"
    )]
    Malformed,
    #[error(
        "its request could not be read ({0}); percent-encode its URL, and keep its headers under 64 KiB"
    )]
    Unreadable(String),
    /// A placeholder is where it may not be.
    #[error("{0}")]
    Secret(String),
    #[error(
        "the sandbox has a package that was recalled, which is removed before its next call; try again then"
    )]
    Held,
    #[error("the sandbox already has {MAX_CONNECTIONS} connections open, so close some")]
    TooMany,
    #[error("the operator's audit log cannot be written")]
    Unrecorded,
    #[error("{0}")]
    Unreachable(String),
}

impl Failure {
    pub fn unreachable(what: &str, error: &(dyn std::error::Error + 'static)) -> Self {
        Self::Unreachable(format!("{what} ({})", crate::text::causes(error)))
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Refused(_) | Self::Secret(_) | Self::Held => StatusCode::FORBIDDEN,
            Self::Malformed | Self::Unreadable(_) => StatusCode::BAD_REQUEST,
            Self::TooMany | Self::Unrecorded => StatusCode::SERVICE_UNAVAILABLE,
            Self::Unreachable(_) => StatusCode::BAD_GATEWAY,
        }
    }

    /// Its word in the audit log.
    pub fn outcome(&self) -> &'static str {
        match self {
            Self::Refused(_) | Self::Secret(_) | Self::Held | Self::TooMany | Self::Unrecorded => {
                "denied"
            }
            Self::Malformed | Self::Unreadable(_) => "rejected",
            Self::Unreachable(_) => "failed",
        }
    }
}
