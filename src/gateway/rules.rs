//! Which files of a package an install's policy hides.

use super::Listed;
use crate::packages::Ecosystem;
use crate::policy::InstallPolicy;

/// The rules of one install, which pages are filtered by.
pub(super) struct Rules {
    pub ecosystem: Ecosystem,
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
    pub fn objection(&self, name: &str, file: &Listed) -> Option<String> {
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
