//! The registry gateway: a filtering proxy in the worker, which a sandbox reaches on its own
//! loopback while one install lasts.
//!
//! A request from the sandbox only selects among what the gateway has itself read from the
//! registry. Nothing in it becomes a host or a URL, beyond a name that was already admitted.

mod admission;
mod cache;
mod digest;
mod install;
pub mod node;
pub mod python;
mod report;
mod rules;
mod server;
mod upstream;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use self::cache::Cache;
pub use self::digest::Digest;
pub use self::install::Install;
pub use self::report::Installed;
use self::upstream::Upstream;
use crate::error::{Error, Result};
use crate::exec::Limit;
use crate::packages::Ecosystem;
use crate::policy::InstallPolicy;
use crate::profile::Settings;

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
        let patience = (limit.seconds() / 3.0).clamp(1.0, MAX_SILENCE_SECONDS);
        let patience = Duration::try_from_secs_f64(patience).unwrap_or_default();
        let (Some(upstream), Some(ecosystem)) =
            (self.upstream(ecosystem, patience).await?, Ecosystem::named(ecosystem))
        else {
            return Ok(None);
        };
        let (cache, settings) = (Arc::clone(&self.cache), Arc::clone(&self.settings));
        Ok(Some(Arc::new(Install::new(ecosystem, specs, policy, upstream, cache, settings))))
    }

    /// Fails unless the registry of `ecosystem` answers, and takes our credentials.
    pub async fn probe(&self, ecosystem: &str) -> Result<()> {
        let patience = Duration::from_secs_f64(MAX_SILENCE_SECONDS);
        let Some(upstream) = self.upstream(ecosystem, patience).await? else { return Ok(()) };
        let (path, accept) = if ecosystem == "node" {
            ("is-number", node::ACCEPT)
        } else {
            ("pip/", python::ACCEPT)
        };
        upstream
            .page(path, accept)
            .await
            .map(drop)
            .map_err(|refusal| Error::Provision(refusal.message))
    }

    async fn upstream(&self, ecosystem: &str, patience: Duration) -> Result<Option<Upstream>> {
        let Some(registry) = self.settings.package_registries.get(ecosystem) else {
            return Ok(None);
        };
        let client = self.client.get_or_try_init(upstream::client).await?;
        Upstream::new(client.clone(), registry, patience).map(Some)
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

/// A file as the registry lists it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listed {
    /// Its name on the gateway.
    pub filename: String,
    /// The version that it is a file of.
    pub version: String,
    /// Where the registry has it.
    pub url: Url,
    /// What it must hash to.
    pub digest: Option<Digest>,
    /// When it was published.
    pub published: Option<jiff::Timestamp>,
}

/// A package that another one needs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Dependency {
    /// Its normalised name.
    pub name: String,
    /// The extras of it that are needed.
    pub extras: Vec<String>,
    /// If any, it is needed only with one of these extras of the package that names it.
    pub only_with: Vec<String>,
    /// Whether it is to come from a URL and not from the registry.
    pub is_direct: bool,
}

/// A package's page, as the gateway serves it.
#[derive(Default)]
struct Page {
    body: bytes::Bytes,
    files: HashMap<String, Arc<Listed>>,
    /// The file that says best what the package depends on.
    newest: Option<Arc<Listed>>,
    dependencies: Vec<Dependency>,
}
