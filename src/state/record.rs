//! What is known of one sandbox. It is stored as the JSON of these types.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use indexmap::IndexSet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::notice::Notice;

pub(super) const FORMAT: u32 = 1;
/// Of one ecosystem. The oldest are forgotten.
const MAX_APPROVALS: usize = 512;
const MAX_NOTICES: usize = 16;
const MAX_PACKAGES: usize = 20_000;

/// One sandbox, as the workers know it. Nothing in the sandbox can change it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxRecord {
    /// The version of its format.
    pub v: u32,
    /// Its provider's `type`.
    pub provider: String,
    /// Its id.
    pub id: String,
    /// Its deployment. A provider that code built has none.
    pub deployment: String,
    /// Its profile.
    pub profile: String,
    /// Who it was first used for. One that waits in a pool has nobody.
    pub owner: Option<Owner>,
    /// The image that it was made from, if that is known.
    pub image: Option<String>,
    /// The policy that it was last used under.
    pub policy: Value,
    /// Its profile's limit. At 0 it never expires.
    pub idle_timeout: u64,
    /// When it was last used, to some minutes.
    pub used_at: Timestamp,
    /// Until when a job may be running in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jobs_until: Option<Timestamp>,
    /// The specs that an approver has approved for it, by ecosystem.
    pub approvals: BTreeMap<String, IndexSet<String>>,
    /// What its agent has yet to be told.
    pub notices: Vec<Notice>,
    /// Whether it has lost its preinstalled packages, and not got them again yet.
    pub lacks_preinstall: bool,
    /// Whether it has taken another's place, and has yet to get that one's packages.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_packages: bool,
    /// Whether it was made for one piece of the worker's own work, such as a build, so that nothing in it is anyone's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_throwaway: bool,
    /// The seconds for which its work is kept once it is removed as idle, if it is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retain: Option<u64>,
    /// How far its removal as idle has got, if that has begun.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retirement: Option<Retirement>,
    /// What the gateway has installed in it.
    pub packages: Vec<Package>,
    /// What `packages` was before an install that has begun and not ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before_install: Option<Vec<Package>>,
    /// What a later release has added, which is kept.
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

/// How far the removal of an idle sandbox whose work is kept has got.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Retirement {
    /// Its work is being saved, or could not be. A call ends that.
    Saving {
        /// When the first try began.
        since: Timestamp,
        /// When the last did.
        tried_at: Timestamp,
    },
    /// All that it has is saved, so it takes no more calls and can be removed.
    Saved,
    /// It is being filled with saved work, and nobody knows its id yet, so it has nothing of its own.
    Restoring,
}

/// Whose a sandbox is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owner {
    /// The agent's name.
    pub agent: String,
    /// The agent's name, or the user's, that its calls run as.
    pub subject: String,
    /// The user that the application's request named.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub acting_user: String,
    /// The conversation.
    pub ak_session_id: String,
    /// The sandbox session.
    pub sandbox_session_id: String,
}

/// A release that the gateway has served to the sandbox.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Package {
    /// Its ecosystem.
    pub ecosystem: String,
    /// Its normalised name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// The folder of the workspace that it was installed for. Empty is the workspace itself.
    pub folder: String,
    /// The index that it came from, with no login.
    pub index: String,
    /// The file that it was in.
    pub file: String,
    /// That file's hash, as `algorithm:hex`.
    pub hash: String,
    /// The names of the packages that it needs.
    pub dependencies: Vec<String>,
    /// Whether it was served to an installer that the agent started, so that where it is, if anywhere, is not known.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub by_command: bool,
    /// Whether it was asked for, and did not come only as a dependency.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub requested: bool,
}

impl SandboxRecord {
    /// Remembers that `specs` are approved, and gives those that were before.
    pub fn approve(&mut self, ecosystem: &str, specs: &[String]) -> Vec<String> {
        let approved = self.approvals.entry(ecosystem.to_owned()).or_default();
        let earlier = Vec::from_iter(approved.iter().cloned());
        approved.extend(specs.iter().cloned());
        approved.drain(..approved.len().saturating_sub(MAX_APPROVALS));
        earlier
    }

    /// Keeps `notices` until they are told.
    pub fn add_notices(&mut self, notices: impl IntoIterator<Item = Notice>) {
        for notice in notices {
            self.notices.retain(|kept| *kept != notice);
            self.notices.push(notice);
        }
        self.notices.drain(..self.notices.len().saturating_sub(MAX_NOTICES));
    }

    /// What `packages` is once the install that has begun is undone. A command's own installer may have run meanwhile.
    pub fn packages_before_install(&self) -> Vec<Package> {
        let before = self.before_install.as_ref().unwrap_or(&self.packages);
        let of_commands = self.packages.iter().filter(|package| package.by_command);
        IndexSet::<_>::from_iter(before.iter().chain(of_commands)).into_iter().cloned().collect()
    }

    /// What changes when `packages` does, within one process. It is `None` if there are none.
    pub fn digest_of_packages(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        self.packages
            .iter()
            .for_each(|package| (&package.name, &package.version).hash(&mut hasher));
        (!self.packages.is_empty()).then(|| hasher.finish())
    }

    /// As [`Self::add_packages`], for packages that came with files, and so stay if an unfinished install is undone.
    pub fn add_carried(&mut self, added: Vec<Package>, is_gone: impl Fn(&Package) -> bool) {
        if let Some(packages) = self.before_install.take() {
            let mut before = Self { packages, ..Self::default() };
            before.add_packages(added.clone(), &is_gone);
            self.before_install = Some(before.packages);
        }
        self.add_packages(added, is_gone);
    }

    /// Notes that no install is under way.
    pub fn end_install(&mut self, was_undone: bool) {
        if was_undone {
            self.packages = self.packages_before_install();
        }
        self.before_install = None;
    }

    /// Makes here the changes that turned `base` into `changed`, since another worker may have written meanwhile.
    pub(super) fn replay(&mut self, base: &Self, changed: &Self) {
        self.owner = self.owner.take().or_else(|| changed.owner.clone());
        self.image = self.image.take().or_else(|| changed.image.clone());
        if changed.lacks_preinstall != base.lacks_preinstall {
            self.lacks_preinstall = changed.lacks_preinstall;
        }
        if changed.lacks_packages != base.lacks_packages {
            self.lacks_packages = changed.lacks_packages;
        }
        if changed.jobs_until != base.jobs_until {
            let theirs = self.jobs_until.filter(|_| self.jobs_until != base.jobs_until);
            self.jobs_until = theirs.max(changed.jobs_until);
        }
        if changed.retirement != base.retirement {
            self.retirement.clone_from(&changed.retirement);
        }
        if changed.before_install != base.before_install {
            self.before_install.clone_from(&changed.before_install);
        }
        for (ecosystem, specs) in &changed.approvals {
            self.approve(ecosystem, &Vec::from_iter(specs.iter().cloned()));
        }
        self.notices
            .retain(|notice| changed.notices.contains(notice) || !base.notices.contains(notice));
        self.add_notices(
            changed.notices.iter().filter(|notice| !base.notices.contains(notice)).cloned(),
        );
        let [before, after] =
            [base, changed].map(|record| HashSet::<_>::from_iter(&record.packages));
        let added = changed.packages.iter().filter(|package| !before.contains(package));
        self.add_packages(added.cloned().collect(), |package| {
            before.contains(package) && !after.contains(package)
        });
    }

    /// Notes an install that has added `added`, and after which the packages that `is_gone` are no longer there.
    pub fn add_packages(&mut self, added: Vec<Package>, is_gone: impl Fn(&Package) -> bool) {
        let key = |package: &Package| {
            [&package.ecosystem, &package.folder, &package.name, &package.version]
                .map(String::clone)
        };
        let replaced = HashSet::<_>::from_iter(added.iter().map(key));
        self.packages.retain(|package| !is_gone(package) && !replaced.contains(&key(package)));
        self.packages.extend(added);
        self.packages.drain(..self.packages.len().saturating_sub(MAX_PACKAGES));
    }
}
