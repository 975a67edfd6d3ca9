//! `docker`: a container for each sandbox.

mod container;
mod endpoint;
mod engine;
mod pull;
mod spec;
mod ssh;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, RemoveContainerOptions,
};
use serde::Deserialize;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use self::container::DockerContainer;
use self::engine::{Engine, Fault};
use super::container::{POLL_INTERVAL, Sandboxes, Toolbox, api_timeout, fresh_name, run_helper};
use super::{Access, Backend, Found, Provider, Sandbox};
use crate::config::Policy;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::text;

const DESTROY_TIMEOUT: Duration = Duration::from_secs(30);

/// The `docker` backend.
pub static BACKEND: Backend = Backend {
    name: "docker",
    default_settings: Settings::default,
    gaps: spec::gaps,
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
}

/// The Docker provider.
pub struct DockerProvider {
    config: Config,
    sandboxes: Sandboxes,
    client: OnceCell<endpoint::Client>,
}

impl DockerProvider {
    /// A provider that connects when it is first used.
    pub fn new(config: Config, settings: Arc<Settings>) -> Self {
        Self { config, sandboxes: Sandboxes::new(settings), client: OnceCell::new() }
    }

    async fn engine(&self, timeout: Duration) -> Result<Engine> {
        let client = self.client.get_or_try_init(|| async { endpoint::connect() }).await?;
        Ok(Engine::new(client.clone(), timeout))
    }

    /// Makes the container, pulling its image if need be. Only the pull can be cancelled: a
    /// create that was abandoned could finish after its clean-up.
    async fn make(
        &self,
        engine: &Engine,
        name: &str,
        body: ContainerCreateBody,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let create = || {
            let options =
                CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
            engine.call(engine.api().create_container(Some(options), body.clone()))
        };
        let created = match create().await {
            Err(fault) if fault.status() == Some(404) => {
                let pull = pull::pull(engine, &self.config.image);
                cancel.run_until_cancelled(pull).await.ok_or(Error::Cancelled)??;
                create().await
            }
            created => created,
        };
        created.map(drop).map_err(|fault| fault.provisioning("create a container"))
    }

    /// Finds a container, and starts it if it is not running.
    async fn open(&self, engine: &Engine, id: &str) -> Result<DockerContainer> {
        let found =
            engine.inspect(id).await.map_err(|fault| fault.provisioning("reach the container"))?;
        let container =
            DockerContainer::new(engine.clone(), found.id.unwrap_or_else(|| id.to_owned()));
        let state = found.state.unwrap_or_default();
        if state.paused == Some(true) {
            return Err(Error::Provision(format!(
                "container '{}' is paused; unpause it",
                text::name(id)
            )));
        } else if state.running == Some(true) {
            return Ok(container);
        }
        engine.call(engine.api().start_container(id, None)).await.map_err(|fault| {
            let lacks_shell =
                self.sandboxes.settings.shell && fault.to_string().contains("/bin/sh");
            fault.provisioning(if lacks_shell {
                "start the container (for an image with no /bin/sh, set shell: false)"
            } else {
                "start the container"
            })
        })?;
        // The engine makes the workspace as root.
        let user = found.config.and_then(|config| config.user).unwrap_or_default();
        if self.sandboxes.settings.attach_to().is_none()
            && !matches!(user.as_str(), "" | "root" | "0")
        {
            let is_read_only =
                found.host_config.and_then(|host| host.readonly_rootfs) == Some(true);
            let hand_over = Toolbox::for_settings(&self.sandboxes.settings).hand_over(is_read_only);
            let handed = engine.watch(run_helper(&container, hand_over, true)).await;
            handed.map_err(|fault| fault.provisioning("prepare the workspace"))?.map_err(
                |error| {
                    Error::Provision(format!(
                        "could not give the workspace to the image's user: {error}"
                    ))
                },
            )?;
        }
        Ok(container)
    }
}

#[async_trait]
impl Provider for DockerProvider {
    async fn create(
        &self,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Arc<dyn Sandbox>> {
        let body = spec::container(&self.config, &self.sandboxes.settings, &access.policy);
        let engine = self.engine(api_timeout(&access.policy)).await?;
        // Named here, so that it can be removed even if the engine's answer never comes.
        let name = fresh_name();
        let started = async {
            self.make(&engine, &name, body, cancel).await?;
            self.open(&engine, &name).await
        };
        match started.await {
            Ok(container) => Ok(self.sandboxes.open(Arc::new(container), "", &access.policy)),
            Err(error) => {
                match remove(&engine, &name).await {
                    Ok(()) | Err(Fault::Unreachable(_)) => {}
                    Err(fault) => {
                        tracing::warn!(target: "ak.sandbox.provider", "Container {name} may be left: {fault}");
                    }
                }
                Err(error)
            }
        }
    }

    async fn attach(&self, id: &str, access: &Access) -> Result<Arc<dyn Sandbox>> {
        if let Some(sandbox) = self.sandboxes.resume(id, "", &access.policy).await {
            return Ok(sandbox);
        }
        let container = self.open(&self.engine(api_timeout(&access.policy)).await?, id).await?;
        Ok(self.sandboxes.open(Arc::new(container), "", &access.policy))
    }

    async fn find(&self, policy: &Policy) -> Result<Vec<Found>> {
        let engine = self.engine(DESTROY_TIMEOUT).await?;
        let labels =
            spec::labels(&self.config).into_iter().map(|(key, value)| format!("{key}={value}"));
        let filters = Some([("label".to_owned(), labels.collect())].into());
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let mut found = Vec::new();
        for id in engine
            .call(engine.api().list_containers(Some(options)))
            .await?
            .into_iter()
            .filter_map(|listed| listed.id)
        {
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
            found.push(self.sandboxes.describe((id, name, status), since, running, policy).await);
        }
        Ok(found)
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        self.sandboxes.forget(id);
        if self.sandboxes.settings.attach_to().is_some() {
            return Ok(());
        }
        let removed = remove(&self.engine(DESTROY_TIMEOUT).await?, id).await;
        removed.map_err(|fault| Error::Backend(format!("could not remove the container: {fault}")))
    }
}

async fn remove(engine: &Engine, id: &str) -> Result<(), Fault> {
    if !engine::is_id(id) {
        return Ok(());
    }
    let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
    let mut attempts_left = 50;
    loop {
        match engine.call(engine.api().remove_container(id, Some(options.clone()))).await {
            // Someone else's removal is in progress.
            Err(fault) if fault.status() == Some(409) && attempts_left > 0 => attempts_left -= 1,
            Err(Fault::Gone(_)) => return Ok(()),
            removed => return removed,
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
