//! What a sandbox carries so that it expires even when the deployment that made it is gone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::config::{IdleLimit, Policy};

/// The Docker label and the pod annotation that hold a lease.
pub(super) const LEASE_KEY: &str = "agentkernel.io/lease";
const DEPLOYMENT_LABEL: &str = "agentkernel.io/deployment";
const PROFILE_LABEL: &str = "agentkernel.io/profile";
/// How the name of a deployment starts that the operator has not named. It changes when the application moves.
const UNNAMED_PREFIX: &str = "auto-";
const FORMAT: u32 = 1;
/// About three years, so that sums of these fit a shell's arithmetic and `sleep`.
const MAX_SECONDS: u64 = 100_000_000;

/// Whose a sandbox is, and how long it may be idle.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    v: u32,
    /// Its deployment. A provider that code built has none.
    pub deployment: String,
    /// Its profile.
    pub profile: String,
    /// Its profile's `idle_timeout`. At 0 it never expires.
    pub idle_timeout: u64,
    /// The seconds for which a call that did not record its end may have run.
    pub longest_call: u64,
}

impl Lease {
    pub(super) fn new(
        labels: &BTreeMap<String, String>,
        idle_timeout: i64,
        policy: &Policy,
    ) -> Self {
        let label = |key: &str| labels.get(key).cloned().unwrap_or_default();
        Self {
            v: FORMAT,
            deployment: label(DEPLOYMENT_LABEL),
            profile: label(PROFILE_LABEL),
            idle_timeout: IdleLimit::new(idle_timeout).seconds().min(MAX_SECONDS),
            longest_call: (policy.longest_call().seconds.ceil() as u64).min(MAX_SECONDS),
        }
    }

    /// `None` unless `text` is a lease of a format that this release knows.
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        serde_json::from_slice(text).ok().filter(|lease: &Self| lease.v == FORMAT)
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// How long it may be idle.
    pub fn idle_limit(&self) -> IdleLimit {
        IdleLimit::new(self.idle_timeout.min(MAX_SECONDS) as i64)
    }

    /// Whether a sandbox that carries `carried` would expire sooner than under this lease.
    pub(super) fn outlasts(&self, carried: &Self) -> bool {
        carried.idle_timeout > 0
            && (self.idle_timeout == 0
                || self.idle_timeout > carried.idle_timeout
                || self.longest_call > carried.longest_call)
    }

    /// Whether it is of the deployment and the profile that `labels` name.
    pub(super) fn belongs_to(&self, labels: &BTreeMap<String, String>) -> bool {
        labels.get(DEPLOYMENT_LABEL) == Some(&self.deployment)
            && labels.get(PROFILE_LABEL) == Some(&self.profile)
    }

    /// Whether nobody else can be counted on to remove it, seen from the deployment that `labels` name and its `profiles`.
    ///
    /// A deployment with a name keeps that name when it moves, so its sandboxes are left to it.
    pub(super) fn is_stray(&self, labels: &BTreeMap<String, String>, profiles: &[String]) -> bool {
        match labels.get(DEPLOYMENT_LABEL) == Some(&self.deployment) {
            true => !profiles.contains(&self.profile),
            false => self.deployment.starts_with(UNNAMED_PREFIX),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(deployment: &str, profile: &str) -> BTreeMap<String, String> {
        [(DEPLOYMENT_LABEL.into(), deployment.into()), (PROFILE_LABEL.into(), profile.into())]
            .into()
    }

    fn lease(deployment: &str, profile: &str, idle_timeout: i64) -> Lease {
        Lease::new(&labels(deployment, profile), idle_timeout, &Policy::default())
    }

    #[test]
    fn a_stray_is_of_an_unnamed_deployment_or_of_a_profile_that_is_gone() {
        let is_stray = |deployment, profile| {
            lease(deployment, profile, 60)
                .is_stray(&labels("auto-1", "a"), &["a".into(), "b".into()])
        };

        assert!(is_stray("auto-2", "a") && is_stray("auto-1", "gone"));
        assert!(!is_stray("auto-1", "b") && !is_stray("named", "a") && !is_stray("", ""));
    }

    #[test]
    fn no_idle_limit_outlasts_any() {
        let outlasts = |new, carried| lease("d", "p", new).outlasts(&lease("d", "p", carried));

        assert!(outlasts(61, 60) && outlasts(0, 60) && outlasts(-1, 60));
        assert!(!outlasts(60, 60) && !outlasts(59, 60) && !outlasts(60, 0));
    }

    #[test]
    fn a_lease_of_a_later_format_is_not_read() {
        let text = lease("d", "p", 60).to_json();

        assert_eq!(Lease::parse(text.as_bytes()), Some(lease("d", "p", 60)));
        assert_eq!(Lease::parse(text.replace(r#""v":1"#, r#""v":2"#).as_bytes()), None);
    }
}
