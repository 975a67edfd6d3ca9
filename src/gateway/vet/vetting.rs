//! What one install is judged by, and what its runs of the installer have learnt between them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use indexmap::{IndexMap, IndexSet};

use super::filter::ReleaseFilter;
use super::locked_addresses::LockedAddresses;
use super::page::Reading;
use crate::ecosystems::plan::Plan;
use crate::ecosystems::registry::{ANY_PLATFORM, Dependency, Hide, Platform, Protocol};
use crate::ecosystems::tooling::SandboxInventory;
use crate::ecosystems::{Ecosystem, validate};
use crate::sync::lock;

const MAX_PINS: usize = 4;

/// What the sandbox said of itself before the install.
pub struct Before {
    pub survey: SandboxInventory,
    pub platform: Arc<Platform>,
    /// The versions of each package that are installed or locked, and whether an installer would go by
    /// their own metadata.
    pub versions: HashMap<String, IndexMap<String, bool>>,
    pub addresses: Arc<LockedAddresses>,
}

impl Before {
    fn new(mut survey: SandboxInventory, ecosystem: &dyn Ecosystem, plan: &Plan) -> Self {
        survey.manifest.extend(plan.indirect.iter().cloned());
        let releases = plan.lock.releases.keys().flat_map(|name| {
            plan.lock.versions(name).map(move |version| (name.clone(), version.to_owned()))
        });
        survey.locked.extend(releases);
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
        // A command may lock for every platform, or install for another Python.
        survey.platform.remove(ANY_PLATFORM);
        survey.platform.extend(
            (plan.is_command || plan.resolves_for_all)
                .then(|| (ANY_PLATFORM.into(), String::new())),
        );
        let addresses = Arc::new(LockedAddresses::new(&survey.addresses));
        Self { platform: Arc::new(survey.platform.clone()), survey, versions, addresses }
    }

    pub fn versions(&self, name: &str) -> impl Iterator<Item = &String> + use<'_> {
        self.versions.get(name).into_iter().flat_map(IndexMap::keys)
    }
}

/// The rules of one install, with its request and its sandbox.
pub struct Vetting {
    pub(crate) rules: Arc<ReleaseFilter>,
    pub(crate) plan: Arc<Plan>,
    pub(crate) before: Before,
    pub(crate) requested: Vec<Dependency>,
    /// Whether the operator has a rule of their own.
    pub(crate) has_rule: bool,
    /// Versions that had to be hidden once their files had been read.
    found_hidden: Mutex<HashMap<String, HashMap<String, Hide>>>,
    /// The versions of each package that the installer has asked for.
    chosen: Mutex<HashMap<String, IndexSet<String>>>,
}

impl Vetting {
    pub(crate) fn new(
        rules: ReleaseFilter,
        plan: Arc<Plan>,
        survey: SandboxInventory,
        has_rule: bool,
    ) -> Self {
        let before = Before::new(survey, rules.ecosystem, &plan);
        let protocol = rules.ecosystem.protocol();
        let requested = plan
            .specs
            .iter()
            .filter_map(|spec| protocol.dependency(spec, &before.platform))
            .collect();
        let (found_hidden, chosen) = Default::default();
        Self { rules: Arc::new(rules), plan, before, requested, has_rule, found_hidden, chosen }
    }

    /// Whether packages' install scripts and builds may run in the sandbox.
    pub fn permits_scripts(&self) -> bool {
        self.rules.permits_scripts()
    }

    /// Whether the store's bytecode can take the place of the installer's. It has none of what an installer builds.
    pub fn takes_stored_bytecode(&self) -> bool {
        !self.survey().module_folders.is_empty()
            && !self.permits_scripts()
            && self.plan.steps.iter().all(|step| step.program.is_none())
    }

    /// The folder that the sandbox's record has the install's packages under.
    pub fn folder(&self) -> &str {
        self.survey().environment().unwrap_or(&self.plan.folder)
    }

    /// What the sandbox said of itself before the install.
    pub fn survey(&self) -> &SandboxInventory {
        &self.before.survey
    }

    pub(crate) fn protocol(&self) -> &'static dyn Protocol {
        self.rules.ecosystem.protocol()
    }

    /// Reads a spec, unless the sandbox's platform does not need it.
    pub(crate) fn dependency(&self, text: &str) -> Option<Dependency> {
        self.protocol().dependency(text, &self.before.platform)
    }

    pub(crate) fn is_requested(&self, name: &str) -> bool {
        self.requested.iter().any(|wanted| wanted.name == name)
    }

    /// Specs that the agent may have asked for, beside the request: a manifest's, and for a command the names in `allow` and those that are there.
    /// An installer with a lock file asks for a dependency before what needs it.
    pub(crate) fn possible_requests(&self) -> impl Iterator<Item = &String> {
        let allow = self.rules.policy.allow.as_ref().filter(|_| self.plan.is_command);
        let listed = allow
            .and_then(|allow| allow.entries(self.rules.ecosystem.name()))
            .into_iter()
            .flatten();
        let listed = listed.map(|entry| &entry.written).filter(|name| !name.contains(['*', '?']));
        let present = self.before.versions.keys().filter(|_| self.plan.is_command);
        self.survey().manifest.iter().chain(listed).chain(present)
    }

    /// How the page of `name` is filtered by the policy alone.
    pub(crate) fn reading(&self, name: &str) -> Reading {
        Reading::new(&self.rules, name, Arc::clone(&self.before.platform))
    }

    pub(crate) fn limits_names(&self) -> bool {
        let allow = self.rules.policy.allow.as_ref();
        self.has_rule
            || self.rules.policy.approver.is_some()
            || allow.is_some_and(|allow| allow.entries(self.rules.ecosystem.name()).is_some())
    }

    /// The specs of `name` that the agent could have asked for, as far as `allow` and the approver go: the name alone,
    /// and for the operator's rule to choose from, pinned to each of `versions`.
    ///
    /// An approver's yes covers any version of a name that `is_dependency` of what it approved, as an override needs.
    pub(crate) fn permitted_specs(
        &self,
        name: &str,
        versions: &[&str],
        is_dependency: bool,
    ) -> Vec<String> {
        let ecosystem = self.rules.ecosystem;
        let is_approved = || {
            let mut others =
                self.plan.others_to_approve().filter_map(|spec| ecosystem.parse_spec(spec).ok());
            is_dependency || others.any(|spec| ecosystem.normalise(spec.name) == name)
        };
        if self.rules.policy.allow.iter().any(|allow| !allow.allows(ecosystem, name))
            || (self.rules.policy.approver.is_some() && !is_approved())
        {
            return Vec::new();
        }
        let mut specs = vec![name.to_owned()];
        if !self.has_rule {
            return specs;
        }
        specs.extend(versions.iter().take(MAX_PINS).map(|version| ecosystem.pin(name, version)));
        specs.retain(|spec| validate(&[spec], ecosystem.name()).is_ok());
        specs
    }

    /// The versions of `name` that were hidden once their files had been read.
    pub(crate) fn found_hidden(&self, name: &str) -> HashMap<String, Hide> {
        lock(&self.found_hidden).get(name).cloned().unwrap_or_default()
    }

    pub(crate) fn hide(&self, name: &str, version: &str, why: Hide) {
        lock(&self.found_hidden)
            .entry(name.to_owned())
            .or_default()
            .insert(version.to_owned(), why);
    }

    /// Notes that the installer has asked for a file of this release, and says whether that is new.
    pub(crate) fn choose(&self, name: &str, version: &str) -> bool {
        lock(&self.chosen).entry(name.to_owned()).or_default().insert(version.to_owned())
    }

    pub(crate) fn chosen(&self, name: &str) -> IndexSet<String> {
        lock(&self.chosen).get(name).cloned().unwrap_or_default()
    }
}
