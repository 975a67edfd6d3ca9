//! The reasons for which the gateway hides a file from installers.

use serde::{Deserialize, Serialize};

/// Why a file is hidden from installers.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Hide {
    /// This entry covers it.
    Denied(Denial),
    /// It carries a package that this entry covers.
    BundlesDenied(Denial),
    /// An advisory covers it.
    Advisory(Box<Flagged>),
    /// It carries this release, which an advisory covers.
    BundlesAdvisory(String, Box<Flagged>),
    /// Its project's first release is younger than this `min_project_age`.
    YoungProject(String),
    /// There is a `min_project_age`, and no file of its project has a date.
    NoProjectDate,
    /// It is younger than this `min_release_age`.
    TooYoung(String),
    /// There is an age rule, and it has no date.
    NoDate,
    /// It has no hash that can be trusted.
    NoHash,
    /// It must be built, and scripts are off.
    NeedsBuild,
    /// A build of the package failed, for this likely cause.
    BuildFailed(String),
    /// This file of the project's gives other hashes for the release.
    OtherHash(String),
    /// It takes a dependency from this place, which is not the registry.
    Direct {
        /// The dependency's name.
        name: String,
        /// Where from, in words.
        from: String,
    },
    /// What it depends on cannot be read.
    Unreadable,
}

/// An entry of `deny`, or of the revoked packages, as it is written.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Denial {
    /// It is in the policy.
    Deny(String),
    /// An operator has revoked it.
    Revoked(String),
}

impl Denial {
    /// Its word in the audit log.
    pub fn rule(&self) -> &'static str {
        match self {
            Self::Deny(_) => "deny",
            Self::Revoked(_) => "revoked",
        }
    }
}

impl std::fmt::Display for Denial {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Deny(entry) => write!(formatter, "package_install.deny ({entry})"),
            Self::Revoked(entry) => {
                write!(formatter, "the operator's list of revoked packages ({entry})")
            }
        }
    }
}

/// The advisories that hide a release, and the ways round them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flagged {
    /// The id and the severity of the worst of them, the worst first.
    pub advisories: Vec<(String, String)>,
    /// How many more there are.
    pub others: usize,
    /// The nearest releases that no rule hides: the one before it, and the one after.
    pub clean: [Option<String>; 2],
    /// The release that mends it, and the `min_release_age` that hides that one.
    pub young_fix: Option<(String, String)>,
}

impl Flagged {
    /// Whether the worst of them is malware.
    pub fn is_malware(&self) -> bool {
        self.advisories.first().is_some_and(|(_, severity)| severity == "malware")
    }
}
