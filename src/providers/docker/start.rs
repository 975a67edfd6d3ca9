//! Makes a container and gets it running.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bollard::query_parameters::{CreateContainerOptions, UploadToContainerOptions};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::comply::Described;
use super::container::DockerContainer;
use super::engine::{Engine, Fault};
use super::{DockerProvider, endpoint, network, pull, remove, spec};
use crate::config::Settings;
use crate::error::{ErrorCode, Result};
use crate::providers::Lease;
use crate::providers::cancellable;
use crate::providers::container::WORKSPACE;
use crate::providers::container::{Container, Limits, Toolbox, run_helper};
use crate::sync::lock;
use crate::text::{self, pattern};

/// How long an image's entry point may take to run its arguments or to exit. After that it is left to it.
const ENTRY_POINT_TIMEOUT: Duration = Duration::from_secs(2);
const ENTRY_POINT_POLL: Duration = Duration::from_millis(30);
const MAX_RESTARTS: usize = 10_000;

/// Whether an entry point is meant to set things up and then run its arguments. One that fails is not left out,
/// since what it sets up may be a safeguard.
fn is_set_up_script(argv: &[String]) -> bool {
    argv.iter().any(|word| pattern!(r"(?i)\$\{?@|\.sh$|entry[-_]?point").is_match(word))
}

/// Gives a new container's workspace volume to its user, and says whether that worked.
///
/// With no capabilities not even root could do so from inside, and git refuses a repository in another's folder.
async fn give_volume(engine: &Engine, id: &str, made: &Described) -> bool {
    let give = async {
        let (user, group) = spec::ids(made.user()).filter(|_| made.has_workspace_volume())?;
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(tar::EntryType::Directory);
        // The engine skips an entry that is called `.`.
        header.set_path_absolute("/").ok()?;
        header.set_uid(user.parse().ok()?);
        header.set_gid(group.parse().ok()?);
        header.set_mode(0o755);
        header.set_size(0);
        header.set_mtime(u64::try_from(jiff::Timestamp::now().as_second()).ok()?);
        header.set_cksum();
        let archive =
            bollard::body_full([header.as_bytes().as_slice(), &[0; 1024]].concat().into());
        let options = UploadToContainerOptions { path: WORKSPACE.into(), ..Default::default() };
        engine.call(engine.api().upload_to_container(id, Some(options), archive)).await.ok()
    };
    give.await.is_some()
}

impl DockerProvider {
    /// Makes and starts a container, unless its name is taken. The image's entry point is left out if it does not run its arguments.
    pub(super) async fn launch(
        &self,
        engine: &Engine,
        name: &str,
        limits: &Limits,
        lease: &Lease,
        cancel: &CancellationToken,
    ) -> Result<Option<Described>> {
        loop {
            let skips_entry_point = self.skips_entry_point.load(Ordering::Relaxed);
            if !self
                .create_container(engine, name, limits, lease, skips_entry_point, cancel)
                .await?
            {
                return Ok(None);
            }
            let made = Described::new(
                engine
                    .inspect(name)
                    .await
                    .map_err(|fault| fault.provisioning("reach the container"))?,
            );
            let entry_point =
                made.found.config.as_ref().and_then(|config| config.entrypoint.as_ref());
            // Podman gives a new volume to the container's user by itself.
            let is_handed_over = match self.facts(engine).await?.is_podman {
                true => made.has_workspace_volume(),
                false => give_volume(engine, name, &made).await,
            };
            self.start(engine, name).await?;
            let has_entry_point =
                !skips_entry_point && entry_point.is_some_and(|argv| !argv.is_empty());
            let exit =
                if has_entry_point { self.early_exit(engine, name, lease).await } else { Ok(None) };
            let Some(code) = exit.map_err(|fault| fault.provisioning("reach the container"))?
            else {
                if !is_handed_over {
                    self.hand_over(engine, name, &made).await?;
                }
                return Ok(Some(made));
            };
            if code != 0 && entry_point.is_some_and(|argv| is_set_up_script(argv)) {
                return Err(ErrorCode::NotStarted
                    .error(format!(
                        "the entry point of image {} failed with exit code {code}",
                        text::name(&self.config.image)
                    ))
                    .with_hint("run the image by hand to see why"));
            }
            tracing::info!(target: "ak.sandbox.provider", "The entry point of {} exits without running its arguments, so it is left out", self.config.image);
            self.skips_entry_point.store(true, Ordering::Relaxed);
            remove(engine, name).await?;
        }
    }

    /// Pulls the image if need be. Only the pull can be cancelled: a create that was abandoned could
    /// finish after its clean-up. Says whether the name was free.
    async fn create_container(
        &self,
        engine: &Engine,
        name: &str,
        limits: &Limits,
        lease: &Lease,
        skips_entry_point: bool,
        cancel: &CancellationToken,
    ) -> Result<bool> {
        let settings = &self.sandboxes.settings;
        let facts = self.facts(engine).await?;
        let network_mode = match &settings.network {
            _ if !limits.has_network => "none".into(),
            Some(name) if !limits.is_apart => name.clone(),
            _ => network::mode(engine, facts)
                .await
                .map_err(|fault| fault.provisioning("create a container"))?,
        };
        let create = || async {
            let particulars = spec::Particulars {
                user: self.user(engine).await?,
                proxies: endpoint::proxies(engine.address()),
                network_mode: network_mode.clone(),
                lease: lease.clone(),
                is_podman: facts.is_podman,
            };
            let mut body = spec::container(&self.config, settings, limits, particulars);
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
        match created {
            // Podman gives another status than Docker, and the same words.
            Err(Fault::Refused(_, cause)) if cause.contains("is already in use") => Ok(false),
            created => {
                created.map(|_| true).map_err(|fault| fault.provisioning("create a container"))
            }
        }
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
                self.sandboxes.settings.shell.is_present() && fault.to_string().contains("/bin/sh");
            fault.provisioning(if lacks_shell {
                "start the container (for an image with no /bin/sh, set shell: false)"
            } else {
                "start the container"
            })
        })
    }

    /// The exit code of a container whose entry point does not keep it running.
    async fn early_exit(
        &self,
        engine: &Engine,
        id: &str,
        lease: &Lease,
    ) -> Result<Option<i64>, Fault> {
        let keepers_sleep = Toolbox::first_sleep(lease);
        let deadline = Instant::now() + ENTRY_POINT_TIMEOUT;
        let is_shell = self.sandboxes.settings.shell.is_present();
        while Instant::now() < deadline {
            tokio::time::sleep(ENTRY_POINT_POLL).await;
            let listed = engine
                .call(engine.api().top_processes(id, None))
                .await
                .ok()
                .and_then(|top| top.processes);
            let mut commands = listed.iter().flatten().filter_map(|process| process.last());
            if is_shell && commands.any(|command| *command == keepers_sleep) {
                break;
            }
            let state = engine.inspect(id).await?.state.unwrap_or_default();
            if state.running != Some(true) {
                return Ok(Some(state.exit_code.unwrap_or_default()));
            }
        }
        Ok(None)
    }

    /// Whether someone has restarted it since the last call. A restart takes the stamp of that call away.
    pub(super) async fn is_newly_restarted(
        &self,
        described: &Described,
        container: &dyn Container,
    ) -> bool {
        let Some(time) = described.restarted_at() else { return false };
        {
            let mut seen = lock(&self.restarts);
            if seen.len() >= MAX_RESTARTS {
                seen.clear();
            }
            if !seen.insert((container.id().to_owned(), time.clone())) {
                return false;
            }
        }
        let is_new =
            self.sandboxes.read_stamp(container).await.is_some_and(|stamp| stamp.is_empty());
        self.sandboxes.touch_stamp(container).await;
        is_new
    }

    /// Says once that the image has folders which a read-only root does not close.
    pub(super) fn warn_of_volumes(&self, made: &Described, limits: &Limits) {
        let volumes = made.image_volumes();
        if limits.is_read_only
            && limits.workspace_mb.is_some()
            && !volumes.is_empty()
            && !self.has_warned_of_volumes.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                target: "ak.sandbox.provider",
                "Image {} declares volumes, which can be written under a read-only root and have no limit on their size: {}; use an image with no VOLUME",
                text::name(&self.config.image),
                text::detail(&volumes.join(", ")),
            );
        }
    }

    /// The engine makes the workspace as root, unless it is a tmpfs that was given its owner.
    pub(super) async fn hand_over(
        &self,
        engine: &Engine,
        id: &str,
        described: &Described,
    ) -> Result<()> {
        if Settings::is_root(described.user())
            || described
                .workspace_tmpfs()
                .is_some_and(|options| pattern!(r"uid=|,U\b").is_match(options))
        {
            return Ok(());
        }
        let container = DockerContainer::new(engine.clone(), id.to_owned());
        let hand_over =
            Toolbox::for_settings(&self.sandboxes.settings).hand_over(described.is_read_only());
        let handed = engine.watch(run_helper(&container, hand_over, true)).await;
        handed.map_err(|fault| fault.provisioning("prepare the workspace"))?.map_err(|error| {
            ErrorCode::NotStarted
                .error(format!("could not give the workspace to the image's user: {error}"))
        })
    }
}
