//! The mark by which one call's processes are found again.

use crate::error::{ErrorCode, Result};
use crate::text::pattern;

/// The environment variable that carries the marker.
pub const MARKER_ENV: &str = "AK_EXEC_ID";

/// A random mark that a call's processes inherit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Marker(String);

impl Marker {
    /// A marker that no other call has.
    pub fn fresh() -> Self {
        Self(uuid::Uuid::new_v4().simple().to_string())
    }

    /// A marker that a caller chose.
    pub fn parse(text: &str) -> Result<Self> {
        if !pattern!(r"^[A-Za-z0-9_-]+$").is_match(text) {
            return Err(ErrorCode::BadRequest
                .error("a marker has only letters, digits, dashes and underscores"));
        }
        Ok(Self(text.to_owned()))
    }

    /// The value of [`MARKER_ENV`].
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The marker as a value for `RLIMIT_LOCKS`.
    ///
    /// Linux does not enforce that limit but shows it in `/proc`, and unlike the environment it
    /// survives `env -i`, a rewritten title and a change of user.
    pub fn lock_limit(&self) -> u32 {
        let hash = self.0.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31) ^ u32::from(byte));
        (1 << 30) | (hash >> 2)
    }
}
