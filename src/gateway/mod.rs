//! The registry gateway: a filtering proxy in the worker, which a sandbox reaches on its own
//! loopback while one install lasts.
//!
//! A request from the sandbox gives only a package's name, and selects among the files that the
//! gateway has itself read on that package's page. Nothing else in it becomes a host or a URL.
//!
//! It has three parts: `upstream` fetches, `vet` decides, and `serve` answers an installer with the other two.

mod addresses;
mod budget;
mod probe;
mod refusal;
mod review;
mod serve;
mod upstream;
mod vet;

use std::collections::HashMap;
use std::sync::Arc;

pub use self::addresses::{Addresses, Located};
pub use self::budget::Budget;
use self::budget::Work;
pub use self::review::{Explained, Standing, Verdict};
pub use self::serve::{
    BuildFailure, Builder, Built, Destination, Install, InstallRequest, Order, Recalled, Run,
    Saver, Shelf,
};
use self::upstream::advisories::{Lookup, Source};
pub use self::upstream::advisories::{SourceFailure, check_export};
pub use self::upstream::blocks::{self, Encoding};
use self::upstream::cache::Cache;
use self::upstream::download::Fetcher;
use self::upstream::http;
use self::upstream::index::Index;
pub use self::upstream::packs::Pack;
pub use self::vet::advisories::Match;
use self::vet::filter::ReleaseFilter;
pub use self::vet::notice::{Block, Finding, notice};
pub use self::vet::receipt::{Installed, Origin, Receipt};
pub use self::vet::stale::StaleRelease;
pub use self::vet::vetting::Vetting;
use crate::config::{InstallPolicy, Settings};
use crate::ecosystems::{self, Ecosystem};
use crate::error::{ErrorCode, Result};
use crate::exec::Limit;
use crate::state::Revocations;

/// What a provider's installs share.
pub struct Gateway {
    settings: Arc<Settings>,
    budget: Arc<Budget>,
    cache: Arc<Cache>,
    indexes: HashMap<&'static str, Vec<Arc<Index>>>,
    advisories: Option<Source>,
    /// What an operator has revoked, which no policy can undo.
    pub revocations: Revocations,
    client: tokio::sync::OnceCell<reqwest::Client>,
}

impl Gateway {
    /// A gateway that does nothing until an install needs it. `budget` is the whole worker's.
    pub fn new(settings: Arc<Settings>, budget: Arc<Budget>) -> Result<Self> {
        let mut indexes = HashMap::new();
        for ecosystem in ecosystems::ALL {
            if let Some(registries) = settings.package_registries.get(ecosystem.name()) {
                let built = registries
                    .as_slice()
                    .iter()
                    .map(|registry| Index::new(registry, *ecosystem).map(Arc::new));
                indexes.insert(ecosystem.name(), built.collect::<Result<_>>()?);
            }
        }
        let cache =
            Arc::new(Cache::new(settings.package_cache_dir.clone(), settings.package_cache_bytes));
        let advisories = settings.package_advisories.as_ref();
        let advisories = advisories.map(|config| Source::new(config, &cache)).transpose()?;
        Ok(Self {
            settings,
            budget,
            cache,
            indexes,
            advisories,
            revocations: Revocations::default(),
            client: tokio::sync::OnceCell::new(),
        })
    }

    /// The ecosystem called `name`, if its installs go through the gateway.
    pub fn serves(&self, name: &str) -> Option<&'static dyn Ecosystem> {
        ecosystems::named(name).filter(|_| self.indexes.contains_key(name))
    }

    /// Runs `work`, which takes up to `cost` bytes of memory, off the async threads once the budget has them.
    pub async fn parse<T: Send + 'static>(
        &self,
        cost: u64,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let done = Work::new(Arc::clone(&self.budget)).read(cost, move || Ok(work())).await;
        done.map_err(|_| {
            ErrorCode::UnreadableSandbox.error("the worker could not read what the sandbox sent")
        })
    }

    /// The rules of `policy` as they are now. It fails if what is revoked cannot be told.
    async fn rules(
        &self,
        ecosystem: &'static dyn Ecosystem,
        policy: InstallPolicy,
    ) -> Result<ReleaseFilter> {
        let revoked = self.revocations.now().await;
        revoked.failure.map_or(Ok(ReleaseFilter { ecosystem, policy, revoked: revoked.list }), Err)
    }

    /// A number that changes when its source of advisories may say something new, or `None` if it has no source.
    pub async fn edition_of_advisories(&self) -> Option<u64> {
        Some(self.advisories.as_ref()?.edition().await)
    }

    /// What fetches from the indexes of `ecosystem`, for work that must end within `limit`.
    async fn fetcher(
        &self,
        ecosystem: &'static dyn Ecosystem,
        limit: &Limit,
    ) -> Result<Arc<Fetcher>> {
        let indexes = self.indexes.get(ecosystem.name()).cloned().unwrap_or_default();
        indexes.iter().try_for_each(|index| index.credentials.check())?;
        let client = self.client.get_or_try_init(http::client).await?.clone();
        let work = Work::new(Arc::clone(&self.budget));
        Ok(Arc::new(Fetcher::new(
            client,
            ecosystem.protocol(),
            indexes,
            Arc::clone(&self.cache),
            work,
            limit,
        )))
    }

    /// What looks up advisories with `fetcher`, if `policy` has any blocked and they cover `ecosystem`.
    fn lookup(
        &self,
        ecosystem: &'static dyn Ecosystem,
        policy: &InstallPolicy,
        fetcher: &Arc<Fetcher>,
        failure: SourceFailure,
    ) -> Result<Option<Arc<Lookup>>> {
        if ecosystem.osv_name().is_none() {
            return Ok(None);
        }
        // A source holds for the operator's own installs too, and for a request from an agent whose config lacks it.
        let by_source = || self.advisories.is_some().then(Default::default);
        let Some(policy) = policy.advisories.clone().or_else(by_source) else { return Ok(None) };
        let source = self.advisories.clone().ok_or_else(|| {
            ErrorCode::Unenforceable.error(crate::policy::Reason::NeedsAdvisories.to_string())
        })?;
        Ok(Some(Lookup::new(source, ecosystem, policy, Arc::clone(fetcher), failure)))
    }
}
