//! One run of the installer: what it is served, and what its files turn out to need.
//!
//! A release that needs a URL is known only once it has been read. It is then hidden, and the
//! installer is run again, as if the registry had never listed it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use indexmap::IndexSet;
use tokio::sync::{OnceCell, Semaphore};

use super::budget::Allowance;
use super::graph::{Direct, Graph, Owner};
use super::pages::Listing;
use super::receipt::{Installed, Origin, Served};
use super::refusal::Refusal;
use super::store::{PageFile, Section};
use super::{Install, lock};
use crate::ecosystems::plan::Step;
use crate::ecosystems::registry::{Contents, Dependency, Hide, Route};
use crate::text;

const CONCURRENT_PAGES: usize = 16;
const MAX_REFUSALS: usize = 4096;

type Loaded = Result<Arc<Listing>, Refusal>;

/// The proxy for one run of an installer.
pub struct Run {
    pub(super) install: Arc<Install>,
    pub(super) step: Step,
    /// Where the sandbox reaches the gateway.
    pub(super) address: OnceLock<String>,
    pub(super) allowance: Arc<Allowance>,
    pub(super) store: Arc<PageFile>,
    pub(super) pages: Mutex<HashMap<String, Arc<OnceCell<Loaded>>>>,
    pub(super) page_slots: Semaphore,
    /// What the installer will want, going by the sandbox's word too. It can only narrow what is served.
    pub(super) wanted: Arc<Mutex<Graph>>,
    /// What is truly needed, going by the registry alone. `None` if no rule limits names.
    pub(super) scope: Option<Arc<Mutex<Graph>>>,
    /// Held while the scope is worked out, so that requests which come together share the work.
    pub(super) widening: tokio::sync::Mutex<bool>,
    pub(super) refusals: Mutex<IndexSet<(String, Refusal)>>,
    /// Set once the installer is bound to follow a URL if it goes on. Nothing more is then served.
    stopped: Arc<AtomicBool>,
    has_hidden_more: AtomicBool,
}

impl Install {
    /// Prepares a run of the installer for `step`.
    pub async fn start(self: &Arc<Self>, step: Step) -> Arc<Run> {
        let protocol = self.fetcher.protocol;
        let allowance = self.fetcher.work.allowance();
        let graph = || Arc::new(Mutex::new(Graph::new(protocol, Arc::clone(&allowance))));
        let run = Run {
            install: Arc::clone(self),
            step,
            address: OnceLock::new(),
            store: Arc::new(PageFile::new(Arc::clone(&self.fetcher.cache))),
            pages: Mutex::default(),
            page_slots: Semaphore::new(CONCURRENT_PAGES),
            wanted: graph(),
            scope: self.limits_names().then(graph),
            widening: tokio::sync::Mutex::default(),
            refusals: Mutex::default(),
            stopped: Arc::default(),
            has_hidden_more: AtomicBool::new(false),
            allowance,
        };
        if let Err((name, refusal)) = run.seed().await.and(run.ask_advisories().await) {
            run.note(&name, &refusal);
            run.stopped.store(true, Ordering::Relaxed);
        }
        Arc::new(run)
    }
}

impl Run {
    /// Whether the installer must not even start, as when an installed package's extra needs a URL.
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }

    /// Whether the install must fail even if the installer made do without what was refused.
    pub fn must_fail(&self) -> bool {
        self.install.advisory_failure().is_some()
    }

    /// Whether another run would be served differently, and so might do better.
    pub async fn should_rerun(&self, has_failed: bool) -> bool {
        !self.must_fail()
            && ((has_failed && self.has_hidden_more.load(Ordering::Relaxed))
                || self.has_refused_too_early().await)
    }

    /// Finds out whether the source of advisories works, before the installer starts.
    async fn ask_advisories(&self) -> Result<(), (String, Refusal)> {
        let (install, Some(lookup)) = (&self.install, &self.install.advisories) else {
            return Ok(());
        };
        let requested = || install.requested.iter().map(|wanted| wanted.name.clone());
        lookup.prefetch(requested());
        // Where names are limited, the sandbox's word alone must not send one out.
        if self.scope.is_none() {
            let ecosystem = install.rules.ecosystem;
            let locked = install.survey().locked.iter();
            // One with no version is a link to a folder of the project's own.
            lookup.prefetch(
                locked
                    .filter(|(_, version)| !version.is_empty())
                    .map(|(name, _)| ecosystem.normalise(name)),
            );
        }
        let Some(name) = requested().find(|name| lookup.covers(name)) else { return Ok(()) };
        lookup.find(&name).await.map(drop).map_err(|refusal| (name, refusal))
    }

    /// Tells the graphs what is asked for, and what the sandbox says that it has.
    async fn seed(&self) -> Result<(), (String, Refusal)> {
        let install = Arc::clone(&self.install);
        let wanted = Arc::clone(&self.wanted);
        let scope = self.scope.clone();
        let seed = move || {
            let before = &install.before;
            let mut wanted = lock(&wanted);
            let mut direct = None;
            let parse = |text: &String| install.fetcher.protocol.dependency(text, &before.platform);
            for package in &before.survey.installed {
                if let Some(requires) = &package.requires {
                    let name = install.rules.ecosystem.normalise(&package.name);
                    let owner = Owner { name, version: package.version.clone(), is_claimed: true };
                    wanted.describe(owner, requires.iter().filter_map(parse).collect(), false)?;
                }
            }
            for dependency in install
                .requested
                .iter()
                .cloned()
                .chain(before.survey.manifest.iter().filter_map(parse))
                .chain(
                    install
                        .plan
                        .constraints
                        .iter()
                        .filter_map(parse)
                        .map(|limit| Dependency { is_passive: true, ..limit }),
                )
            {
                direct = wanted.want(dependency)?.or(direct);
            }
            for (scope, dependency) in scope
                .iter()
                .flat_map(|scope| install.requested.iter().map(move |wanted| (scope, wanted)))
            {
                lock(scope).want(dependency.clone())?;
            }
            if let Some(scope) = &scope {
                lock(scope).mention(install.plan.looked_up.clone())?;
                for dependency in install.plan.approved_earlier.iter().filter_map(parse) {
                    lock(scope).want(dependency)?;
                }
            }
            Ok(direct)
        };
        match self.install.fetcher.work.read(0, seed).await {
            Ok(None) => Ok(()),
            Ok(Some(Direct(owner, why))) => {
                Err((owner.name.clone(), Refusal::Hidden(Some(owner.version.clone()), why)))
            }
            Err(refusal) => Err(("the sandbox".into(), refusal)),
        }
    }

    pub(super) fn note(&self, name: &str, refusal: &Refusal) {
        let mut refusals = lock(&self.refusals);
        if refusals.len() < MAX_REFUSALS {
            refusals.insert((name.to_owned(), refusal.clone()));
        }
    }

    /// The content type and the bytes of what `route` asks for. `accept` is the request's header.
    pub(super) async fn answer(
        &self,
        route: &Route,
        accept: &str,
        is_download: bool,
    ) -> Result<(&'static str, Section), Refusal> {
        let install = &self.install;
        let name = route.name.as_str();
        if let Some(entry) = install.rules.denial(name, None) {
            return Err(Refusal::Hidden(None, Hide::Denied(entry)));
        } else if let Some(failure) = install.advisory_failure() {
            return Err(failure.clone());
        }
        self.admit(name, None).await?;
        let listing = self.listing(name).await?;
        let Some(filename) = &route.filename else {
            let mut bodies = listing.bodies.iter();
            let body = bodies.clone().rfind(|(kind, _)| accept.contains(kind)).or(bodies.next());
            return body
                .filter(|_| listing.has_kept || !listing.has_hidden)
                .cloned()
                .ok_or(Refusal::NothingLeft);
        };
        let file = install.fetcher.file_in(&listing, filename).await?;
        let hidden = file
            .hidden
            .clone()
            .or_else(|| lock(&install.found_hidden).get(name)?.get(&file.version).cloned());
        if let Some(why) = hidden {
            return Err(Refusal::Hidden(Some(file.version), why));
        } else if route.is_metadata {
            let mut contents = install.read_metadata(name, &listing, &file).await;
            let metadata = contents.as_mut().ok().and_then(|contents| contents.metadata.take());
            self.inspect(name, &file.version, contents).await?;
            let store = Arc::clone(&self.store);
            let stored = install
                .fetcher
                .work
                .stream(move || store.add(&metadata.ok_or(Refusal::NotListed)?));
            return Ok(("text/plain", stored.await?));
        }
        if lock(&install.chosen).entry(name.to_owned()).or_default().insert(file.version.clone()) {
            install.allowance.charge(200)?;
        }
        self.admit(name, Some(&file.version)).await?;
        let verified = install.obtain(name, &listing, &file, !is_download).await;
        let contents = match &verified {
            Ok(verified) => install.read(&file, Some(&verified.content)).await,
            Err(refusal) => Err(refusal.clone()),
        };
        let needed = contents.iter().flat_map(|contents| &contents.dependencies);
        let needed =
            needed.filter(|dependency| dependency.only_with.is_empty() && !dependency.is_passive);
        let dependencies =
            IndexSet::<_>::from_iter(needed.map(|dependency| dependency.name.clone()));
        let bundled = self.inspect(name, &file.version, contents).await?;
        let verified = verified?;
        let skeleton = if is_download { self.skeleton(name, &file, &verified).await } else { None };
        if is_download {
            let origin = Origin {
                index: listing.index.base.to_string(),
                file: file.archive.clone().unwrap_or(file.filename),
                dependencies: Vec::from_iter(dependencies),
            };
            let line = Installed {
                name: name.to_owned(),
                version: file.version,
                hash: verified.digest.to_string(),
                built: file.archive.is_some(),
            };
            install.note_served(Served { line, origin, bundled, has_scripts: file.has_scripts })?;
        }
        Ok(("application/octet-stream", skeleton.unwrap_or(verified.content)))
    }

    /// Why advisories hide a release for what it carries inside itself, if they do.
    async fn check_advisories(&self, contents: &Contents) -> Result<Option<Hide>, Refusal> {
        let Some(lookup) = &self.install.advisories else { return Ok(None) };
        lookup.prefetch(contents.bundled.iter().map(|(name, _)| name.clone()));
        lookup.prefetch_needs(&contents.dependencies);
        for (name, version) in &contents.bundled {
            let release = text::name(&format!("{name}@{version}"));
            let version = version.clone();
            let name = self.install.rules.ecosystem.normalise(name);
            if let Some(flagged) = lookup.with(&name, move |all| all.against(&version)).await? {
                return Ok(Some(Hide::BundlesAdvisory(release, flagged)));
            }
        }
        Ok(None)
    }

    /// Learns what a release needs, and hides it if that is forbidden. Returns the packages inside it.
    async fn inspect(
        &self,
        name: &str,
        version: &str,
        contents: Result<Contents, Refusal>,
    ) -> Result<Vec<(String, String)>, Refusal> {
        let owner = Arc::new(Owner {
            name: name.to_owned(),
            version: version.to_owned(),
            is_claimed: false,
        });
        let rules = Arc::clone(&self.install.rules);
        let wanted = Arc::clone(&self.wanted);
        let scope = self.scope.clone();
        let stopped = Arc::clone(&self.stopped);
        let flagged = match &contents {
            Ok(contents) => self.check_advisories(contents).await?,
            Err(_) => None,
        };
        let inspect = move || {
            let Contents { dependencies, bundled, .. } = match contents {
                Err(Refusal::Hidden(_, why)) => return Ok(Err(Direct(owner, why))),
                contents => contents?,
            };
            let denied = bundled
                .iter()
                .find_map(|(name, version)| rules.denial(name, Some(version)))
                .map(Hide::BundlesDenied)
                .or(flagged);
            let always = dependencies.iter().filter(|dependency| dependency.only_with.is_empty());
            if let Some(why) =
                denied.or_else(|| always.clone().find_map(|dependency| dependency.hide_reason()))
            {
                return Ok(Err(Direct(owner, why)));
            } else if stopped.load(Ordering::Relaxed) {
                return Err(Refusal::NothingLeft);
            }
            if let Some(scope) = scope {
                lock(&scope).describe(Owner::clone(&owner), dependencies.clone(), false)?;
            }
            let described = lock(&wanted).describe(Owner::clone(&owner), dependencies, true);
            if !matches!(described, Ok(None)) {
                // The graph reports each thing once, so a second request for this file would pass.
                stopped.store(true, Ordering::Relaxed);
            }
            Ok(match described? {
                None => Ok(bundled),
                // An installed package cannot be hidden, so what needs its extra is.
                Some(Direct(holder, why)) => {
                    Err(Direct(if holder.is_claimed { owner } else { holder }, why))
                }
            })
        };
        let Direct(holder, why) = match self.install.fetcher.work.read(0, inspect).await? {
            Ok(bundled) => return Ok(bundled),
            Err(direct) => direct,
        };
        lock(&self.install.found_hidden)
            .entry(holder.name.clone())
            .or_default()
            .insert(holder.version.clone(), why.clone());
        self.has_hidden_more.store(true, Ordering::Relaxed);
        self.note(&holder.name, &Refusal::Hidden(Some(holder.version.clone()), why));
        Err(Refusal::NothingLeft)
    }
}
