//! The rules applied with no sandbox, for `explain --live` and `audit`.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use indexmap::IndexMap;
use serde::Serialize;

use super::refusal::Refusal;
use super::vet::advisories::Match;
use super::vet::notice::name_advisories;
use super::vet::page::{Reading, releases};
use super::{Finding, Gateway};
use crate::config::InstallPolicy;
use crate::ecosystems::registry::{Page, Release};
use crate::ecosystems::{self, Ecosystem};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::Limit;
use crate::text;

const CONCURRENT_PAGES: usize = 8;
const EXPLAIN_SECONDS: f64 = 60.0;
/// For a list of releases, on top of that for each hundred of them.
const REVIEW_SECONDS: f64 = 10.0;

/// What the rules make of one release.
#[derive(Debug, Clone, Serialize)]
pub struct Verdict {
    /// Its version.
    pub version: String,
    /// The key that hides it, if one does.
    pub rule: Option<&'static str>,
    /// Why it is hidden, if it is.
    pub hidden: Option<String>,
    /// Every advisory that covers it, the worst first.
    pub advisories: Vec<Match>,
    /// Whether advisories were looked up.
    pub has_advisories: bool,
}

/// What the registry has of one spec.
#[derive(Debug, Clone, Serialize)]
pub struct Explained {
    /// The releases that satisfy it, oldest first.
    pub releases: Vec<Verdict>,
    /// The one that an installer would try first, if any is left.
    pub picked: Option<String>,
}

/// Whether a release could be installed today.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    /// It is served.
    Served,
    /// The rules hide it, for this reason.
    Hidden(Box<Finding>),
    /// The registry no longer has it.
    Missing,
}

impl Refusal {
    /// The error of a command that was asked about `subject`.
    pub(super) fn into_error(self, subject: &str) -> Error {
        ErrorCode::Registry.error(match self {
            Self::Advisories(cause) => format!("package_advisories cannot be used: {cause}"),
            other => format!("{}: {}", text::name(subject), Finding::of(subject, &other).text),
        })
    }
}

impl Gateway {
    /// Asks the registry and the advisories about `spec`. Any platform's files count.
    pub async fn explain(
        &self,
        ecosystem: &str,
        spec: &str,
        policy: InstallPolicy,
    ) -> Result<Explained> {
        let ecosystem = self.serves(ecosystem).ok_or_else(|| {
            ErrorCode::BadConfig.error(format!(
                "the profile has no package_registries.{} to ask",
                text::name(ecosystem)
            ))
        })?;
        ecosystems::validate(&[spec], ecosystem.name())?;
        let fetcher =
            self.fetcher(ecosystem, &Limit::new(EXPLAIN_SECONDS, Default::default())).await?;
        let protocol = fetcher.protocol;
        let lookup = self.lookup(ecosystem, &policy, &fetcher, Default::default())?;
        let wanted = protocol.dependency(spec, &Default::default()).unwrap_or_default();
        let rules = Arc::new(self.rules(ecosystem, policy).await?);
        let explain = async {
            let (index, page) =
                match (fetcher.find_page(&wanted.name, &Default::default()).await, &lookup) {
                    // Registries remove malware, so the advisory is all that is left of it.
                    (Err(Refusal::NotFound), Some(lookup)) => {
                        let ids =
                            lookup.with(&wanted.name, |all| all.blocking().join(", ")).await?;
                        let flagged = Refusal::Failure(format!(
                            "the registry no longer has it, and it is covered by {ids}"
                        ));
                        return Err(if ids.is_empty() { Refusal::NotFound } else { flagged });
                    }
                    (found, _) => found?,
                };
            let reading = Reading::new(&rules, &wanted.name, Arc::default());
            let reading = reading.with_advisories(lookup.as_deref()).await?;
            let wanted = wanted.clone();
            let unread = reading.advisories.clone();
            let has_advisories = lookup.as_ref().is_some_and(|lookup| lookup.covers(&wanted.name));
            let describe = move |page: Page| {
                let advisories = unread.as_ref().map(|unread| unread.read()).transpose()?;
                let mut releases = releases(&page.files);
                releases.retain(|release| {
                    wanted.range.is_empty() || protocol.satisfies(&wanted.range, &release.version)
                });
                let kept =
                    Vec::from_iter(releases.iter().filter(|release| release.hidden.is_none()));
                let picked = protocol.pick(&kept, &[&wanted.range]).map(|one| one.version.clone());
                if picked.is_none()
                    && protocol.pick(&Vec::from_iter(&releases), &[&wanted.range]).is_none()
                {
                    return Err(Refusal::failure("the registry has no release that satisfies it"));
                }
                let verdict = |Release { version, hidden, .. }| {
                    let about =
                        advisories.as_ref().map(|all| all.about(&version)).unwrap_or_default();
                    let finding =
                        hidden.map(|why| Finding::hidden(&wanted.name, "hidden", &why, ""));
                    let rule = finding.as_ref().and_then(|one| Some(one.block.as_ref()?.rule));
                    let hidden = finding.map(|finding| finding.text);
                    Verdict { version, rule, hidden, advisories: about, has_advisories }
                };
                Ok(Explained { releases: releases.into_iter().map(verdict).collect(), picked })
            };
            fetcher.read_page(&index, page, reading, describe).await
        };
        explain.await.map_err(|refusal: Refusal| refusal.into_error(&wanted.name))
    }

    /// What the registry and the rules but for advisories make of each normalised name and version, in their order.
    pub async fn standings(
        &self,
        ecosystem: &'static dyn Ecosystem,
        releases: Vec<(String, String)>,
        policy: InstallPolicy,
        limit: &Limit,
    ) -> Result<Vec<Standing>> {
        let fetcher = &self.fetcher(ecosystem, limit).await?;
        let (protocol, rules) = (fetcher.protocol, &Arc::new(self.rules(ecosystem, policy).await?));
        let standing = async |(name, version): (String, String)| {
            let (subject, key) = (name.clone(), protocol.version_key(&version));
            let judge = move |page: Page| {
                let mut listed = self::releases(&page.files).into_iter();
                Ok(match listed.find(|release| protocol.version_key(&release.version) == key) {
                    None => Standing::Missing,
                    Some(Release { hidden: None, .. }) => Standing::Served,
                    Some(Release { hidden: Some(why), .. }) => {
                        Standing::Hidden(Finding::hidden(&subject, "hidden", &why, "").into())
                    }
                })
            };
            let judged = match fetcher.find_page(&name, &Default::default()).await {
                Ok((index, page)) => {
                    fetcher
                        .read_page(&index, page, Reading::new(rules, &name, Arc::default()), judge)
                        .await
                }
                Err(refusal) => Err(refusal),
            };
            match judged {
                Err(Refusal::NotFound | Refusal::Unusable(_)) => Ok(Standing::Missing),
                judged => judged.map_err(|refusal| refusal.into_error(&name)),
            }
        };
        let all = stream::iter(releases).map(standing).buffered(CONCURRENT_PAGES).try_collect();
        limit.bound("asking the registry about the sandbox's packages", all).await
    }

    /// What the revocations, `deny` and the advisories make of each name and version now, in their order. No registry is asked.
    pub async fn review(
        &self,
        ecosystem: &'static dyn Ecosystem,
        installed: Vec<(String, String)>,
        policy: InstallPolicy,
    ) -> Result<Vec<Verdict>> {
        let seconds = EXPLAIN_SECONDS + REVIEW_SECONDS * installed.len() as f64 / 100.0;
        let mut by_name: IndexMap<String, Vec<(usize, String)>> = IndexMap::new();
        for (place, (name, version)) in installed.into_iter().enumerate() {
            by_name.entry(ecosystem.normalise(&name)).or_default().push((place, version));
        }
        let fetcher = self.fetcher(ecosystem, &Limit::new(seconds, Default::default())).await?;
        let rules = self.rules(ecosystem, policy).await?;
        let mut verdicts = Vec::new();
        // A lookup remembers its answers, so each takes only some of the names.
        for names in Vec::from_iter(by_name).chunks(200) {
            let lookup = self.lookup(ecosystem, &rules.policy, &fetcher, Default::default())?;
            lookup
                .iter()
                .for_each(|lookup| lookup.prefetch(names.iter().map(|(name, _)| name.clone())));
            for (name, versions) in names {
                let advisories = match &lookup {
                    Some(lookup) => Some(lookup.with(name, std::convert::identity).await),
                    None => None,
                };
                let advisories =
                    advisories.transpose().map_err(|refusal| refusal.into_error(name))?;
                let has_advisories = lookup.as_ref().is_some_and(|lookup| lookup.covers(name));
                for (place, version) in versions {
                    let flagged = advisories.as_ref().and_then(|all| all.against(version));
                    let about =
                        advisories.as_ref().map(|all| all.about(version)).unwrap_or_default();
                    let (rule, hidden) = match (rules.denial(name, Some(version)), flagged) {
                        (Some(entry), _) => (Some(entry.rule()), Some(entry.to_string())),
                        (_, Some(flagged)) => (Some("advisories"), Some(name_advisories(&flagged))),
                        _ => (None, None),
                    };
                    verdicts.push((
                        *place,
                        Verdict {
                            version: version.clone(),
                            rule,
                            hidden,
                            advisories: about,
                            has_advisories,
                        },
                    ));
                }
            }
        }
        verdicts.sort_by_key(|(place, _)| *place);
        Ok(verdicts.into_iter().map(|(_, verdict)| verdict).collect())
    }
}
