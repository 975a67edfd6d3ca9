//! One install, from the survey of its sandbox to its receipt. The installer may run more than once.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use indexmap::{IndexMap, IndexSet};
use tokio::sync::Semaphore;

use super::advisories::{Lookup, Match, SourceFailure};
use super::budget::{Allowance, Work};
use super::build::{Builder, Builds};
use super::download::Fetcher;
use super::files::FileState;
use super::filter::ReleaseFilter;
use super::parcels::Parcels;
use super::receipt::{Installed, Receipt, Served};
use super::refusal::Refusal;
use super::{Finding, Gateway, lock};
use crate::config::{InstallPolicy, Settings};
use crate::ecosystems::Ecosystem;
use crate::ecosystems::plan::Plan;
use crate::ecosystems::registry::{Dependency, Hide, Platform};
use crate::ecosystems::tooling::SandboxInventory;
use crate::error::{ErrorCode, Result};
use crate::exec::Limit;
use crate::policy::SpecRule;

/// How many files may be held open between the request for their metadata and for themselves.
const OPEN_FILES: usize = 128;
/// What a survey takes in memory for each of its bytes, at most.
const SURVEY_COST: u64 = 24;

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
    /// Whether packages may be unpacked apart from the installer, where the sandbox and the plan allow.
    pub may_unpack: bool,
    /// Where a failure of the source of advisories is noted.
    pub source_failure: SourceFailure,
    /// Who asked, as the log says it.
    pub requester: String,
    /// Where it says how far it has got.
    pub progress: Arc<Mutex<Option<String>>>,
}

/// What the sandbox said of itself before the install.
pub(super) struct Before {
    pub survey: SandboxInventory,
    pub platform: Arc<Platform>,
    /// The versions of each package that are installed or locked, and whether an installer would go by
    /// their own metadata.
    pub versions: HashMap<String, IndexMap<String, bool>>,
}

/// The proxy for one install.
pub struct Install {
    pub(super) rules: Arc<ReleaseFilter>,
    pub(super) rule: Option<Arc<dyn SpecRule>>,
    pub(super) plan: Arc<Plan>,
    pub(super) builds: Builds,
    /// Set if the installer is served skeletons.
    pub(super) parcels: Option<Parcels>,
    pub(super) requested: Vec<Dependency>,
    pub(super) before: Arc<Before>,
    pub(super) fetcher: Arc<Fetcher>,
    pub(super) advisories: Option<Arc<Lookup>>,
    pub(super) settings: Arc<Settings>,
    pub(super) allowance: Arc<Allowance>,
    pub(super) files: Mutex<HashMap<String, Arc<FileState>>>,
    pub(super) open_files: Arc<Semaphore>,
    pub(super) file_bytes: AtomicU64,
    /// Versions that had to be hidden once their files had been read.
    pub(super) found_hidden: Mutex<HashMap<String, HashMap<String, Hide>>>,
    /// The versions of each package that the installer has asked for.
    pub(super) chosen: Mutex<HashMap<String, IndexSet<String>>>,
    /// The answers of the operator's rule.
    pub(super) answers: tokio::sync::Mutex<HashMap<String, bool>>,
    served: Mutex<IndexMap<(String, String), Served>>,
    requester: String,
    progress: Arc<Mutex<Option<String>>>,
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
            may_unpack,
            source_failure,
            requester,
            progress,
        } = request;
        let fetcher = self.fetcher(ecosystem, limit).await?;
        let advisories = self.lookup(ecosystem, &policy, &fetcher, source_failure)?;
        let json = survey.await?;
        let allowance = fetcher.work.allowance();
        let too_large =
            |refusal| ErrorCode::UnreadableSandbox.error(Finding::of("the sandbox", &refusal).text);
        allowance.charge(2 * json.len()).map_err(too_large)?;
        let planned = Arc::clone(&plan);
        let before =
            self.read_survey(json, move |survey| Before::new(survey, ecosystem, &planned)).await?;
        let requested = plan
            .specs
            .iter()
            .filter_map(|spec| fetcher.protocol.dependency(spec, &before.platform))
            .collect();
        let rules = ReleaseFilter { ecosystem, policy };
        // An installer that builds runs what it has just fetched, and one with a lock checks hashes itself.
        let is_plain = !rules.permits_scripts()
            && plan.lock.hashes.values().flat_map(HashMap::values).all(Vec::is_empty)
            && plan.own_folders.is_empty()
            && plan.steps.iter().all(|step| step.tools.is_empty());
        let unpacking = ecosystem
            .tooling()
            .unpacking()
            .filter(|_| may_unpack && is_plain && before.survey.can_unpack);
        Ok(Arc::new(Install {
            rules: Arc::new(rules),
            parcels: unpacking.map(Parcels::new),
            rule,
            plan,
            builds: Builds::new(builder),
            requested,
            before: Arc::new(before),
            fetcher,
            advisories,
            settings: Arc::clone(&self.settings),
            allowance,
            files: Mutex::default(),
            open_files: Arc::new(Semaphore::new(OPEN_FILES)),
            file_bytes: AtomicU64::new(0),
            found_hidden: Mutex::default(),
            chosen: Mutex::default(),
            answers: tokio::sync::Mutex::default(),
            served: Mutex::default(),
            progress,
            requester,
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

impl Before {
    fn new(mut survey: SandboxInventory, ecosystem: &dyn Ecosystem, plan: &Plan) -> Self {
        survey.manifest.extend(plan.indirect.iter().cloned());
        // A lock that the installer is told of by its arguments counts as one that it reads itself.
        let pins = plan
            .specs
            .iter()
            .chain(&plan.indirect)
            .filter_map(|spec| ecosystem.parse_spec(spec).ok());
        let pins = pins.filter(|spec| plan.lock.hashes.contains_key(spec.name));
        survey.locked.extend(pins.filter_map(|spec| Some((spec.name.to_owned(), spec.pin?))));
        let installed = survey
            .installed
            .iter()
            .map(|package| (&package.name, &package.version, package.requires.is_some()));
        let locked = survey.locked.iter().map(|(name, version)| (name, version, false));
        let mut versions: HashMap<_, IndexMap<_, _>> = HashMap::new();
        for (name, version, is_claimed) in installed.chain(locked) {
            versions
                .entry(ecosystem.normalise(name))
                .or_default()
                .insert(version.clone(), is_claimed);
        }
        // Each becomes a field of a request to the runner, where a NUL would start the next.
        let is_variable = |name: &str| !name.is_empty() && !name.contains(['\0', '=']);
        survey.variables.retain(|name, value| is_variable(name) && !value.contains('\0'));
        survey.registry_variables.retain(|name| is_variable(name));
        survey.platform.retain(|_, value| value.len() <= 4096 && !value.contains('\0'));
        Self { platform: Arc::new(survey.platform.clone()), survey, versions }
    }

    pub fn versions(&self, name: &str) -> impl Iterator<Item = &String> + use<'_> {
        self.versions.get(name).into_iter().flat_map(IndexMap::keys)
    }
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

    /// What the sandbox said of itself before the install.
    pub fn survey(&self) -> &SandboxInventory {
        &self.before.survey
    }

    /// Every file that has been served.
    pub fn served(&self) -> Vec<Installed> {
        lock(&self.served).values().map(|served| served.line.clone()).collect()
    }

    /// Logged as it happens, so that the log has it even if the worker is killed.
    pub(super) fn note_served(&self, served: Served) -> Result<(), Refusal> {
        let Installed { name, version, hash, .. } = served.line.clone();
        self.allowance.charge(served.size())?;
        if lock(&self.served).insert((name.clone(), hash.clone()), served).is_none() {
            let count = lock(&self.served).len();
            *lock(&self.progress) = Some(format!(
                "files fetched: {count}, the latest of {name} {}",
                crate::text::name(&version)
            ));
            tracing::info!(
                target: "ak.sandbox.installs.files",
                "Sandbox package served: {} package={name} version={version} hash={hash}",
                self.requester,
            );
        }
        Ok(())
    }

    /// Compares the output of the survey after the install with what was there before and what was served.
    pub async fn receipt(&self, json: Vec<u8>) -> Result<Receipt> {
        let ecosystem = self.rules.ecosystem;
        let before = Arc::clone(&self.before);
        let served = Vec::from_iter(lock(&self.served).values().cloned());
        let plan = Arc::clone(&self.plan);
        read_survey(&self.fetcher.work, json, move |after| {
            Receipt::new(
                ecosystem,
                &before.survey.installed,
                &after.installed,
                &served,
                &plan.own_folders,
            )
        })
        .await
    }
}
