//! What one run of the installer needs, and so which names it is served where `allow`, the operator's rule or the
//! approver limits them: those that they permit, and the true dependencies of those.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::graph::{Direct, EVERY_EXTRA, Graph, Owner};
use super::vetting::Vetting;
use crate::ecosystems::registry::{Contents, Dependency, Hide, Layout};
use crate::gateway::budget::Allowance;
use crate::gateway::refusal::Refusal;
use crate::sync::lock;

/// One of the two graphs of a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum View {
    /// What the installer will want, going by the sandbox's word too. It can only narrow what is served.
    Wanted,
    /// What is truly needed, going by the registry alone.
    Scope,
}

/// What a release turned out to be, once it had been read.
#[derive(Debug, PartialEq, Eq)]
pub enum Inspected {
    /// It may be served, and has these packages inside it.
    Clean(Vec<(String, String)>),
    /// It, or a release that it leads to, must be hidden.
    Forbidden(Direct),
}

pub struct Needs {
    pub vetting: Arc<Vetting>,
    /// If not, the scope is everything, and its graph stays empty.
    pub limits_names: bool,
    wanted: Mutex<Graph>,
    scope: Mutex<Graph>,
    /// Set once the installer is bound to follow a URL if it goes on. Nothing more is then served.
    stopped: AtomicBool,
}

impl Needs {
    pub fn new(vetting: Arc<Vetting>, allowance: &Arc<Allowance>) -> Self {
        let graph = || Mutex::new(Graph::new(vetting.protocol(), Arc::clone(allowance)));
        let (wanted, scope) = (graph(), graph());
        Self {
            limits_names: vetting.limits_names(),
            vetting,
            wanted,
            scope,
            stopped: AtomicBool::new(false),
        }
    }

    pub fn graph(&self, view: View) -> MutexGuard<'_, Graph> {
        lock(match view {
            View::Wanted => &self.wanted,
            View::Scope => &self.scope,
        })
    }

    fn limited_scope(&self) -> Option<MutexGuard<'_, Graph>> {
        self.limits_names.then(|| lock(&self.scope))
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }

    /// Tells the graphs what is asked for, and what the sandbox says that it has. Gives what of that needs a URL.
    pub fn seed(&self) -> Result<Option<Direct>, Refusal> {
        let Vetting { plan, requested, rules, .. } = &*self.vetting;
        let survey = self.vetting.survey();
        let parse = |text: &String| self.vetting.dependency(text);
        let mut wanted = lock(&self.wanted);
        for package in &survey.installed {
            if let Some(requires) = &package.requires {
                let name = rules.ecosystem.normalise(&package.name);
                let owner = Owner { name, version: package.version.clone(), is_claimed: true };
                wanted.describe(owner, requires.iter().filter_map(parse).collect(), false)?;
            }
        }
        let listed = survey.manifest.iter().filter_map(parse);
        let limits = plan.constraints.iter().filter_map(parse);
        let limits = limits.map(|limit| Dependency { is_passive: true, ..limit });
        let mut direct = None;
        for dependency in requested.iter().cloned().chain(listed).chain(limits) {
            direct = wanted.want(dependency)?.or(direct);
        }
        if let Some(mut scope) = self.limited_scope() {
            scope.mention(&plan.looked_up)?;
            let others = plan.approved_earlier.iter().chain(&plan.standard_tools).filter_map(parse);
            for dependency in requested.iter().cloned().chain(others) {
                scope.want(dependency)?;
            }
        }
        Ok(direct)
    }

    /// Whether `version` of `name` is in scope. With none it is the page, which is also served if another page
    /// mentions it, since the installer's choice is not known yet.
    ///
    /// So is any file in a catalogue, where the files of one release differ in what they need and are fetched in any order.
    pub fn covers(&self, name: &str, version: Option<&str>) -> bool {
        let is_catalogued = matches!(self.vetting.protocol().layout(), Layout::Catalogue(_));
        let takes_mention =
            version.is_none() || (is_catalogued && !self.vetting.is_requested(name));
        self.limited_scope().is_none_or(|scope| {
            scope.needs(name, version) || (takes_mention && scope.is_mentioned(name))
        })
    }

    /// Notes names that a page mentions.
    pub fn mention(&self, names: &[String]) -> Result<(), Refusal> {
        self.limited_scope().map_or(Ok(()), |mut scope| scope.mention(names))
    }

    /// Whether `name` is in scope only because other packages need it.
    pub fn is_only_a_dependency(&self, name: &str) -> bool {
        let scope = lock(&self.scope);
        scope.needs(name, None) && scope.edges(name).all(|edge| edge.owner.is_some())
    }

    /// Adds to the scope a spec that the agent could have asked for. Says whether the platform needs it.
    pub fn permit(&self, spec: &str) -> Result<bool, Refusal> {
        let Some(mut dependency) = self.vetting.dependency(spec) else { return Ok(false) };
        // The agent could have asked for any extra, unless the operator's rule has a say in that.
        if self.vetting.plan.lacks_extras && !self.vetting.has_rule {
            dependency.extras = vec![EVERY_EXTRA.into()];
        }
        lock(&self.scope).want(dependency).map(|_| true)
    }

    /// Learns what a release needs. `flagged` is why advisories hide it for what it carries, if they do.
    pub fn inspect(
        &self,
        name: &str,
        version: &str,
        contents: Result<Contents, Refusal>,
        flagged: Option<Hide>,
    ) -> Result<Inspected, Refusal> {
        let owner = Owner { name: name.to_owned(), version: version.to_owned(), is_claimed: false };
        let forbid = |why| Ok(Inspected::Forbidden(Direct(Arc::new(owner.clone()), why)));
        let Contents { dependencies, bundled, .. } = match contents {
            Err(Refusal::Hidden(_, why)) => return forbid(why),
            contents => contents?,
        };
        let denied = bundled
            .iter()
            .find_map(|(name, version)| self.vetting.rules.denial(name, Some(version)));
        let mut always = dependencies.iter().filter(|dependency| dependency.only_with.is_empty());
        if let Some(why) = denied
            .map(Hide::BundlesDenied)
            .or(flagged)
            .or_else(|| always.find_map(Dependency::hide_reason))
        {
            return forbid(why);
        } else if self.is_stopped() {
            return Err(Refusal::NothingLeft);
        }
        if let Some(mut scope) = self.limited_scope() {
            scope.describe(owner.clone(), dependencies.clone(), false)?;
            if self.vetting.plan.resolves_for_all {
                scope.mention(&Vec::from_iter(
                    dependencies.iter().map(|needed| needed.name.clone()),
                ))?;
            }
        }
        let described = lock(&self.wanted).describe(owner.clone(), dependencies, true);
        if !matches!(described, Ok(None)) {
            // The graph reports each thing once, so a second request for this file would pass.
            self.stop();
        }
        match described? {
            None => Ok(Inspected::Clean(bundled)),
            // An installed package cannot be hidden, so what needs its extra is.
            Some(Direct(holder, why)) if holder.is_claimed => forbid(why),
            Some(direct) => Ok(Inspected::Forbidden(direct)),
        }
    }
}
