//! Which files of a package an install's policy hides.

use super::report::Hidden;
use crate::config::InstallPolicy;
use crate::ecosystems::Ecosystem;
use crate::ecosystems::registry::{Filter, RegistryFile};

/// The rules of one install, which pages are filtered by.
pub(super) struct Rules {
    pub ecosystem: &'static dyn Ecosystem,
    pub policy: InstallPolicy,
}

impl Rules {
    pub fn permits_scripts(&self) -> bool {
        self.policy.install_scripts == Some(true)
    }

    /// The wording of the entry that denies `version` of `name`, or with none, all its versions.
    pub fn denial(&self, name: &str, version: Option<&str>) -> Option<String> {
        let entry = self.policy.deny.as_ref()?.denies(self.ecosystem, name, version)?;
        Some(format!("by package_install.deny ({})", entry.written))
    }

    /// Why `file` of `name` is hidden, if it is.
    pub fn hide_reason(&self, name: &str, file: &RegistryFile) -> Option<String> {
        let too_young = || {
            let age = self.policy.min_release_age.as_ref()?;
            let Some(published) = file.published else {
                return Some("by min_release_age, since the registry gives no date".into());
            };
            let has_aged =
                published.checked_add(age.length).is_ok_and(|ripe| ripe <= jiff::Timestamp::now());
            (!has_aged).then(|| format!("by min_release_age ({})", age.written))
        };
        let unverifiable =
            || file.digest.is_none().then(|| "since the registry gives no usable hash".into());
        self.denial(name, Some(&file.version)).or_else(too_young).or_else(unverifiable)
    }
}

/// Applies the rules to the page of one package.
pub(super) struct PageFilter<'a> {
    pub rules: &'a Rules,
    pub name: &'a str,
    pub hidden: Hidden,
}

impl Filter for PageFilter<'_> {
    fn permits_scripts(&self) -> bool {
        self.rules.permits_scripts()
    }

    fn denial(&self, name: &str) -> Option<String> {
        self.rules.denial(name, None)
    }

    fn keep(&mut self, file: &RegistryFile, hide_reason: Option<String>) -> bool {
        let reason = self.rules.hide_reason(self.name, file).or(hide_reason);
        let is_kept = reason.is_none();
        match reason {
            Some(reason) => self.hidden.hide(&file.version, reason),
            None => self.hidden.keep(&file.version),
        }
        is_kept
    }
}
