//! A package's page once it has been filtered, kept on disk for as long as the installer runs.

use std::io::{BufRead, BufReader};
use std::sync::Arc;

use url::Url;

use super::advisories::Lookup;
use super::download::Fetcher;
use super::index::{Index, StoredPage};
use super::store::{PageFile, Section};
use crate::ecosystems::registry::{Page, RegistryFile, Release};
use crate::gateway::refusal::Refusal;
use crate::gateway::vet::advisories::Unread;
use crate::gateway::vet::page::{Dates, Reading, releases};

/// A filtered page.
pub struct Listing {
    pub index: Arc<Index>,
    /// What the addresses of its files are relative to.
    pub base: Url,
    pub bodies: Vec<(&'static str, Section)>,
    pub has_hidden: bool,
    pub has_kept: bool,
    /// A line for each file: its name, a space, and its JSON.
    files: Section,
    releases: Section,
    /// The names that it mentions, one on each line.
    mentions: Section,
}

impl Listing {
    pub fn store(page: Page, index: Arc<Index>, store: &PageFile) -> Result<Self, Refusal> {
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
            mentions: store.add(page.mentions.join("\n").as_bytes())?,
            releases,
        })
    }
}

impl Reading {
    /// The same, with the advisories of `lookup` if there is one.
    pub async fn with_advisories(self, lookup: Option<&Lookup>) -> Result<Self, Refusal> {
        let Some(lookup) = lookup else { return Ok(self) };
        Ok(Self { advisories: Some(lookup.find(&self.name).await?), ..self })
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
        let require_hashes = index.require_hashes;
        let read = |dated: Option<StoredPage>, may_borrow: bool| {
            let (page, reading, then) = (page.clone(), reading.clone(), then.clone());
            let ended = self.work.ended.clone();
            let cost = page.cost()
                + dated.as_ref().map_or(0, StoredPage::cost)
                + reading.advisories.as_ref().map_or(0, Unread::cost);
            self.work.read(cost, move || {
                let dates = match dated {
                    Some(dated) => Dates::Borrowed(dated.load(&ended)?),
                    None if may_borrow => Dates::Elsewhere,
                    None => Dates::Own,
                };
                reading.filter(|| page.load(&ended), require_hashes, dates)?.map(then).transpose()
            })
        };
        let mut done = read(None, index.dates_from.is_some()).await?;
        if let (None, Some(dates)) = (&done, &index.dates_from) {
            // With no age rule the dates are only passed on, so an install does not wait for them.
            let is_needed = reading.rules.policy.needs_dates();
            let dated = match self.page_of(dates, &reading.name, &reading.platform, is_needed).await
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

    /// The packages whose pages an installer may need before it fetches any file of this one.
    pub async fn mentions_in(&self, listing: &Listing) -> Result<Vec<String>, Refusal> {
        let lines = BufReader::new(listing.mentions.reader(&self.work.ended)).lines();
        self.work
            .read(4 * listing.mentions.length, move || Ok(lines.collect::<Result<_, _>>()?))
            .await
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
