//! A package's page: fetched, filtered, and kept on disk for as long as the installer runs.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use indexmap::IndexMap;
use url::Url;

use super::advisories::{Lookup, Unread, note_clean_releases};
use super::download::Fetcher;
use super::filter::{PageFilter, ReleaseFilter};
use super::index::{Index, StoredPage};
use super::refusal::Refusal;
use super::store::{PageFile, Section};
use super::{Install, Run, lock};
use crate::ecosystems::plan::{Lock, Strictness};
use crate::ecosystems::registry::{Hide, Page, Platform, RegistryFile, Release};

/// What a page costs in memory once it is stored, beside its address.
const LISTING_BYTES: usize = 500;

/// A filtered page.
pub(super) struct Listing {
    pub index: Arc<Index>,
    /// What the addresses of its files are relative to.
    pub base: Url,
    pub bodies: Vec<(&'static str, Section)>,
    pub has_hidden: bool,
    pub has_kept: bool,
    /// A line for each file: its name, a space, and its JSON.
    files: Section,
    releases: Section,
}

impl Listing {
    fn store(page: Page, index: Arc<Index>, store: &PageFile) -> Result<Self, Refusal> {
        let mut bodies = Vec::new();
        for (kind, body) in page.bodies {
            bodies.push((kind, store.add(&body)?));
        }
        let count = page.files.iter().filter(|file| file.hidden.is_some()).count();
        let has_hidden = count > 0;
        let has_kept = count < page.files.len();
        let releases = store
            .add(&serde_json::to_vec(&releases(&page.files)).map_err(std::io::Error::from)?)?;
        let mut lines = Vec::new();
        for file in page.files {
            lines.extend(file.filename.bytes().chain(*b" "));
            // As a string within the JSON, nothing from the registry can end the line.
            serde_json::to_writer(&mut lines, &file).map_err(std::io::Error::from)?;
            lines.push(b'\n');
        }
        Ok(Self {
            index,
            base: page.base,
            bodies,
            has_hidden,
            has_kept,
            files: store.add(&lines)?,
            releases,
        })
    }
}

/// Each version, as its best file stands for it: one that is usable, then kept, then last.
pub(super) fn releases(files: &[RegistryFile]) -> Vec<Release> {
    let rank = |file: &RegistryFile| (file.is_usable, file.hidden.is_none());
    let mut best: IndexMap<&str, &RegistryFile> = IndexMap::new();
    for file in files {
        let standing = best.entry(&file.version).or_insert(file);
        if rank(file) >= rank(standing) {
            *standing = file;
        }
    }
    let release = |file: &RegistryFile| Release {
        version: file.version.clone(),
        filename: file.filename.clone(),
        is_usable: file.is_usable,
        is_discouraged: file.is_discouraged,
        tags: file.tags.clone(),
        hidden: file.hidden.clone(),
    };
    best.into_values().map(release).collect()
}

/// What a page is filtered by, in a form that can move to a blocking thread.
#[derive(Clone)]
pub(super) struct Reading {
    pub rules: Arc<ReleaseFilter>,
    pub name: String,
    pub platform: Arc<Platform>,
    pub address: String,
    pub found_hidden: HashMap<String, Hide>,
    pub lock: Option<(Arc<Lock>, Strictness)>,
    pub no_build: Option<Hide>,
    pub advisories: Option<Unread>,
    pub serves_skeletons: bool,
}

impl Reading {
    /// By the policy alone, with no advisories.
    pub fn new(rules: &Arc<ReleaseFilter>, name: &str, platform: Arc<Platform>) -> Self {
        let (address, found_hidden, lock, no_build, advisories) = Default::default();
        Self {
            rules: Arc::clone(rules),
            name: name.to_owned(),
            platform,
            address,
            found_hidden,
            lock,
            no_build,
            advisories,
            serves_skeletons: false,
        }
    }

    /// The same, with the advisories of `lookup` if there is one.
    pub async fn with_advisories(self, lookup: Option<&Lookup>) -> Result<Self, Refusal> {
        let Some(lookup) = lookup else { return Ok(self) };
        Ok(Self { advisories: Some(lookup.find(&self.name).await?), ..self })
    }
}

impl Install {
    pub(super) async fn reading(&self, name: &str) -> Result<Reading, Refusal> {
        let reading = Reading::new(&self.rules, name, Arc::clone(&self.before.platform));
        reading.with_advisories(self.advisories.as_deref()).await
    }
}

impl Fetcher {
    /// Filters a page of `index`, with dates from its `dates_from` if it lacks any, and hands it to `then`.
    pub async fn read_page<T: Send + 'static>(
        &self,
        index: &Index,
        page: StoredPage,
        reading: Reading,
        then: impl Fn(Page) -> Result<T, Refusal> + Clone + Send + 'static,
    ) -> Result<T, Refusal> {
        let protocol = self.protocol;
        let require_hashes = index.require_hashes;
        let read = |dated: Option<StoredPage>, may_borrow: bool| {
            let page = page.clone();
            let reading = reading.clone();
            let then = then.clone();
            let ended = self.work.ended.clone();
            let cost = page.cost()
                + dated.as_ref().map_or(0, StoredPage::cost)
                + reading.advisories.as_ref().map_or(0, Unread::cost);
            self.work.read(cost, move || {
                let Reading { rules, name, platform, address, found_hidden, lock, no_build, advisories, serves_skeletons } = reading;
                let lock = lock.as_ref().map(|(lock, strictness)| (lock.as_ref(), *strictness));
                let mut filter = PageFilter { address: &address, found_hidden, lock, no_build, serves_skeletons, ..PageFilter::new(&rules, &name, &platform, require_hashes) };
                let parse = |page: &StoredPage, filter: &PageFilter<'_>| {
                    let raw = page.load(&ended)?;
                    if let Some(reason) = protocol.page_refusal(&raw) {
                        return Err(Refusal::Unusable(reason));
                    }
                    protocol.read_page(&name, raw, filter).ok_or_else(|| {
                        Refusal::failure("the registry's page for it cannot be read, or lists over 100,000 files, or has too much text to serve")
                    })
                };
                for file in dated.map(|dated| parse(&dated, &filter)).transpose()?.into_iter().flat_map(|dated| dated.files) {
                    filter.dates.extend(file.hashes.into_iter().filter_map(|hash| Some((hash, file.published?))));
                }
                filter.advisories = advisories.as_ref().map(Unread::read).transpose()?;
                filter.first_published.take();
                let mut filtered = parse(&page, &filter)?;
                if may_borrow && filter.lacks_dates.get() {
                    return Ok(None);
                }
                // The project's age is known only once all its files have been seen.
                filter.young_project = rules.by_project_age(filter.first_published.get());
                if filter.young_project.is_some() {
                    drop(filtered);
                    filtered = parse(&page, &filter)?;
                }
                note_clean_releases(&mut filtered.files, protocol);
                then(filtered).map(Some)
            })
        };
        let mut done = read(None, index.dates_from.is_some()).await?;
        if let (None, Some(dates)) = (&done, &index.dates_from) {
            // With no age rule the dates are only passed on, so an install does not wait for them.
            let is_needed = reading.rules.policy.needs_dates();
            let dated = match self.page(dates, &protocol.page_path(&reading.name), is_needed).await
            {
                Err(Refusal::Failure(cause)) if is_needed => {
                    return Err(Refusal::Failure(format!("at dates_from, {cause}")));
                }
                fetched => fetched.ok().flatten(),
            };
            done = read(dated, false).await?;
        }
        done.ok_or(Refusal::NotFound)
    }

    /// The file called `filename`, hidden or not.
    pub async fn file_in(
        &self,
        listing: &Listing,
        filename: &str,
    ) -> Result<RegistryFile, Refusal> {
        let lines = listing.files.reader(&self.work.ended);
        let prefix = format!("{filename} ");
        let find = move || {
            for line in BufReader::with_capacity(64 * 1024, lines).split(b'\n') {
                if let Some(json) = line?.strip_prefix(prefix.as_bytes()) {
                    return serde_json::from_slice(json).map_err(|_| Refusal::NotListed);
                }
            }
            Err(Refusal::NotListed)
        };
        self.work.stream(find).await
    }

    /// Hands the page's releases, oldest first, to `then`.
    pub async fn with_releases<T: Send + 'static>(
        &self,
        listing: &Listing,
        then: impl FnOnce(&[Release]) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let mut json = listing.releases.reader(&self.work.ended);
        let read = move || {
            let releases: Vec<_> = serde_json::from_slice(&json.read_up_to(u64::MAX)?)
                .map_err(std::io::Error::from)?;
            Ok(then(&releases))
        };
        self.work.read(4 * listing.releases.length, read).await
    }
}

impl Run {
    /// The filtered page of `name`. It is fetched once, and the caller has checked that it may be.
    pub(super) async fn listing(&self, name: &str) -> Result<Arc<Listing>, Refusal> {
        if let Some(entry) = self.install.rules.denial(name, None) {
            return Err(Refusal::Hidden(None, Hide::Denied(entry)));
        }
        let cell = {
            let mut pages = lock(&self.pages);
            if !pages.contains_key(name) {
                self.allowance.charge(LISTING_BYTES)?;
            }
            Arc::clone(pages.entry(name.to_owned()).or_default())
        };
        cell.get_or_init(|| self.fetch_listing(name)).await.clone()
    }

    /// The page of `name`, if it has been fetched.
    pub(super) fn known_listing(&self, name: &str) -> Option<Arc<Listing>> {
        lock(&self.pages).get(name)?.get()?.clone().ok()
    }

    async fn fetch_listing(&self, name: &str) -> Result<Arc<Listing>, Refusal> {
        let install = &self.install;
        let _slot = self.page_slots.acquire().await;
        let (found, reading) = tokio::join!(install.fetcher.find_page(name), install.reading(name));
        let (reading, (index, page)) = (reading?, found?);
        let reading = Reading {
            address: self.address.get().cloned().unwrap_or_default(),
            found_hidden: lock(&install.found_hidden).get(name).cloned().unwrap_or_default(),
            lock: Some((Arc::clone(&install.plan.lock), self.step.strictness)),
            no_build: install.builds.refusal(name),
            serves_skeletons: install.parcels.is_some(),
            ..reading
        };
        let store = Arc::clone(&self.store);
        let own = Arc::clone(&index);
        let scope = self.scope.clone();
        let protocol = install.fetcher.protocol;
        let advisories = install.advisories.clone();
        let keep = move |mut page: Page| {
            // The newest release is the likeliest to be picked.
            if let Some(advisories) = &advisories
                && let Some(newest) = page.files.iter().rfind(|file| file.hidden.is_none())
            {
                advisories.prefetch_needs(&protocol.listed_dependencies(newest));
            }
            if let Some(scope) = &scope {
                lock(scope).mention(std::mem::take(&mut page.mentions))?;
            }
            Listing::store(page, Arc::clone(&own), &store)
        };
        let listing = install.fetcher.read_page(&index, page, reading, keep).await?;
        self.allowance.charge(listing.base.as_str().len())?;
        Ok(Arc::new(listing))
    }
}
