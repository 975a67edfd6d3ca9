//! Which of an earlier sandbox's packages today's rules let come back.

use std::collections::{HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::{Reinstall, Release, release_of, releases};
use crate::error::Result;
use crate::gateway::Standing;
use crate::state::Package;

/// What is to become of one ecosystem's packages.
#[derive(Default)]
pub(super) struct Verdicts {
    /// Those that are not brought back, and why.
    pub left_out: IndexMap<Release, String>,
    /// Those to install.
    pub wanted: IndexSet<Release>,
}

/// The names that `roots` need at any depth, with their own.
fn closure<'a>(
    packages: &[&'a Package],
    roots: impl Iterator<Item = &'a String>,
) -> HashSet<&'a String> {
    let mut needs = HashMap::<_, Vec<_>>::new();
    for package in packages {
        needs.entry(&package.name).or_default().extend(&package.dependencies);
    }
    let (mut found, mut queue) = (HashSet::new(), Vec::from_iter(roots));
    while let Some(name) = queue.pop() {
        if found.insert(name) {
            queue.extend(needs.get(name).into_iter().flatten());
        }
    }
    found
}

impl Reinstall<'_> {
    /// By `deny`, `allow`, the operator's rule and the advisories.
    pub(super) async fn judge_without_registry(&self) -> Result<Verdicts> {
        let recorded = self.recorded();
        let was_outside =
            self.earlier.outside.as_deref().map(|outside| releases(self.ecosystem, outside));
        let is_there = releases(self.ecosystem, &self.listing.outside);
        // System packages are never among the files, and a release may be in more than one of their folders.
        let is_system = self.ecosystem.system().is_some();
        let wanted = recorded.iter().filter(|package| match &was_outside {
            Some(outside) => outside.contains(&release_of(package)),
            None => is_system || (package.folder.is_empty() && !package.by_command),
        });
        let wanted = wanted.map(|package| release_of(package)).filter(|release| {
            self.ecosystem.tooling().without_dependencies().is_some()
                && (is_system || !is_there.contains(release))
        });
        let mut verdicts = Verdicts { wanted: wanted.collect(), ..Verdicts::default() };
        let known = HashSet::<_>::from_iter(recorded.iter().map(|package| release_of(package)));
        let rules = self.rules();
        let has_rule = self.session.shared.own_profile().rules.contains_key(self.ecosystem.name());
        // Where names are limited, the sandbox's word alone must not send one to a source of advisories.
        let takes_its_word = !(has_rule || rules.allow.is_some() || rules.approver.is_some());
        let carried = self.carried().filter(|(release, found)| {
            known.contains(release) || (found.is_installed && takes_its_word)
        });
        let releases = IndexSet::<_>::from_iter(
            carried.map(|(release, _)| release).chain(verdicts.wanted.clone()),
        );
        let releases = Vec::from_iter(releases);
        let review = self.session.shared.gateway.review(self.ecosystem, releases.clone(), rules);
        let reviewed = self.limit.bound("checking the sandbox's packages", review).await?;
        let refused = self
            .limit
            .bound("the package rule", async { Ok(self.refused(&recorded).await) })
            .await?;
        for (release, verdict) in releases.into_iter().zip(reviewed) {
            let why = verdict.hidden.or_else(|| {
                refused.contains(&release.0).then(|| "it is no longer permitted".into())
            });
            verdicts.left_out.extend(why.map(|why| (release, why)));
        }
        Ok(verdicts)
    }

    /// The names that could not be asked for today, and those that only they need.
    async fn refused(&self, recorded: &[&Package]) -> HashSet<String> {
        let (shared, name) = (&self.session.shared, self.ecosystem.name());
        let install = self
            .policy
            .package_install
            .as_ref()
            .filter(|install| install.ecosystems.iter().any(|one| one == name));
        let preinstalled = shared.settings.preinstall.get(name).into_iter().flatten();
        let preinstalled = preinstalled.filter_map(|spec| {
            Some(self.ecosystem.normalise(self.ecosystem.parse_spec(spec).ok()?.name))
        });
        let preinstalled = HashSet::<_>::from_iter(preinstalled);
        let rule = shared.own_profile().rules.get(name).cloned();
        let (mut permitted, mut refused) = (Vec::new(), Vec::new());
        for package in recorded.iter().filter(|package| package.requested) {
            let is_allowed = install.is_some_and(|install| {
                install.allow.iter().all(|allow| allow.allows(self.ecosystem, &package.name))
            });
            let is_accepted = async || match &rule {
                Some(rule) => rule.check(vec![self.spec(&release_of(package))]).await.is_ok(),
                None => true,
            };
            match preinstalled.contains(&package.name) || (is_allowed && is_accepted().await) {
                true => permitted.push(&package.name),
                false => refused.push(&package.name),
            }
        }
        let [needed, refused] =
            [permitted, refused].map(|roots| closure(recorded, roots.into_iter()));
        refused.difference(&needed).map(|name| (*name).clone()).collect()
    }

    /// By the registry's pages, which have the dates. A release only grows older, so under the same rules one that is among
    /// the files needs no page.
    pub(super) async fn judge_by_registry(&self, verdicts: &mut Verdicts) -> Result<()> {
        let rules = self.rules();
        let ages = |install: &Value| {
            ["min_release_age", "min_project_age", "min_release_age_exempt"]
                .map(|key| install.get(key).cloned())
        };
        let has_changed = rules.needs_dates()
            && self.earlier.policy.get("package_install").map(ages) != Some(ages(&json!(rules)));
        let known = HashSet::<_>::from_iter(self.recorded().into_iter().map(release_of));
        let carried = self
            .carried()
            .map(|(release, _)| release)
            .filter(|release| has_changed && known.contains(release));
        let mut releases = IndexSet::<_>::from_iter(carried.chain(verdicts.wanted.clone()));
        releases.retain(|release| !verdicts.left_out.contains_key(release));
        let releases = Vec::from_iter(releases);
        let standings = self
            .session
            .shared
            .gateway
            .standings(self.ecosystem, releases.clone(), rules, &self.limit)
            .await?;
        for (release, standing) in releases.into_iter().zip(standings) {
            let why = match standing {
                Standing::Hidden(finding) => Some(finding.text),
                Standing::Missing if verdicts.wanted.contains(&release) => {
                    Some("the registry no longer has it".into())
                }
                Standing::Missing | Standing::Served => None,
            };
            verdicts.left_out.extend(why.map(|why| (release, why)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closure_follows_dependencies_round_a_circle_and_no_further() {
        let package = |name: &str, needs: &str| Package {
            name: name.into(),
            dependencies: vec![needs.into()],
            ..Package::default()
        };
        let packages = [package("a", "b"), package("b", "a"), package("c", "a")];

        let found = closure(&Vec::from_iter(&packages), [&packages[0].name].into_iter());

        assert_eq!(found, HashSet::from([&packages[0].name, &packages[1].name]));
    }
}
