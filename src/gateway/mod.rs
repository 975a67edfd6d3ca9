//! The registry gateway: a filtering proxy in the worker, which a sandbox reaches on its own
//! loopback while one install lasts.
//!
//! A request from the sandbox only selects among what the gateway has itself read from the
//! registry. Nothing in it becomes a host or a URL, beyond a name that was already admitted.

mod cache;
mod filter;
mod install;
mod needed;
mod report;
mod server;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

use self::cache::Cache;
pub use self::install::Install;
pub use self::report::Installed;
use self::upstream::Upstream;
use crate::config::{InstallPolicy, Settings};
use crate::ecosystems;
use crate::error::{Error, Result};
use crate::exec::Limit;

/// The longest that a registry may be silent.
const MAX_SILENCE_SECONDS: f64 = 30.0;

/// What a provider's installs share.
pub struct Gateway {
    settings: Arc<Settings>,
    cache: Arc<Cache>,
    client: tokio::sync::OnceCell<reqwest::Client>,
}

impl Gateway {
    /// A gateway that does nothing until an install needs it.
    pub fn new(settings: Arc<Settings>) -> Self {
        let cache = Cache::new(settings.package_cache_dir.clone(), settings.package_cache_bytes);
        Self { settings, cache: Arc::new(cache), client: tokio::sync::OnceCell::new() }
    }

    /// The proxy for one install of `specs`, or `None` if their ecosystem has no registry.
    pub async fn open(
        &self,
        ecosystem: &str,
        specs: &[String],
        policy: InstallPolicy,
        limit: &Limit,
    ) -> Result<Option<Arc<Install>>> {
        // A third of the limit, so that the agent hears of the registry and not of a timeout.
        let timeout = (limit.seconds() / 3.0).clamp(1.0, MAX_SILENCE_SECONDS);
        let timeout = Duration::try_from_secs_f64(timeout).unwrap_or_default();
        let (Some(upstream), Some(ecosystem)) =
            (self.upstream(ecosystem, timeout).await?, ecosystems::named(ecosystem))
        else {
            return Ok(None);
        };
        let (cache, settings) = (Arc::clone(&self.cache), Arc::clone(&self.settings));
        Ok(Some(Arc::new(Install::new(ecosystem, specs, policy, upstream, cache, settings))))
    }

    /// Fails unless the registry of `ecosystem` answers, and takes our credentials.
    pub async fn probe(&self, ecosystem: &str) -> Result<()> {
        let timeout = Duration::from_secs_f64(MAX_SILENCE_SECONDS);
        let (Some(upstream), Some(ecosystem)) =
            (self.upstream(ecosystem, timeout).await?, ecosystems::named(ecosystem))
        else {
            return Ok(());
        };
        let protocol = ecosystem.protocol();
        upstream
            .page(&protocol.page_path(protocol.well_known_package()), protocol.accept())
            .await
            .map(drop)
            .map_err(|refusal| Error::Provision(refusal.message))
    }

    async fn upstream(&self, ecosystem: &str, timeout: Duration) -> Result<Option<Upstream>> {
        let Some(registry) = self.settings.package_registries.get(ecosystem) else {
            return Ok(None);
        };
        let client = self.client.get_or_try_init(upstream::client).await?;
        Upstream::new(client.clone(), registry, timeout).map(Some)
    }
}

/// Why the gateway did not serve something, in words for the agent.
#[derive(Debug, Clone)]
pub struct Refusal {
    status: u16,
    message: String,
}

impl Refusal {
    fn by_rule(message: String) -> Self {
        Self { status: 403, message }
    }

    fn unknown(message: String) -> Self {
        Self { status: 404, message }
    }

    fn failure(message: impl Into<String>) -> Self {
        Self { status: 502, message: message.into() }
    }

    fn about(self, package: &str) -> Self {
        Self { message: format!("{package}: {}", self.message), ..self }
    }
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        Self::failure(format!(
            "the worker could not use its package cache (package_cache_dir): {error}"
        ))
    }
}
