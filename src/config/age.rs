//! A length of time, as people write it.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};

use crate::error::{Error, ErrorCode, Result};
use crate::text;

/// A length of time, such as `7d`, `7 days` or `P7D`.
#[derive(Debug, Clone, serde::Deserialize, serde::Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Age {
    /// As the operator wrote it.
    pub written: String,
    /// With a day as 24 hours.
    pub length: Duration,
}

impl Age {
    /// Whether this much time has passed `since`.
    pub fn has_passed(&self, since: Timestamp) -> bool {
        since.checked_add(self.length).is_ok_and(|from| from <= Timestamp::now())
    }
}

impl From<Age> for String {
    fn from(age: Age) -> Self {
        age.written
    }
}

impl TryFrom<String> for Age {
    type Error = Error;

    fn try_from(written: String) -> Result<Self> {
        let length = || {
            let span: Span =
                written.trim().parse().or_else(|_| written.trim().to_lowercase().parse()).ok()?;
            // To many, 3m and 3M are months.
            let is_ambiguous =
                written.trim_end().ends_with(['m', 'M']) && !written.contains(['P', 'p', 'h']);
            Duration::try_from(span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?)
                .ok()
                .filter(|_| !is_ambiguous)
        };
        match length() {
            Some(length) => Ok(Self { written, length }),
            None => Err(ErrorCode::BadConfig.error(format!(
                "'{}' needs a unit of minutes, hours, days or weeks, as in 7d, 7 days or P7D",
                text::name(&written)
            ))),
        }
    }
}
