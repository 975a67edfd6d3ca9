//! `package_install.advisories`, and `package_advisories`, which names their source.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Age, Registry};
use crate::error::{ErrorCode, Result};
use crate::text::{self, pattern};

const DEFAULT_EXPORT_AGE: (&str, Duration) = ("7d", Duration::from_secs(7 * 24 * 3600));
const DEFAULT_ANSWER_AGE: (&str, Duration) = ("10 minutes", Duration::from_secs(600));

/// How bad an advisory is, or the least that is blocked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Below 4.0 by CVSS.
    #[serde(rename = "any", alias = "low")]
    Low,
    /// From 4.0.
    #[serde(alias = "medium")]
    Moderate,
    /// From 7.0.
    High,
    /// From 9.0.
    Critical,
    /// Harmful on purpose.
    Malware,
}

impl Severity {
    /// Its word in a message.
    pub fn name(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Moderate => "moderate",
            Self::High => "high",
            Self::Critical => "critical",
            Self::Malware => "malware",
        }
    }
}

/// The `advisories` block.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdvisoryPolicy {
    /// Releases with an advisory of this severity, or worse, are hidden.
    pub block: Severity,
    /// What an advisory that has no severity counts as.
    pub unrated: Severity,
    /// Ids or aliases of advisories that hide nothing.
    pub ignore: Vec<String>,
}

impl Default for AdvisoryPolicy {
    fn default() -> Self {
        Self { block: Severity::High, unrated: Severity::High, ignore: Vec::new() }
    }
}

impl AdvisoryPolicy {
    pub(super) fn check(&self) -> Result<()> {
        match self.ignore.iter().find(|id| !pattern!(r"^[A-Za-z][\w.:-]*$").is_match(id)) {
            Some(id) => Err(ErrorCode::BadConfig.error(format!(
                "advisories.ignore takes one id in each entry, as in GHSA-xxxx-xxxx-xxxx, and '{}' is not one",
                text::name(id)
            ))),
            None => Ok(()),
        }
    }

    /// The block in words, for `check`.
    pub fn describe(&self) -> String {
        let blocked = match self.block {
            Severity::Malware => "malware".into(),
            Severity::Low => "any".into(),
            least => format!("{} and worse", least.name()),
        };
        let unrated = if self.unrated >= self.block { "too" } else { "not" };
        let ignored = match self.ignore.is_empty() {
            true => String::new(),
            false => format!(", ignoring [{}]", self.ignore.join(", ")),
        };
        format!("advisories: {blocked}, unrated ones {unrated}{ignored}")
    }
}

/// `package_advisories`. Its URL may hold a password, so it is never printed.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdvisorySource {
    url: Option<String>,
    credentials_env: Option<String>,
    /// The folder of the exports.
    pub path: Option<PathBuf>,
    max_age: Option<Age>,
}

impl std::fmt::Debug for AdvisorySource {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("AdvisorySource")
    }
}

impl AdvisorySource {
    /// The API, if that is the source. Its URL may be given with or without the path of a query.
    pub fn api(&self) -> Option<Registry> {
        let url = pattern!(r"(/v1(/query(batch)?)?)?/*$").replace(self.url.as_ref()?.trim(), "");
        Some(Registry::at(url.into(), self.credentials_env.clone()))
    }

    /// How old an export may be, or for how long the API's answers are used.
    pub fn max_age(&self) -> Age {
        let (written, length) =
            if self.path.is_some() { DEFAULT_EXPORT_AGE } else { DEFAULT_ANSWER_AGE };
        self.max_age.clone().unwrap_or_else(|| Age { written: written.into(), length })
    }

    pub(super) fn check(&self) -> Result<()> {
        let problem = match (self.api(), &self.path) {
            (Some(api), None) if api.url().is_ok() => return Ok(()),
            (Some(_), None) => {
                ".url is an http or https URL with no query, as in https://osv.example.com"
            }
            (None, Some(_)) if self.credentials_env.is_none() => return Ok(()),
            (None, Some(_)) => ".credentials_env is for a url; remove it",
            _ => " takes either url, for an OSV API, or path, for a folder of its exports",
        };
        Err(ErrorCode::BadConfig.error(format!("package_advisories{problem}")))
    }
}
