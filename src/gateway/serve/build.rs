//! Files that are built from source archives: found in the cache, or built once and kept there.
//!
//! The cache has two records for a build. One, by the archive and the image, names the tools that it used. The
//! other, by those and the tools' pages as the rules leave them, gives the hash of what was built. So a tool
//! that has since been denied, or has a newer release, means a new build.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use indexmap::{IndexMap, IndexSet};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::sync::{OnceCell, Semaphore};

use super::install::Install;
use crate::ecosystems::Digest;
use crate::ecosystems::registry::{Hide, Page, Platform, RegistryFile};
use crate::error::{Error, Result};
use crate::gateway::refusal::Refusal;
use crate::gateway::upstream::files::Verified;
use crate::gateway::upstream::listing::Listing;
use crate::gateway::upstream::store::Section;
use crate::gateway::vet::notice::Finding;
use crate::sync::lock;
use crate::text;

const MAX_BUILDS: usize = 64;
const CONCURRENT_BUILDS: usize = 2;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Builds source archives away from the sandbox that an install is for.
#[async_trait]
pub trait Builder: Send + Sync {
    /// Why `name` cannot be built for this install, if that is known without trying.
    fn refusal(&self, name: &str) -> Option<&'static str>;

    /// What identifies the image of the sandbox that the install is for.
    async fn image(&self) -> Result<String>;

    /// Builds. If it is dropped, the build is stopped and leaves nothing behind.
    async fn build(&self, order: Order) -> Result<Built, BuildFailure>;
}

/// See [`Order::destination`].
pub type Destination = Arc<dyn Fn(usize) -> Option<std::io::Result<NamedTempFile>> + Send + Sync>;

/// One thing to build.
pub struct Order {
    /// The package's normalised name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// The archive's name.
    pub filename: String,
    /// Its verified bytes.
    pub archive: std::fs::File,
    /// The platform that the result must be for.
    pub target: Platform,
    /// Makes a file for the result, in another place at each attempt, until none is left. It blocks.
    pub destination: Destination,
}

/// A build that succeeded.
pub struct Built {
    /// The result.
    pub file: NamedTempFile,
    /// The image that it ran in.
    pub image: String,
    /// The names of the packages that were installed for it.
    pub tools: Vec<String>,
}

/// A build that did not.
#[derive(Debug, Clone)]
pub enum BuildFailure {
    /// The install's time ran out, or it was cancelled.
    Interrupted,
    /// It ended, for this likely cause and with this output.
    Failed(String, String),
}

impl From<Error> for BuildFailure {
    fn from(error: Error) -> Self {
        match error {
            Error::Timeout(_) | Error::Cancelled => Self::Interrupted,
            error => Self::Failed(error.to_string(), String::new()),
        }
    }
}

/// When a build failed, its cause and its output. It holds only for the installs that were waiting for that build.
type Failure = (Timestamp, String, String);
type Outcome = Result<Verified, Refusal>;

/// What an install remembers of its builds.
pub(super) struct Builds {
    builder: Option<Arc<dyn Builder>>,
    outcomes: Mutex<HashMap<String, Arc<OnceCell<Outcome>>>>,
    slots: Semaphore,
    /// The packages whose builds have begun and not ended.
    pub unfinished: Mutex<IndexSet<String>>,
    built: Mutex<IndexSet<String>>,
    /// The name and the version of each release whose archive an installer wants, and that is served only as built.
    wanted: Mutex<IndexSet<(String, String)>>,
    /// The cause and the output, by package. No other release of it is tried.
    failed: Mutex<IndexMap<String, (String, String)>>,
}

impl Builds {
    pub fn new(builder: Option<Arc<dyn Builder>>) -> Self {
        let (outcomes, unfinished, built, failed) = Default::default();
        Self {
            builder,
            outcomes,
            slots: Semaphore::new(CONCURRENT_BUILDS),
            unfinished,
            built,
            wanted: Mutex::default(),
            failed,
        }
    }

    pub fn note_wanted(&self, name: &str, version: &str) {
        let mut wanted = lock(&self.wanted);
        if wanted.len() < MAX_BUILDS {
            wanted.insert((name.into(), version.into()));
        }
    }

    /// Why no release of `name` is to be built, whatever the policy permits.
    pub fn refusal(&self, name: &str) -> Option<Hide> {
        let Some(builder) = &self.builder else { return Some(Hide::NeedsBuild) };
        let failure = lock(&self.failed).get(name).map(|(cause, _)| cause.clone());
        failure.or_else(|| builder.refusal(name).map(String::from)).map(Hide::BuildFailed)
    }
}

impl Install {
    /// The end of the output of the first build that failed with any.
    pub fn failed_build_output(&self) -> Option<String> {
        let failed = lock(&self.builds.failed);
        let (name, (_, output)) = failed.iter().find(|(_, (_, output))| !output.is_empty())?;
        Some(format!("The build of {} ended with:\n{output}", text::name(name)))
    }

    /// The specs of the releases that an installer wants with their archives' hashes, and that are served only as built.
    pub fn locked_builds(&self) -> Vec<String> {
        let ecosystem = self.vetting.rules.ecosystem;
        lock(&self.builds.wanted)
            .iter()
            .map(|(name, version)| ecosystem.pin(name, version))
            .collect()
    }

    /// What to tell an agent whose own installer has been given what was built.
    pub fn built_for_command(&self) -> Vec<Finding> {
        let text = "it was built from source in another sandbox, so its hash is not the registry's";
        let remedy = Some("if a lock file's hash is the trouble, use install_project");
        let finding = |name: &String| Finding { remedy, ..Finding::new(name, text) };
        lock(&self.builds.built).iter().map(finding).collect()
    }

    /// The SHA-256 of each built file that has been served, with the hash of its archive.
    pub async fn built_hashes(&self) -> Vec<(Digest, Digest)> {
        let built = |cell: &Arc<OnceCell<Outcome>>| cell.get()?.clone().ok();
        let files = Vec::from_iter(lock(&self.builds.outcomes).values().filter_map(built));
        let ended = self.fetcher.work.ended.clone();
        let hash = move |Verified { content, digest }| {
            Ok((Digest::sha256_of(content.reader(&ended))?, digest))
        };
        let hashes = self.fetcher.work.stream(move || files.into_iter().map(hash).collect());
        hashes.await.unwrap_or_default()
    }

    /// What the archive behind `file` builds into, with the archive's hash.
    pub(super) async fn obtain_built(
        &self,
        name: &str,
        listing: &Listing,
        file: &RegistryFile,
    ) -> Outcome {
        let cell = {
            let mut outcomes = lock(&self.builds.outcomes);
            if outcomes.len() >= MAX_BUILDS && !outcomes.contains_key(&file.filename) {
                return Err(Refusal::Limit(format!(
                    "an install builds at most {MAX_BUILDS} packages; install fewer at once"
                )));
            }
            Arc::clone(outcomes.entry(file.filename.clone()).or_default())
        };
        cell.get_or_init(|| self.find_or_build(name, listing, file)).await.clone()
    }

    async fn find_or_build(&self, name: &str, listing: &Listing, file: &RegistryFile) -> Outcome {
        let (Some(builder), Some(recipe), Some(filename)) =
            (&self.builds.builder, self.vetting.rules.ecosystem.recipe(), file.archive.clone())
        else {
            return Err(Refusal::NotListed);
        };
        let listed = RegistryFile { filename: filename.clone(), archive: None, ..file.clone() };
        let Verified { content: archive, digest } =
            self.files.obtain(name, listing, &listed, false).await?;
        let target = recipe.target(&self.vetting.before.platform);
        let key = |image: &str| {
            json!([self.vetting.rules.ecosystem.name(), name, file.version, digest, image, target])
                .to_string()
        };
        let build = async {
            let wanted = key(&builder.image().await?);
            if let Some(content) = self.find_build(&wanted).await {
                return Ok(content);
            }
            let waiting_since = Timestamp::now();
            let _slot = self.builds.slots.acquire().await;
            let _turn = self.fetcher.take_turn(&wanted, POLL_INTERVAL).await;
            if let Some(content) = self.find_build(&wanted).await {
                return Ok(content);
            }
            // The rules decide which tools a build gets, so its failure holds only under the same ones.
            let rules = format!("{:?}", (&self.vetting.rules.policy, self.rule.is_some()));
            let failure_key = json!(["failure-1", wanted, rules]).to_string();
            if let Some((at, cause, output)) = self.record::<Failure>(failure_key.clone()).await
                && at >= waiting_since
            {
                return Err(BuildFailure::Failed(cause, output));
            }
            let no_room = |error: std::io::Error| {
                BuildFailure::Failed(format!("the worker cannot store it ({error})"), String::new())
            };
            let cache = Arc::clone(&self.fetcher.cache);
            let order = Order {
                name: name.into(),
                version: file.version.clone(),
                filename,
                archive: archive.whole_file().map_err(no_room)?,
                target: target.clone(),
                destination: Arc::new(move |attempt| cache.scratch(true, attempt)),
            };
            let built = builder.build(order).await;
            if let Err(BuildFailure::Failed(cause, output)) = &built {
                self.keep_failure(failure_key, (Timestamp::now(), cause.clone(), output.clone()))
                    .await;
            }
            let Built { file: scratch, image, tools } = built?;
            let content =
                scratch.as_file().try_clone().and_then(Section::whole).map_err(no_room)?;
            // Under the image that it was really built in, which a moved tag makes another than the agent's.
            self.keep_build(key(&image), tools, scratch, content.clone()).await;
            Ok(content)
        };
        lock(&self.builds.unfinished).insert(name.to_owned());
        let built = match build.await {
            Ok(content) => self
                .files
                .count_built(&content)
                .map(|()| Verified { content, digest: digest.clone() }),
            Err(BuildFailure::Interrupted) => return Err(Refusal::NothingLeft),
            Err(BuildFailure::Failed(cause, output)) => {
                let cause = text::detail(&text::clip(&cause, 500));
                lock(&self.builds.failed).insert(name.to_owned(), (cause.clone(), output));
                Err(Refusal::Hidden(Some(file.version.clone()), Hide::BuildFailed(cause)))
            }
        };
        lock(&self.builds.unfinished).shift_remove(name);
        lock(&self.builds.built).extend(built.is_ok().then(|| name.to_owned()));
        built
    }

    async fn find_build(&self, key: &str) -> Option<Section> {
        let tools: Vec<String> = self.record(key.to_owned()).await?;
        let digest: Digest = self.record(self.with_tools(key, &tools).await?).await?;
        let cache = Arc::clone(&self.fetcher.cache);
        let ended = self.fetcher.work.ended.clone();
        self.fetcher.work.stream(move || Ok(cache.find(&digest, &ended))).await.ok()?
    }

    pub(super) async fn record<T: DeserializeOwned + Send + 'static>(
        &self,
        key: String,
    ) -> Option<T> {
        let cache = Arc::clone(&self.fetcher.cache);
        self.fetcher.work.stream(move || Ok(cache.record(&key))).await.ok()?
    }

    async fn keep_failure(&self, key: String, failure: Failure) {
        let cache = Arc::clone(&self.fetcher.cache);
        let _ = self.fetcher.work.stream(move || Ok(cache.keep_record(&key, &failure)?)).await;
    }

    /// A build that cannot be kept is still served.
    async fn keep_build(
        &self,
        key: String,
        tools: Vec<String>,
        built: NamedTempFile,
        content: Section,
    ) {
        let Some(whole_key) = self.with_tools(&key, &tools).await else { return };
        let cache = Arc::clone(&self.fetcher.cache);
        let ended = self.fetcher.work.ended.clone();
        let keep = move || {
            let digest = Digest::sha256_of(content.reader(&ended))?;
            if cache.keep(built, &digest, content.length) {
                cache.keep_record(&whole_key, &digest)?;
                cache.keep_record(&key, &tools)?;
            }
            Ok(())
        };
        let _ = self.fetcher.work.stream(keep).await;
    }

    /// `key`, with a hash of what the rules leave of each tool's page. `None` if one cannot be had.
    async fn with_tools(&self, key: &str, tools: &[String]) -> Option<String> {
        let fingerprint = async |name: &String| {
            let (index, page) =
                self.fetcher.find_page(name, &self.vetting.before.platform).await.ok()?;
            let hash = |page: Page| {
                let kept = page.files.iter().filter(|file| file.hidden.is_none() && file.is_usable);
                let kept = Vec::from_iter(
                    kept.map(|file| (&file.filename, &file.hashes, file.is_discouraged)),
                );
                Ok(Digest::sha256_of(json!(kept).to_string().as_bytes())?)
            };
            self.fetcher.read_page(&index, page, self.reading(name).await.ok()?, hash).await.ok()
        };
        let mut hashes = Vec::new();
        for name in tools {
            hashes.push(fingerprint(name).await?);
        }
        Some(json!([key, tools, hashes]).to_string())
    }
}
