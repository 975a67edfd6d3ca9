//! Which requests a stock queue worker would carry out differently from what the profile says.

use super::{Profile, ProviderKind};
use crate::policy::{DEFAULT_KIND, INSTALL};

/// What a stock worker runs for every install.
const STOCK_INSTALLER: [&str; 2] = ["pip", "install"];

impl Profile {
    /// What a stock worker would get wrong about `operation`, or `None` if it may serve it.
    pub fn needs_our_worker(&self, operation: &str, ecosystem: &str) -> Option<&'static str> {
        let settings = &self.settings;
        if operation != "destroy" && settings.automount_service_account_token == Some(false) {
            return Some("a pod with no service-account token");
        } else if operation != INSTALL {
            return None;
        }
        let has_stock_installer = match self.provider {
            ProviderKind::Foreign => true,
            ProviderKind::LocalSubprocess => false,
            _ => settings
                .package_installers
                .prefix(ecosystem, "")
                .is_ok_and(|argv| argv == STOCK_INSTALLER),
        };
        if ecosystem != DEFAULT_KIND {
            Some("an install outside the python ecosystem")
        } else if !has_stock_installer {
            Some("an install with the profile's own installer")
        } else if settings.package_registries.contains_key(ecosystem) {
            Some("an install through the registry gateway")
        } else if settings.package_rules.contains_key(ecosystem)
            || self
                .policy
                .package_install
                .iter()
                .any(|install| install.allow.is_some() || install.deny.is_some())
        {
            Some("an install under the profile's package rules")
        } else {
            None
        }
    }
}
