//! Gives a sandbox what the store has: a remembered install in the place of a run of the installer, or bytecode after one.
//!
//! A sandbox only receives. `stocking.rs` adds what is missing, in sandboxes of its own.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{FutureExt, Shared, join_all};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde_json::json;
use tokio::sync::oneshot;

use super::install::InstallJob;
use super::stocking::{Missing, Stocking, Wanted};
use super::turn::{Holder, Turn};
use super::{Outcome, Session, Sessions};
use crate::ecosystems::Digest;
use crate::ecosystems::pack::Record;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Feed, Limit, Program};
use crate::gateway::{Deflation, Install, Pack, Recalled, Run, Shelf};
use crate::guest::GuestProgram;
use crate::providers::{Provider, Task, blocking};

/// How many programs write an install's files at once. One keeps a core busy.
const LANES: usize = 2;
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
}

/// A record with no body, or a pack.
#[derive(Clone)]
enum Part {
    Order(Record, String),
    Pack(Pack),
    /// One that goes compressed, if it has such a copy.
    Deflated(Pack),
}

/// The input of one `packs.py`. The program starts while its parts are still being found, and quits if they never are.
struct Lane(Shared<oneshot::Receiver<Vec<Part>>>);

impl Feed for Lane {
    fn chunks(&self) -> BoxStream<'static, Result<Bytes>> {
        let parts = self.0.clone().map(|parts| {
            let last =
                Part::Order(if parts.is_ok() { Record::End } else { Record::Quit }, String::new());
            stream::iter(parts.unwrap_or_default().into_iter().chain([last]))
        });
        let chunks = parts.flatten_stream().flat_map(|part| match part {
            Part::Order(record, name) => {
                stream::iter([record.header(0, &name, 0).map(Bytes::from)]).boxed()
            }
            Part::Pack(pack) => pack.chunks(),
            Part::Deflated(pack) => pack.deflated_chunks(),
        });
        let unreadable =
            |error| ErrorCode::Internal.error(format!("the store cannot be read ({error})"));
        chunks.map_err(unreadable).boxed()
    }
}

impl Sessions {
    pub(super) fn has_store(&self) -> bool {
        self.for_builds.is_some()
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

/// Gives `None` for a failure that the installer can still make good.
fn unless_fatal<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error @ (Error::Timeout(_) | Error::Cancelled | Error::Gone(_))) => Err(error),
        result => Ok(result.ok()),
    }
}

impl Store {
    /// `None` if the profile has no store, or the install has no turn.
    pub async fn open(
        session: &Session,
        job: &InstallJob,
        turn: Option<&Turn>,
        limit: &Limit,
    ) -> Option<Self> {
        let shared = &session.shared;
        let has_store = shared.has_store();
        let holder = Arc::clone(&turn.filter(|_| has_store)?.holder);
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
        let outcome = match &key {
            Some(key) => self.replay(run, key, limit).await?,
            None => None,
        };
        self.has_run_installer |= outcome.is_none();
        self.forgotten = key.filter(|_| outcome.is_none()).map(|key| (key, Arc::clone(run)));
        Ok(outcome)
    }

    async fn replay(&mut self, run: &Run, key: &str, limit: &Limit) -> Result<Option<Outcome>> {
        let find = async { Ok(run.remembered_pages(key).await) };
        let Some(pages) = limit.bound("reading the store", find).await? else { return Ok(None) };
        let has_parts = self.shelf.is_some() || self.job.ecosystem.system().is_some();
        let count = if has_parts { LANES } else { 1 };
        let (senders, lanes): (Vec<_>, Vec<_>) = (0..count).map(|_| oneshot::channel()).unzip();
        let deflates = self.session.shared.provider.has_slow_input();
        let part = if deflates { Part::Deflated } else { Part::Pack };
        let vet = async {
            let mut recalled =
                limit.run(run.recall(key, &pages, self.shelf.as_ref())).await.ok()??;
            run.hand_over(&mut recalled).then_some(())?;
            for (sender, parts) in senders.into_iter().zip(share_out(&recalled, count, part)) {
                let _ = sender.send(parts);
            }
            Some(recalled)
        };
        let (recalled, written) =
            tokio::join!(vet, join_all(lanes.into_iter().map(|lane| self.write(lane, limit))));
        let is_staged = written.into_iter().try_fold(true, |all, one| one.map(|one| all && one))?;
        let Some(Recalled { staging, files, rest, uncompiled, output: (stdout, stderr), .. }) =
            recalled
        else {
            return Ok(None);
        };
        let (roots, packs): (Vec<_>, Vec<_>) = files.into_iter().unzip();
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
        if deflates {
            let find = move || Deflation::of(&[packs.concat(), rest].concat());
            self.missing.deflation = blocking(find).await.ok().flatten();
        }
        Ok(is_staged.then(|| Outcome { stdout, stderr, ..Outcome::default() }))
    }

    /// Has the sandbox write `parts`, and says whether it did.
    async fn write(&self, parts: oneshot::Receiver<Vec<Part>>, limit: &Limit) -> Result<bool> {
        let python = self.session.shared.settings.isolated_python();
        let program = Program {
            feed: Some(Arc::new(Lane(parts.shared()))),
            needs_runner: true,
            ..Program::new(python.into_iter().chain([GuestProgram("packs").source()]))
        };
        let ran = unless_fatal(self.session.execute(Task::Install(program), limit).await)?;
        Ok(ran.is_some_and(|ran| ran.exit_code == 0))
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
                Some(pack) => packs.extend((pack.size() > 0).then_some(Part::Pack(pack))),
                None => self.missing.bytecode.push(digest),
            }
        }
        if !packs.is_empty() {
            let folders = install.vetting.survey().module_folders.iter();
            let (sender, parts) = oneshot::channel();
            let _ = sender.send(
                folders
                    .map(|folder| Part::Order(Record::Search, folder.clone()))
                    .chain(packs)
                    .collect(),
            );
            self.write(parts, limit).await?;
        }
        Ok(())
    }
}

/// Shares the packs out among `count` lanes, the largest first. `staging.py` has the same names for their folders.
fn share_out(recalled: &Recalled, count: usize, part: fn(Pack) -> Part) -> Vec<Vec<Part>> {
    let numbered = recalled
        .files
        .iter()
        .enumerate()
        .map(|(number, (_, packs))| (number.to_string(), packs.clone()));
    let rest = recalled.rest.iter().map(|pack| ("rest".into(), vec![pack.clone()]));
    let mut folders = Vec::from_iter(numbered.chain(rest));
    let size = |packs: &[Pack]| packs.iter().map(Pack::size).sum::<u64>();
    folders.sort_by_key(|(_, packs)| std::cmp::Reverse(size(packs)));
    let mut lanes = vec![(0, Vec::new()); count];
    for (name, packs) in folders {
        if let Some((load, parts)) = lanes.iter_mut().min_by_key(|(load, _)| *load) {
            *load += size(&packs);
            parts.push(Part::Order(Record::Stage, format!("{}/{name}", recalled.staging)));
            parts.extend(packs.into_iter().map(part));
        }
    }
    lanes.into_iter().map(|(_, parts)| parts).collect()
}
