//! One index for all names, cut into a page for each, so that the rest of the gateway treats all indexes alike.
//!
//! Every install asks the registry whether a list has changed. It is parsed again only if it has.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::download::{Answer, Download, Fetcher, Kind, Wanted};
use super::edition::{Edition, Facts, WRITING_COST};
use super::index::{Index, MAX_PAGE_BYTES, StoredPage};
use super::kept_pages::{MAX_AGE, warn_of_kept_pages};
use super::store::{PageFile, Section};
use super::table::{Table, fingerprint};
use crate::ecosystems::Digest;
use crate::ecosystems::registry::{Catalogue, List, Platform};
use crate::gateway::refusal::Refusal;
use crate::sync::lock;

const MAX_LIST_BYTES: u64 = 1024 * 1024 * 1024;
const TURN_POLL: Duration = Duration::from_millis(25);

/// The lists of one index, as one install sees them from its start to its end.
pub struct Lists {
    /// Each with its key in the cache.
    tables: Vec<(String, Arc<Table>)>,
    store: PageFile,
}

impl Fetcher {
    /// The entries of `name` at `index`.
    pub async fn catalogued(
        &self,
        catalogue: &'static dyn Catalogue,
        index: &Index,
        name: &str,
        platform: &Platform,
    ) -> Result<Option<StoredPage>, Refusal> {
        let lists = self.lists(catalogue, index, platform).await?;
        let size = lists.tables.iter().map(|(_, table)| table.size(name)).sum();
        match size {
            0 => return Ok(None),
            1..=MAX_PAGE_BYTES => {}
            _ => {
                let cause = "its entries at the registry are over the limit of 128 MiB";
                return Err(Refusal::failure(cause));
            }
        }
        let name = name.to_owned();
        let cache = Arc::clone(&self.cache);
        let read = move || {
            let part = |(key, table): &(String, Arc<Table>)| match table.read(&name) {
                Ok(entries) => lists.store.add(&entries).map(Some),
                Err(_) => {
                    cache.remove_table(key);
                    Ok(None)
                }
            };
            lists.tables.iter().map(part).collect()
        };
        let Some(parts) = self.work.read(2 * size, read).await? else {
            lock(&index.editions).clear();
            return Err(Refusal::failure(
                "the worker's copy of the registry's index was damaged, and has been removed; install again",
            ));
        };
        Ok(Some(StoredPage { url: index.base.clone(), is_json: false, parts }))
    }

    async fn lists(
        &self,
        catalogue: &'static dyn Catalogue,
        index: &Index,
        platform: &Platform,
    ) -> Result<Arc<Lists>, Refusal> {
        let mut catalogues = self.catalogues.lock().await;
        if let Some(lists) = catalogues.get(&index.base) {
            return lists.clone();
        }
        let tables = catalogue.lists(platform).into_iter();
        let tables = try_join_all(tables.map(|list| self.table(catalogue, index, list))).await;
        let lists = tables.map(|tables| {
            let store = PageFile::new(Arc::clone(&self.cache));
            Arc::new(Lists { tables: tables.into_iter().flatten().collect(), store })
        });
        catalogues.entry(index.base.clone()).or_insert(lists).clone()
    }

    /// The table of `list` as it is now, and its key. `None` if the index does without that list.
    async fn table(
        &self,
        catalogue: &'static dyn Catalogue,
        index: &Index,
        list: List,
    ) -> Result<Option<(String, Arc<Table>)>, Refusal> {
        let first = list.paths.first().cloned().unwrap_or_default();
        let url = index.url(&first)?;
        // The number is the version of `Facts` and of the entries.
        let key = serde_json::json!(["catalogue-1", url.as_str()]).to_string();
        let mut known = lock(&index.editions).get(&first).cloned();
        if known.is_none() {
            let (cache, key) = (Arc::clone(&self.cache), key.clone());
            known = self.work.stream(move || Ok(Edition::kept(&cache, &key))).await?;
        }
        let is_recent =
            |known: &&Edition| Timestamp::now().duration_since(known.facts.at) < MAX_AGE;
        let stand_in = known.as_ref().filter(is_recent);
        let stand_in = stand_in.filter(|_| self.keeps_pages.load(Ordering::Relaxed)).cloned();
        let fetched = self.fetch_list(index, &list, known.as_ref(), stand_in.is_none()).await;
        let (path, download) = match (fetched, stand_in) {
            (Ok(Some(found)), _) => found,
            (Ok(None), _) if !list.is_required => return Ok(None),
            (Ok(None), _) => {
                return Err(Refusal::Failure(format!(
                    "the registry does not serve {}; the operator must check its URL and its credentials",
                    list.paths.last().unwrap_or(&first)
                )));
            }
            (Err(_), Some(kept)) if self.is_unreachable(&url) => {
                warn_of_kept_pages(&url);
                return Ok(Some((key, kept.table)));
            }
            (Err(refusal), _) => return Err(refusal),
        };
        let edition = self.edition(catalogue, &key, path, *download, known).await?;
        lock(&index.editions).insert(first, edition.clone());
        let (cache, record) = (Arc::clone(&self.cache), key.clone());
        drop(self.work.stream(move || Ok(cache.keep_record(&record, &edition.facts)?)).await);
        Ok(Some((key, edition.table)))
    }

    /// The first of the paths of `list` that the registry has, and its answer.
    async fn fetch_list(
        &self,
        index: &Index,
        list: &List,
        known: Option<&Edition>,
        retries: bool,
    ) -> Result<Option<(String, Box<Download>)>, Refusal> {
        for path in &list.paths {
            let etag = known.filter(|known| known.facts.path == *path);
            let wanted = Wanted {
                index,
                url: index.url(path)?,
                kind: Kind::List(etag.and_then(|known| known.facts.etag.as_ref()?.parse().ok())),
                is_verified: false,
                retries,
                check_size: &|size| match size {
                    0..=MAX_LIST_BYTES => Ok(()),
                    _ => Err(Refusal::failure("the registry's index is over the limit of 1 GiB")),
                },
            };
            // A bucket says Forbidden of a file that it does not have.
            if let Answer::Found(download) = self.download(&wanted).await? {
                return Ok(Some((path.clone(), download)));
            }
        }
        Ok(None)
    }

    /// The edition that `download` is, which is parsed only if no worker has done that or is at it.
    async fn edition(
        &self,
        catalogue: &'static dyn Catalogue,
        key: &str,
        path: String,
        download: Download,
        known: Option<Edition>,
    ) -> Result<Edition, Refusal> {
        let at = Timestamp::now();
        if let Some(Edition { facts, table }) = known.clone().filter(|_| download.is_unchanged) {
            return Ok(Edition { facts: Facts { at, ..facts }, table });
        }
        let etag = download.etag.and_then(|etag| etag.to_str().ok().map(String::from));
        let sent = Section::whole(download.file.into_file())?;
        let reader = sent.reader(&self.work.ended);
        let digest = self.work.stream(move || Ok(Digest::sha256_of(reader)?)).await?;
        let facts = Facts { at, path, etag, fingerprint: fingerprint(&digest.hex()) };
        if let Some(known) = known.filter(|known| known.facts.fingerprint == facts.fingerprint) {
            return Ok(Edition { facts, ..known });
        }
        let turn = self.take_turn(key, TURN_POLL).await;
        let (cache, key) = (Arc::clone(&self.cache), key.to_owned());
        let parse = move || {
            let _turn = turn;
            if let Some(kept) = Edition::kept_as(&cache, &key, facts.clone()) {
                return Ok(kept);
            }
            // It goes on if this install gives up, for the next one's sake.
            let open = || -> Box<dyn Read> {
                let reader = sent.reader(&CancellationToken::new());
                match download.is_gzip {
                    true => Box::new(flate2::read::MultiGzDecoder::new(reader)),
                    false => Box::new(reader),
                }
            };
            tracing::info!(target: "ak.sandbox.installs.index", "Sandbox registry index is parsed: {}", facts.path);
            Edition::parse(&cache, &key, catalogue, facts, open)
        };
        self.work.read(catalogue.split_cost() + WRITING_COST, parse).await
    }
}
