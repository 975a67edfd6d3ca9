//! Gives a sandbox what the store has: a remembered install in the place of a run of the installer, or bytecode after one.
//!
//! A sandbox only receives. `stocking.rs` adds what is missing, in sandboxes of its own.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use serde_json::json;

use super::delivery::{Load, Writers, unless_fatal};
use super::early_bytecode::EarlyBytecode;
use super::holder::Holder;
use super::install::InstallJob;
use super::stocking::{Missing, Stocking, Wanted};
use super::{Outcome, Session, Sessions};
use crate::ecosystems::Digest;
use crate::error::Result;
use crate::exec::Limit;
use crate::gateway::{Install, Recalled, Run, Shelf};
use crate::guest::GuestProgram;
use crate::providers::{Provider, Task};

/// Each is held open while it is sent.
const MAX_BYTECODE_PACKS: usize = 400;

/// The store, for one install.
pub(super) struct Store {
    session: Session,
    job: InstallJob,
    holder: Arc<Holder>,
    image: String,
    shelf: Option<Shelf>,
    missing: Missing,
    /// The last run of the installer itself, with its key, if the store could have stood in for it.
    forgotten: Option<(String, Arc<Run>)>,
    has_run_installer: bool,
    early_bytecode: EarlyBytecode,
    /// Set if they were started with the install.
    writers: Option<Writers>,
}

impl Sessions {
    pub(super) fn has_store(&self) -> bool {
        self.for_store.is_some()
            && self.settings.package_store
            && self.settings.package_cache_bytes > 0
    }
}

impl Session {
    /// What identifies the interpreter that this sandbox was made with. The sandbox has no say in it.
    pub(super) async fn interpreter(&self, provider: &dyn Provider) -> Result<String> {
        let image = provider.image(self.id(), &self.access).await?;
        let settings = &self.shared.settings;
        Ok(format!("{:?}", (image, settings.isolated_python(), settings.env.get("PATH"))))
    }
}

impl InstallJob {
    /// What a run of `argv` in a sandbox of `image` is remembered under, if it can be. The number is the version of the records.
    pub(super) fn key_of_run(
        &self,
        install: &Install,
        argv: &[String],
        image: &str,
    ) -> Option<String> {
        let (plan, survey) = (&self.plan, install.vetting.survey());
        // A script may do anything.
        let is_plain = plan.is_self_contained && !install.vetting.permits_scripts();
        let state = survey.state.as_ref().filter(|_| is_plain)?;
        let mut platform = survey.platform.clone();
        platform.remove("temporary");
        let sandbox = json!([image, platform, survey.variables, state]);
        let sandbox = Digest::sha256_of(sandbox.to_string().as_bytes()).ok()?;
        Some(
            json!(["install-1", self.ecosystem.name(), argv, plan.target, plan.folder, sandbox])
                .to_string(),
        )
    }
}

impl Store {
    /// `None` if the profile has no store, or the install has no turn.
    pub async fn open(
        session: &Session,
        job: &InstallJob,
        writers: Option<Writers>,
        limit: &Limit,
    ) -> Option<Self> {
        let shared = &session.shared;
        let has_store = shared.has_store();
        let holder = job.holder.clone().filter(|_| has_store)?;
        let image = limit.run(session.interpreter(shared.provider.as_ref())).await.ok()?.ok()?;
        Some(Self {
            session: session.clone(),
            job: job.clone(),
            holder,
            shelf: job
                .ecosystem
                .tooling()
                .unpacking()
                .map(|unpacking| shared.gateway.shelf(unpacking, &image)),
            image,
            missing: Missing::default(),
            forgotten: None,
            has_run_installer: false,
            early_bytecode: EarlyBytecode::default(),
            writers,
        })
    }

    /// Does what `argv` would do with `run` as its gateway, if that is remembered. Otherwise the caller runs it.
    pub async fn recall(
        &mut self,
        install: &Install,
        run: &Arc<Run>,
        argv: &[String],
        limit: &Limit,
    ) -> Result<Option<Outcome>> {
        // After a first run, the sandbox is no longer as its survey says.
        let is_first = !self.has_run_installer && install.served().is_empty() && !run.is_stopped();
        let key = self.job.key_of_run(install, argv, &self.image).filter(|_| is_first);
        let outcome = match (&key, self.writers.take()) {
            (Some(key), writers) => self.replay(run, key, writers, limit).await?,
            (None, _) => None,
        };
        if is_first {
            self.session.shared.stocking.expect(&self.job, outcome.is_some());
        }
        self.has_run_installer |= outcome.is_none();
        self.forgotten = key.filter(|_| outcome.is_none()).map(|key| (key, Arc::clone(run)));
        Ok(outcome)
    }

    async fn replay(
        &mut self,
        run: &Run,
        key: &str,
        writers: Option<Writers>,
        limit: &Limit,
    ) -> Result<Option<Outcome>> {
        let find = async { Ok(run.remembered_pages(key).await) };
        let Some(pages) = limit.bound("reading the store", find).await? else { return Ok(None) };
        let stage = async |writers: Writers| {
            let mut recalled =
                limit.run(run.recall(key, &pages, self.shelf.as_ref())).await.ok()??;
            run.hand_over(&mut recalled).then_some(())?;
            Some((writers.write(loads_of(&recalled)).await, recalled))
        };
        let staged = match writers {
            Some(writers) => stage(writers).await,
            None => {
                let (writers, running) = Writers::start(&self.session, self.job.ecosystem, limit);
                tokio::join!(stage(writers), running).0
            }
        };
        let Some((is_staged, recalled)) = staged else { return Ok(None) };
        let is_staged = is_staged?;
        let Recalled { staging, files, uncompiled, output: (stdout, stderr), .. } = recalled;
        let roots = Vec::from_iter(files.into_iter().map(|(root, _)| root));
        let roots = is_staged.then_some(roots);
        let commit = async {
            Ok(self.holder.has_done("commit", json!({"staging": staging, "roots": roots})).await)
        };
        if !limit.bound("moving the packages into place", commit).await? {
            let stderr = "ERROR: the packages could not be moved into place; the sandbox's disk may be full, or a file may be in the way\n";
            return Ok(Some(Outcome { exit_code: 1, stderr: stderr.into(), ..Outcome::default() }));
        }
        if is_staged {
            tracing::info!(target: "ak.sandbox.installs.store", "Sandbox install came from the store: {}", self.job.requester);
            self.missing.bytecode = uncompiled;
        }
        Ok(is_staged.then(|| Outcome { stdout, stderr, ..Outcome::default() }))
    }

    /// Gives what `installer` does, and meanwhile has a spare core compile what the store has no bytecode of.
    pub async fn beside<T>(&mut self, install: &Install, installer: impl Future<Output = T>) -> T {
        let has_spare_core = self.session.policy().cpu.is_none_or(|cores| cores >= 2.0);
        let is_useful = has_spare_core && install.vetting.takes_stored_bytecode();
        let Some(shelf) = self.shelf.as_ref().filter(|_| is_useful) else { return installer.await };
        tokio::select! {
            biased;
            never = self.early_bytecode.follow(install, shelf, &self.holder) => match never {},
            outcome = installer => outcome,
        }
    }

    /// Completes an install whose steps have succeeded, and has the store stocked with what it lacked.
    pub async fn finish(mut self, install: &Install, limit: &Limit) -> Result<Outcome> {
        let survey = install.vetting.survey();
        if install.vetting.takes_stored_bytecode() && !install.served().is_empty() {
            if self.has_run_installer {
                let prune = async { Ok(self.holder.has_done("drop_bytecode", json!({})).await) };
                if !limit.bound("removing old bytecode", prune).await? {
                    let stderr = "ERROR: the bytecode of the modules that were replaced could not be removed\n";
                    return Ok(Outcome {
                        exit_code: 1,
                        stderr: stderr.into(),
                        ..Outcome::default()
                    });
                }
                let write = self.early_bytecode.write().map(Ok);
                limit.bound("writing bytecode", write).await?;
                self.add_bytecode(install, limit).await?;
            }
            if self.job.is_prewarm || survey.writes_no_bytecode {
                let task = Task::Helper {
                    program: GuestProgram("python_bytecode"),
                    input: Bytes::new(),
                    loopback: None,
                };
                unless_fatal(self.session.execute(task, limit).await)?;
            }
        }
        let forgotten = self.forgotten.filter(|(_, run)| run.is_repeatable());
        self.missing.run = forgotten
            .zip(survey.state.as_deref())
            .map(|((key, _), state)| Wanted::Past(key, state.into()));
        Stocking::start(&self.session, &self.job, self.image, self.missing);
        Ok(Outcome::default())
    }

    /// Whatever it cannot add is compiled as it is imported.
    async fn add_bytecode(&mut self, install: &Install, limit: &Limit) -> Result<()> {
        let Some(shelf) = &self.shelf else { return Ok(()) };
        let mut packs = Vec::new();
        for digest in install.downloads().into_iter().take(MAX_BYTECODE_PACKS) {
            let find = async { Ok(shelf.checked_bytecode(&digest).await) };
            match limit.bound("reading the store", find).await? {
                Some(pack) => packs.extend((pack.size() > 0).then_some(pack)),
                None => self.missing.bytecode.push(digest),
            }
        }
        if !packs.is_empty() {
            let load = Load::beside_modules(&install.vetting.survey().module_folders, packs);
            self.session.deliver(std::future::ready(Some(vec![load])), 1, limit).await?;
        }
        Ok(())
    }
}

/// What to stage of `recalled`. `staging.py` has the same names for the folders.
fn loads_of(recalled: &Recalled) -> Vec<Load> {
    let numbered = recalled
        .files
        .iter()
        .enumerate()
        .map(|(number, (_, packs))| (number.to_string(), packs.clone()));
    let rest = recalled.rest.iter().map(|pack| ("rest".into(), vec![pack.clone()]));
    let staged = |(name, packs)| Load::staged(format!("{}/{name}", recalled.staging), packs);
    numbered.chain(rest).map(staged).collect()
}
