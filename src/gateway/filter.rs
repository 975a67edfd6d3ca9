//! Which files of a package an install's policy hides.

use std::cell::Cell;
use std::collections::HashMap;

use jiff::Timestamp;

use crate::config::InstallPolicy;
use crate::ecosystems::registry::{Filter, Hide, Platform, RegistryFile};
use crate::ecosystems::{Digest, Ecosystem};

/// The rules of one install.
pub(super) struct Rules {
    pub ecosystem: &'static dyn Ecosystem,
    pub policy: InstallPolicy,
}

impl Rules {
    pub fn permits_scripts(&self) -> bool {
        self.policy.install_scripts == Some(true)
    }

    /// The entry of `deny` that covers `version` of `name`, or with none, all its versions.
    pub fn denial(&self, name: &str, version: Option<&str>) -> Option<String> {
        Some(self.policy.deny.as_ref()?.denies(self.ecosystem, name, version)?.written.clone())
    }

    fn by_age(&self, published: Option<Timestamp>) -> Option<Hide> {
        let age = self.policy.min_release_age.as_ref()?;
        let Some(published) = published else { return Some(Hide::NoDate) };
        let is_old_enough =
            published.checked_add(age.length).is_ok_and(|from| from <= Timestamp::now());
        (!is_old_enough).then(|| Hide::TooYoung(age.written.clone()))
    }
}

/// Applies the rules to the page of one package.
pub(super) struct PageFilter<'a> {
    pub rules: &'a Rules,
    pub name: &'a str,
    pub platform: &'a Platform,
    pub address: &'a str,
    pub require_hashes: bool,
    /// Versions that an earlier run of the installer showed must be hidden.
    pub found_hidden: HashMap<String, Hide>,
    /// The dates that another index gives, by hash.
    pub dates: HashMap<Digest, Timestamp>,
    /// Set if a file has a hash and no date.
    pub lacks_dates: Cell<bool>,
}

impl<'a> PageFilter<'a> {
    pub fn new(
        rules: &'a Rules,
        name: &'a str,
        platform: &'a Platform,
        require_hashes: bool,
    ) -> Self {
        Self {
            rules,
            name,
            platform,
            address: "",
            require_hashes,
            found_hidden: HashMap::new(),
            dates: HashMap::new(),
            lacks_dates: Cell::new(false),
        }
    }
}

impl Filter for PageFilter<'_> {
    fn platform(&self) -> &Platform {
        self.platform
    }

    fn address(&self) -> &str {
        self.address
    }

    fn permits_scripts(&self) -> bool {
        self.rules.permits_scripts()
    }

    fn denial(&self, name: &str, version: Option<&str>) -> Option<String> {
        self.rules.denial(name, version)
    }

    fn apply(&self, file: &mut RegistryFile, own: Option<Hide>) {
        file.published = file
            .published
            .or_else(|| file.hashes.iter().find_map(|hash| self.dates.get(hash)).copied());
        self.lacks_dates
            .update(|lacks| lacks || (file.published.is_none() && !file.hashes.is_empty()));
        file.hidden = (self.denial(self.name, Some(&file.version)).map(Hide::Denied))
            .or_else(|| (self.require_hashes && file.hashes.is_empty()).then_some(Hide::NoHash))
            .or_else(|| self.rules.by_age(file.published))
            .or(own)
            .or_else(|| self.found_hidden.get(&file.version).cloned());
    }
}
