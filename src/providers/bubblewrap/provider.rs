//! Makes, finds and removes bubblewrap sandboxes. Their processes are started again whenever they have ended.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio_util::sync::CancellationToken;

use super::Config;
use super::attachments::Attachments;
use super::cgroup::Parents;
use super::diagnosis::Machine;
use super::directory::{Directory, PREFIX, Started};
use super::exec::{Jail, Request, ask};
use super::launch::Launch;
use crate::config::Settings;
use crate::error::{ErrorCode, Result};
use crate::notice::Code;
use crate::providers::container::lifecycle::{self, Inspected, Lifecycle};
use crate::providers::container::{Container, Limits, MEBIBYTE, Observed, Sandboxes, Shortfall};
use crate::providers::idle::{self, Stamped};
use crate::providers::{Access, Attached, Found, Lease, Provider, Sandbox, Search, blocking};
use crate::text;

const MAX_COMPLAINT_BYTES: u64 = 4096;
const COMPLAINT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct BubblewrapProvider {
    config: Arc<Config>,
    sandboxes: Sandboxes,
    attachments: Arc<Attachments>,
}

impl Started {
    /// How it is looser than `limits`, in those that this machine can enforce.
    fn shortfalls(&self, limits: &Limits, config: &Config) -> Vec<Shortfall> {
        let mut unmet = limits.shortfalls(&Observed {
            cpu: self.cpu,
            memory_bytes: self.memory_mb.map(|size| size * MEBIBYTE),
            pids: Some(self.pids),
            ..Observed::default()
        });
        unmet.retain(|shortfall| match shortfall {
            Shortfall::Cpu | Shortfall::Memory => super::can_limit_resources(),
            other => *other == Shortfall::Pids,
        });
        unmet.extend((self.has_network && !limits.has_network).then_some(Shortfall::Egress));
        // With `network: host` it gets no proxy, so it would have no way out.
        unmet.extend(
            (!self.has_network && limits.named_network.is_some()).then_some(Shortfall::Connection),
        );
        let shows_more = self.paths.iter().any(|path| !config.read_only_paths.contains(path));
        unmet.extend(shows_more.then_some(Shortfall::Paths));
        unmet
    }

    /// Makes `limits` no looser than these, which another worker may still count on. A network that the block names is given.
    fn tighten(&self, limits: &mut Limits) {
        limits.has_network &= self.has_network || limits.named_network.is_some();
        limits.cpu = limits.cpu.into_iter().chain(self.cpu).reduce(f64::min);
        limits.memory_mb = limits.memory_mb.into_iter().chain(self.memory_mb).min();
        limits.pids = Some(limits.pids.unwrap_or(Settings::DEFAULT_PIDS).min(self.pids));
    }
}

impl BubblewrapProvider {
    pub fn new(config: Arc<Config>, settings: Arc<Settings>) -> Self {
        Self { config, sandboxes: Sandboxes::new(settings), attachments: Arc::default() }
    }

    fn directory(&self, id: &str) -> Option<Directory> {
        Directory::new(&self.config.workdir(), id)
    }

    /// How the ids of this profile's sandboxes start.
    fn prefix(&self) -> String {
        idle::prefix(PREFIX, &self.config.identity_labels)
    }

    fn is_deleted(&self, id: &str) -> bool {
        // Only a sure answer, since the rest of the directory is then removed.
        self.directory(id)
            .is_some_and(|directory| matches!(directory.workspace().try_exists(), Ok(false)))
    }

    fn set_lease(&self, directory: &Directory, access: &Access) {
        let lease =
            Lease::new(&self.config.identity_labels, self.config.idle_timeout, &access.policy);
        idle::set_lease(directory.path(), &lease);
    }

    /// Sees that its processes run, under no less than `limits`. Gives those that it had to be started again for.
    async fn bring_up(
        self,
        directory: Directory,
        mut limits: Limits,
    ) -> Result<(Jail, Vec<Shortfall>)> {
        let failed = |error| directory.failure("open the sandbox", &error);
        let _turn = directory.lock().await.map_err(failed)?.ok_or_else(|| directory.gone())?;
        if !directory.workspace().exists() || !directory.home().exists() {
            return Err(directory.gone());
        }
        let mut unmet = Vec::new();
        let config = Arc::clone(&self.config);
        if let (Ok(run), Some(started)) = (directory.open_run(), directory.started())
            && let Ok(mut connection) = run.connect()
        {
            unmet = started.shortfalls(&limits, &self.config);
            if unmet.is_empty() && ask(&mut connection, Request::Attach).await.is_ok() {
                self.attachments.hold(directory.id(), connection);
                return Ok((Jail { directory, run, config }, unmet));
            }
            started.tighten(&mut limits);
        }
        directory.stop().await.map_err(failed)?;
        self.sandboxes.forget(directory.id());
        let provider = self.clone();
        let place = directory.clone();
        let spawn = move || {
            let config = &provider.config;
            let settings = &provider.sandboxes.settings;
            Launch { config, settings, limits: &limits, directory: &place }.spawn()
        };
        let (mut bwrap, connection) = blocking(spawn).await??;
        let mut connection = connection
            .set_nonblocking(true)
            .and_then(|()| UnixStream::from_std(connection))
            .map_err(failed)?;
        if ask(&mut connection, Request::Attach).await.is_err() {
            let said = complaint(&mut bwrap).await;
            drop((bwrap.kill().await, directory.stop().await));
            return Err(Machine::this().explain(&said));
        }
        drop(bwrap.stderr.take());
        tokio::spawn(async move { bwrap.wait().await });
        self.attachments.hold(directory.id(), connection);
        Ok((Jail { run: directory.open_run().map_err(failed)?, directory, config }, unmet))
    }

    /// [`Self::bring_up`] as a task of its own, so that a caller who gives up leaves nothing half-started.
    async fn ensure_running(
        &self,
        directory: &Directory,
        limits: &Limits,
    ) -> Result<(Jail, Vec<Shortfall>)> {
        let task = tokio::spawn(self.clone().bring_up(directory.clone(), limits.clone()));
        task.await.map_err(|error| ErrorCode::BackendFailed.error(error.to_string()))?
    }

    fn stamped(&self, sandbox: Arc<dyn Sandbox>) -> Arc<dyn Sandbox> {
        Arc::new(Stamped { directory: self.config.workdir().join(sandbox.id()), sandbox })
    }
}

/// What bwrap, or the program that it started, said before it exited.
async fn complaint(bwrap: &mut Child) -> String {
    let mut said = Vec::new();
    if let Some(stderr) = bwrap.stderr.take() {
        let mut stderr = stderr.take(MAX_COMPLAINT_BYTES);
        let _ = tokio::time::timeout(COMPLAINT_TIMEOUT, stderr.read_to_end(&mut said)).await;
    }
    match String::from_utf8_lossy(&said).trim() {
        "" => "bwrap: it did not answer".into(),
        said => said.into(),
    }
}

#[async_trait]
impl Lifecycle for BubblewrapProvider {
    fn is_local(&self) -> bool {
        true
    }

    /// Its limits change only with a new start, which ends its runners.
    fn trusted_for(&self, _: &str) -> Duration {
        Duration::MAX
    }

    fn sandboxes(&self) -> &Sandboxes {
        &self.sandboxes
    }

    fn identity(&self, _: &Access) -> Result<String> {
        Ok(String::new())
    }

    async fn make(
        &self,
        _: &str,
        access: &Access,
        _: &CancellationToken,
    ) -> Result<Option<Arc<dyn Container>>> {
        let Some(directory) =
            self.directory(&format!("{}{}", self.prefix(), uuid::Uuid::new_v4().simple()))
        else {
            return Ok(None);
        };
        let place = directory.clone();
        let limits = Limits::new(&self.sandboxes.settings, &access.policy);
        let make = async {
            blocking(move || place.make().map_err(|error| place.failure("make a sandbox", &error)))
                .await??;
            self.set_lease(&directory, access);
            self.ensure_running(&directory, &limits).await
        };
        let made = make.await;
        if made.is_err() {
            drop(directory.remove().await);
        }
        Ok(Some(Arc::new(made?.0)))
    }

    async fn inspect(&self, id: &str, access: &Access, limits: &Limits) -> Result<Inspected> {
        let gone = || ErrorCode::Gone.error(format!("sandbox '{}' does not exist", text::name(id)));
        let directory = self.directory(id).ok_or_else(gone)?;
        let had_scratch = directory.scratch().exists();
        let (jail, tightened) = self.ensure_running(&directory, limits).await?;
        self.set_lease(&directory, access);
        let notice = if !had_scratch && directory.scratch().exists() {
            Some(
                "the sandbox was restarted, so its background processes and what it had in /tmp are gone",
            )
        } else {
            (!tightened.is_empty()).then_some("that ended its processes")
        };
        Ok(Inspected {
            container: Arc::new(jail),
            tightened,
            is_ours: true,
            unmet: Vec::new(),
            needs_replacing: false,
            has_lost_files: false,
            notice: notice.map(|message| Code::ProcessesLost.saying(message)),
        })
    }

    async fn remove(&self, id: &str) -> Result<bool> {
        let Some(directory) = self.directory(id) else { return Ok(false) };
        // Not let go of before, since processes that are ending by themselves cannot be waited for.
        let removed = directory.remove().await;
        self.attachments.end(id).await;
        // Someone has deleted the directory, and with it the record of its control groups.
        if matches!(removed, Ok(false))
            && let Some(parents) = Parents::find()
        {
            parents.remove_when_empty(id).await;
        }
        removed
    }
}

#[async_trait]
impl Provider for BubblewrapProvider {
    async fn create(
        &self,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Arc<dyn Sandbox>> {
        lifecycle::create(self, access, cancel).await.map(|sandbox| self.stamped(sandbox))
    }

    async fn attach(
        &self,
        id: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Attached> {
        if self.is_deleted(id) {
            self.destroy(id).await?;
        }
        let attached = lifecycle::attach(self, id, access, cancel).await?;
        Ok(Attached { sandbox: self.stamped(attached.sandbox), ..attached })
    }

    fn attach_now(&self, id: &str, access: &Access) -> Option<Arc<dyn Sandbox>> {
        lifecycle::attach_now(self, id, access)
            .filter(|_| !self.is_deleted(id))
            .map(|sandbox| self.stamped(sandbox))
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        lifecycle::destroy(self, id).await
    }

    fn for_throwaways(&self, settings: Settings) -> Option<Arc<dyn Provider>> {
        Some(Arc::new(Self::new(Arc::clone(&self.config), Arc::new(settings))))
    }

    /// The interpreter, and the system's libraries as their cache stands for them.
    async fn image(&self, _: &str, _: &Access) -> Result<String> {
        let Config { python, read_only_paths, .. } = self.config.as_ref();
        let state =
            |path: &std::path::Path| path.metadata().ok().map(|file| (file.len(), file.mtime()));
        let libraries = state("/etc/ld.so.cache".as_ref());
        Ok(format!(
            "{:?}",
            (&python.executable, state(&python.executable), libraries, read_only_paths)
        ))
    }

    async fn find(&self, search: &Search<'_>) -> Result<Vec<Found>> {
        let mut found =
            idle::list(self.config.workdir(), PREFIX, &self.config.identity_labels, search).await?;
        found.retain_mut(|sandbox| {
            sandbox.id.clone_from(&sandbox.name);
            (search.is_wanted)(&sandbox.id, sandbox.stray.as_ref())
        });
        Ok(found)
    }
}
