//! `package_registries`, and the policy keys that depend on it.

use serde::{Deserialize, Serialize};
use url::Url;

use super::{InstallPolicy, Settings};
use crate::ecosystems;
use crate::error::{Error, Result};
use crate::text;

/// An upstream registry. Its URL may hold a password, so it is never printed.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Registry {
    #[serde(skip_serializing)]
    url: String,
    /// The variable that holds `user:password`, or a token.
    pub credentials_env: Option<String>,
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Registry")
    }
}

impl Registry {
    /// The URL that packages' names are joined to.
    pub fn url(&self) -> Result<Url> {
        Url::parse(&format!("{}/", self.url.trim().trim_end_matches('/')))
            .ok()
            .filter(|url| {
                matches!(url.scheme(), "http" | "https")
                    && url.query().is_none()
                    && url.fragment().is_none()
            })
            .ok_or_else(|| {
                Error::Config(
                    "a package registry is an http or https URL with no query, as in \
                     https://mirror.example.com/simple/; percent-encode a password in it"
                        .into(),
                )
            })
    }
}

impl Settings {
    pub(super) fn check_registries(&self) -> Result<()> {
        for (ecosystem, registry) in &self.package_registries {
            let refuse = |why: &str| {
                Err(Error::Config(format!("package_registries.{} {why}", text::name(ecosystem))))
            };
            let Some(prefix) = self.package_installers.get(ecosystem) else {
                return refuse("has no installer; add one under package_installers");
            };
            let Some(ecosystem) = ecosystems::named(ecosystem) else {
                return refuse(&format!(
                    "cannot be served; the gateway knows {}",
                    ecosystems::names()
                ));
            };
            let options = ecosystem.protocol().index_options();
            if prefix
                .iter()
                .any(|token| options.contains(&token.split('=').next().unwrap_or_default()))
            {
                return refuse(
                    "would be bypassed by the index that its installer names; remove that option",
                );
            } else if !self.resident_runner {
                return refuse("is reached through the runner; remove resident_runner: false");
            }
            registry.url()?;
        }
        Ok(())
    }

    /// Whether installs from `ecosystem` go through the gateway.
    pub fn has_gateway(&self, ecosystem: &str) -> bool {
        self.package_registries.contains_key(ecosystem)
    }

    pub(super) fn check_gateway_keys(&self, install: &InstallPolicy) -> Result<()> {
        let key = install
            .key_that_needs_the_gateway()
            .or(install.install_scripts.map(|_| "install_scripts"));
        match (key, install.ecosystems.iter().find(|ecosystem| !self.has_gateway(ecosystem))) {
            (Some(key), Some(ecosystem)) => Err(Error::Config(format!(
                "{key} is enforced by the registry gateway; set package_registries.{} in the block of a docker, \
                 kubernetes or local_subprocess provider, or remove the key",
                text::name(ecosystem)
            ))),
            _ => Ok(()),
        }
    }
}
