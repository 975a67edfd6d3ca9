//! Gathers what the agent is told once the installer has ended.

use std::sync::Arc;

use indexmap::IndexSet;

use super::run::Run;
use crate::ecosystems::registry::{Hide, Release};
use crate::gateway::refusal::Refusal;
use crate::gateway::vet::needs::View;
use crate::gateway::vet::notice::Finding;
use crate::gateway::vet::receipt::Receipt;
use crate::gateway::vet::stale::StaleRelease;
use crate::sync::lock;

impl Run {
    /// What was refused outright. A package that is absent matters only if the install `has_failed`.
    pub fn refusals(&self, has_failed: bool) -> Vec<Finding> {
        let unfinished =
            lock(&self.install.builds.unfinished).clone().into_iter().filter(|_| has_failed).map(
                |name| Finding {
                    remedy: Some(match self.install.vetting.plan.is_command {
                        true => "install that release with install_packages first, which waits for its build",
                        false => "ask the operator to raise package_install.timeout",
                    }),
                    ..Finding::new(&name, "its build from source had not finished")
                },
            );
        let source =
            self.install.advisory_failure().map(|why| Finding::of("package_advisories", why));
        let refusals = lock(&self.refusals).clone();
        source
            .into_iter()
            .chain(unfinished)
            .chain(self.needs.explain_refusals(&refusals, has_failed))
            .collect()
    }

    /// All that the agent should know, the most important first. `receipt` is `None` if it could not be read.
    pub async fn findings(&self, receipt: Option<&Receipt>, has_failed: bool) -> Vec<Finding> {
        let mut findings = IndexSet::<Finding>::from_iter(self.refusals(has_failed));
        let receipt = Arc::new(receipt.cloned().unwrap_or_default());
        let (certain, possible) =
            self.hidden_that_mattered(&receipt, has_failed).await.unwrap_or_default();
        findings.extend(certain);
        findings.extend(self.needed_but_passed_over(has_failed).await.unwrap_or_default());
        if has_failed && findings.is_empty() {
            findings.extend(possible);
        }
        Vec::from_iter(findings)
    }

    /// The packages that a catalogue lacked, and that the installer's first choices need.
    async fn needed_but_passed_over(&self, has_failed: bool) -> Result<Vec<Finding>, Refusal> {
        let mut lacking = lock(&self.passed_over).clone();
        lacking.retain(|(_, refusal)| has_failed || *refusal != Refusal::NotFound);
        while !lacking.is_empty() && self.follow(View::Wanted, None, false).await? {}
        lacking.retain(|(name, _)| self.needs.graph(View::Wanted).needs(name, None));
        Ok(lacking.iter().map(|(name, refusal)| Finding::of(name, refusal)).collect())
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
        names
            .retain(|name| !self.needs.vetting.plan.is_command || lock(&self.asked).contains(name));
        names.retain(|name| self.known_listing(name).is_some_and(|listing| listing.has_hidden));
        // An installer that fails while it resolves has fetched no file, so its choices are worked out.
        while !names.is_empty() && self.follow(View::Wanted, None, false).await? {}
        // It may also have resolved for a package that was there already, whose page it had no need of.
        let is_unexplained =
            names.iter().any(|name| !self.needs.graph(View::Wanted).is_known(name));
        if is_unexplained
            && !self.needs.vetting.plan.is_command
            && fetcher.protocol.lists_dependencies()
        {
            self.needs.graph(View::Wanted).followed.clear();
            while self.follow(View::Wanted, None, true).await? {}
        }
        names.sort_by_cached_key(|name| (!self.needs.vetting.is_requested(name), name.clone()));
        for name in names {
            let Some(listing) = self.known_listing(&name) else { continue };
            let (needs, receipt) = (Arc::clone(&self.needs), Arc::clone(receipt));
            let examine =
                move |releases: &[Release]| needs.blame(name, releases, &receipt, has_failed);
            let (found, fallback) = fetcher.with_releases(&listing, examine).await?;
            certain.extend(found.into_iter().flatten());
            possible.extend(fallback.into_iter().flatten());
        }
        Ok((certain, possible))
    }

    /// The installed releases that this run relied on and today's rules hide. If the source of advisories fails, the
    /// install is marked as failed.
    pub async fn stale_releases(&self) -> Vec<StaleRelease> {
        let relied_on = self.needs.relied_on();
        if let Some(lookup) = &self.install.advisories {
            lookup.prefetch(relied_on.iter().map(|(name, _)| name.clone()));
        }
        let mut stale = Vec::new();
        for (name, version) in relied_on {
            let why = self.hiding_rule(&name, &version).await;
            stale.extend(why.map(|why| StaleRelease { name, version, why }));
        }
        stale
    }

    async fn hiding_rule(&self, name: &str, version: &str) -> Option<Hide> {
        if let Some(entry) = self.needs.vetting.rules.denial(name, Some(version)) {
            return Some(Hide::Denied(entry));
        }
        let version = version.to_owned();
        let flagged =
            self.install.advisories.as_ref()?.with(name, move |all| all.against(&version)).await;
        flagged.ok()?.map(Hide::Advisory)
    }
}
