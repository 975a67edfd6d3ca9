//! Advisories in the OSV format, from an API or from its offline exports. A source that fails stops the install.

mod api;
mod export;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OnceCell, Semaphore};

use self::api::Api;
use self::export::Export;
pub use self::export::check_export;
use super::cache::Cache;
use super::download::Fetcher;
use super::index::Index;
use super::table::Table;
use crate::config::{AdvisoryPolicy, AdvisorySource};
use crate::ecosystems::registry::Dependency;
use crate::ecosystems::{self, Ecosystem};
use crate::error::{ErrorCode, Result};
use crate::gateway::budget::Allowance;
use crate::gateway::refusal::Refusal;
use crate::gateway::vet::advisories::{Advisories, Unread};
use crate::sync::lock;

/// The most that is kept of one package's records. The largest real ones come to about 2 MiB.
const MAX_ENTRY_BYTES: u64 = 16 * 1024 * 1024;
const CONCURRENT_QUERIES: usize = 32;
/// Fewer, so that a name which is needed now finds a place.
const CONCURRENT_PREFETCHES: usize = 24;
const MAX_PREFETCHES: usize = 5000;
/// What an install takes to remember that it asked about a name.
const QUERY_BYTES: usize = 200;

fn too_many() -> Refusal {
    Refusal::failure("it has over 16 MiB of advisories for one package, which is the limit")
}

/// `package_advisories`, as all of a provider's installs share it.
#[derive(Clone)]
pub struct Source(Kind, Duration);

#[derive(Clone)]
enum Kind {
    Api(Arc<Api>),
    Exports(Arc<HashMap<&'static str, Arc<Export>>>),
}

impl Source {
    pub fn new(config: &AdvisorySource, cache: &Arc<Cache>) -> Result<Self> {
        let max_age = config.max_age();
        let kind = match (config.api(), &config.path) {
            (Some(api), _) => {
                Kind::Api(Arc::new(Api::new(Index::service(&api, "it")?, max_age.length)))
            }
            (None, Some(folder)) => {
                let export = |ecosystem: &&'static dyn Ecosystem| {
                    let export =
                        Export::new(folder, *ecosystem, max_age.clone(), Arc::clone(cache))?;
                    Some((ecosystem.name(), Arc::new(export)))
                };
                Kind::Exports(Arc::new(ecosystems::ALL.iter().filter_map(export).collect()))
            }
            (None, None) => {
                return Err(ErrorCode::BadConfig.error("package_advisories names no source"));
            }
        };
        Ok(Self(kind, max_age.length))
    }

    /// A number that changes when an export does, or as often as an API's answers expire.
    pub async fn edition(&self) -> u64 {
        let Kind::Exports(exports) = self.0.clone() else {
            // An answer may be almost `max_age` old when it is used.
            let period = (self.1 / 4).max(Duration::from_secs(1)).as_secs();
            return jiff::Timestamp::now().as_second().unsigned_abs() / period;
        };
        let look = tokio::task::spawn_blocking(move || {
            let mut hasher = DefaultHasher::new();
            exports.values().for_each(|export| export.state().hash(&mut hasher));
            hasher.finish()
        });
        look.await.unwrap_or_default()
    }
}

/// How the source failed, if it has. An install shares it with those of its builds, so that all stop.
#[derive(Clone, Default)]
pub struct SourceFailure(Arc<OnceLock<Refusal>>);

type Answered = Arc<OnceCell<Result<Bytes, Refusal>>>;

/// One install's view of the source, which stays the same while the install lasts.
pub struct Lookup {
    source: Source,
    ecosystem: &'static dyn Ecosystem,
    policy: Arc<AdvisoryPolicy>,
    fetcher: Arc<Fetcher>,
    allowance: Arc<Allowance>,
    table: OnceCell<Result<Arc<Table>, Refusal>>,
    answers: Mutex<HashMap<String, Answered>>,
    queries: Semaphore,
    prefetches: Arc<Semaphore>,
    failure: SourceFailure,
}

impl Lookup {
    pub fn new(
        source: Source,
        ecosystem: &'static dyn Ecosystem,
        policy: AdvisoryPolicy,
        fetcher: Arc<Fetcher>,
        failure: SourceFailure,
    ) -> Arc<Self> {
        Arc::new(Self {
            source,
            ecosystem,
            policy: Arc::new(policy),
            allowance: fetcher.work.allowance(),
            fetcher,
            table: OnceCell::new(),
            answers: Mutex::default(),
            queries: Semaphore::new(CONCURRENT_QUERIES),
            prefetches: Arc::new(Semaphore::new(CONCURRENT_PREFETCHES)),
            failure,
        })
    }

    /// How the source failed when it was needed, if it has.
    pub fn failure(&self) -> Option<&Refusal> {
        self.failure.0.get()
    }

    /// Whether anything can be known of `name`. One that is pinned to an index is never sent to an API.
    pub fn covers(&self, name: &str) -> bool {
        matches!(self.source.0, Kind::Exports(_)) || !self.fetcher.is_pinned(name)
    }

    /// The entries of `name`, which is normalised.
    pub async fn find(&self, name: &str) -> Result<Unread, Refusal> {
        let entries = match (&self.source.0, self.failure()) {
            (_, Some(failure)) => return Err(failure.clone()),
            (Kind::Api(api), _) => self.ask_in_either_case(api, name).await,
            (Kind::Exports(exports), _) => match exports.get(self.ecosystem.name()) {
                Some(export) => self.read(export, &name.to_lowercase()).await,
                None => Err(Refusal::failure("it has no export of this ecosystem")),
            },
        };
        let entries = entries.map_err(|refusal| {
            let failure = match refusal {
                Refusal::Failure(cause) | Refusal::Limit(cause) => Refusal::Advisories(cause),
                other => other,
            };
            self.failure.0.get_or_init(|| failure).clone()
        })?;
        Ok(Unread { entries, ecosystem: self.ecosystem, policy: Arc::clone(&self.policy) })
    }

    /// The advisories of `name`, handed to `then` off the async threads.
    pub async fn with<T: Send + 'static>(
        &self,
        name: &str,
        then: impl FnOnce(Advisories) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let unread = self.find(name).await?;
        if unread.entries.is_empty() {
            return unread.read().map(then);
        }
        self.fetcher.work.read(unread.cost(), move || unread.read().map(then)).await
    }

    /// Starts asking an API about names that are likely to be needed, since installers fetch in turn.
    pub fn prefetch(self: &Arc<Self>, names: impl IntoIterator<Item = String>) {
        let Kind::Api(api) = &self.source.0 else { return };
        // Some come from the sandbox, which could write anything as a name.
        let is_name = |name: &String| {
            name.len() <= 256 && self.ecosystem.parse_spec(name).is_ok_and(|spec| spec.name == name)
        };
        for name in names.into_iter().filter(is_name) {
            let mut answers = lock(&self.answers);
            if answers.len() >= MAX_PREFETCHES || answers.contains_key(&name) {
                continue;
            }
            answers.insert(name.clone(), Answered::default());
            let lookup = Arc::clone(self);
            let api = Arc::clone(api);
            let ended = self.fetcher.work.ended.clone();
            tokio::spawn(ended.run_until_cancelled_owned(async move {
                let _slot = Arc::clone(&lookup.prefetches).acquire_owned().await;
                drop(lookup.ask(&api, &name).await);
            }));
        }
    }

    /// The same, for the `dependencies` that a release has whatever it is asked for with.
    pub fn prefetch_needs(self: &Arc<Self>, dependencies: &[Dependency]) {
        let always = dependencies.iter().filter(|one| one.only_with.is_empty() && !one.is_passive);
        self.prefetch(always.map(|dependency| dependency.name.clone()));
    }

    /// A mirror may serve a package under its name in any case.
    async fn ask_in_either_case(&self, api: &Api, name: &str) -> Result<Bytes, Refusal> {
        let entries = self.ask(api, name).await?;
        let lower = name.to_lowercase();
        match lower == name {
            true => Ok(entries),
            false => Ok([entries, self.ask(api, &lower).await?].concat().into()),
        }
    }

    async fn ask(&self, api: &Api, name: &str) -> Result<Bytes, Refusal> {
        if !self.covers(name) {
            return Ok(Bytes::new());
        }
        let cell = Arc::clone(lock(&self.answers).entry(name.to_owned()).or_default());
        let ask = async || {
            self.allowance.charge(QUERY_BYTES + name.len())?;
            let entries = match api.cached(self.ecosystem, name) {
                Some(entries) => entries,
                None => {
                    let _slot = self.queries.acquire().await;
                    api.query(&self.fetcher, self.ecosystem, name).await?
                }
            };
            self.allowance.charge(entries.len()).map(|()| entries)
        };
        cell.get_or_init(ask).await.clone()
    }

    async fn read(&self, export: &Arc<Export>, name: &str) -> Result<Bytes, Refusal> {
        let open = async || export.open().await.map_err(Refusal::Failure);
        let table = self.table.get_or_init(open).await.clone()?;
        match table.size(name) {
            0 => return Ok(Bytes::new()),
            1..=MAX_ENTRY_BYTES => {}
            _ => return Err(too_many()),
        }
        let export = Arc::clone(export);
        let name = name.to_owned();
        let read = move || {
            table.read(&name).map(Bytes::from).map_err(|_| {
                export.mark_damaged();
                Refusal::failure(
                    "the worker's index of it was damaged, and the next install makes it again",
                )
            })
        };
        self.fetcher.work.stream(read).await
    }
}
