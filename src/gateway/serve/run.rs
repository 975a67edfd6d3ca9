//! One run of the installer: what it is served, and what its files turn out to need.
//!
//! A release that needs a URL is known only once it has been read. It is then hidden, and the
//! installer is run again, as if the registry had never listed it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use indexmap::IndexSet;
use tokio::sync::{OnceCell, Semaphore};

use super::install::Install;
use super::remembered::Transcript;
use crate::ecosystems::registry::{Contents, Hide, RegistryFile, Release, Route};
use crate::gateway::budget::Allowance;
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::files::Verified;
use crate::gateway::upstream::listing::Listing;
use crate::gateway::upstream::store::{PageFile, Section};
use crate::gateway::vet::graph::Direct;
use crate::gateway::vet::needs::{Inspected, Needs};
use crate::gateway::vet::receipt::{Installed, Origin, Served};
use crate::sync::lock;
use crate::text;

const CONCURRENT_PAGES: usize = 16;
const MAX_REFUSALS: usize = 4096;

type Loaded = Result<Arc<Listing>, Refusal>;

/// A file that the rules permit.
pub(super) struct Vetted(Served);

/// The proxy for one run of an installer.
pub struct Run {
    pub(super) install: Arc<Install>,
    /// The address of the index, as the installer knows it.
    pub(super) address: OnceLock<String>,
    pub(super) allowance: Arc<Allowance>,
    pub(super) store: Arc<PageFile>,
    pub(super) pages: Mutex<HashMap<String, Arc<OnceCell<Loaded>>>>,
    /// The names whose pages the installer has itself asked for.
    pub(super) asked: Mutex<HashSet<String>>,
    pub(super) page_slots: Semaphore,
    /// The pages that a catalogue is made of.
    pub(super) closure: OnceCell<Result<Arc<[Section]>, Refusal>>,
    /// The names that those mention and that have no page, which matters only if the installer needed one.
    pub(super) passed_over: Mutex<Vec<(String, Refusal)>>,
    pub(super) needs: Arc<Needs>,
    /// Held while the scope is worked out, so that requests which come together share the work.
    pub(super) widening: tokio::sync::Mutex<bool>,
    pub(super) refusals: Mutex<IndexSet<(String, Refusal)>>,
    /// `None` if the run cannot be remembered.
    pub(super) transcript: Mutex<Option<Transcript>>,
    has_hidden_more: AtomicBool,
}

impl Install {
    /// Prepares a run of the installer.
    pub async fn start(self: &Arc<Self>) -> Arc<Run> {
        let allowance = self.fetcher.work.allowance();
        let run = Run {
            install: Arc::clone(self),
            address: OnceLock::new(),
            store: Arc::new(PageFile::new(Arc::clone(&self.fetcher.cache))),
            pages: Mutex::default(),
            asked: Mutex::default(),
            page_slots: Semaphore::new(CONCURRENT_PAGES),
            closure: OnceCell::new(),
            passed_over: Mutex::default(),
            needs: Arc::new(Needs::new(Arc::clone(&self.vetting), &allowance)),
            widening: tokio::sync::Mutex::default(),
            refusals: Mutex::default(),
            transcript: Mutex::new(self.vetting.survey().state.as_ref().map(|_| Transcript::new())),
            has_hidden_more: AtomicBool::new(false),
            allowance,
        };
        if let Err((name, refusal)) = run.seed().await.and(run.ask_advisories().await) {
            run.note(&name, &refusal);
            run.needs.stop();
        }
        Arc::new(run)
    }
}

impl Run {
    /// Whether the installer must not even start, as when an installed package's extra needs a URL.
    pub fn is_stopped(&self) -> bool {
        self.needs.is_stopped()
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
        let (vetting, Some(lookup)) = (&self.needs.vetting, &self.install.advisories) else {
            return Ok(());
        };
        let requested = || vetting.requested.iter().map(|wanted| wanted.name.clone());
        lookup.prefetch(requested());
        // Where names are limited, the sandbox's word alone must not send one out.
        if !self.needs.limits_names {
            let ecosystem = vetting.rules.ecosystem;
            let locked = vetting.survey().locked.iter();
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

    /// Runs `decision` off the async threads, since a graph can be large.
    pub(super) async fn decide<T: Send + 'static>(
        &self,
        decision: impl FnOnce(&Needs) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let needs = Arc::clone(&self.needs);
        self.install.fetcher.work.read(0, move || decision(&needs)).await
    }

    async fn seed(&self) -> Result<(), (String, Refusal)> {
        match self.decide(Needs::seed).await {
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

    /// The filtered page of `name`, if the installer may have it.
    pub(super) async fn permitted_listing(&self, name: &str) -> Loaded {
        if let Some(entry) = self.needs.vetting.rules.denial(name, None) {
            return Err(Refusal::Hidden(None, Hide::Denied(entry)));
        } else if let Some(failure) = self.install.advisory_failure() {
            return Err(failure.clone());
        }
        self.admit(name, None).await?;
        self.listing(name).await
    }

    /// The file called `filename`. A lock file may name an archive that is served only as what is built from it.
    pub(super) async fn file_in(
        &self,
        name: &str,
        listing: &Listing,
        filename: &str,
    ) -> Result<RegistryFile, Refusal> {
        let fetcher = &self.install.fetcher;
        let found = fetcher.file_in(listing, filename).await;
        if !matches!(found, Err(Refusal::NotListed)) {
            return found;
        }
        let archive = Some(filename.to_owned());
        let find = move |releases: &[Release]| {
            releases
                .iter()
                .find(|release| release.archive == archive)
                .map(|release| release.version.clone())
        };
        let version = fetcher.with_releases(listing, find).await?.ok_or(Refusal::NotListed)?;
        self.install.builds.note_wanted(name, &version);
        Err(Refusal::OnlyAsBuilt)
    }

    /// The content type and the bytes of what `route` asks for. `accept` is the request's header.
    pub(super) async fn answer(
        &self,
        route: &Route,
        accept: &str,
        is_download: bool,
    ) -> Result<(&'static str, Section), Refusal> {
        let (install, name) = (&self.install, route.name.as_str());
        let listing = self.permitted_listing(name).await?;
        let Some(filename) = &route.filename else {
            lock(&self.asked).insert(name.to_owned());
            let mut bodies = listing.bodies.iter();
            let body = bodies.clone().rfind(|(kind, _)| accept.contains(kind)).or(bodies.next());
            return body
                .filter(|_| listing.has_kept || !listing.has_hidden)
                .cloned()
                .ok_or(Refusal::NothingLeft);
        };
        let file = self.unhidden_file(name, &listing, filename).await?;
        if route.is_metadata {
            let mut contents = install.read_metadata(name, &listing, &file).await;
            let metadata = contents.as_mut().ok().and_then(|contents| contents.metadata.take());
            self.inspect(name, &file.version, contents).await?;
            self.transcribe(name, filename, None)?;
            let store = Arc::clone(&self.store);
            let stored = install
                .fetcher
                .work
                .stream(move || store.add(&metadata.ok_or(Refusal::NotListed)?));
            return Ok(("text/plain", stored.await?));
        }
        let is_findable = file.archive.is_none() && !file.hashes.is_empty();
        let (vetted, verified) = self.vet_file(name, &listing, file, !is_download).await?;
        if is_download {
            install.save_replaced(name, &verified.content).await?;
            if !is_findable || self.needs.vetting.before.versions(name).next().is_some() {
                lock(&self.transcript).take();
            }
            self.transcribe(name, filename, Some(&verified.digest))?;
            install.served.note_download(name, is_findable.then_some(verified.digest));
            self.note_served(vetted)?;
        }
        Ok(("application/octet-stream", verified.content))
    }

    /// The file called `filename`, unless a rule hides it.
    pub(super) async fn unhidden_file(
        &self,
        name: &str,
        listing: &Listing,
        filename: &str,
    ) -> Result<RegistryFile, Refusal> {
        let file = self.file_in(name, listing, filename).await?;
        let found = || self.needs.vetting.found_hidden(name).remove(&file.version);
        match file.hidden.clone().or_else(found) {
            Some(why) => Err(Refusal::Hidden(Some(file.version), why)),
            None => Ok(file),
        }
    }

    /// Verifies `file`, and holds what it needs and carries to the rules. With `hold`, it stays open for the next request.
    pub(super) async fn vet_file(
        &self,
        name: &str,
        listing: &Listing,
        file: RegistryFile,
        hold: bool,
    ) -> Result<(Vetted, Verified), Refusal> {
        let (install, vetting) = (&self.install, &self.needs.vetting);
        let key = || install.fetcher.protocol.version_key(&file.version);
        if file.archive.is_some() && !vetting.plan.lock.hashes(name, &key()).is_empty() {
            install.builds.note_wanted(name, &file.version);
        }
        if vetting.choose(name, &file.version) {
            install.allowance.charge(200)?;
        }
        self.admit(name, Some(&file.version)).await?;
        let verified = install.obtain(name, listing, &file, hold).await;
        let contents = match &verified {
            Ok(verified) => install.files.read(&file, Some(&verified.content)).await,
            Err(refusal) => Err(refusal.clone()),
        };
        let needed = contents.iter().flat_map(|contents| &contents.dependencies);
        let needed =
            needed.filter(|dependency| dependency.only_with.is_empty() && !dependency.is_passive);
        let dependencies =
            IndexSet::<_>::from_iter(needed.map(|dependency| dependency.name.clone()));
        let bundled = self.inspect(name, &file.version, contents).await?;
        let verified = verified?;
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
        Ok((Vetted(Served { line, origin, bundled, has_scripts: file.has_scripts }), verified))
    }

    pub(super) fn note_served(&self, Vetted(served): Vetted) -> Result<(), Refusal> {
        self.install.allowance.charge(served.size())?;
        self.install.served.note(served);
        Ok(())
    }

    /// Why advisories hide a release for what it carries inside itself, if they do.
    async fn check_advisories(&self, contents: &Contents) -> Result<Option<Hide>, Refusal> {
        let Some(lookup) = &self.install.advisories else { return Ok(None) };
        lookup.prefetch(contents.bundled.iter().map(|(name, _)| name.clone()));
        lookup.prefetch_needs(&contents.dependencies);
        for (name, version) in &contents.bundled {
            let release = text::name(&format!("{name}@{version}"));
            let version = version.clone();
            let name = self.needs.vetting.rules.ecosystem.normalise(name);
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
        let flagged = match &contents {
            Ok(contents) => self.check_advisories(contents).await?,
            Err(_) => None,
        };
        let (name, version) = (name.to_owned(), version.to_owned());
        let Direct(holder, why) = match self
            .decide(move |needs| needs.inspect(&name, &version, contents, flagged))
            .await?
        {
            Inspected::Clean(bundled) => return Ok(bundled),
            Inspected::Forbidden(direct) => direct,
        };
        self.needs.vetting.hide(&holder.name, &holder.version, why.clone());
        self.has_hidden_more.store(true, Ordering::Relaxed);
        self.note(&holder.name, &Refusal::Hidden(Some(holder.version.clone()), why));
        Err(Refusal::NothingLeft)
    }
}
