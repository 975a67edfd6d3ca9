//! What a provider declares that it can do.

use serde::{Deserialize, Serialize};

use crate::config::{Egress, Policy, Settings};
use crate::ecosystems;
use crate::text;

/// The host's `SandboxCapabilities`.
#[derive(Debug, Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Capabilities {
    /// The host's name for how its sandboxes are kept apart.
    pub isolation: String,
    /// Whether it runs commands.
    pub shell: bool,
    /// The languages that it runs.
    pub languages: Vec<String>,
    /// Whether variables last from one call to the next.
    pub stateful: bool,
    /// Whether it moves files.
    pub files: bool,
    /// Whether it installs anything.
    pub package_install: bool,
    /// The ecosystems that it installs from. A provider written for the stock host lists none.
    pub package_ecosystems: Vec<String>,
    /// Whether a sandbox can be found again by its id.
    pub attach: bool,
    /// Whether it makes sandboxes.
    pub provisions: bool,
    /// Whether it can use an environment that it did not make.
    pub attaches_external: bool,
    /// Whether it can act as the user.
    pub principal_user: bool,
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
    /// Those of a provider that makes sandboxes, runs Python and commands in them, and moves files.
    pub fn basic(isolation: &str) -> Self {
        Self {
            isolation: isolation.into(),
            shell: true,
            languages: vec![ecosystems::DEFAULT.into()],
            files: true,
            attach: true,
            provisions: true,
            ..Self::default()
        }
    }

    /// The same, for one that holds every kind of policy and whose block says what its sandboxes run.
    pub fn of_containers(isolation: &str, settings: &Settings) -> Self {
        Self {
            shell: settings.shell.is_present(),
            languages: settings.language_runtimes.keys().cloned().collect(),
            stateful: settings.stateful,
            policy_network: true,
            policy_filesystem: true,
            policy_resources: true,
            ..Self::basic(isolation)
        }
    }

    /// The kinds of limit in `policy` that are not declared, by the host's names for them.
    pub fn lacking(&self, policy: &Policy) -> Vec<&'static str> {
        let has_resources = policy.cpu.is_some() || policy.memory_mb.is_some();
        [
            ("network_egress", policy.network_egress != Egress::Allow && !self.policy_network),
            ("filesystem", policy.restricts_filesystem() && !self.policy_filesystem),
            ("resources", has_resources && !self.policy_resources),
        ]
        .into_iter()
        .filter_map(|(name, is_lacking)| is_lacking.then_some(name))
        .collect()
    }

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
