//! An ecosystem's indexes, and which of them a package comes from.

use std::collections::HashMap;
use std::io::Read;
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;
use url::Url;
use wildmatch::WildMatch;

use super::credentials::Credentials;
use super::download::{Answer, Fetcher, Kind, Wanted};
use super::edition::Edition;
use super::http::without_credentials;
use super::store::Section;
use crate::config::Registry;
use crate::ecosystems::Ecosystem;
use crate::ecosystems::registry::{Layout, PagedIndex, Platform, RawPage};
use crate::error::Result;
use crate::gateway::refusal::Refusal;
use crate::sync::lock;

const MEBIBYTE: u64 = 1024 * 1024;
/// After decompression. The largest real pages are tens of megabytes.
pub const MAX_PAGE_BYTES: u64 = 128 * MEBIBYTE;

/// One index, or another service that is reached as one is.
pub struct Index {
    /// What a message calls it.
    pub subject: &'static str,
    pub base: Url,
    pub credentials: Credentials,
    /// The names that come from here and nowhere else. `None` is any name that no index claims.
    pub packages: Option<Vec<WildMatch>>,
    pub require_hashes: bool,
    pub dates_from: Option<Box<Self>>,
    /// The path of the page that it last served.
    last_served: Mutex<Option<String>>,
    /// The lists of its catalogue as this worker last saw them, by their first paths.
    pub(super) editions: Mutex<HashMap<String, Edition>>,
}

impl Index {
    pub fn new(registry: &Registry, ecosystem: &dyn Ecosystem) -> Result<Self> {
        Ok(Self {
            packages: registry.patterns(ecosystem)?,
            require_hashes: registry.require_hashes,
            dates_from: registry
                .dates_from()
                .map(|dates| Self::new(&dates, ecosystem).map(Box::new))
                .transpose()?,
            ..Self::service(registry, "the registry")?
        })
    }

    /// An address and its login, with no packages.
    pub fn service(registry: &Registry, subject: &'static str) -> Result<Self> {
        let url = registry.url()?;
        Ok(Self {
            subject,
            credentials: Credentials::new(registry, &url)?,
            base: without_credentials(url),
            packages: None,
            require_hashes: true,
            dates_from: None,
            last_served: Mutex::default(),
            editions: Mutex::default(),
        })
    }

    pub fn url(&self, path: &str) -> Result<Url, Refusal> {
        self.base.join(&format!("./{path}")).map_err(|_| Refusal::failure("its name makes no URL"))
    }

    fn claims(&self, name: &str) -> bool {
        self.packages.iter().flatten().any(|pattern| pattern.matches(&name.to_lowercase()))
    }
}

/// A page as the registry sent it, waiting on disk.
#[derive(Clone)]
pub struct StoredPage {
    pub url: Url,
    pub is_json: bool,
    pub parts: Vec<Section>,
}

impl StoredPage {
    pub fn length(&self) -> u64 {
        self.parts.iter().map(|part| part.length).sum()
    }

    /// The most memory that reading it takes: its bytes, and what a page of that size can list.
    pub fn cost(&self) -> u64 {
        2 * self.length() + (30 * self.length()).min(160 * MEBIBYTE)
    }

    pub fn load(&self, ended: &CancellationToken) -> std::io::Result<RawPage> {
        let mut body = Vec::with_capacity(self.length() as usize);
        for part in &self.parts {
            part.reader(ended).read_to_end(&mut body)?;
        }
        Ok(RawPage { url: self.url.clone(), is_json: self.is_json, body })
    }
}

impl Fetcher {
    /// Whether `name` comes from one index and from nowhere else.
    pub fn is_pinned(&self, name: &str) -> bool {
        self.indexes.iter().any(|index| index.claims(name))
    }

    /// The indexes that may be asked for `name`, in order.
    pub fn indexes_for(&self, name: &str) -> Vec<&Arc<Index>> {
        match self.indexes.iter().find(|index| index.claims(name)) {
            Some(index) => vec![index],
            None => self.indexes.iter().filter(|index| index.packages.is_none()).collect(),
        }
    }

    /// The page of `name` at the first index that has it.
    ///
    /// One that fails is never skipped: the next could have another package of the same name.
    pub async fn find_page(
        &self,
        name: &str,
        platform: &Platform,
    ) -> Result<(Arc<Index>, StoredPage), Refusal> {
        for index in self.indexes_for(name) {
            if let Some(page) = self.page_of(index, name, platform, true).await? {
                return Ok((Arc::clone(index), page));
            }
        }
        Err(Refusal::NotFound)
    }

    /// The page of `name` at `index`, or `None` if it has none.
    pub async fn page_of(
        &self,
        index: &Index,
        name: &str,
        platform: &Platform,
        retries: bool,
    ) -> Result<Option<StoredPage>, Refusal> {
        match self.protocol.layout() {
            Layout::Pages(paged) => self.page(paged, index, &paged.page_path(name), retries).await,
            Layout::Catalogue(catalogue) => {
                Box::pin(self.catalogued(catalogue, index, name, platform)).await
            }
        }
    }

    /// The page at `path` below `index`, or `None` if it has none.
    pub async fn page(
        &self,
        paged: &dyn PagedIndex,
        index: &Index,
        path: &str,
        retries: bool,
    ) -> Result<Option<StoredPage>, Refusal> {
        let fetch = |may_retry| self.fetch_page(paged, index, path, retries && may_retry);
        self.fetched_or_kept(&index.url(path)?, fetch).await
    }

    async fn fetch_page(
        &self,
        paged: &dyn PagedIndex,
        index: &Index,
        path: &str,
        retries: bool,
    ) -> Result<Option<StoredPage>, Refusal> {
        let mut download = match self.ask(paged, index, path, retries).await? {
            Answer::Found(download) => download,
            Answer::Missing => return Ok(None),
            // A bucket says this of a file that it does not have.
            Answer::Forbidden if self.takes_our_login(paged, index, path).await => return Ok(None),
            Answer::Forbidden => {
                return Err(Refusal::failure(
                    "the registry answered 403 Forbidden, as it does for its other pages; the operator must check its credentials",
                ));
            }
        };
        if download.is_gzip {
            download = self.inflate(download, MAX_PAGE_BYTES).await?;
            check_page_size(download.size)?;
        }
        *lock(&index.last_served) = Some(path.to_owned());
        let parts = vec![Section::whole(download.file.into_file())?];
        Ok(Some(StoredPage { url: download.url, is_json: download.is_json, parts }))
    }

    async fn ask(
        &self,
        paged: &dyn PagedIndex,
        index: &Index,
        path: &str,
        retries: bool,
    ) -> Result<Answer, Refusal> {
        let url = index.url(path)?;
        self.download(&Wanted {
            index,
            url,
            kind: Kind::Page(paged.accept()),
            is_verified: false,
            retries,
            check_size: &check_page_size,
        })
        .await
    }

    /// Whether `index` now serves any page other than the `forbidden` one.
    async fn takes_our_login(
        &self,
        paged: &dyn PagedIndex,
        index: &Index,
        forbidden: &str,
    ) -> bool {
        let well_known = self.protocol.well_known_packages().iter().filter(|name| {
            self.indexes_for(name).iter().any(|asked| std::ptr::eq(asked.as_ref(), index))
        });
        let mut paths = Vec::from_iter(lock(&index.last_served).clone());
        paths.extend(well_known.map(|name| paged.page_path(name)));
        paths.push(paged.root_path().into());
        for path in paths.iter().filter(|path| *path != forbidden) {
            if matches!(self.ask(paged, index, path, false).await, Ok(Answer::Found(_))) {
                return true;
            }
        }
        false
    }
}

fn check_page_size(size: u64) -> Result<(), Refusal> {
    match size {
        0..=MAX_PAGE_BYTES => Ok(()),
        _ => Err(Refusal::failure("its page at the registry is over the limit of 128 MiB")),
    }
}
