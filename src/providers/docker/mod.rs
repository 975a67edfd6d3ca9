//! `docker`: a container for each sandbox.

mod changes;
mod comply;
mod container;
mod endpoint;
mod engine;
mod facts;
mod network;
mod pull;
mod spec;
mod ssh;
mod start;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use bollard::query_parameters::{ListContainersOptions, RemoveContainerOptions};
use serde::Deserialize;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use self::comply::Described;
use self::container::DockerContainer;
pub use self::endpoint::remote_machine;
use self::engine::{Engine, Fault};
use self::facts::Facts;
use super::container::lifecycle::{self, Inspected, Lifecycle};
use super::container::{
    Container, Limits, POLL_INTERVAL, SANDBOX_LABEL, Sandboxes, Shortfall, api_timeout,
};
use super::lease::{LEASE_KEY, Lease};
use super::{Access, Attached, Backend, Found, Provider, Sandbox, Search};
use crate::config::Settings;
use crate::error::{ErrorCode, Result};
use crate::policy::Capabilities;
use crate::policy::Gap;
use crate::text;

const DESTROY_TIMEOUT: Duration = Duration::from_secs(30);

/// The `docker` backend.
pub static BACKEND: Backend = Backend {
    name: "docker",
    default_settings: || Settings { proxies_open_egress: true, ..Settings::default() },
    declares: |settings| Capabilities {
        attaches_external: true,
        ..Capabilities::of_containers("container", settings)
    },
    can_limit_resources: || true,
    has_own_env: false,
    has_builds: true,
    has_jobs: true,
    has_proxy: true,
    gaps: Gap::without_proxy,
    claims: spec::claims,
    build: |parts| Ok(Arc::new(DockerProvider::new(parts.config()?, Arc::clone(&parts.settings)))),
};

/// The `docker` block, less the keys in [`Settings`].
#[derive(Debug, Clone, Deserialize)]
pub struct Config {
    /// The image of new containers.
    pub image: String,
    /// The OCI runtime. `docker` is the engine's default.
    pub runtime: String,
    /// Labels by which the containers can be found.
    #[serde(default)]
    pub identity_labels: BTreeMap<String, String>,
    /// The profile's `idle_timeout`.
    #[serde(default)]
    pub idle_timeout: i64,
}

/// The Docker provider.
pub struct DockerProvider {
    config: Config,
    sandboxes: Sandboxes,
    client: OnceCell<endpoint::Client>,
    facts: OnceCell<Facts>,
    /// Set once the image's entry point has been seen not to run its arguments.
    skips_entry_point: AtomicBool,
    has_warned_of_volumes: AtomicBool,
    /// The restarts that have been looked into: a container's id, and when it started.
    restarts: Mutex<HashSet<(String, String)>>,
    changes: changes::Changes,
}

impl DockerProvider {
    /// A provider that connects when it is first used.
    pub fn new(config: Config, settings: Arc<Settings>) -> Self {
        Self {
            config,
            sandboxes: Sandboxes::new(settings),
            client: OnceCell::new(),
            facts: OnceCell::new(),
            skips_entry_point: AtomicBool::new(false),
            has_warned_of_volumes: AtomicBool::new(false),
            restarts: Mutex::default(),
            changes: changes::Changes::default(),
        }
    }

    async fn engine(&self, timeout: Duration) -> Result<Engine> {
        let client = self.client.get_or_try_init(|| async { endpoint::connect() }).await?;
        Ok(Engine::new(client.clone(), timeout))
    }

    async fn facts(&self, engine: &Engine) -> Result<&Facts> {
        let ask = async || {
            let facts = Facts::of(engine)
                .await
                .map_err(|fault| fault.provisioning("ask the engine what it enforces"))?;
            if facts.unenforced.contains(&Shortfall::Pids) {
                tracing::warn!(target: "ak.sandbox.provider", "The Docker engine cannot limit processes, so one sandbox can exhaust them; give it control groups");
            }
            Ok(facts)
        };
        self.facts.get_or_try_init(ask).await
    }

    fn lease(&self, access: &Access) -> Lease {
        self.sandboxes.lease(&self.config.identity_labels, self.config.idle_timeout, &access.policy)
    }

    /// Starts a container that has stopped. Its network may have been pruned meanwhile, or made again.
    async fn restart(&self, engine: &Engine, id: &str, described: &Described) -> Result<()> {
        let started = self.start(engine, id).await;
        if started.is_ok() || !described.is_apart() {
            return started;
        }
        let rejoin = async {
            comply::disconnect(engine, id, network::NAME).await?;
            network::join(engine, id, network::NAME).await
        };
        if rejoin.await.is_ok() { self.start(engine, id).await } else { started }
    }
}

#[async_trait]
impl Lifecycle for DockerProvider {
    fn is_local(&self) -> bool {
        self.client.get().is_some_and(|client| client.address.starts_with("unix://"))
    }

    fn trusted_for(&self, id: &str) -> Duration {
        self.changes.trusted_for(id)
    }

    fn sandboxes(&self) -> &Sandboxes {
        &self.sandboxes
    }

    fn identity(&self, _: &Access) -> Result<String> {
        Ok(String::new())
    }

    async fn make(
        &self,
        name: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Option<Arc<dyn Container>>> {
        let engine = self.engine(api_timeout(&access.policy)).await?;
        let limits = Limits::new(&self.sandboxes.settings, &access.policy);
        let facts = self.facts(&engine).await?;
        let Some(launched) =
            self.launch(&engine, name, &limits, &self.lease(access), cancel).await.transpose()
        else {
            return Ok(None);
        };
        let made = launched.and_then(|made| {
            self.warn_of_volumes(&made, &limits);
            // An engine drops a limit that its kernel lacks, with only a warning.
            let mut dropped = made.shortfalls(&limits);
            dropped.extend(Vec::from_iter(
                facts.ignored(&limits).filter(|limit| !dropped.contains(limit)),
            ));
            if !dropped.is_empty() {
                let problem =
                    format!("the Docker engine did not apply {}", Shortfall::list(&dropped));
                Gap { problem, remedy: "use an engine that supports those limits" }
                    .accept(&access.policy)?;
            }
            Ok(made.found.id.unwrap_or_else(|| name.to_owned()))
        });
        // By its name, since the engine's answer may never have come.
        if made.is_err()
            && let Err(fault) = remove(&engine, name).await
            && !matches!(fault, Fault::Unreachable(_))
        {
            tracing::warn!(target: "ak.sandbox.provider", "Container {name} may be left: {fault}");
        }
        Ok(Some(Arc::new(DockerContainer::new(engine, made?))))
    }

    async fn inspect(&self, id: &str, access: &Access, limits: &Limits) -> Result<Inspected> {
        let engine = self.engine(api_timeout(&access.policy)).await?;
        self.changes.watch(&engine);
        let describe = async || {
            engine
                .inspect(id)
                .await
                .map(Described::new)
                .map_err(|fault| fault.provisioning("reach the container"))
        };
        let mut described = describe().await?;
        let state = described.found.state.clone().unwrap_or_default();
        let is_managed = self.sandboxes.settings.attach_to().is_none();
        let is_ours = is_managed && described.is_a_sandbox();
        let was_stopped = state.running != Some(true);
        if state.paused == Some(true) {
            return Err(ErrorCode::NotStarted
                .error(format!("container '{}' is paused", text::name(id)))
                .with_hint("unpause it"));
        }
        // Another's container is not started only to be refused.
        let is_refused =
            !is_ours && access.policy.strict && !described.shortfalls(limits).is_empty();
        if was_stopped && !is_refused {
            self.restart(&engine, id, &described).await?;
            if is_managed && !described.has_workspace_volume() {
                self.hand_over(&engine, id, &described).await?;
            }
            // The engine puts a container that has no network back on its default one.
            described = describe().await?;
        }
        let mut tightened = Vec::new();
        let mut unmet = described.shortfalls(limits);
        let mut needs_replacing = false;
        let facts = self.facts(&engine).await?;
        if is_ours && !unmet.is_empty() {
            let changed = described.tighten(&engine, id, limits, &unmet, facts).await;
            needs_replacing = changed
                .map_err(|fault| fault.provisioning("tighten the container to its policy"))?;
            described = describe().await?;
            tightened = std::mem::replace(&mut unmet, described.shortfalls(limits));
            // The agent loses nothing by being moved to another network, so it is not told.
            tightened.retain(|shortfall| {
                !unmet.contains(shortfall)
                    && !matches!(shortfall, Shortfall::Network | Shortfall::Connection)
            });
        }
        unmet.extend(Vec::from_iter(facts.ignored(limits).filter(|limit| !unmet.contains(limit))));
        if is_ours && !needs_replacing {
            described.add_defaults(&engine, id).await;
        }
        let container = Arc::new(DockerContainer::new(
            engine.clone(),
            described.found.id.clone().unwrap_or_else(|| id.to_owned()),
        ));
        let has_lost_files = described.workspace_tmpfs().is_some()
            && ((is_ours && self.is_newly_restarted(&described, container.as_ref()).await)
                || was_stopped);
        if is_ours {
            self.sandboxes.renew(container.as_ref(), described.lease(), &self.lease(access)).await;
        }
        Ok(Inspected {
            container,
            is_ours,
            tightened,
            unmet,
            needs_replacing,
            has_lost_files,
            notice: None,
        })
    }

    async fn remove(&self, id: &str) -> Result<bool> {
        let removed = remove(&self.engine(DESTROY_TIMEOUT).await?, id).await;
        removed.map_err(|fault| {
            ErrorCode::NotRemoved.error(format!("could not remove the container: {fault}"))
        })
    }
}

#[async_trait]
impl Provider for DockerProvider {
    async fn create(
        &self,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Arc<dyn Sandbox>> {
        lifecycle::create(self, access, cancel).await
    }

    async fn attach(
        &self,
        id: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Attached> {
        lifecycle::attach(self, id, access, cancel).await
    }

    fn attach_now(&self, id: &str, access: &Access) -> Option<Arc<dyn Sandbox>> {
        lifecycle::attach_now(self, id, access)
    }

    fn for_throwaways(&self, settings: Settings) -> Option<Arc<dyn Provider>> {
        Some(Arc::new(Self::new(self.config.clone(), Arc::new(settings))))
    }

    async fn image(&self, id: &str, access: &Access) -> Result<String> {
        let container = self.engine(api_timeout(&access.policy)).await?.inspect(id).await?;
        container.image.ok_or_else(|| {
            ErrorCode::BackendFailed.error("the engine does not say which image the container runs")
        })
    }

    async fn find(&self, search: &Search<'_>) -> Result<Vec<Found>> {
        let engine = self.engine(DESTROY_TIMEOUT).await?;
        let own_labels = spec::labels(&self.config);
        let filters = Some([("label".to_owned(), vec![format!("{SANDBOX_LABEL}=true")])].into());
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let mut found = Vec::new();
        let listed = engine.read(engine.api().list_containers(Some(options))).await?;
        for (id, labels) in listed.into_iter().filter_map(|listed| listed.id.zip(listed.labels)) {
            let is_own = own_labels.iter().all(|(key, value)| labels.get(key) == Some(value));
            let lease = labels
                .get(LEASE_KEY)
                .filter(|_| !is_own)
                .and_then(|text| Lease::parse(text.as_bytes()));
            let stray = search.stray(lease, &self.config.identity_labels);
            if !(is_own || stray.is_some()) || !(search.is_wanted)(&id, stray.as_ref()) {
                continue;
            }
            let container = match engine.inspect(&id).await {
                Err(Fault::Gone(_)) => continue,
                inspected => inspected?,
            };
            let state = container.state.unwrap_or_default();
            let changes = [container.created, state.started_at, state.finished_at];
            let since = changes.iter().flatten().filter_map(|time| time.parse().ok()).max();
            let running = (state.running == Some(true))
                .then(|| Arc::new(DockerContainer::new(engine.clone(), id.clone())) as _);
            let name = container.name.unwrap_or_default().trim_start_matches('/').to_owned();
            let status = state.status.map(|status| status.to_string()).unwrap_or_default();
            found.push(
                self.sandboxes
                    .describe((id, name, status), since, running, search.policy, stray)
                    .await,
            );
        }
        Ok(found)
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        lifecycle::destroy(self, id).await
    }
}

/// Says whether the container was there.
async fn remove(engine: &Engine, id: &str) -> Result<bool, Fault> {
    if !engine::is_id(id) {
        return Ok(false);
    }
    let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
    let mut attempts_left = 50;
    loop {
        match engine.call(engine.api().remove_container(id, Some(options.clone()))).await {
            // Someone else's removal is in progress.
            Err(fault) if fault.status() == Some(409) && attempts_left > 0 => attempts_left -= 1,
            Err(Fault::Gone(_)) => return Ok(false),
            removed => return removed.map(|()| true),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
