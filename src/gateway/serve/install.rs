//! One install, from the survey of its sandbox to its receipt. The installer may run more than once.

use std::sync::{Arc, Mutex};

use super::build::{Builder, Builds};
use super::operator_rule::OperatorRule;
use super::served::ServedFiles;
use crate::config::InstallPolicy;
use crate::ecosystems::plan::Plan;
use crate::ecosystems::registry::{Contents, RegistryFile};
use crate::ecosystems::tooling::{InstalledPackage, SandboxInventory};
use crate::ecosystems::{Digest, Ecosystem};
use crate::error::{ErrorCode, Result};
use crate::exec::Limit;
use crate::gateway::budget::{Allowance, Work};
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::advisories::{Lookup, SourceFailure};
use crate::gateway::upstream::download::Fetcher;
use crate::gateway::upstream::files::{Files, Verified};
use crate::gateway::upstream::listing::Listing;
use crate::gateway::upstream::store::Section;
use crate::gateway::vet::advisories::Match;
use crate::gateway::vet::notice::Finding;
use crate::gateway::vet::page::Reading;
use crate::gateway::vet::receipt::{Installed, Receipt, Served};
use crate::gateway::vet::vetting::Vetting;
use crate::gateway::{Addresses, Gateway};
use crate::policy::SpecRule;
use crate::text;

const MAX_NOTES: usize = 4;
/// What a survey takes in memory for each of its bytes, at most.
const SURVEY_COST: u64 = 24;

/// Saves installed packages, so that an install which replaces them can be undone.
#[async_trait::async_trait]
pub trait Saver: Send + Sync {
    /// Says whether the package with the normalised `name` is saved, and whatever is at `paths`, which are as its file has them.
    async fn save(&self, name: &str, paths: &[String]) -> bool;
}

/// What is to be installed, and for whom.
pub struct InstallRequest {
    /// Where from.
    pub ecosystem: &'static dyn Ecosystem,
    /// What to install. Its specs have been accepted.
    pub plan: Arc<Plan>,
    /// The rules.
    pub policy: InstallPolicy,
    /// The operator's rule, if there is one.
    pub rule: Option<Arc<dyn SpecRule>>,
    /// What builds source archives, if the policy has that done.
    pub builder: Option<Arc<dyn Builder>>,
    /// What saves all that a file will replace before it is served, if the install can be undone.
    pub saver: Option<Arc<dyn Saver>>,
    /// Whether the indexes' pages are kept, and used while an index cannot be reached.
    pub keeps_pages: bool,
    /// Where a failure of the source of advisories is noted.
    pub source_failure: SourceFailure,
    /// Who asked, as the log says it.
    pub requester: String,
    /// Where it says how far it has got.
    pub progress: Arc<Mutex<Option<String>>>,
}

/// The proxy for one install.
pub struct Install {
    /// What it is judged by.
    pub vetting: Arc<Vetting>,
    pub(super) addresses: Addresses,
    pub(super) rule: Option<OperatorRule>,
    pub(super) fetcher: Arc<Fetcher>,
    pub(super) advisories: Option<Arc<Lookup>>,
    pub(super) files: Files,
    pub(super) builds: Builds,
    pub(super) saver: Option<Arc<dyn Saver>>,
    pub(super) served: ServedFiles,
    pub(super) allowance: Arc<Allowance>,
}

impl Gateway {
    /// Starts an install. `survey` gives the output of the ecosystem's survey, once the registries are known to be usable.
    pub async fn open(
        &self,
        request: InstallRequest,
        limit: &Limit,
        survey: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<Arc<Install>> {
        let InstallRequest {
            ecosystem,
            plan,
            policy,
            rule,
            builder,
            saver,
            keeps_pages,
            source_failure,
            requester,
            progress,
        } = request;
        let fetcher = self.fetcher(ecosystem, limit).await?;
        if keeps_pages {
            fetcher.keep_pages();
        }
        let advisories = self.lookup(ecosystem, &policy, &fetcher, source_failure)?;
        let json = survey.await?;
        let allowance = fetcher.work.allowance();
        let too_large =
            |refusal| ErrorCode::UnreadableSandbox.error(Finding::of("the sandbox", &refusal).text);
        allowance.charge(2 * json.len()).map_err(too_large)?;
        let (rules, has_rule) = (self.rules(ecosystem, policy).await?, rule.is_some());
        let vet = move |survey| Arc::new(Vetting::new(rules, plan, survey, has_rule));
        let vetting = self.read_survey(json, vet).await?;
        Ok(Arc::new(Install {
            files: Files::new(&fetcher, &self.settings, &vetting, &allowance, advisories.is_some()),
            addresses: Addresses::for_install(
                &self.settings,
                ecosystem,
                vetting.survey().default_index(),
            ),
            saver: saver.filter(|_| vetting.survey().saves_by_name),
            vetting,
            rule: rule.map(OperatorRule::new),
            fetcher,
            advisories,
            builds: Builds::new(builder),
            served: ServedFiles::new(requester, progress),
            allowance,
        }))
    }

    /// Reads the output of a survey, and hands it to `then`.
    pub async fn read_survey<T: Send + 'static>(
        &self,
        json: Vec<u8>,
        then: impl FnOnce(SandboxInventory) -> T + Send + 'static,
    ) -> Result<T> {
        read_survey(&Work::new(Arc::clone(&self.budget)), json, then).await
    }
}

async fn read_survey<T: Send + 'static>(
    work: &Work,
    json: Vec<u8>,
    then: impl FnOnce(SandboxInventory) -> T + Send + 'static,
) -> Result<T> {
    let cost = SURVEY_COST * json.len() as u64;
    let read = move || serde_json::from_slice(&json).map(then).map_err(|_| Refusal::NotListed);
    work.read(cost, read).await.map_err(|_| {
        ErrorCode::UnreadableSandbox
            .error("the sandbox's list of its packages cannot be read")
            .with_hint("its interpreter may have been replaced, so start a new sandbox session")
    })
}

impl Drop for Install {
    /// Queries that were started ahead of need share the fetcher, and must not keep it at work.
    fn drop(&mut self) {
        self.fetcher.work.ended.cancel();
    }
}

impl Install {
    /// How the source of advisories failed, if it has. Nothing more is then served.
    pub(super) fn advisory_failure(&self) -> Option<&Refusal> {
        self.advisories.as_ref()?.failure()
    }

    /// The same, in words.
    pub fn advisory_failure_text(&self) -> Option<String> {
        Some(self.advisory_failure()?.clone().into_error("package_advisories").to_string())
    }

    /// The advisories on each of `installed` that has any. None of them was bad enough to hide it.
    pub async fn lesser_advisories<'a>(
        &self,
        installed: &'a [Installed],
    ) -> Vec<(&'a Installed, Vec<Match>)> {
        let (Some(lookup), mut found) = (&self.advisories, Vec::new()) else { return Vec::new() };
        for line in installed {
            let version = line.version.clone();
            let about = lookup.with(&line.name, move |advisories| advisories.about(&version)).await;
            found.extend(about.ok().filter(|about| !about.is_empty()).map(|about| (line, about)));
        }
        found
    }

    /// The hash of the last file that an installer has fetched of each package.
    pub fn downloads(&self) -> Vec<Digest> {
        self.served.downloads.borrow().values().flatten().cloned().collect()
    }

    /// The same by name, as they are fetched.
    pub fn watch_downloads(&self) -> tokio::sync::watch::Receiver<super::served::Downloads> {
        self.served.downloads.subscribe()
    }

    /// Has the sandbox save what installing `content`, a file of `name`, will replace.
    pub(super) async fn save_replaced(&self, name: &str, content: &Section) -> Result<(), Refusal> {
        let Some(saver) = &self.saver else { return Ok(()) };
        let mut paths = Vec::new();
        if let Some(unpacking) = self.vetting.rules.ecosystem.tooling().unpacking() {
            let mut reader = content.reader(&self.fetcher.work.ended);
            // A source archive's are not known until it is built.
            let list = move || Ok(unpacking.paths(&mut reader).unwrap_or_default());
            paths = self.fetcher.work.read(unpacking.cost(content.length), list).await?;
        }
        saver.save(name, &paths).await.then_some(()).ok_or_else(|| {
            Refusal::failure(
                "the sandbox could not save the files that it replaces, which it does so that the install can be undone; its disk may be full",
            )
        })
    }

    /// Every file that has been served.
    pub fn served(&self) -> Vec<Installed> {
        self.served.all().into_iter().map(|served| served.line).collect()
    }

    /// Compares the output of the survey after the install with what was there before and what was served.
    pub async fn receipt(&self, json: Vec<u8>) -> Result<Receipt> {
        let (vetting, served) = (Arc::clone(&self.vetting), self.served.all());
        read_survey(&self.fetcher.work, json, move |after| {
            let (before, own_folders) = (&vetting.survey().installed, &vetting.plan.own_folders);
            let mut receipt = Receipt::new(
                vetting.rules.ecosystem,
                before,
                &after.installed,
                &served,
                own_folders,
            );
            receipt.notes =
                after.notes.iter().take(MAX_NOTES).map(|note| text::detail(note)).collect();
            receipt
        })
        .await
    }

    /// A receipt of all that has been served, for a command, which may install anywhere, or an install that was cut short.
    pub fn receipt_of_served(&self) -> Receipt {
        let (vetting, served) = (&self.vetting, self.served.all());
        let before = &vetting.survey().installed;
        let added = served.iter().map(|Served { line, .. }| InstalledPackage {
            name: line.name.clone(),
            version: line.version.clone(),
            stamp: line.hash.clone(),
            ..InstalledPackage::default()
        });
        let after = Vec::from_iter(before.iter().cloned().chain(added));
        Receipt::new(vetting.rules.ecosystem, before, &after, &served, &[])
    }

    /// How the page of `name` is filtered by the policy and the advisories.
    pub(super) async fn reading(&self, name: &str) -> Result<Reading, Refusal> {
        self.vetting.reading(name).with_advisories(self.advisories.as_deref()).await
    }

    /// The verified bytes of `file`. With `hold`, they stay open for the request that will follow.
    pub(super) async fn obtain(
        &self,
        name: &str,
        listing: &Listing,
        file: &RegistryFile,
        hold: bool,
    ) -> Result<Verified, Refusal> {
        match file.archive {
            Some(_) => self.obtain_built(name, listing, file).await,
            None => self.files.obtain(name, listing, file, hold).await,
        }
    }

    /// What `file` depends on, with its metadata file: the registry's, or else one made from the file.
    pub(super) async fn read_metadata(
        &self,
        name: &str,
        listing: &Listing,
        file: &RegistryFile,
    ) -> Result<Contents, Refusal> {
        match self.files.read_listed_metadata(name, listing, file).await {
            Some(contents) => contents,
            None => {
                self.files
                    .read(file, Some(&self.obtain(name, listing, file, true).await?.content))
                    .await
            }
        }
    }
}
