//! An entry of `secrets`: where its value comes from, and which requests may carry it.

use serde::{Deserialize, Serialize};

use super::Settings;
use crate::error::{ErrorCode, Result};
use crate::text::{self, pattern};

/// One secret. Its command may hold a password, so it is never printed.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Secret {
    /// The worker's variable that has the value.
    pub from_env: Option<String>,
    /// Its key in the host's `SecretManager`.
    pub from_secret: Option<String>,
    /// The argv that prints it.
    pub from_command: Option<Vec<String>>,
    /// The hosts that get it, as `network_allow` writes them.
    pub hosts: Vec<String>,
    /// The methods that may carry it. `None` is any.
    pub methods: Option<Vec<String>>,
    /// The paths that may, with `*`. `None` is any.
    pub paths: Option<Vec<String>>,
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Secret")
    }
}

impl Secret {
    /// What is wrong with its source. That is never quoted, since it may be the value itself.
    fn problem(&self) -> Option<&'static str> {
        let is_variable = |name: &str| pattern!(r"^[A-Za-z_][A-Za-z0-9_]*$").is_match(name);
        match (&self.from_env, &self.from_secret, &self.from_command) {
            (Some(name), None, None) => (!is_variable(name))
                .then_some("from_env takes the name of a variable of the worker's, not the value"),
            (None, Some(key), None) => (!pattern!(r"^[A-Z][A-Z0-9_]*$").is_match(key))
                .then_some("from_secret takes a key of the host's SecretManager, as in CRM_KEY"),
            (None, None, Some(argv)) => argv
                .first()
                .is_none_or(|program| program.is_empty())
                .then_some("from_command takes a program and its arguments"),
            _ => Some("it takes exactly one of from_env, from_secret and from_command"),
        }
    }
}

impl Settings {
    pub(super) fn check_secrets(&self) -> Result<()> {
        for (name, secret) in &self.secrets {
            let is_ours = pattern!(
                r"(?i)^(PATH|HOME|(HTTPS?|WSS?|ALL|NO)_PROXY|SSL_CERT_FILE|\w+_CA_BUNDLE|AK_\w*_ID)$"
            );
            let problem = if !pattern!(r"^[A-Za-z_][A-Za-z0-9_]{0,127}$").is_match(name) {
                Some("its name must be one that a variable can have")
            } else if is_ours.is_match(name) {
                Some("a sandbox needs that variable for itself; choose another name")
            } else if self.env.contains_key(name) {
                Some("env has that variable too, where the model can read it; remove it there")
            } else if self.attach_to().is_some() || !self.resident_runner {
                Some("it needs the proxy, which attach_to and resident_runner: false go without")
            } else if self.network.is_some() {
                Some(
                    "it needs the proxy, which a sandbox with a network of the operator's goes without; remove network",
                )
            } else {
                secret.problem()
            };
            if let Some(problem) = problem {
                return Err(
                    ErrorCode::BadConfig.error(format!("secrets.{}: {problem}", text::name(name)))
                );
            }
        }
        Ok(())
    }
}
