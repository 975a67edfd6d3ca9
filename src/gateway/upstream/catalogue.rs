//! One index for all names, cut into a page for each, so that the rest of the gateway treats all indexes alike.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::sync::Arc;

use url::Url;

use super::download::{Answer, Fetcher, Kind, Wanted};
use super::index::{Index, MAX_PAGE_BYTES, StoredPage};
use super::store::{PageFile, Section};
use crate::ecosystems::registry::{Catalogue, Platform};
use crate::gateway::budget::Allowance;
use crate::gateway::refusal::Refusal;

const MAX_FILE_BYTES: u64 = 1024 * 1024 * 1024;
/// Entries of one name that follow each other are written together, up to this size.
const BATCH_BYTES: usize = 1024 * 1024;

/// The pages of one index, on disk.
pub struct Pages {
    by_name: HashMap<String, Vec<Section>>,
    store: PageFile,
    allowance: Arc<Allowance>,
}

impl Pages {
    fn add(&mut self, name: &str, entries: &[u8]) -> Result<(), Refusal> {
        self.allowance.charge(name.len() + 3 * size_of::<Section>())?;
        self.by_name.entry(name.to_owned()).or_default().push(self.store.add(entries)?);
        Ok(())
    }

    fn read(
        &mut self,
        catalogue: &dyn Catalogue,
        path: &str,
        file: &mut dyn io::BufRead,
    ) -> Result<(), Refusal> {
        let (mut name, mut batch, mut refusal) = (String::new(), Vec::new(), None);
        let split = catalogue.split(path, file, &mut |next, entry| {
            if !batch.is_empty() && (next != name || batch.len() > BATCH_BYTES) {
                refusal = self.add(&name, &std::mem::take(&mut batch)).err();
            }
            next.clone_into(&mut name);
            batch.extend(entry);
            refusal.as_ref().map_or(Ok(()), |_| Err(io::ErrorKind::Other.into()))
        });
        match (refusal, split) {
            (Some(refusal), _) => Err(refusal),
            (None, Err(_)) => {
                Err(Refusal::Failure(format!("the registry's {path} cannot be read")))
            }
            (None, Ok(())) if batch.is_empty() => Ok(()),
            (None, Ok(())) => self.add(&name, &batch),
        }
    }

    fn page(&self, url: &Url, name: &str) -> Result<Option<StoredPage>, Refusal> {
        let Some(parts) = self.by_name.get(name) else { return Ok(None) };
        let page = StoredPage { url: url.clone(), is_json: false, parts: parts.clone() };
        match page.length() {
            0..=MAX_PAGE_BYTES => Ok(Some(page)),
            _ => Err(Refusal::failure("its entries at the registry are over the limit of 128 MiB")),
        }
    }
}

impl Fetcher {
    /// The entries of `name` at `index`, which is fetched once.
    pub async fn catalogued(
        &self,
        catalogue: &'static dyn Catalogue,
        index: &Index,
        name: &str,
        platform: &Platform,
    ) -> Result<Option<StoredPage>, Refusal> {
        let mut catalogues = self.catalogues.lock().await;
        let pages = match catalogues.remove(&index.base) {
            Some(pages) => pages,
            None => self.fetch_catalogue(catalogue, index, platform).await,
        };
        let pages = catalogues.entry(index.base.clone()).or_insert(pages);
        pages.as_ref().map_err(Refusal::clone)?.page(&index.base, name)
    }

    async fn fetch_catalogue(
        &self,
        catalogue: &'static dyn Catalogue,
        index: &Index,
        platform: &Platform,
    ) -> Result<Pages, Refusal> {
        let store = PageFile::new(Arc::clone(&self.cache));
        let mut pages = Pages { by_name: HashMap::new(), store, allowance: self.work.allowance() };
        for path in catalogue.paths(platform) {
            let check_size = &|size| match size {
                0..=MAX_FILE_BYTES => Ok(()),
                _ => Err(Refusal::failure("the registry's index is over the limit of 1 GiB")),
            };
            let wanted = Wanted {
                index,
                url: index.url(&path)?,
                kind: Kind::File,
                is_verified: false,
                retries: true,
                check_size,
            };
            let Answer::Found(download) = self.download(&wanted).await? else {
                return Err(Refusal::Failure(format!(
                    "the registry does not serve {path}; the operator must check its URL and its credentials"
                )));
            };
            let reader = Section::whole(download.file.into_file())?.reader(&self.work.ended);
            let split =
                move || pages.read(catalogue, &path, &mut BufReader::new(reader)).map(|()| pages);
            pages = self.work.read(4 * BATCH_BYTES as u64, split).await?;
        }
        Ok(pages)
    }
}
