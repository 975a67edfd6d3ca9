//! `package_registries`, and the policy keys that depend on it.

use serde::Deserialize;
use url::Url;

use super::{Profile, Settings};
use crate::error::{Error, Result};
use crate::packages::{Ecosystem, rejected};
use crate::policy::InstallPolicy;
use crate::text;

/// With one of these in its prefix, an installer would go round the gateway.
const INDEX_OPTIONS: [&str; 8] = [
    "-i",
    "--index",
    "--index-url",
    "--default-index",
    "--extra-index-url",
    "-f",
    "--find-links",
    "--registry",
];

/// An upstream registry. Its URL may hold a password, so it is never printed.
#[derive(Clone, Deserialize)]
pub struct Registry {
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
            let Ok(prefix) = self.package_installers.prefix(ecosystem, "") else {
                return refuse("has no installer; add one under package_installers");
            };
            let names_an_index = |token: &String| {
                INDEX_OPTIONS.contains(&token.split('=').next().unwrap_or_default())
            };
            if Ecosystem::named(ecosystem).is_none() {
                return refuse("cannot be served; the gateway knows python and node");
            } else if prefix.iter().any(names_an_index) {
                return refuse(
                    "would be bypassed by the index that its installer names; remove that option",
                );
            } else if !self.language_runtimes.is_empty() && !self.resident_runner {
                return refuse("is reached through the runner; remove resident_runner: false");
            }
            registry.url()?;
        }
        Ok(())
    }

    /// Refuses an install that these settings cannot hold to `policy`.
    pub fn check_install(
        &self,
        policy: &InstallPolicy,
        specs: &[String],
        ecosystem: &str,
    ) -> Result<()> {
        if self.package_registries.contains_key(ecosystem) {
            return Ok(());
        } else if let Some(key) = policy.key_that_needs_the_gateway() {
            return Err(Error::Policy(format!(
                "{key} cannot be enforced, since this worker has no package_registries.{}; add it to the worker's config",
                text::name(ecosystem)
            )));
        }
        let (Some(deny), Some(ecosystem)) = (&policy.deny, Ecosystem::named(ecosystem)) else {
            return Ok(());
        };
        // Only the gateway can steer an installer away from a version.
        let is_open = |spec: &String| {
            ecosystem.request(spec).is_ok_and(|(name, pin)| {
                pin.is_none() && deny.about(ecosystem, name).next().is_some()
            })
        };
        match specs.iter().position(is_open) {
            Some(index) => Err(rejected(
                index,
                "package_install.deny covers some versions of it, so pin one, as in name==1.2.3 (python) or name@1.2.3 (node)",
            )),
            None => Ok(()),
        }
    }
}

impl Profile {
    /// The permitted ecosystems whose installs do not go through the gateway.
    pub fn ecosystems_without_gateway(&self) -> impl Iterator<Item = &String> {
        let permitted = self.policy.package_install.iter().flat_map(|install| &install.ecosystems);
        permitted.filter(|ecosystem| !self.settings.package_registries.contains_key(*ecosystem))
    }

    pub(super) fn check_gateway_keys(&self, install: &InstallPolicy) -> Result<()> {
        if let Some(entry) =
            install.allow.iter().flat_map(|allow| allow.all()).find(|entry| entry.has_versions())
        {
            return Err(Error::Config(format!(
                "allow takes names, and '{}' has a version; limit versions under deny",
                text::name(&entry.written)
            )));
        }
        let key = install
            .key_that_needs_the_gateway()
            .or(install.install_scripts.map(|_| "install_scripts"));
        match (key, self.ecosystems_without_gateway().next()) {
            (Some(key), Some(ecosystem)) => Err(Error::Config(format!(
                "{key} is enforced by the registry gateway; set package_registries.{} in the block of a docker, \
                 kubernetes or local_subprocess provider, or remove the key",
                text::name(ecosystem)
            ))),
            _ => Ok(()),
        }
    }
}
