//! Works out which rules changed an install's outcome, by asking what the installer would have picked
//! had nothing been hidden.

use indexmap::IndexSet;

use super::graph::Owner;
use super::needs::{Needs, View};
use super::notice::Finding;
use super::receipt::Receipt;
use crate::ecosystems::registry::{Hide, Protocol, Release};
use crate::gateway::refusal::Refusal;

/// The most ranges of one package that are looked at.
const MAX_RANGES: usize = 200;
const MAX_GUESSES: usize = 3;
const UNCERTAIN: &str = ", which matters only if the error is about this package";
const LOCKED_REMEDY: &str =
    "the project's lock file names that release, so ask for another or remove the lock file";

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
    /// Whether the agent ran the installer, which may have had its own reason to pass a release over.
    is_command: bool,
}

/// The hidden releases of one package that changed the outcome, and those that may have.
pub type Blamed = (Option<Vec<Finding>>, Option<Vec<Finding>>);

impl Needs {
    /// What to say of `refusals`. A package that is absent matters only if the install `has_failed`.
    pub fn explain_refusals(
        &self,
        refusals: &IndexSet<(String, Refusal)>,
        has_failed: bool,
    ) -> Vec<Finding> {
        let vetting = &self.vetting;
        let matter = refusals.iter().filter(|(name, refusal)| match refusal {
            Refusal::NothingLeft | Refusal::Advisories(_) => false,
            Refusal::NotFound => has_failed,
            Refusal::Hidden(None, _) => {
                has_failed || !self.graph(View::Wanted).is_dispensable(name)
            }
            _ => true,
        });
        let tooling = vetting.rules.ecosystem.tooling();
        let hints = vetting
            .requested
            .iter()
            .filter(|wanted| has_failed && vetting.chosen(&wanted.name).is_empty());
        let hints = hints.filter_map(|wanted| {
            Some(Finding::new(&wanted.name, tooling.hint(&wanted.name, vetting.survey())?))
        });
        let describe = |(name, refusal): &(String, Refusal)| {
            let finding = Finding::of(name, refusal);
            let locked = &vetting.survey().locked;
            match refusal {
                Refusal::OutOfScope(version) if vetting.rules.policy.approver.is_some() => {
                    Finding::not_approved(name, version.as_deref())
                }
                Refusal::OutOfScope(_) if vetting.plan.is_command => Finding {
                    remedy: Some("do without it, or ask the operator to permit it"),
                    ..finding
                },
                Refusal::Hidden(Some(version), why)
                    if locked.iter().any(|(one, at)| one == name && at == version) =>
                {
                    about_locked(finding, why)
                }
                _ => finding,
            }
        };
        hints.chain(matter.map(describe)).collect()
    }

    /// Which of the hidden `releases` of `name` mattered, now that the install has ended with `receipt`.
    pub fn blame(
        &self,
        name: String,
        releases: &[Release],
        receipt: &Receipt,
        has_failed: bool,
    ) -> Blamed {
        let (vetting, wanted) = (&self.vetting, self.graph(View::Wanted));
        let is_final = |owner: &Owner| {
            receipt.has_release(vetting.rules.ecosystem, &owner.name, &owner.version)
        };
        let ranges = |counts: &dyn Fn(Option<&Owner>) -> bool| {
            let edges = wanted.edges(&name).filter(|edge| counts(edge.owner.as_deref()));
            Vec::from_iter(edges.take(MAX_RANGES).map(|edge| edge.range.clone()))
        };
        let upgrade = match vetting
            .requested
            .iter()
            .find(|asked| asked.name == name && vetting.plan.upgrades)
        {
            // For a bare name, the installer keeps to the project's own range.
            Some(asked) if asked.range.is_empty() => ranges(&|owner| owner.is_none()),
            asked => Vec::from_iter(asked.map(|asked| asked.range.clone())),
        };
        let added = receipt.installed.iter().filter(|line| line.name == name);
        let case = Case {
            ranges: IndexSet::from_iter(ranges(&|_| true)),
            final_ranges: IndexSet::from_iter(ranges(&|owner| owner.is_none_or(is_final))),
            before: vetting.before.versions(&name).take(MAX_RANGES).cloned().collect(),
            added: added.map(|line| line.version.clone()).collect(),
            upgrade,
            is_command: vetting.plan.is_command,
            name,
        };
        let (certain, possible) = case.examine(vetting.protocol(), releases);
        // A tool that looks for a locked release on the page asks for no file of it.
        let locked = releases.iter().filter(|release| {
            let key = vetting.protocol().version_key(&release.version);
            vetting
                .plan
                .lock
                .releases
                .get(&case.name)
                .is_some_and(|locked| locked.contains_key(&key))
        });
        let hidden = locked.filter_map(|Release { version, hidden, .. }| {
            let why = hidden.as_ref()?;
            Some(about_locked(Finding::release(&case.name, version, why, ""), why))
        });
        let hidden = Some(Vec::from_iter(hidden)).filter(|hidden| has_failed && !hidden.is_empty());
        // A tool that keeps to its lock file has no use for the newer releases.
        let is_locked = vetting.plan.lock.releases.contains_key(&case.name)
            || vetting.survey().locked.iter().any(|(name, _)| *name == case.name);
        (hidden.or(certain), possible.filter(|_| !is_locked))
    }
}

/// `finding`, for a release that a lock file names.
fn about_locked(finding: Finding, why: &Hide) -> Finding {
    match why {
        Hide::OtherHash(_) | Hide::NeedsBuild | Hide::BuildFailed(_) => finding,
        _ => Finding { remedy: Some(LOCKED_REMEDY), ..finding },
    }
}

impl Case {
    fn examine(&self, protocol: &dyn Protocol, releases: &[Release]) -> Blamed {
        let all: Vec<_> = releases.iter().filter(|release| release.is_usable).collect();
        let kept: Vec<_> = all.iter().copied().filter(|release| release.hidden.is_none()).collect();
        let blame = |among: &[&Release], ranges: &[&str], consequence: &str| {
            let finding = |among: &[&Release], consequence| {
                let Release { version, hidden, .. } = protocol.pick(among, ranges)?;
                Some(Finding::release(&self.name, version, hidden.as_ref()?, consequence))
            };
            let first = finding(among, consequence)?;
            // An advisory, and above all malware, is told of even if a newer release is hidden for something else.
            // So is each reason that a release's date gives, since a wait mends only one.
            let kinds: [fn(&Hide) -> bool; 5] = [
                |why| matches!(why, Hide::Advisory(_)),
                |why| matches!(why, Hide::Advisory(flagged) if flagged.is_malware()),
                |why| matches!(why, Hide::BundlesAdvisory(..)),
                |why| matches!(why, Hide::NoDate),
                |why| matches!(why, Hide::TooYoung(_)),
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
                // Then the installer had a reason of its own to pass over newer releases.
                let is_pinned = || {
                    protocol
                        .pick(&kept, &ranges)
                        .is_some_and(|newest| key(&newest.version) != added_key)
                };
                if self.is_command && is_pinned() {
                    return None;
                }
                let consequence = match self.is_command {
                    true => format!(", and {added} was served"),
                    false => format!(", so {added} was installed"),
                };
                blame(&rivals, &ranges, &consequence)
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
        // Nothing says which version a command has asked for, so any that is hidden may be the one.
        let any_hidden = || {
            let hidden = all
                .iter()
                .rev()
                .filter_map(|release| Some((&release.version, release.hidden.as_ref()?)));
            let hidden = hidden.filter(|(_, why)| **why != Hide::NeedsBuild);
            let told = hidden
                .take(MAX_GUESSES)
                .map(|(version, why)| Finding::release(&self.name, version, why, ""));
            (self.is_command && together.is_empty()).then(|| told.collect())
        };
        let possible = blame(&all, &together, UNCERTAIN)
            .or_else(|| together.iter().find_map(|range| blame(&all, &[range], UNCERTAIN)));
        // A command that got the package has failed for some other reason.
        (
            certain,
            possible.or_else(any_hidden).filter(|_| !self.is_command || self.added.is_empty()),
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
            is_command: false,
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
