//! Which files of a package an install's policy hides.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::advisories::Advisories;
use super::locked_addresses::LockedAddresses;
use crate::config::{InstallPolicy, PackageList};
use crate::ecosystems::plan::Lock;
use crate::ecosystems::registry::{Denial, Filter, Hide, Platform, RegistryFile, SourceArchive};
use crate::ecosystems::{Digest, Ecosystem};

/// The rules of one install.
pub struct ReleaseFilter {
    pub ecosystem: &'static dyn Ecosystem,
    pub policy: InstallPolicy,
    pub revoked: Arc<PackageList>,
}

impl ReleaseFilter {
    pub fn permits_scripts(&self) -> bool {
        self.policy.install_scripts == Some(true)
    }

    /// The entry that covers `version` of `name`, or with none, all its versions.
    pub fn denial(&self, name: &str, version: Option<&str>) -> Option<Denial> {
        let entry =
            |list: &PackageList| Some(list.denies(self.ecosystem, name, version)?.written.clone());
        let denied = || self.policy.deny.as_ref().and_then(entry).map(Denial::Deny);
        entry(&self.revoked).map(Denial::Revoked).or_else(denied)
    }

    fn by_age(&self, published: Option<Timestamp>) -> Option<Hide> {
        let age = self.policy.min_release_age.as_ref()?;
        let Some(published) = published else { return Some(Hide::NoDate) };
        (!age.has_passed(published)).then(|| Hide::TooYoung(age.written.clone()))
    }

    /// Why a project whose earliest file is from `first` is hidden, if it is.
    pub fn by_project_age(&self, first: Option<Timestamp>) -> Option<Hide> {
        let age = self.policy.min_project_age.as_ref()?;
        let Some(first) = first else { return Some(Hide::NoProjectDate) };
        (!age.has_passed(first)).then(|| Hide::YoungProject(age.written.clone()))
    }
}

/// Applies the rules to the page of one package.
pub struct PageFilter<'a> {
    pub rules: &'a ReleaseFilter,
    pub name: &'a str,
    pub platform: &'a Platform,
    pub address: &'a str,
    pub require_hashes: bool,
    /// Versions that an earlier run of the installer showed must be hidden.
    pub found_hidden: HashMap<String, Hide>,
    pub lock: Option<&'a Lock>,
    pub locked_addresses: Option<&'a LockedAddresses>,
    /// Why none of its source archives is to be built, whatever the policy permits.
    pub no_build: Option<Hide>,
    /// The dates that another index gives, by hash.
    pub dates: HashMap<Digest, Timestamp>,
    /// Set if a file has a hash and no date.
    pub lacks_dates: Cell<bool>,
    pub advisories: Option<Advisories>,
    /// What they made of the last version, since a release can have a hundred files.
    pub last_flagged: RefCell<Option<(String, Option<Hide>)>>,
    pub keeps_addresses: bool,
    /// The earliest date of the files that it has been applied to.
    pub first_published: Cell<Option<Timestamp>>,
    /// Why the whole project is too young, once that is known.
    pub young_project: Option<Hide>,
}

impl<'a> PageFilter<'a> {
    pub fn new(
        rules: &'a ReleaseFilter,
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
            lock: None,
            locked_addresses: None,
            no_build: None,
            dates: HashMap::new(),
            lacks_dates: Cell::new(false),
            advisories: None,
            last_flagged: RefCell::default(),
            first_published: Cell::new(None),
            young_project: None,
            keeps_addresses: false,
        }
    }

    fn by_advisories(&self, version: &str) -> Option<Hide> {
        let advisories = self.advisories.as_ref()?;
        let mut last = self.last_flagged.borrow_mut();
        last.take_if(|(earlier, _)| earlier != version);
        last.get_or_insert_with(|| {
            (version.to_owned(), advisories.against(version).map(Hide::Advisory))
        })
        .1
        .clone()
    }

    fn by_age(&self, file: &RegistryFile) -> Option<Hide> {
        let mut exemptions = self.rules.policy.min_release_age_exempt.iter();
        let why = self.young_project.clone().or_else(|| self.rules.by_age(file.published))?;
        (!exemptions.any(|list| list.includes(self.rules.ecosystem, self.name, &file.version)))
            .then_some(why)
    }

    /// A file whose listed hashes are of another kind than the lock's is checked once it has been fetched.
    fn by_lock(&self, file: &RegistryFile) -> Option<Hide> {
        let lock = self.lock.filter(|lock| lock.releases.contains_key(self.name))?;
        let locked =
            lock.hashes(self.name, &self.rules.ecosystem.protocol().version_key(&file.version));
        let is_comparable =
            |hash: &Digest| locked.iter().any(|other| other.algorithm() == hash.algorithm());
        let differs = file.hashes.iter().any(is_comparable)
            && !file.hashes.iter().any(|hash| locked.contains(hash));
        differs.then(|| Hide::OtherHash(lock.file.clone()))
    }
}

impl Filter for PageFilter<'_> {
    fn platform(&self) -> &Platform {
        self.platform
    }

    fn address_of(&self, path: &str) -> String {
        let locked = self.locked_addresses.and_then(|addresses| addresses.of(path));
        locked.map_or_else(|| format!("{}{path}", self.address), ToString::to_string)
    }

    fn keeps_addresses(&self) -> bool {
        self.keeps_addresses
    }

    fn source_archive(&self, version: &str) -> SourceArchive {
        if self.rules.policy.builds(self.rules.ecosystem, self.name, version) {
            self.no_build.clone().map_or(SourceArchive::Built, SourceArchive::Hidden)
        } else if self.rules.permits_scripts() {
            SourceArchive::Served
        } else {
            SourceArchive::Hidden(Hide::NeedsBuild)
        }
    }

    fn denial(&self, name: &str, version: Option<&str>) -> Option<Denial> {
        self.rules.denial(name, version)
    }

    fn apply(&self, file: &mut RegistryFile, own: Option<Hide>) {
        file.published = file
            .published
            .or_else(|| file.hashes.iter().find_map(|hash| self.dates.get(hash)).copied());
        self.lacks_dates
            .update(|lacks| lacks || (file.published.is_none() && !file.hashes.is_empty()));
        self.first_published.update(|first| first.into_iter().chain(file.published).min());
        file.hidden = (self.denial(self.name, Some(&file.version)).map(Hide::Denied))
            .or_else(|| self.by_advisories(&file.version))
            .or_else(|| (self.require_hashes && file.hashes.is_empty()).then_some(Hide::NoHash))
            .or_else(|| self.by_age(file))
            .or_else(|| self.by_lock(file))
            .or(own)
            .or_else(|| self.found_hidden.get(&file.version).cloned());
    }
}
