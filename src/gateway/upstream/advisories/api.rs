//! An OSV-compatible API, and the answers that it gave lately.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use serde_json::value::RawValue;

use super::MAX_ENTRY_BYTES;
use crate::ecosystems::Ecosystem;
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::download::{Answer, Fetcher, Kind, Wanted};
use crate::gateway::upstream::index::Index;
use crate::gateway::upstream::store::Section;
use crate::gateway::vet::advisories::record::Record;

/// Twice what the public service sends at most.
const MAX_ANSWER_BYTES: u64 = 64 * 1024 * 1024;
const MAX_PAGES: usize = 100;
const CACHE_BYTES: u64 = 32 * 1024 * 1024;
/// What a cached answer takes beside its name and its entries.
const CACHED_BYTES: usize = 300;
const LONGEST_CACHING: Duration = Duration::from_secs(365 * 24 * 3600);

pub struct Api {
    service: Index,
    answers: moka::sync::Cache<(&'static str, String), Bytes>,
}

impl Api {
    pub fn new(service: Index, max_age: Duration) -> Self {
        let answers = moka::sync::Cache::builder()
            .time_to_live(max_age.min(LONGEST_CACHING))
            .max_capacity(CACHE_BYTES)
            .weigher(|(_, name): &(_, String), entries: &Bytes| {
                (CACHED_BYTES + name.len() + entries.len()) as u32
            });
        Self { service, answers: answers.build() }
    }

    /// The entries of `name`, if the API gave them lately.
    pub fn cached(&self, ecosystem: &dyn Ecosystem, name: &str) -> Option<Bytes> {
        self.answers.get(&(ecosystem.name(), name.to_owned()))
    }

    /// Asks for the entries of `name`, in all its versions.
    pub async fn query(
        &self,
        fetcher: &Fetcher,
        ecosystem: &'static dyn Ecosystem,
        name: &str,
    ) -> Result<Bytes, Refusal> {
        let mut entries = Vec::new();
        let mut token = None;
        for _ in 0..MAX_PAGES {
            let mut query = serde_json::Map::new();
            query
                .insert("package".into(), json!({"name": name, "ecosystem": ecosystem.osv_name()}));
            query.extend(token.map(|token: String| ("page_token".into(), token.into())));
            let answer = self.post(fetcher, json!(query).to_string().into()).await?;
            let mut reader = answer.reader(&fetcher.work.ended);
            let package = name.to_owned();
            let read = move || {
                read_answer(
                    &reader.read_up_to(MAX_ANSWER_BYTES)?,
                    ecosystem,
                    &package,
                    &mut entries,
                )
                .map(|token| (entries, token))
                .ok_or_else(|| Refusal::failure("its answer is not a list of OSV records"))
            };
            (entries, token) = fetcher.work.read(8 * answer.length, read).await?;
            if entries.len() as u64 > MAX_ENTRY_BYTES {
                return Err(super::too_many());
            } else if token.is_none() {
                let entries = Bytes::from(entries.into_boxed_slice());
                self.answers.insert((ecosystem.name(), name.to_owned()), entries.clone());
                return Ok(entries);
            }
        }
        Err(Refusal::Failure(format!("its answer has over {MAX_PAGES} pages")))
    }

    async fn post(&self, fetcher: &Fetcher, query: Bytes) -> Result<Section, Refusal> {
        let check_size = &|size| match size {
            0..=MAX_ANSWER_BYTES => Ok(()),
            _ => Err(Refusal::failure("its answer is over the limit of 64 MiB")),
        };
        let wanted = Wanted {
            index: &self.service,
            url: self.service.url("v1/query")?,
            kind: Kind::Query(query),
            is_verified: false,
            retries: true,
            check_size,
        };
        let mut download = match fetcher.download(&wanted).await? {
            Answer::Found(download) => download,
            Answer::Missing => return Err(Refusal::failure("it has no v1/query below its url")),
            Answer::Forbidden => return Err(Refusal::failure("it answered 403 Forbidden")),
        };
        if download.is_gzip {
            download = fetcher.inflate(download, MAX_ANSWER_BYTES).await?;
            check_size(download.size)?;
        }
        Ok(Section::whole(download.file.into_file())?)
    }
}

/// Adds what one page says of `name` to `entries`, and gives the next page's token. `None` if it cannot be read.
fn read_answer(
    body: &[u8],
    ecosystem: &dyn Ecosystem,
    name: &str,
    entries: &mut Vec<u8>,
) -> Option<Option<String>> {
    let mut page: HashMap<String, &RawValue> = serde_json::from_slice(body).ok()?;
    let records = page.remove("vulns");
    let token = page.remove("next_page_token");
    // An error that comes as a success must not pass for a package with no advisories.
    if records.is_none() && token.is_none() && !page.is_empty() {
        return None;
    }
    let records: Option<Vec<&RawValue>> =
        serde_json::from_str(records.map_or("null", RawValue::get)).ok()?;
    for record in records.into_iter().flatten() {
        let record =
            serde_json::from_str::<Record>(record.get()).ok().filter(|one| !one.is_stub())?;
        for (_, entry) in
            record.entries(ecosystem).iter().filter(|(about, _)| about.eq_ignore_ascii_case(name))
        {
            serde_json::to_writer(&mut *entries, entry).ok()?;
        }
    }
    let token: Option<String> = serde_json::from_str(token.map_or("null", RawValue::get)).ok()?;
    Some(token.filter(|token| !token.is_empty()))
}
