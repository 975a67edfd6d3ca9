//! A listed file: taken from the cache or the registry, verified, and read for what it depends on.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use reqwest::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use url::Url;

use super::download::{Answer, Download, Fetcher, Kind, Wanted};
use super::http::bad_credentials;
use super::listing::Listing;
use super::store::Section;
use crate::config::Settings;
use crate::ecosystems::Digest;
use crate::ecosystems::registry::{Contents, Hide, RegistryFile};
use crate::gateway::budget::Allowance;
use crate::gateway::refusal::Refusal;
use crate::gateway::vet::vetting::Vetting;
use crate::sync::lock;

/// How many files may be held open between the request for their metadata and for themselves.
const OPEN_FILES: usize = 128;
/// The most memory that reading a metadata file takes, for each of its bytes and in all.
const METADATA_COST: (u64, u64) = (16, 24 * 1024 * 1024);

/// A file's bytes and their hash.
#[derive(Clone)]
pub struct Verified {
    pub content: Section,
    pub digest: Digest,
}

/// What an install remembers of one file.
#[derive(Default)]
struct FileState {
    /// The bytes of it that have been counted against the install's limit.
    counted: AtomicU64,
    /// Its lock makes requests that come together share one download.
    open: tokio::sync::Mutex<Option<(Verified, OwnedSemaphorePermit)>>,
}

/// The files of one install.
pub struct Files {
    fetcher: Arc<Fetcher>,
    settings: Arc<Settings>,
    vetting: Arc<Vetting>,
    allowance: Arc<Allowance>,
    /// Every file is then unpacked once more, so only advisories pay for it.
    searches_bundles: bool,
    files: Mutex<HashMap<String, Arc<FileState>>>,
    open_files: Arc<Semaphore>,
    file_bytes: AtomicU64,
}

impl Files {
    pub fn new(
        fetcher: &Arc<Fetcher>,
        settings: &Arc<Settings>,
        vetting: &Arc<Vetting>,
        allowance: &Arc<Allowance>,
        searches_bundles: bool,
    ) -> Self {
        Self {
            fetcher: Arc::clone(fetcher),
            settings: Arc::clone(settings),
            vetting: Arc::clone(vetting),
            allowance: Arc::clone(allowance),
            searches_bundles,
            files: Mutex::default(),
            open_files: Arc::new(Semaphore::new(OPEN_FILES)),
            file_bytes: AtomicU64::new(0),
        }
    }

    fn state_of(&self, name: &str, file: &RegistryFile) -> Result<Arc<FileState>, Refusal> {
        let mut files = lock(&self.files);
        let key = format!("{name}/{}", file.filename);
        if !files.contains_key(&key) {
            self.allowance.charge(key.len() + size_of::<FileState>())?;
        }
        Ok(Arc::clone(files.entry(key).or_default()))
    }

    /// Spares the next request for `file` its hashing, if it is as it was when it was last hashed.
    ///
    /// It is for a remembered install, which reads only the file's metadata.
    pub async fn hold_if_unchanged(&self, name: &str, file: &RegistryFile) -> Result<(), Refusal> {
        let Some(digest) = file.hashes.first().cloned() else { return Ok(()) };
        let cache = Arc::clone(&self.fetcher.cache);
        let find =
            move || Ok(cache.find_unchanged(&digest).map(|content| Verified { content, digest }));
        if let Some(verified) = self.fetcher.work.stream(find).await? {
            let state = self.state_of(name, file)?;
            self.count(&state, verified.content.length)?;
            let slot = Arc::clone(&self.open_files).try_acquire_owned().ok();
            *state.open.lock().await = slot.map(|slot| (verified, slot));
        }
        Ok(())
    }

    /// The verified bytes of `file`. With `hold`, they stay open for the request that will follow.
    pub async fn obtain(
        &self,
        name: &str,
        listing: &Listing,
        file: &RegistryFile,
        hold: bool,
    ) -> Result<Verified, Refusal> {
        let state = self.state_of(name, file)?;
        let mut open = state.open.lock().await;
        let verified = match open.take() {
            Some((verified, _)) => verified,
            None => match self.cached(file).await? {
                Some(verified) => self.count(&state, verified.content.length).map(|()| verified)?,
                None => self.fetch(name, listing, file, &state).await?,
            },
        };
        self.check_locked(name, file, &verified.content).await?;
        if hold {
            *open = Arc::clone(&self.open_files)
                .try_acquire_owned()
                .ok()
                .map(|slot| (verified.clone(), slot));
        }
        Ok(verified)
    }

    /// Holds `content` to the project's lock, where the registry's own hashes could not be compared with it.
    async fn check_locked(
        &self,
        name: &str,
        file: &RegistryFile,
        content: &Section,
    ) -> Result<(), Refusal> {
        let lock = &self.vetting.plan.lock;
        let ended = self.fetcher.work.ended.clone();
        let locked = lock.hashes(name, &self.fetcher.protocol.version_key(&file.version));
        // Only the first of the registry's hashes has been verified.
        if locked.is_empty() || file.hashes.first().is_some_and(|first| locked.contains(first)) {
            return Ok(());
        }
        let locked = locked.to_vec();
        let content = content.clone();
        let refusal =
            Refusal::Hidden(Some(file.version.clone()), Hide::OtherHash(lock.file.clone()));
        let compare = move || {
            let kinds = std::collections::BTreeMap::from_iter(
                locked.iter().map(|hash| (hash.algorithm(), hash)),
            );
            for kind in kinds.values() {
                if locked.contains(&kind.like(content.reader(&ended))?) {
                    return Ok(());
                }
            }
            Err(refusal)
        };
        self.fetcher.work.stream(compare).await
    }

    /// Counts a file that was built, as one that was downloaded is.
    pub fn count_built(&self, content: &Section) -> Result<(), Refusal> {
        self.count(&FileState::default(), content.length)
    }

    async fn cached(&self, file: &RegistryFile) -> Result<Option<Verified>, Refusal> {
        let cache = Arc::clone(&self.fetcher.cache);
        let ended = self.fetcher.work.ended.clone();
        let digest = file.hashes.first().cloned();
        let find = move || {
            Ok(digest.and_then(|digest| {
                Some(Verified { content: cache.find(&digest, &ended)?, digest })
            }))
        };
        self.fetcher.work.stream(find).await
    }

    /// Counts a file that is now known to have `size` bytes. No byte is counted twice.
    fn count(&self, state: &FileState, size: u64) -> Result<(), Refusal> {
        let per_file = self.settings.max_package_bytes;
        let per_install = self.settings.max_install_bytes;
        if size > per_file {
            return Err(Refusal::Limit(format!(
                "its file is over the limit of {per_file} bytes; the operator can raise max_package_bytes"
            )));
        }
        let more = size.saturating_sub(state.counted.fetch_max(size, Ordering::Relaxed));
        if self.file_bytes.fetch_add(more, Ordering::Relaxed) + more > per_install {
            return Err(Refusal::Limit(format!(
                "the install is over the limit of {per_install} bytes (max_install_bytes); install fewer packages at once"
            )));
        }
        Ok(())
    }

    async fn fetch(
        &self,
        name: &str,
        listing: &Listing,
        file: &RegistryFile,
        state: &FileState,
    ) -> Result<Verified, Refusal> {
        let index = &listing.index;
        let listed = listing
            .base
            .join(&file.url)
            .map_err(|_| Refusal::failure("the registry lists it at no valid address"))?;
        let download = async |url: Url| {
            let is_verified = !file.hashes.is_empty();
            let check_size = &|size| self.count(state, size);
            self.fetcher
                .download(&Wanted {
                    index,
                    url,
                    kind: Kind::File,
                    is_verified,
                    retries: true,
                    check_size,
                })
                .await
        };
        // A mirror that copies pages as they are leaves their files at the registry that it copies.
        let mirrored = self
            .fetcher
            .protocol
            .mirror_path(name, file)
            .filter(|_| listed.origin() != index.base.origin());
        let answer = match mirrored {
            Some(path) => match download(index.url(&path)?).await {
                found @ Ok(Answer::Found(_)) => found,
                Ok(_) => download(listed).await,
                Err(refusal) => download(listed).await.map_err(|_| refusal),
            },
            None => download(listed).await,
        };
        let download = match answer? {
            Answer::Found(download) => download,
            Answer::Missing => {
                return Err(Refusal::failure("the registry lists a file that it does not have"));
            }
            Answer::Forbidden => return Err(bad_credentials(index, StatusCode::FORBIDDEN)),
        };
        // Servers call a stored .gz file gzip-encoded, and a few really do encode one again.
        let verified = match self.verify(file, download).await? {
            Err(download) if download.is_gzip => {
                match self.fetcher.inflate(download, self.settings.max_package_bytes).await {
                    Ok(download) => {
                        self.count(state, download.size)?;
                        self.verify(file, download).await?.ok()
                    }
                    Err(_) => None,
                }
            }
            verified => verified.ok(),
        };
        verified.ok_or_else(|| {
            Refusal::Failure(format!(
                "{} does not match the registry's hash, so it is not served",
                file.filename
            ))
        })
    }

    /// Keeps `download` if it has the hash of `file`, and otherwise gives it back.
    async fn verify(
        &self,
        file: &RegistryFile,
        download: Box<Download>,
    ) -> Result<Result<Verified, Box<Download>>, Refusal> {
        let cache = Arc::clone(&self.fetcher.cache);
        let ended = self.fetcher.work.ended.clone();
        let strong = file.hashes.first().cloned();
        let weak = file.weak_hash.clone();
        let verify = move || {
            let content = Section::whole(download.file.as_file().try_clone()?)?;
            if let Some(listed) = strong.as_ref().or(weak.as_ref())
                && !listed.matches(content.reader(&ended))?
            {
                return Ok(Err(download));
            }
            // With no strong hash to look it up by, a file is not kept.
            let digest = match strong {
                Some(digest) => {
                    cache.keep(download.file, &digest, content.length);
                    digest
                }
                None => Digest::sha256_of(content.reader(&ended))?,
            };
            Ok(Ok(Verified { content, digest }))
        };
        self.fetcher.work.stream(verify).await
    }

    /// What `file` says of itself. `content` is read only if its page does not say it all.
    pub async fn read(
        &self,
        file: &RegistryFile,
        content: Option<&Section>,
    ) -> Result<Contents, Refusal> {
        let protocol = self.fetcher.protocol;
        let platform = Arc::clone(&self.vetting.before.platform);
        let file = file.clone();
        let size = content.map(|content| content.length);
        let described = file.clone();
        let cost = self
            .fetcher
            .work
            .stream(move || Ok(size.and_then(|size| protocol.read_cost(&described, size))))
            .await?;
        let search =
            protocol.bundle_search_cost().filter(|_| self.searches_bundles && size.is_some());
        let reader =
            cost.or(search).and(content).map(|content| content.reader(&self.fetcher.work.ended));
        let listed_cost = 32 * file.details.len() as u64;
        let read = move || {
            let read = reader.map(|mut reader| match cost {
                Some(_) => protocol.read_file(&file, &mut reader, &platform),
                None => Ok(Contents {
                    bundled: protocol.undeclared_bundles(&mut reader),
                    ..Contents::default()
                }),
            });
            let mut contents = read.transpose().map_err(|_| unreadable(&file))?.unwrap_or_default();
            contents.dependencies.extend(protocol.listed_dependencies(&file));
            Ok(contents)
        };
        self.fetcher.work.read(cost.or(search).unwrap_or(0).max(listed_cost), read).await
    }

    /// What the registry's metadata file for `file` says, if it has one that can be had.
    pub async fn read_listed_metadata(
        &self,
        name: &str,
        listing: &Listing,
        file: &RegistryFile,
    ) -> Option<Result<Contents, Refusal>> {
        let (url, digest) = file.metadata.clone()?;
        let filename = format!("{}/metadata", file.filename);
        let beside = RegistryFile {
            filename,
            url,
            hashes: Vec::from_iter(digest),
            ..RegistryFile::default()
        };
        let Verified { content, .. } = self.obtain(name, listing, &beside, false).await.ok()?;
        let (protocol, platform) =
            (self.fetcher.protocol, Arc::clone(&self.vetting.before.platform));
        let mut reader = content.reader(&self.fetcher.work.ended);
        let refusal = unreadable(file);
        let cost = (METADATA_COST.0 * content.length).min(METADATA_COST.1);
        let read = move || protocol.read_metadata(&mut reader, &platform).map_err(|_| refusal);
        Some(self.fetcher.work.read(cost, read).await)
    }
}

fn unreadable(file: &RegistryFile) -> Refusal {
    Refusal::Hidden(Some(file.version.clone()), Hide::Unreadable)
}
