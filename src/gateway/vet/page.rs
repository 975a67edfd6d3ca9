//! A package's page, as the rules leave it.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::advisories::{Unread, note_clean_releases};
use super::filter::{PageFilter, ReleaseFilter};
use super::locked_addresses::LockedAddresses;
use crate::ecosystems::plan::Lock;
use crate::ecosystems::registry::{Hide, Page, Platform, RawPage, RegistryFile, Release};
use crate::gateway::refusal::Refusal;

const UNREADABLE: &str = "the registry's page for it cannot be read, or lists over 100,000 files, or has too much text to serve";

/// Where the dates that a page lacks come from.
pub enum Dates {
    /// Nowhere.
    Own,
    /// From an index that has not been asked yet.
    Elsewhere,
    /// From this page of that index.
    Borrowed(RawPage),
}

/// Each version, as its best file stands for it: one that is usable, then kept, then last.
pub fn releases(files: &[RegistryFile]) -> Vec<Release> {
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
        archive: file.archive.clone(),
        is_usable: file.is_usable,
        is_discouraged: file.is_discouraged,
        tags: file.tags.clone(),
        hidden: file.hidden.clone(),
    };
    best.into_values().map(release).collect()
}

/// What a page is filtered by, in a form that can move to a blocking thread.
#[derive(Clone)]
pub struct Reading {
    pub rules: Arc<ReleaseFilter>,
    pub name: String,
    pub platform: Arc<Platform>,
    pub address: String,
    pub found_hidden: HashMap<String, Hide>,
    pub lock: Option<Arc<Lock>>,
    pub locked_addresses: Arc<LockedAddresses>,
    pub no_build: Option<Hide>,
    pub advisories: Option<Unread>,
    pub keeps_addresses: bool,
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
            locked_addresses: Arc::default(),
            no_build,
            advisories,
            keeps_addresses: false,
        }
    }

    /// Filters the page that `load` gives, which may be called twice, so that only one copy is in memory at a time.
    ///
    /// Gives `None` if a file lacks a date, and `dates` says that another index could be asked for it.
    pub fn filter(
        self,
        load: impl Fn() -> std::io::Result<RawPage>,
        require_hashes: bool,
        dates: Dates,
    ) -> Result<Option<Page>, Refusal> {
        let Self {
            rules,
            name,
            platform,
            address,
            found_hidden,
            lock,
            locked_addresses,
            no_build,
            advisories,
            keeps_addresses,
        } = self;
        let protocol = rules.ecosystem.protocol();
        let mut filter = PageFilter {
            address: &address,
            found_hidden,
            lock: lock.as_deref(),
            locked_addresses: Some(&locked_addresses),
            no_build,
            keeps_addresses,
            ..PageFilter::new(&rules, &name, &platform, require_hashes)
        };
        let parse = |raw: RawPage, filter: &PageFilter<'_>| {
            if let Some(reason) = protocol.page_refusal(&raw) {
                return Err(Refusal::Unusable(reason));
            }
            protocol.read_page(&name, raw, filter).ok_or_else(|| Refusal::failure(UNREADABLE))
        };
        let may_borrow = matches!(dates, Dates::Elsewhere);
        if let Dates::Borrowed(dated) = dates {
            for file in parse(dated, &filter)?.files {
                filter.dates.extend(
                    file.hashes.into_iter().filter_map(|hash| Some((hash, file.published?))),
                );
            }
        }
        filter.advisories = advisories.as_ref().map(Unread::read).transpose()?;
        filter.first_published.take();
        let mut filtered = parse(load()?, &filter)?;
        if may_borrow && filter.lacks_dates.get() {
            return Ok(None);
        }
        // The project's age is known only once all its files have been seen.
        filter.young_project = rules.by_project_age(filter.first_published.get());
        if filter.young_project.is_some() {
            drop(filtered);
            filtered = parse(load()?, &filter)?;
        }
        note_clean_releases(&mut filtered.files, protocol);
        Ok(Some(filtered))
    }
}
