//! Makes a container and gets it running.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bollard::query_parameters::CreateContainerOptions;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::comply::Described;
use super::container::DockerContainer;
use super::engine::{Engine, Fault};
use super::{DockerProvider, endpoint, pull, remove, spec};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::providers::cancellable;
use crate::providers::container::{Limits, Toolbox, run_helper};

/// How long an image's entry point may take to run its arguments or to exit. After that it is left to it.
const ENTRY_POINT_TIMEOUT: Duration = Duration::from_secs(2);
const ENTRY_POINT_POLL: Duration = Duration::from_millis(30);

impl DockerProvider {
    /// Makes and starts a container. The image's entry point is left out if it does not run its arguments.
    pub(super) async fn launch(
        &self,
        engine: &Engine,
        name: &str,
        limits: &Limits,
        cancel: &CancellationToken,
    ) -> Result<Described> {
        loop {
            let skips_entry_point = self.skips_entry_point.load(Ordering::Relaxed);
            self.create_container(engine, name, limits, skips_entry_point, cancel).await?;
            let made = Described::new(
                engine
                    .inspect(name)
                    .await
                    .map_err(|fault| fault.provisioning("reach the container"))?,
            );
            let entry_point =
                made.found.config.as_ref().and_then(|config| config.entrypoint.as_ref());
            self.start(engine, name).await?;
            let has_entry_point =
                !skips_entry_point && entry_point.is_some_and(|argv| !argv.is_empty());
            if !has_entry_point
                || self
                    .stays_up(engine, name)
                    .await
                    .map_err(|fault| fault.provisioning("reach the container"))?
            {
                self.hand_over(engine, name, &made).await?;
                return Ok(made);
            }
            tracing::info!(target: "ak.sandbox.provider", "The entry point of {} exits without running its arguments, so it is left out", self.config.image);
            self.skips_entry_point.store(true, Ordering::Relaxed);
            remove(engine, name).await?;
        }
    }

    /// Pulls the image if need be. Only the pull can be cancelled: a create that was abandoned could
    /// finish after its clean-up.
    async fn create_container(
        &self,
        engine: &Engine,
        name: &str,
        limits: &Limits,
        skips_entry_point: bool,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let create = || async {
            let user = self.user(engine).await?;
            let mut body = spec::container(
                &self.config,
                &self.sandboxes.settings,
                limits,
                user,
                endpoint::proxies(engine.address()),
            );
            if skips_entry_point {
                body.entrypoint = body.cmd.take();
            }
            let options =
                CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
            engine.call(engine.api().create_container(Some(options), body)).await
        };
        let created = match create().await {
            Err(fault) if fault.status() == Some(404) => {
                cancellable(cancel, pull::pull(engine, &self.config.image)).await?;
                create().await
            }
            created => created,
        };
        created.map(drop).map_err(|fault| fault.provisioning("create a container"))
    }

    /// Who to run as, if that is not left to the image.
    async fn user(&self, engine: &Engine) -> Result<Option<String>, Fault> {
        let settings = &self.sandboxes.settings;
        if settings.user.is_some() || !settings.hardened {
            return Ok(settings.user.clone());
        }
        let image = engine.call(engine.api().inspect_image(&self.config.image)).await?;
        let own =
            image.config.and_then(|config| config.user).filter(|user| !Settings::is_root(user));
        Ok(Some(own.unwrap_or_else(|| spec::HARDENED_USER.into())))
    }

    pub(super) async fn start(&self, engine: &Engine, id: &str) -> Result<()> {
        engine.call(engine.api().start_container(id, None)).await.map_err(|fault| {
            let lacks_shell =
                self.sandboxes.settings.shell && fault.to_string().contains("/bin/sh");
            fault.provisioning(if lacks_shell {
                "start the container (for an image with no /bin/sh, set shell: false)"
            } else {
                "start the container"
            })
        })
    }

    /// Whether a container that has an entry point goes on running.
    async fn stays_up(&self, engine: &Engine, id: &str) -> Result<bool, Fault> {
        let (deadline, is_shell) =
            (Instant::now() + ENTRY_POINT_TIMEOUT, self.sandboxes.settings.shell);
        while Instant::now() < deadline {
            tokio::time::sleep(ENTRY_POINT_POLL).await;
            let listed = engine
                .call(engine.api().top_processes(id, None))
                .await
                .ok()
                .and_then(|top| top.processes);
            let mut commands = listed.iter().flatten().filter_map(|process| process.last());
            if is_shell && commands.any(|command| command == "sleep 2147483647") {
                break;
            } else if engine.inspect(id).await?.state.and_then(|state| state.running) != Some(true)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The engine makes the workspace as root, unless it is a tmpfs that was given its owner.
    pub(super) async fn hand_over(
        &self,
        engine: &Engine,
        id: &str,
        described: &Described,
    ) -> Result<()> {
        if Settings::is_root(described.user())
            || described.workspace_tmpfs().is_some_and(|options| options.contains("uid="))
        {
            return Ok(());
        }
        let container = DockerContainer::new(engine.clone(), id.to_owned());
        let hand_over =
            Toolbox::for_settings(&self.sandboxes.settings).hand_over(described.is_read_only());
        let handed = engine.watch(run_helper(&container, hand_over, true)).await;
        handed.map_err(|fault| fault.provisioning("prepare the workspace"))?.map_err(|error| {
            Error::Provision(format!("could not give the workspace to the image's user: {error}"))
        })
    }
}
