//! Adds to the store what an install has found missing, in the background and in sandboxes that no agent has used.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::json;

use super::build::SandboxBuilder;
use super::install::InstallJob;
use super::{Outcome, Session};
use crate::config::{Egress, Policy};
use crate::ecosystems::Digest;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::Limit;
use crate::gateway::{Builder, Shelf, SourceFailure};
use crate::guest::GuestProgram;
use crate::providers::{Access, Principal, Provider, Task};
use crate::sync::lock;
use crate::text;

/// So that the agent's first import has the processor.
const DELAY: Duration = Duration::from_secs(3);
const SECONDS: f64 = 600.0;
/// How long what could not be added is not tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(3600);
/// The state that asks for no change to a new sandbox.
const AS_IT_IS: &str = "null";
const MAX_TAKEN: usize = 4096;
/// Each holds a sandbox's state, which may be megabytes. One that finds no place waits for its next install.
const MAX_WAITING_REHEARSALS: usize = 8;

/// What an install has found missing.
#[derive(Default)]
pub(super) struct Missing {
    /// The files with no bytecode.
    pub bytecode: Vec<Digest>,
    /// The installer's run.
    pub run: Option<Wanted>,
}

/// A run of an installer that is to be remembered.
pub(super) enum Wanted {
    /// One that has happened: its key, and the state of the sandbox before it.
    Past(String, Arc<str>),
    /// One that a new sandbox is likely to need.
    InNewSandbox,
}

/// One provider's work for the store, which is done one piece at a time.
pub(super) struct Queue {
    /// What is waiting, or has failed.
    taken: Mutex<HashMap<Digest, Instant>>,
    rehearsals: Arc<tokio::sync::Semaphore>,
    turn: tokio::sync::Mutex<()>,
    /// The requests that the store is likely to serve. Whether it does depends on the sandbox, which is known only later.
    expected: moka::sync::Cache<Digest, ()>,
}

impl Default for Queue {
    fn default() -> Self {
        let rehearsals = Arc::new(tokio::sync::Semaphore::new(MAX_WAITING_REHEARSALS));
        Self {
            taken: Mutex::default(),
            rehearsals,
            turn: tokio::sync::Mutex::default(),
            expected: moka::sync::Cache::new(MAX_TAKEN as u64),
        }
    }
}

impl Queue {
    fn request_of(job: &InstallJob) -> Option<Digest> {
        let request = json!([job.ecosystem.name(), job.plan.specs, job.plan.folder]).to_string();
        Digest::sha256_of(request.as_bytes()).ok().filter(|_| job.plan.is_self_contained)
    }

    /// Notes whether the store has the outcome of what `job` asks for.
    pub fn expect(&self, job: &InstallJob, is_stocked: bool) {
        match (Self::request_of(job), is_stocked) {
            (Some(request), true) => self.expected.insert(request, ()),
            (Some(request), false) => self.expected.invalidate(&request),
            (None, _) => {}
        }
    }

    /// Whether the store had that when it was last asked, or has been given it since.
    pub fn expects(&self, job: &InstallJob) -> bool {
        Self::request_of(job).is_some_and(|request| self.expected.get(&request).is_some())
    }

    fn taken(&self) -> MutexGuard<'_, HashMap<Digest, Instant>> {
        lock(&self.taken)
    }

    /// Whether the piece with this hash is now the caller's to do.
    fn take(&self, piece: &Digest) -> bool {
        let mut taken = self.taken();
        taken.retain(|_, since| since.elapsed() < RETRY_PAUSE);
        let is_free = taken.len() < MAX_TAKEN && !taken.contains_key(piece);
        taken.extend(is_free.then(|| (piece.clone(), Instant::now())));
        is_free
    }
}

/// The work that one install has left.
pub(super) struct Stocking {
    session: Session,
    provider: Arc<dyn Provider>,
    job: InstallJob,
    image: String,
}

fn failed(what: &str, ran: &Outcome) -> Error {
    let last = ran.stderr.trim_end().lines().last().unwrap_or_default();
    ErrorCode::BackendFailed.error(format!("{what} ended with exit code {}: {last}", ran.exit_code))
}

impl Stocking {
    /// Has what is `missing` added for sandboxes like that of `session`, whose image is `image`.
    pub fn start(session: &Session, job: &InstallJob, image: String, missing: Missing) {
        let (shared, Missing { mut bytecode, run }) = (&session.shared, missing);
        bytecode.retain(|digest| shared.stocking.take(digest));
        let run = run.and_then(|wanted| {
            let place = Arc::clone(&shared.stocking.rehearsals).try_acquire_owned().ok()?;
            let (key, state) = match wanted {
                Wanted::Past(key, state) => (Some(key), state),
                Wanted::InNewSandbox => (None, AS_IT_IS.into()),
            };
            let name = key.clone().unwrap_or_else(|| job.plan.specs.join(" "));
            let piece = Digest::sha256_of(name.as_bytes())
                .ok()
                .filter(|piece| shared.stocking.take(piece))?;
            Some((piece, key, state, place))
        });
        let has_work = run.is_some() || !bytecode.is_empty();
        let Some(provider) = shared.for_store.clone().filter(|_| has_work) else { return };
        let job = InstallJob {
            // Every install that is given the outcome is held to the rule, which may have effects.
            rule: None,
            requester: "for the store".into(),
            audit_context: job.audit_context.apart(),
            source_failure: SourceFailure::default(),
            is_preinstall: false,
            holder: None,
            rehearses: run.as_ref().map(|(_, _, state, _)| Arc::clone(state)),
            ..job.clone()
        };
        let stocking = Self { session: session.clone(), provider, job, image };
        shared.background.spawn(async move {
            let shared = Arc::clone(&stocking.session.shared);
            let wait = async {
                tokio::time::sleep(DELAY).await;
                shared.stocking.turn.lock().await
            };
            let Some(_turn) = shared.background.stop.run_until_cancelled(wait).await else { return };
            for digest in bytecode {
                let consequence = format!("package {digest} could not be compiled for the store, so sandboxes compile it as they import it");
                stocking.settle(&digest, stocking.compile(&digest).await.map(|()| true), &consequence);
            }
            if let Some((piece, key, _, _place)) = run {
                let consequence = "install could not be remembered, so its installer is run each time";
                stocking.settle(&piece, stocking.rehearse(key.as_deref()).await, consequence);
            }
        });
    }

    /// Lets `piece` be taken again, unless it has failed or `is_done` says that it cannot be done.
    fn settle(&self, piece: &Digest, is_done: Result<bool>, consequence: &str) {
        match is_done {
            Ok(true) | Err(Error::Cancelled) => {
                self.session.shared.stocking.taken().remove(piece);
            }
            Ok(false) => {}
            Err(error) => tracing::warn!(
                target: "ak.sandbox.installs",
                "Sandbox {consequence}: {}",
                text::detail(&error.to_string()),
            ),
        }
    }

    fn shelf(&self, image: &str) -> Option<Shelf> {
        Some(self.session.shared.gateway.shelf(self.job.ecosystem.tooling().unpacking()?, image))
    }

    async fn in_throwaway<T, F: Future<Output = Result<T>>>(
        &self,
        access: Arc<Access>,
        work: impl FnOnce(Session, Limit) -> F,
    ) -> Result<T> {
        let shared = &self.session.shared;
        let stop = &shared.background.stop;
        if stop.is_cancelled() {
            return Err(Error::Cancelled);
        }
        let work = |session| work(session, Limit::new(SECONDS, stop.clone()));
        shared
            .in_throwaway(self.provider.as_ref(), access, &self.job.audit_context, stop, work)
            .await?
    }

    /// Each file is compiled in a sandbox of its own, so that not even a fault in the compiler lets one change another.
    async fn compile(&self, digest: &Digest) -> Result<()> {
        let Some(shelf) = self.shelf(&self.image) else { return Ok(()) };
        let Some(compilation) = shelf.compilation(digest).await else { return Ok(()) };
        let compile = |session: Session, limit: Limit| async move {
            // A tag may have moved since the agent's sandbox was made.
            let image = session.interpreter(self.provider.as_ref()).await?;
            let loopback = Some(Arc::clone(&compilation.handover) as _);
            let task = Task::Helper {
                program: shelf.unpacking().compiler(),
                input: Default::default(),
                loopback,
            };
            match session.execute(task, &limit).await? {
                Outcome { exit_code: 0, .. } => {}
                ran => return Err(failed("the compiler", &ran)),
            }
            let kept =
                session.shared.gateway.shelf(shelf.unpacking(), &image).keep(&compilation).await;
            kept.map_err(|error| ErrorCode::BackendFailed.error(error.to_string()))
        };
        // No package's code runs, so a cluster that cannot deny egress will do.
        self.in_throwaway(self.session.throwaway_access(false), compile).await
    }

    /// Runs the installer in a sandbox that is made like the agent's, and remembers that, unless it has another `key`. Says whether it could.
    async fn rehearse(&self, key: Option<&str>) -> Result<bool> {
        // What can be written decides where an installer puts things, so that stays as it is.
        let policy = Policy {
            network_egress: Egress::Deny,
            network_allow: Vec::new(),
            strict: false,
            ..self.session.policy().clone()
        };
        let rehearse = |session: Session, limit: Limit| async move {
            // Nothing is built, but a page lists what could be.
            let builder = SandboxBuilder::new(&session, &self.job, &limit)?;
            let served = builder.clone().map(|builder| Arc::new(builder) as _);
            let is_remembered = self.rehearse_in(&session, served, key, &limit).await;
            if let Some(builder) = builder {
                builder.finish().await;
            }
            is_remembered
        };
        self.in_throwaway(Arc::new(Access { principal: Principal::default(), policy }), rehearse)
            .await
    }

    async fn rehearse_in(
        &self,
        session: &Session,
        builder: Option<Arc<dyn Builder>>,
        wanted: Option<&str>,
        limit: &Limit,
    ) -> Result<bool> {
        let (job, Some(step)) = (&self.job, self.job.plan.steps.first()) else { return Ok(false) };
        let image = session.interpreter(self.provider.as_ref()).await?;
        let install = session.open_install(job, builder, limit).await?;
        let argv = job.command_line(step, &install, true);
        let key = job.key_of_run(&install, &argv, &image);
        let Some(key) = key.as_deref().filter(|key| wanted.is_none_or(|wanted| wanted == *key))
        else {
            tracing::info!(
                target: "ak.sandbox.installs.store",
                "Sandbox install is not remembered, since a new sandbox cannot be made like {}",
                self.session.id(),
            );
            return Ok(false);
        };
        let run = limit.bound("the rehearsal", async { Ok(install.start().await) }).await?;
        let shelf = self.shelf(&image);
        let is_known = async {
            let pages = run.remembered_pages(key).await.filter(|_| wanted.is_none());
            Ok(match pages {
                Some(pages) => run.recall(key, &pages, shelf.as_ref()).await.is_some(),
                None => false,
            })
        };
        if limit.bound("the rehearsal", is_known).await? {
            return Ok(true);
        }
        let ran = match session.run_installer(job, step, &install, &run, &argv, limit).await? {
            ran if ran.exit_code == 0 && ran.notices.is_empty() && !run.must_fail() => ran,
            ran => return Err(failed("the installer", &ran)),
        };
        let begin = async { Ok(run.rehearsal(key, shelf.as_ref()).await) };
        let Some(rehearsal) = limit.bound("the rehearsal", begin).await? else { return Ok(false) };
        let task = Task::Helper {
            program: GuestProgram("recording"),
            input: serde_json::to_vec(&rehearsal.members).unwrap_or_default().into(),
            loopback: Some(Arc::clone(&rehearsal.handover) as _),
        };
        let recorded = session.execute(task, limit).await?;
        let recording =
            serde_json::from_str(&recorded.stdout).ok().filter(|_| recorded.exit_code == 0);
        let recording = recording.ok_or_else(|| failed("the recording", &recorded))?;
        let remember =
            run.remember(key, &rehearsal, recording, (ran.stdout, ran.stderr), shelf.as_ref());
        limit.bound("the rehearsal", remember).await?;
        session.shared.stocking.expect(&self.job, true);
        tracing::info!(target: "ak.sandbox.installs.store", "Sandbox install is remembered, as in {}", self.session.id());
        Ok(true)
    }
}
