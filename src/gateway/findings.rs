//! Works out which rules changed an install's outcome, by asking what the installer would have picked
//! had nothing been hidden.

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexSet;

use super::refusal::Refusal;
use super::{Finding, Receipt, Run, lock};
use crate::ecosystems::registry::{Hide, Protocol, Release};

/// The most ranges of one package that are looked at.
const MAX_RANGES: usize = 200;

/// What is known of one package once the installer has ended.
struct Case {
    name: String,
    /// What every release that was looked at asks of it.
    ranges: IndexSet<String>,
    /// What the request, and the releases that are now installed, ask of it.
    final_ranges: IndexSet<String>,
    /// The versions that were installed or locked before.
    before: Vec<String>,
    /// The versions that the install added.
    added: Vec<String>,
    /// The ranges that were asked for, if the installer would move to the newest release in them.
    upgrade: Vec<String>,
}

impl Run {
    /// What was refused outright. A package that is absent matters only if the install `has_failed`.
    pub fn refusals(&self, has_failed: bool) -> Vec<Finding> {
        let tooling = self.install.rules.ecosystem.tooling();
        let refusals = lock(&self.refusals).clone();
        let matter = refusals.iter().filter(|(name, refusal)| match refusal {
            Refusal::NothingLeft | Refusal::Advisories(_) => false,
            Refusal::NotFound => has_failed,
            Refusal::Hidden(None, _) => has_failed || !lock(&self.wanted).is_dispensable(name),
            _ => true,
        });
        let hints =
            self.install.requested.iter().filter(|wanted| {
                has_failed && !lock(&self.install.chosen).contains_key(&wanted.name)
            });
        let hints = hints.filter_map(|wanted| {
            Some(Finding::new(&wanted.name, tooling.hint(&wanted.name, self.install.survey())?))
        });
        let describe = |(name, refusal): &(String, Refusal)| {
            let finding = Finding::of(name, refusal);
            let locked = &self.install.survey().locked;
            match refusal {
                Refusal::OutOfScope(version) if self.install.rules.policy.approver.is_some() => {
                    Finding::not_approved(name, version.as_deref())
                }
                Refusal::Hidden(Some(version), why)
                    if !matches!(why, Hide::OtherHash(_))
                        && locked.iter().any(|(one, at)| one == name && at == version) =>
                {
                    Finding {
                        remedy: Some(
                            "the project's lock file names that release, so ask for another or remove the lock file",
                        ),
                        ..finding
                    }
                }
                _ => finding,
            }
        };
        let unfinished =
            lock(&self.install.builds.unfinished).clone().into_iter().filter(|_| has_failed).map(
                |name| Finding {
                    remedy: Some("ask the operator to raise package_install.timeout"),
                    ..Finding::new(&name, "its build from source had not finished")
                },
            );
        let source =
            self.install.advisory_failure().map(|why| Finding::of("package_advisories", why));
        source.into_iter().chain(unfinished).chain(hints).chain(matter.map(describe)).collect()
    }

    /// All that the agent should know, the most important first. `receipt` is `None` if it could not be read.
    pub async fn findings(&self, receipt: Option<&Receipt>, has_failed: bool) -> Vec<Finding> {
        let mut findings = IndexSet::<Finding>::from_iter(self.refusals(has_failed));
        let receipt = Arc::new(receipt.cloned().unwrap_or_default());
        let (certain, possible) =
            self.hidden_that_mattered(&receipt, has_failed).await.unwrap_or_default();
        findings.extend(certain);
        if has_failed && findings.is_empty() {
            findings.extend(possible);
        }
        Vec::from_iter(findings)
    }

    /// Hidden releases that changed the outcome, and those that may explain a failure if nothing else does.
    async fn hidden_that_mattered(
        &self,
        receipt: &Arc<Receipt>,
        has_failed: bool,
    ) -> Result<(Vec<Finding>, Vec<Finding>), Refusal> {
        let mut certain = Vec::new();
        let mut possible = Vec::new();
        let fetcher = &self.install.fetcher;
        let mut names: IndexSet<String> = lock(&self.pages).keys().cloned().collect();
        names.retain(|name| self.known_listing(name).is_some_and(|listing| listing.has_hidden));
        // An installer that fails while it resolves has fetched no file, so its choices are worked out.
        while !names.is_empty() && self.follow(&self.wanted, HashSet::new(), false).await? {}
        // It may also have resolved for a package that was there already, whose page it had no need of.
        let is_unexplained = names.iter().any(|name| !lock(&self.wanted).is_known(name));
        if is_unexplained && fetcher.protocol.lists_dependencies() {
            lock(&self.wanted).followed.clear();
            while self.follow(&self.wanted, HashSet::new(), true).await? {}
        }
        names.sort_by_cached_key(|name| {
            (!self.install.requested.iter().any(|wanted| wanted.name == *name), name.clone())
        });
        for name in names {
            let Some(listing) = self.known_listing(&name) else { continue };
            let install = Arc::clone(&self.install);
            let wanted = Arc::clone(&self.wanted);
            let receipt = Arc::clone(receipt);
            let examine = move |releases: &[Release]| {
                let protocol = install.fetcher.protocol;
                let wanted = lock(&wanted);
                let is_final = |name: &str, version: &str| {
                    receipt
                        .present
                        .get(name)
                        .is_some_and(|there| there.contains(&protocol.version_key(version)))
                };
                let final_edges = wanted.edges(&name).filter(|edge| {
                    edge.owner.as_ref().is_none_or(|owner| is_final(&owner.name, &owner.version))
                });
                let upgrade = match install
                    .requested
                    .iter()
                    .find(|asked| asked.name == name && install.plan.upgrades)
                {
                    // For a bare name, the installer keeps to the project's own range.
                    Some(asked) if asked.range.is_empty() => wanted
                        .edges(&name)
                        .filter(|edge| edge.owner.is_none())
                        .take(MAX_RANGES)
                        .map(|edge| edge.range.clone())
                        .collect(),
                    asked => Vec::from_iter(asked.map(|asked| asked.range.clone())),
                };
                let case = Case {
                    ranges: wanted
                        .edges(&name)
                        .take(MAX_RANGES)
                        .map(|edge| edge.range.clone())
                        .collect(),
                    final_ranges: final_edges
                        .take(MAX_RANGES)
                        .map(|edge| edge.range.clone())
                        .collect(),
                    before: install.before.versions(&name).take(MAX_RANGES).cloned().collect(),
                    added: receipt
                        .installed
                        .iter()
                        .filter(|line| line.name == name)
                        .map(|line| line.version.clone())
                        .collect(),
                    upgrade,
                    name,
                };
                // Report releases hidden by the lock file only if the install failed, since keeping to it was asked for.
                let is_telling = |release: &&Release| {
                    has_failed || !matches!(release.hidden, Some(Hide::NotLocked(_)))
                };
                case.examine(protocol, &Vec::from_iter(releases.iter().filter(is_telling).cloned()))
            };
            let (found, fallback) = fetcher.with_releases(&listing, examine).await?;
            certain.extend(found.into_iter().flatten());
            possible.extend(fallback.into_iter().flatten());
        }
        Ok((certain, possible))
    }
}

impl Case {
    /// The hidden releases that changed the outcome, and those that may have.
    fn examine(
        &self,
        protocol: &dyn Protocol,
        releases: &[Release],
    ) -> (Option<Vec<Finding>>, Option<Vec<Finding>>) {
        let all: Vec<_> = releases.iter().filter(|release| release.is_usable).collect();
        let kept: Vec<_> = all.iter().copied().filter(|release| release.hidden.is_none()).collect();
        let blame = |among: &[&Release], ranges: &[&str], consequence: &str| {
            let finding = |among: &[&Release], consequence| {
                let Release { version, hidden, .. } = protocol.pick(among, ranges)?;
                Some(Finding::release(&self.name, version, hidden.as_ref()?, consequence))
            };
            let first = finding(among, consequence)?;
            // An advisory, and above all malware, is told of even if a newer release is hidden for something else.
            let kinds: [fn(&Hide) -> bool; 3] = [
                |why| matches!(why, Hide::Advisory(_)),
                |why| matches!(why, Hide::Advisory(flagged) if flagged.is_malware()),
                |why| matches!(why, Hide::BundlesAdvisory(..)),
            ];
            let mut findings = vec![first];
            for is_of_kind in kinds {
                let mut rivals = among.to_vec();
                rivals.retain(|one| one.hidden.as_ref().is_none_or(is_of_kind));
                let is_new =
                    |found: &Finding| findings.iter().all(|told| told.block != found.block);
                findings.extend(finding(&rivals, "").filter(is_new));
            }
            Some(findings)
        };
        let key = |version: &String| protocol.version_key(version);
        let older = self
            .added
            .iter()
            .filter(|added| !self.before.iter().any(|old| key(old) == key(added)))
            .find_map(|added| {
                let added_key = key(added);
                let rivals: Vec<_> = all
                    .iter()
                    .copied()
                    .filter(|release| {
                        release.hidden.is_some() || key(&release.version) == added_key
                    })
                    .collect();
                let mut ranges: Vec<_> = self
                    .final_ranges
                    .iter()
                    .map(String::as_str)
                    .filter(|range| protocol.satisfies(range, added))
                    .collect();
                // A tag admits any version, but one that is on none of these is another copy's.
                let selects = |range: &&str| protocol.pick(&rivals, &[range]).is_some();
                if ranges.iter().any(selects) {
                    ranges.retain(selects);
                }
                blame(&rivals, &ranges, &format!(", so {added} was installed"))
            });
        let unmet = |ranges: &[&str]| {
            let is_there =
                |version: &String| ranges.iter().all(|range| protocol.satisfies(range, version));
            // Installers differ on when they fall back to a pre-release, so one that was not taken is no way out.
            let is_prerelease = |release: &Release| protocol.is_prerelease(&release.version);
            let is_untaken = |left: &Release| {
                self.added.is_empty()
                    && is_prerelease(left)
                    && !protocol.pick(&all, ranges).is_some_and(is_prerelease)
            };
            (protocol.pick(&kept, ranges).is_none_or(is_untaken)
                && !self.before.iter().any(is_there))
            .then(|| blame(&all, ranges, ""))?
        };
        let together: Vec<_> = self.ranges.iter().map(String::as_str).collect();
        let not_upgraded = || {
            let ranges = Vec::from_iter(self.upgrade.iter().map(String::as_str));
            ranges.first().and(self.before.first())?;
            let is_there =
                |release: &Release| self.before.iter().any(|old| key(old) == key(&release.version));
            protocol.pick(&all, &ranges).filter(|newest| !is_there(newest))?;
            blame(&all, &ranges, "")
        };
        let certain = older
            .or_else(not_upgraded)
            .or_else(|| together.iter().find_map(|range| unmet(&[range])))
            .or_else(|| unmet(&together).filter(|_| !together.is_empty() && self.added.is_empty()));
        (
            certain,
            blame(&all, &together, "")
                .or_else(|| together.iter().find_map(|range| blame(&all, &[range], ""))),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ecosystems;

    /// The finding's text, where a version that ends in `!` is hidden.
    fn finding(versions: &str, range: &str, added: Option<&str>) -> Option<String> {
        let release = |version: &str| Release {
            version: version.trim_end_matches('!').into(),
            is_usable: true,
            hidden: version.ends_with('!').then(|| Hide::TooYoung("7d".into())),
            ..Release::default()
        };
        let ranges = IndexSet::from([range.to_owned()]);
        let case = Case {
            name: "a".into(),
            final_ranges: ranges.clone(),
            ranges,
            before: vec![],
            upgrade: vec![],
            added: Vec::from_iter(added.map(String::from)),
        };
        let releases: Vec<_> = versions.split(' ').map(release).collect();
        case.examine(ecosystems::named("python").unwrap().protocol(), &releases)
            .0
            .map(|mut findings| findings.remove(0).text)
    }

    #[test]
    fn a_hidden_release_is_reported_only_if_it_would_have_been_picked() {
        let older = Some("2.1 hidden by min_release_age (7d), so 2.0 was installed".to_owned());
        assert_eq!(finding("2.0 2.1!", "", Some("2.0")), older);
        assert_eq!(finding("2.0 2.1! 3.0rc1", "", Some("2.0")), older);
        assert_eq!(finding("2.0 2.1!", "<2.1", Some("2.0")), None);
        assert_eq!(finding("1.0! 2.0 3.0rc1!", "", Some("2.0")), None);
        assert_eq!(
            finding("2.0 2.1!", ">2.0", None).unwrap(),
            "2.1 hidden by min_release_age (7d)"
        );
        assert_eq!(finding("2.0 2.1!", ">9", None), None);
        assert_eq!(finding("2.0rc1 2.0!", "", None).unwrap(), "2.0 hidden by min_release_age (7d)");
    }
}
