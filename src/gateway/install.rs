//! One install's view of a registry: what it may see, and the files behind that.

use std::collections::HashMap;
use std::fs::File;
use std::io::Seek;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::io::AsyncWriteExt;
use tokio::sync::{OnceCell, Semaphore};

use super::cache::Cache;
use super::filter::{PageFilter, Rules};
use super::needed::NeededPackages;
use super::report::{Hidden, Report};
use super::upstream::Upstream;
use super::{Installed, Refusal};
use crate::config::{InstallPolicy, Settings};
use crate::ecosystems::registry::{Page, Protocol, RegistryFile};
use crate::ecosystems::{Digest, Ecosystem};

/// Each holds a whole page while it is read.
const CONCURRENT_PAGES: usize = 8;
/// The most that an install's filtered pages may hold together.
const MAX_LISTING_BYTES: u64 = 512 * 1024 * 1024;
/// What a listed file costs in memory beside its URL.
const LISTED_FILE_BYTES: usize = 400;
/// How many packages are looked up for an installer that already has them.
const MAX_LOOKUPS: u64 = 64;

type Loaded = Result<Arc<Page>, Refusal>;

#[derive(Default)]
struct State {
    needed: NeededPackages,
    pages: HashMap<String, Arc<OnceCell<Loaded>>>,
    /// A lock for each file, so that it is fetched and counted once. The flag says it has been.
    files: HashMap<Digest, Arc<tokio::sync::Mutex<bool>>>,
    report: Report,
}

/// The proxy for one install.
pub struct Install {
    pub(super) rules: Arc<Rules>,
    /// Where the sandbox reaches the gateway.
    pub(super) address: std::sync::OnceLock<String>,
    requested: Vec<String>,
    upstream: Upstream,
    cache: Arc<Cache>,
    settings: Arc<Settings>,
    state: Mutex<State>,
    page_slots: Semaphore,
    listing_bytes: AtomicU64,
    file_bytes: AtomicU64,
    lookups: AtomicU64,
}

impl Install {
    pub(super) fn new(
        ecosystem: &'static dyn Ecosystem,
        specs: &[String],
        policy: InstallPolicy,
        upstream: Upstream,
        cache: Arc<Cache>,
        settings: Arc<Settings>,
    ) -> Self {
        let wanted: Vec<_> =
            specs.iter().filter_map(|spec| ecosystem.protocol().requested(spec)).collect();
        let requested = wanted.iter().map(|dependency| dependency.name.clone()).collect();
        let mut state = State::default();
        state.needed.want(wanted);
        Self {
            rules: Arc::new(Rules { ecosystem, policy }),
            address: std::sync::OnceLock::new(),
            requested,
            upstream,
            cache,
            settings,
            state: Mutex::new(state),
            page_slots: Semaphore::new(CONCURRENT_PAGES),
            listing_bytes: AtomicU64::new(0),
            file_bytes: AtomicU64::new(0),
            lookups: AtomicU64::new(0),
        }
    }

    pub(super) fn protocol(&self) -> &'static dyn Protocol {
        self.rules.ecosystem.protocol()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What was blocked, and by which rule.
    pub fn notice(&self, has_failed: bool) -> Option<String> {
        self.state().report.notice(&self.requested, has_failed)
    }

    /// What an installer that succeeded, and printed `output`, has installed.
    pub fn receipt(&self, output: &str) -> Vec<Installed> {
        self.state().report.receipt(self.protocol().was_installed(output))
    }

    pub(super) fn note(&self, refusal: &Refusal) {
        self.state().report.refused(&refusal.message);
    }

    pub(super) fn note_served(&self, name: &str, file: &Arc<RegistryFile>) {
        self.state().report.served(name, file);
    }

    /// The filtered page of `name`, if this install may have it.
    pub(super) async fn page(&self, name: &str) -> Loaded {
        if let Some(denial) = self.rules.denial(name, None) {
            return Err(Refusal::by_rule(format!("blocked {denial}")));
        }
        // An installer skips a package that the sandbox already has, but may need its dependencies.
        while !self.state().needed.admits(name) {
            let undescribed = self.state().needed.undescribed();
            let Some(parent) =
                undescribed.filter(|_| self.lookups.fetch_add(1, Ordering::Relaxed) < MAX_LOOKUPS)
            else {
                return Err(Refusal::by_rule(
                    "not served, since it was not asked for and no requested package depends on it; ask for it too".into(),
                ));
            };
            if let Some(newest) = self.load(&parent).await.ok().and_then(|page| page.newest.clone())
            {
                let _ = self.file(&parent, &newest).await;
            }
            self.state().needed.describe(&parent, Vec::new());
        }
        self.load(name).await
    }

    async fn load(&self, name: &str) -> Loaded {
        let cell = Arc::clone(self.state().pages.entry(name.to_owned()).or_default());
        cell.get_or_init(|| self.fetch_page(name)).await.clone()
    }

    async fn fetch_page(&self, name: &str) -> Loaded {
        let _slot = self.page_slots.acquire().await;
        let protocol = self.protocol();
        let raw = self.upstream.page(&protocol.page_path(name), protocol.accept()).await?;
        let raw =
            raw.ok_or_else(|| Refusal::unknown("no such package exists in the registry".into()))?;
        let (rules, package, address) = (
            Arc::clone(&self.rules),
            name.to_owned(),
            self.address.get().cloned().unwrap_or_default(),
        );
        let (mut page, hidden) = blocking(move || {
            let mut filter =
                PageFilter { rules: &rules, name: &package, hidden: Hidden::default() };
            let page = protocol.filter(&package, &raw, &mut filter, &address);
            let page =
                page.ok_or_else(|| Refusal::failure("the registry's page for it cannot be read"))?;
            Ok((page, filter.hidden.summary()))
        })
        .await?;
        let size = page.body.len()
            + page
                .files
                .values()
                .map(|file| file.url.as_str().len() + LISTED_FILE_BYTES)
                .sum::<usize>();
        if !charge(&self.listing_bytes, size as u64, MAX_LISTING_BYTES) {
            return Err(Refusal::failure(
                "the install's pages are over the limit of 512 MiB; install fewer packages at once",
            ));
        }
        let mut state = self.state();
        match hidden {
            Some(hidden) if page.files.is_empty() => {
                return Err(Refusal::by_rule(format!("no release is left: {}", hidden.all)));
            }
            Some(hidden) => state.report.hid(name, hidden),
            None => {}
        }
        if let Some(dependencies) = page.dependencies.take() {
            state.needed.describe(name, dependencies);
        }
        Ok(Arc::new(page))
    }

    /// A file that a page of `name` listed, verified. Its dependencies are admitted by then.
    pub(super) async fn file(&self, name: &str, listed: &RegistryFile) -> Result<File, Refusal> {
        let digest =
            listed.digest.clone().ok_or_else(|| Refusal::failure("its file has no hash"))?;
        let lock = Arc::clone(self.state().files.entry(digest.clone()).or_default());
        let mut is_counted = lock.lock().await;
        let (cache, wanted) = (Arc::clone(&self.cache), digest.clone());
        let file = match blocking(move || Ok(cache.find(&wanted))).await? {
            Some(file) if *is_counted => file,
            Some(file) => {
                let size = file.metadata()?.len();
                self.count(size, size).map(|()| file)?
            }
            None => self.download(listed, digest).await?,
        };
        *is_counted = true;
        let (filename, protocol) = (listed.filename.clone(), self.protocol());
        let (file, dependencies) = blocking(move || {
            let dependencies = protocol.dependencies(&filename, &file).map_err(|_| {
                Refusal::failure(format!("{filename} is not an archive that can be read"))
            })?;
            (&file).rewind()?;
            Ok((file, dependencies))
        })
        .await?;
        match self.state().needed.describe(name, dependencies) {
            Some(direct) => Err(Refusal::by_rule(format!(
                "{} is blocked, since it takes {direct} from a URL",
                listed.version
            ))),
            None => Ok(file),
        }
    }

    /// Adds `more` bytes of a file that then has `size`.
    fn count(&self, more: u64, size: u64) -> Result<(), Refusal> {
        let Settings { max_package_bytes, max_install_bytes, .. } = *self.settings;
        if size > max_package_bytes {
            Err(Refusal::by_rule(format!(
                "its file is over the limit of {max_package_bytes} bytes (max_package_bytes)"
            )))
        } else if !charge(&self.file_bytes, more, max_install_bytes) {
            Err(Refusal::by_rule(format!(
                "the install is over the limit of {max_install_bytes} bytes (max_install_bytes)"
            )))
        } else {
            Ok(())
        }
    }

    async fn download(&self, listed: &RegistryFile, digest: Digest) -> Result<File, Refusal> {
        let mut response = self.upstream.file(&listed.url).await?;
        self.count(0, response.content_length().unwrap_or(0))?;
        let cache = Arc::clone(&self.cache);
        let partial = blocking(move || Ok(cache.begin()?)).await?;
        let mut writer = tokio::io::BufWriter::with_capacity(
            1 << 20,
            tokio::fs::File::from_std(partial.as_file().try_clone()?),
        );
        let (mut verifier, mut size) = (digest.verifier(), 0);
        while let Some(chunk) = self.upstream.chunk(&mut response).await? {
            size += chunk.len() as u64;
            self.count(chunk.len() as u64, size)?;
            verifier.update(&chunk);
            writer.write_all(&chunk).await?;
        }
        writer.flush().await?;
        if !verifier.matches() {
            return Err(Refusal::failure(format!(
                "{} does not match the registry's hash, so it is not served",
                listed.filename
            )));
        }
        let cache = Arc::clone(&self.cache);
        blocking(move || Ok(cache.keep(partial, &digest)?)).await
    }
}

/// Adds `amount` to `total`, and says whether that is still within `limit`.
fn charge(total: &AtomicU64, amount: u64, limit: u64) -> bool {
    total.fetch_add(amount, Ordering::Relaxed) + amount <= limit
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|_| Err(Refusal::failure("its metadata cannot be read")))
}
