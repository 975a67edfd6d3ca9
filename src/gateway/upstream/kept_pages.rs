//! The pages that `preinstall` last read, with which conversations still start while an index is down.
//!
//! A page is kept as the index sent it, so today's rules and advisories are applied to it as to any other.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use url::Url;

use super::download::Fetcher;
use super::index::StoredPage;
use crate::ecosystems::Digest;
use crate::gateway::refusal::Refusal;

/// A release may have been yanked or quarantined since, which only its index can say.
pub(super) const MAX_AGE: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Serialize, Deserialize)]
struct Kept {
    at: Timestamp,
    /// Where it came from, whether it is JSON, and its hash. `None` if the index had no such page.
    page: Option<(String, bool, Digest)>,
}

/// The number is the version of [`Kept`].
fn record_key(url: &Url) -> String {
    serde_json::json!(["page-1", url.as_str()]).to_string()
}

pub(super) fn warn_of_kept_pages(url: &Url) {
    tracing::warn!(
        target: "ak.sandbox.installs",
        "Sandbox preinstall uses the pages that it last read, since the registry at {} cannot be reached",
        url.origin().ascii_serialization(),
    );
}

impl Fetcher {
    /// Has each page kept from now on, and used in its place if its index cannot be reached.
    pub fn keep_pages(&self) {
        self.keeps_pages.store(true, Ordering::Relaxed);
    }

    /// The page at `url`. `fetch` is told whether it may try again after a fault.
    pub(super) async fn fetched_or_kept<F>(
        &self,
        url: &Url,
        fetch: impl FnOnce(bool) -> F,
    ) -> Result<Option<StoredPage>, Refusal>
    where
        F: Future<Output = Result<Option<StoredPage>, Refusal>>,
    {
        if !self.keeps_pages.load(Ordering::Relaxed) {
            return fetch(true).await;
        }
        let kept = self.kept(url).await;
        if let Some(kept) = kept.as_ref().filter(|_| self.is_unreachable(url)) {
            return Ok(kept.clone());
        }
        match (fetch(kept.is_none()).await, kept) {
            (Ok(page), _) => {
                self.keep(url, page.clone()).await;
                Ok(page)
            }
            (Err(_), Some(kept)) if self.is_unreachable(url) => {
                warn_of_kept_pages(url);
                Ok(kept)
            }
            (refused, _) => refused,
        }
    }

    async fn kept(&self, url: &Url) -> Option<Option<StoredPage>> {
        let (cache, ended, key) =
            (Arc::clone(&self.cache), self.work.ended.clone(), record_key(url));
        let find = move || {
            let is_recent = |kept: &Kept| Timestamp::now().duration_since(kept.at) < MAX_AGE;
            let Some((url, is_json, digest)) = cache.record(&key).filter(is_recent)?.page else {
                return Some(None);
            };
            let parts = vec![cache.find(&digest, &ended)?];
            Some(Some(StoredPage { url: url.parse().ok()?, is_json, parts }))
        };
        self.work.stream(move || Ok(find())).await.ok()?
    }

    /// A page that cannot be kept is still served.
    async fn keep(&self, url: &Url, page: Option<StoredPage>) {
        let (cache, ended, key) =
            (Arc::clone(&self.cache), self.work.ended.clone(), record_key(url));
        let keep = move || {
            let mut copy = cache.scratch(true, 0).ok_or(Refusal::NotListed)??;
            let mut kept = Kept { at: Timestamp::now(), page: None };
            if let Some(page) = page {
                for part in &page.parts {
                    std::io::copy(&mut part.reader(&ended), &mut copy)?;
                }
                let digest = Digest::sha256_of(copy.reopen()?)?;
                cache.keep(copy, &digest, page.length());
                kept.page = Some((page.url.into(), page.is_json, digest));
            }
            Ok(cache.keep_record(&key, &kept)?)
        };
        let _ = self.work.stream(keep).await;
    }
}
