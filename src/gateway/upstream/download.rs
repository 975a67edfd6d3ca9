//! Downloads to disk, with retries and resumes that are at least as persistent as an installer's own.

use std::collections::{HashMap, HashSet};
use std::io::{Read, SeekFrom};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_TYPE, ETAG, HeaderMap,
    HeaderName, HeaderValue, IF_NONE_MATCH, RANGE,
};
use reqwest::{Client, Response, StatusCode};
use tempfile::NamedTempFile;
use tokio::io::{AsyncSeekExt, AsyncWriteExt, BufWriter};
use tokio::time::Instant;
use tracing::Span;
use url::Url;

use super::cache::{Cache, FileLock};
use super::catalogue::Lists;
use super::http::{Fault, Request};
use super::index::Index;
use super::store::Section;
use crate::ecosystems::registry::Protocol;
use crate::exec::Limit;
use crate::gateway::budget::Work;
use crate::gateway::refusal::Refusal;
use crate::sync::lock;
use crate::trace;

const RETRIES: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// How long the registry may be silent. It doubles with each retry, for a mirror that must fetch first.
const FIRST_SILENCE: Duration = Duration::from_secs(15);
const MAX_SILENCE: Duration = Duration::from_secs(60);
const MIN_SILENCE: Duration = Duration::from_secs(1);
const WRITE_BUFFER_BYTES: usize = 256 * 1024;

/// A file is taken as it is stored. The others may come compressed.
#[derive(PartialEq, Eq)]
pub enum Kind {
    /// A page, in a type that this `Accept` header takes.
    Page(&'static str),
    File,
    /// A catalogue's list, unless it still has this `ETag`.
    List(Option<HeaderValue>),
    /// The answer to this JSON, which is posted.
    Query(Bytes),
}

/// What is asked for.
pub struct Wanted<'a> {
    pub index: &'a Index,
    pub url: Url,
    pub kind: Kind,
    /// Whether it has a hash, which makes it safe to piece together and to keep.
    pub is_verified: bool,
    /// Whether to try again after a fault that may pass.
    pub retries: bool,
    /// Refuses a download of this many bytes, if that is too many.
    pub check_size: &'a (dyn Fn(u64) -> Result<(), Refusal> + Sync),
}

/// What the registry said.
pub enum Answer {
    Found(Box<Download>),
    Missing,
    Forbidden,
}

pub struct Download {
    pub file: NamedTempFile,
    pub size: u64,
    /// Where it came from in the end.
    pub url: Url,
    pub is_json: bool,
    pub is_gzip: bool,
    pub etag: Option<HeaderValue>,
    /// Whether the registry sent nothing, since it is as it was.
    pub is_unchanged: bool,
}

/// Fetches from one ecosystem's indexes, for one install.
pub struct Fetcher {
    client: Client,
    pub protocol: &'static dyn Protocol,
    pub indexes: Vec<Arc<Index>>,
    pub cache: Arc<Cache>,
    pub work: Work,
    /// Each index that is one for all names, by its address, once it has been fetched.
    pub catalogues: tokio::sync::Mutex<HashMap<Url, Result<Arc<Lists>, Refusal>>>,
    pub(super) keeps_pages: AtomicBool,
    /// The hosts at which a download has ended in a fault that may pass.
    unreachable: Mutex<HashSet<url::Origin>>,
    /// No retry starts after this, so that the agent hears of the registry and not of a timeout.
    give_up: Option<Instant>,
    /// The install's, since the installer's requests are served by tasks of their own.
    span: Span,
}

impl Fetcher {
    pub fn new(
        client: Client,
        protocol: &'static dyn Protocol,
        indexes: Vec<Arc<Index>>,
        cache: Arc<Cache>,
        work: Work,
        limit: &Limit,
    ) -> Self {
        let margin =
            |left: Duration| (left / 4).clamp(Duration::from_secs(1), Duration::from_secs(10));
        let give_up =
            limit.remaining().map(|left| Instant::now() + left.saturating_sub(margin(left)));
        Self {
            client,
            protocol,
            indexes,
            cache,
            work,
            catalogues: Default::default(),
            keeps_pages: AtomicBool::new(false),
            unreachable: Mutex::default(),
            give_up,
            span: Span::current(),
        }
    }

    /// Waits until no other install, of any worker that shares the cache, is making what `key` records.
    pub async fn take_turn(&self, key: &str, poll_interval: Duration) -> Option<FileLock> {
        loop {
            let (cache, key) = (Arc::clone(&self.cache), key.to_owned());
            match self.work.stream(move || Ok(cache.try_lock(&key)?)).await {
                Ok(None) => tokio::time::sleep(poll_interval).await,
                // With no cache to write to, there is nothing to wait for.
                turn => return turn.ok().flatten(),
            }
        }
    }

    pub(super) fn is_unreachable(&self, url: &Url) -> bool {
        lock(&self.unreachable).contains(&url.origin())
    }

    fn time_left(&self) -> Duration {
        self.give_up.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()))
    }

    /// Downloads to the first place that has room.
    pub async fn download(&self, wanted: &Wanted<'_>) -> Result<Answer, Refusal> {
        let kind = match wanted.kind {
            Kind::Page(_) | Kind::List(_) => "page",
            Kind::File => "file",
            Kind::Query(_) => "advisories",
        };
        let span = self.span.in_scope(|| trace::span!("sandbox.fetch", kind, bytes = trace::Empty));
        let answer = trace::within(&span, self.download_anywhere(wanted), |_| "failed").await;
        if let Ok(Answer::Found(download)) = &answer {
            span.record("bytes", download.size);
        }
        answer
    }

    async fn download_anywhere(&self, wanted: &Wanted<'_>) -> Result<Answer, Refusal> {
        let mut fault = std::io::ErrorKind::StorageFull.into();
        for attempt in 0.. {
            let cache = Arc::clone(&self.cache);
            let may_be_kept = wanted.is_verified;
            let file =
                match self.work.stream(move || Ok(cache.scratch(may_be_kept, attempt))).await? {
                    Some(Ok(file)) => file,
                    Some(Err(error)) => {
                        fault = error;
                        continue;
                    }
                    None => break,
                };
            let download = Download {
                file,
                size: 0,
                url: wanted.url.clone(),
                is_json: false,
                is_gzip: false,
                etag: None,
                is_unchanged: false,
            };
            match self.retry(wanted, download).await {
                Ok(answer) => return Ok(answer),
                Err(Fault::Disk(error)) => fault = error,
                Err(Fault::Final(refusal)) => return Err(refusal),
                Err(Fault::Passing(cause, _)) => {
                    lock(&self.unreachable).insert(wanted.url.origin());
                    return Err(Refusal::Failure(format!("{cause}; try again later")));
                }
            }
        }
        Err(fault.into())
    }

    async fn retry(&self, wanted: &Wanted<'_>, mut download: Download) -> Result<Answer, Fault> {
        let mut failures = 0;
        let mut furthest = 0;
        loop {
            // The public OSV service can think for 20 s, and asking again only starts that over.
            let first =
                if matches!(wanted.kind, Kind::Query(_)) { MAX_SILENCE } else { FIRST_SILENCE };
            let timeout =
                (first * (1 << failures)).min(MAX_SILENCE).min(self.time_left()).max(MIN_SILENCE);
            let (cause, asked) = match self.attempt(wanted, &mut download, timeout).await {
                Ok(StatusCode::FORBIDDEN) => return Ok(Answer::Forbidden),
                Ok(StatusCode::NOT_FOUND | StatusCode::GONE) => return Ok(Answer::Missing),
                Ok(_) => return Ok(Answer::Found(Box::new(download))),
                Err(Fault::Passing(cause, asked)) => (cause, asked),
                Err(fault) => return Err(fault),
            };
            if wanted.is_verified && download.size > furthest {
                (failures, furthest) = (0, download.size);
            }
            let pause = asked.unwrap_or_default().max(FIRST_PAUSE * (1 << failures));
            if !wanted.retries || failures == RETRIES || pause + FIRST_PAUSE > self.time_left() {
                return Err(Fault::Passing(cause, None));
            }
            failures += 1;
            tokio::time::sleep(pause).await;
        }
    }

    /// Adds the rest of the answer to `download`, or starts it again if the registry cannot resume.
    async fn attempt(
        &self,
        wanted: &Wanted<'_>,
        download: &mut Download,
        timeout: Duration,
    ) -> Result<StatusCode, Fault> {
        let mut headers = HeaderMap::new();
        headers.insert(
            ACCEPT_ENCODING,
            HeaderValue::from_static(if wanted.kind == Kind::File { "identity" } else { "gzip" }),
        );
        let subject = wanted.index.subject;
        let mut body = None;
        if let Kind::Query(query) = &wanted.kind {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            body = Some(query.clone());
        } else if let Kind::Page(accept) = wanted.kind {
            headers.insert(ACCEPT, HeaderValue::from_static(accept));
        } else if let Kind::List(etag) = &wanted.kind {
            headers.extend(etag.clone().map(|etag| (IF_NONE_MATCH, etag)));
        } else if wanted.is_verified && download.size > 0 {
            headers.extend(
                HeaderValue::try_from(format!("bytes={}-", download.size))
                    .map(|range| (RANGE, range)),
            );
        }
        let request = Request {
            client: &self.client,
            index: wanted.index,
            headers,
            body,
            is_verified: wanted.is_verified,
            timeout,
        };
        let mut response = request.send(wanted.url.clone()).await?;
        match response.status() {
            StatusCode::OK => download.size = 0,
            StatusCode::PARTIAL_CONTENT
                if header(&response, CONTENT_RANGE)
                    .starts_with(&format!("bytes {}-", download.size)) => {}
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                download.size = 0;
                return Err(Fault::Passing(format!("{subject} could not resume a download"), None));
            }
            StatusCode::NOT_MODIFIED => {
                download.is_unchanged = true;
                return Ok(StatusCode::OK);
            }
            absent => return Ok(absent),
        }
        download.url = response.url().clone();
        download.etag = response.headers().get(ETAG).cloned();
        download.is_json = header(&response, CONTENT_TYPE).contains("json");
        download.is_gzip = header(&response, CONTENT_ENCODING).contains("gzip");
        (wanted.check_size)(download.size.saturating_add(response.content_length().unwrap_or(0)))?;
        let mut file = tokio::fs::File::from_std(download.file.as_file().try_clone()?);
        file.set_len(download.size).await?;
        file.seek(SeekFrom::End(0)).await?;
        let mut file = BufWriter::with_capacity(WRITE_BUFFER_BYTES, file);
        let ended = loop {
            match request.wait(response.chunk(), "cut its answer short").await {
                Ok(Some(chunk)) => {
                    (wanted.check_size)(download.size + chunk.len() as u64)?;
                    file.write_all(&chunk).await?;
                    download.size += chunk.len() as u64;
                }
                ended => break ended,
            }
        };
        file.flush().await?;
        ended.map(|_| StatusCode::OK)
    }

    /// Undoes a download's gzip, to at most `limit` bytes and one more.
    pub async fn inflate(
        &self,
        download: Box<Download>,
        limit: u64,
    ) -> Result<Box<Download>, Refusal> {
        let cache = Arc::clone(&self.cache);
        let ended = self.work.ended.clone();
        let inflate = move || {
            let packed = Section::whole(download.file.into_file())?;
            let mut fault = std::io::ErrorKind::StorageFull.into();
            for scratch in (0..).map_while(|attempt| cache.scratch(false, attempt)) {
                let unpacked =
                    flate2::read::MultiGzDecoder::new(packed.reader(&ended)).take(limit + 1);
                let mut unpacked = std::io::BufReader::with_capacity(WRITE_BUFFER_BYTES, unpacked);
                match scratch
                    .and_then(|mut file| Ok((std::io::copy(&mut unpacked, &mut file)?, file)))
                {
                    Ok((size, file)) => {
                        return Ok(Box::new(Download { file, size, is_gzip: false, ..*download }));
                    }
                    Err(error) if error.raw_os_error().is_none() => {
                        return Err(Refusal::failure(
                            "the registry's answer is not the gzip that it claims to be",
                        ));
                    }
                    Err(error) => fault = error,
                }
            }
            Err(fault.into())
        };
        self.work.stream(inflate).await
    }
}

fn header(response: &Response, name: HeaderName) -> &str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
