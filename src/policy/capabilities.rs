//! What a provider declares that it can do.

use serde::Deserialize;

use crate::ecosystems;
use crate::text;

/// The parts of the host's `SandboxCapabilities` that decisions read.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Capabilities {
    /// The host's name for how its sandboxes are kept apart.
    pub isolation: String,
    /// Whether it runs commands.
    pub shell: bool,
    /// The languages that it runs.
    pub languages: Vec<String>,
    /// Whether variables last from one call to the next.
    #[serde(default)]
    pub stateful: bool,
    /// Whether it moves files.
    pub files: bool,
    /// Whether it installs anything.
    pub package_install: bool,
    /// The ecosystems that it installs from. A provider written for the stock host lists none.
    #[serde(default)]
    pub package_ecosystems: Vec<String>,
    /// Whether it can limit egress.
    pub policy_network: bool,
    /// Whether it can make the root read-only.
    pub policy_filesystem: bool,
    /// Whether it can limit cpu and memory.
    pub policy_resources: bool,
}

/// One thing that a provider may lack. It is shown as the host's `SandboxCapabilityError` names it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Capability {
    /// Running commands.
    Shell,
    /// Moving files.
    Files,
    /// Running this language.
    Language(String),
    /// Installing from this ecosystem.
    Ecosystem(String),
}

impl Capabilities {
    /// Whether `capability` is declared.
    pub fn has(&self, capability: &Capability) -> bool {
        match capability {
            Capability::Shell => self.shell,
            Capability::Files => self.files,
            Capability::Language(language) => self.languages.contains(language),
            Capability::Ecosystem(ecosystem) => {
                self.package_install
                    && (self.package_ecosystems.contains(ecosystem)
                        || (self.package_ecosystems.is_empty() && ecosystem == ecosystems::DEFAULT))
            }
        }
    }
}

impl std::fmt::Display for Capability {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Shell => formatter.write_str("shell"),
            Self::Files => formatter.write_str("files"),
            Self::Language(language) => write!(formatter, "language:{}", text::name(language)),
            Self::Ecosystem(ecosystem) => {
                write!(formatter, "package_ecosystem:{}", text::name(ecosystem))
            }
        }
    }
}
