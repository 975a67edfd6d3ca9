//! Fetches and filters each page once for a run.

use std::sync::Arc;

use super::run::Run;
use crate::ecosystems::recipe::{Recipe, Source};
use crate::ecosystems::registry::{Hide, Layout, Page};
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::listing::Listing;
use crate::gateway::vet::page::Reading;
use crate::sync::lock;

/// What a page costs in memory once it is stored, beside its address.
const LISTING_BYTES: usize = 500;

impl Run {
    /// The filtered page of `name`. It is fetched once, and the caller has checked that it may be.
    pub(super) async fn listing(&self, name: &str) -> Result<Arc<Listing>, Refusal> {
        if let Some(entry) = self.needs.vetting.rules.denial(name, None) {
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

    /// What the file called `filename` is built from, if this run has served a page that lists it.
    pub async fn source_of(&self, recipe: &dyn Recipe, filename: &str) -> Option<Source> {
        let listing = self.known_listing(&recipe.package_of(filename))?;
        let file = self.install.fetcher.file_in(&listing, filename).await.ok()?;
        recipe.source(&file, &listing.base)
    }

    async fn fetch_listing(&self, name: &str) -> Result<Arc<Listing>, Refusal> {
        let (install, vetting) = (&self.install, &self.needs.vetting);
        let _slot = self.page_slots.acquire().await;
        let (found, reading) = tokio::join!(
            install.fetcher.find_page(name, &vetting.before.platform),
            install.reading(name)
        );
        let (reading, (index, page)) = (reading?, found?);
        let reading = Reading {
            address: self.address.get().cloned().unwrap_or_default(),
            found_hidden: vetting.found_hidden(name),
            lock: Some(Arc::clone(&vetting.plan.lock)),
            locked_addresses: Arc::clone(&vetting.before.addresses),
            no_build: install.builds.refusal(name),
            keeps_addresses: vetting.plan.is_command,
            ..reading
        };
        let store = Arc::clone(&self.store);
        let own = Arc::clone(&index);
        let needs = Arc::clone(&self.needs);
        let protocol = install.fetcher.protocol;
        let advisories = install.advisories.clone();
        let keep = move |page: Page| {
            // The newest release is the likeliest to be picked.
            if let Some(advisories) = &advisories
                && let Some(newest) = page.files.iter().rfind(|file| file.hidden.is_none())
            {
                advisories.prefetch_needs(&protocol.listed_dependencies(newest));
            }
            // A catalogue's pages count only once they are reached from what is permitted.
            if matches!(protocol.layout(), Layout::Pages(_)) {
                needs.mention(&page.mentions)?;
            }
            Listing::store(page, Arc::clone(&own), &store)
        };
        let listing = install.fetcher.read_page(&index, page, reading, keep).await?;
        self.allowance.charge(listing.base.as_str().len())?;
        Ok(Arc::new(listing))
    }
}
