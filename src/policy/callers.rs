//! Who may use a profile, and what `check` says of one that everyone may.

use super::{Claim, Enforcement, Reason, Standing};
use crate::config::{Egress, Identity, InstallPolicy, PackageList, Policy, Profile};

impl Profile {
    /// Fails unless its `access` admits `caller`.
    pub fn admit(&self, caller: Identity<'_>) -> Result<(), Reason> {
        let is_admitted = self.callers.access.iter().all(|list| list.admits(caller));
        is_admitted.then_some(()).ok_or(Reason::Access)
    }

    /// Fails unless a conversation that has `held` of its sandboxes may have another.
    pub fn require_room(&self, held: usize) -> Result<(), Reason> {
        let most = usize::try_from(self.callers.max_sandboxes).unwrap_or(0);
        (held < most).then_some(()).ok_or(Reason::TooManySandboxes(most))
    }
}

fn reaches_more(own: &Policy, other: &Policy) -> bool {
    match (own.network_egress, other.network_egress) {
        (Egress::Deny, _) | (_, Egress::Allow) => false,
        (Egress::Allowlist, Egress::Allowlist) => {
            own.network_allow.iter().any(|entry| !other.network_allow.contains(entry))
        }
        _ => true,
    }
}

fn has_higher_limits(own: &Policy, other: &Policy) -> bool {
    let limits = |policy: &Policy| {
        [policy.cpu, policy.memory_mb.map(|size| size as f64), policy.timeout]
            .map(|limit| limit.filter(|limit| *limit > 0.0).unwrap_or(f64::INFINITY))
    };
    limits(own).into_iter().zip(limits(other)).any(|(ours, theirs)| ours > theirs)
}

/// Whether `own` has an entry for `ecosystem` that `other` lacks.
fn lists_more(own: Option<&PackageList>, other: Option<&PackageList>, ecosystem: &str) -> bool {
    let [own, other] = [own, other].map(|list| list.and_then(|list| list.entries(ecosystem)));
    let mut own = own.into_iter().flatten();
    own.any(|entry| other.into_iter().flatten().all(|known| known.written != entry.written))
}

fn installs_more(own: &InstallPolicy, other: &InstallPolicy) -> bool {
    let by_lists = own.ecosystems.iter().any(|name| {
        let is_limited = |policy: &InstallPolicy| {
            policy.allow.as_ref().is_some_and(|allow| allow.entries(name).is_some())
        };
        let allows_more =
            !is_limited(own) || lists_more(own.allow.as_ref(), other.allow.as_ref(), name);
        !other.ecosystems.contains(name)
            || (is_limited(other) && allows_more)
            || lists_more(other.deny.as_ref(), own.deny.as_ref(), name)
            || lists_more(own.allow_scripts.as_ref(), other.allow_scripts.as_ref(), name)
    });
    let ages = |policy: &InstallPolicy| {
        [&policy.min_release_age, &policy.min_project_age]
            .map(|age| age.as_ref().map(|age| age.length))
    };
    let blocks_less = other
        .advisories
        .as_ref()
        .is_some_and(|theirs| own.advisories.as_ref().is_none_or(|ours| ours.block > theirs.block));
    by_lists
        || blocks_less
        || ages(own).iter().zip(ages(other)).any(|(ours, theirs)| *ours < theirs)
        || (other.approver.is_some() && own.approver.is_none())
        || (own.install_scripts == Some(true) && other.install_scripts != Some(true))
}

impl Enforcement {
    /// What `check` says if any caller can get more from this profile than from `default`, which is called `name`.
    /// `others` are the keys of one provider's alone by which it can.
    pub fn open_beside(&self, default: &Self, name: &str, others: &[String]) -> Option<Claim> {
        let (own, other) = (&self.profile, &default.profile);
        let is_isolated = |enforcement: &Self| {
            enforcement.capabilities.as_ref().map(|declared| declared.isolation != "none")
        };
        let installs = own.policy.package_install.as_ref().is_some_and(|ours| {
            other.policy.package_install.as_ref().is_none_or(|theirs| installs_more(ours, theirs))
        });
        let (ours, theirs) = (&own.settings, &other.settings);
        let ways = [
            (
                "the network",
                reaches_more(&own.policy, &other.policy)
                    || (ours.network.is_some() && ours.network != theirs.network),
            ),
            ("installs", installs),
            ("limits", has_higher_limits(&own.policy, &other.policy)),
            ("secrets", ours.secrets.keys().any(|name| !theirs.secrets.contains_key(name))),
            ("env", ours.env.iter().any(|(name, value)| theirs.env.get(name) != Some(value))),
            ("isolation", (is_isolated(self), is_isolated(default)) == (Some(false), Some(true))),
            ("hardened", theirs.hardened && !ours.hardened),
            ("an attached environment", own.is_attached && !other.is_attached),
        ];
        let ways = ways.into_iter().filter_map(|(way, applies)| applies.then_some(way));
        let ways = Vec::from_iter(ways.chain(others.iter().map(String::as_str)));
        (own.callers.access.is_none() && !ways.is_empty()).then(|| {
            let text = format!(
                "it is looser than profile '{name}' ({}) and open to everyone, since any caller can name it; set access",
                ways.join(", ")
            );
            Claim::new(Standing::Open, text)
        })
    }

    /// What `check` says of `access`, `max_sandboxes` and `secrets`.
    pub(super) fn caller_claims(&self) -> impl Iterator<Item = Claim> {
        let callers = &self.profile.callers;
        let access = callers.access.iter().map(|list| format!("access: {list}"));
        let most = (callers.max_sandboxes != crate::config::Callers::default().max_sandboxes)
            .then(|| format!("max_sandboxes: {} for one conversation", callers.max_sandboxes));
        let secrets = super::egress::SecretRule::all(&self.profile.settings).map(|rule| {
            format!(
                "secrets: ${} holds a placeholder, and its value goes only into {}",
                rule.name,
                rule.scope()
            )
        });
        access.chain(most).chain(secrets).map(|text| Claim::new(Standing::Enforced, text))
    }
}
