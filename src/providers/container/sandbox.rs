//! A sandbox in a container.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::plain::PlainExec;
use super::resident::{RunnerExec, open_channel};
use super::transfer::Transfer;
use super::{Container, Exec, Limits, POLL_INTERVAL, Streams, Toolbox, WORKSPACE, run_helper};
use crate::config::{Egress, Policy, Settings};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Exit, KILLED, Limit, Marker, Output, Process, Program};
use crate::notice::{Code, Notices};
use crate::policy::paths::WorkspacePath;
use crate::providers::{Sandbox, Task, Tree, unknown_language};
use crate::runner::frame::Starved;
use crate::runner::{Channel, ChannelPool, Key, NotStarted, Resident};
use crate::sync::lock;

/// How long a container that is going down may take to say so.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(3);
const REMOVAL_CHECKS: usize = 10;
const FULL_CHECKS: usize = 4;
/// What shells and engines exit with when a process is killed, or cannot be started or forked.
const CODES_OF_STARVATION: [i32; 5] = [2, 126, 128, KILLED, 254];
/// Far longer than a killer is waited for.
const KILLING_MEMORY: Duration = Duration::from_secs(600);
const MAX_TRUSTED: usize = 10_000;

/// What one provider's sandboxes have in common.
#[derive(Clone)]
pub struct Sandboxes {
    pub settings: Arc<Settings>,
    pool: Arc<ChannelPool<Arc<dyn Container>>>,
    /// The limits that each container was last seen to meet, and when.
    trusted: Arc<Mutex<HashMap<String, (Limits, Instant)>>>,
    /// The containers whose calls leave no stamp, and that were given one lately.
    pub(super) stamped: moka::sync::Cache<String, Instant>,
    /// The lock of each container in which a killer has run lately.
    killing: moka::sync::Cache<String, Arc<tokio::sync::Mutex<()>>>,
}

impl Sandboxes {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            pool: Arc::new(ChannelPool::new(&settings)),
            settings,
            trusted: Arc::default(),
            stamped: moka::sync::Cache::new(MAX_TRUSTED as u64),
            killing: moka::sync::Cache::builder().time_to_idle(KILLING_MEMORY).build(),
        }
    }

    fn trusted(&self) -> MutexGuard<'_, HashMap<String, (Limits, Instant)>> {
        lock(&self.trusted)
    }

    /// Notes that container `id` has just been seen to meet `limits`.
    pub fn trust(&self, id: &str, limits: Limits) {
        let mut trusted = self.trusted();
        if trusted.len() >= MAX_TRUSTED {
            trusted.clear();
        }
        trusted.insert(id.to_owned(), (limits, Instant::now()));
    }

    /// Whether container `id` was seen to meet `limits` within the last `period`.
    pub fn is_trusted(&self, id: &str, limits: &Limits, period: Duration) -> bool {
        self.trusted().get(id).is_some_and(|(met, since)| met == limits && since.elapsed() < period)
    }

    /// The sandbox in `container`, which `identity` is reaching.
    pub fn open(
        &self,
        container: Arc<dyn Container>,
        identity: &str,
        policy: &Policy,
    ) -> Arc<dyn Sandbox> {
        Arc::new(ContainerSandbox {
            key: (container.id().to_owned(), identity.to_owned()),
            container,
            toolbox: Toolbox::for_settings(&self.settings),
            shared: self.clone(),
            memory_mb: policy.memory_mb,
            is_sealed: policy.network_egress != Egress::Allow && !policy.uses_proxy(&self.settings),
            env: Vec::new(),
        })
    }

    /// Sandbox `id`, if `identity` has a runner in it that answers.
    pub async fn resume(
        &self,
        id: &str,
        identity: &str,
        policy: &Policy,
    ) -> Option<Arc<dyn Sandbox>> {
        let container = self.pool.live_sandbox(&(id.to_owned(), identity.to_owned())).await?;
        Some(self.open(container, identity, policy))
    }

    /// Sandbox `id`, if `identity` has a runner in it that has been heard from within `quiet`.
    pub fn resume_now(
        &self,
        id: &str,
        identity: &str,
        policy: &Policy,
        quiet: Duration,
    ) -> Option<Arc<dyn Sandbox>> {
        let container = self.pool.open_sandbox(&(id.to_owned(), identity.to_owned()), quiet)?;
        Some(self.open(container, identity, policy))
    }

    pub fn forget(&self, id: &str) {
        self.pool.forget(id);
        self.trusted().remove(id);
    }
}

#[derive(Clone)]
pub(super) struct ContainerSandbox {
    pub container: Arc<dyn Container>,
    pub key: Key,
    pub toolbox: Toolbox,
    shared: Sandboxes,
    memory_mb: Option<i64>,
    /// Whether its egress is limited, and no proxy serves it.
    is_sealed: bool,
    /// Variables for every program but those of an install through the gateway.
    env: Vec<(String, String)>,
}

impl ContainerSandbox {
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub fn pool(&self) -> &ChannelPool<Arc<dyn Container>> {
        &self.shared.pool
    }

    /// To be held while a killer runs. It stops every other process, so two at once could leave those stopped for good.
    pub async fn turn_to_kill(&self) -> tokio::sync::OwnedMutexGuard<()> {
        self.shared.killing.get_with_by_ref(self.container.id(), Arc::default).lock_owned().await
    }

    /// Whether the container is ours to mark, kill and keep processes in.
    pub fn is_owned(&self) -> bool {
        self.settings().attach_to().is_none()
    }

    /// The exec that runs `argv` in the workspace, with as much of `marker` as can be carried.
    pub fn launch(&self, argv: &[String], marker: &Marker, stdin: bool, is_command: bool) -> Exec {
        let has_launcher = self.is_owned() && self.settings().shell.is_present();
        Exec {
            argv: if has_launcher {
                Toolbox::launch(argv, marker, is_command)
            } else {
                argv.to_vec()
            },
            stdin,
            marker: self.is_owned().then(|| marker.clone()),
            // The launcher goes there itself, and makes it again if it has been removed.
            in_workspace: !has_launcher,
            as_root: false,
        }
    }

    /// Explains how a call ended. A SIGKILL or a broken stream is all that it shows of its
    /// container's removal.
    pub async fn explain_exit(&self, ended: Result<i32>) -> Result<Exit> {
        match ended {
            Ok(KILLED) => {
                if run_helper(self.container.as_ref(), self.toolbox.no_op(), false).await.is_err() {
                    self.wait_for_removal().await?;
                    self.abandon_if_full().await?;
                }
                let notice = self.memory_mb.map(crate::notice::Notice::out_of_memory);
                Ok(Exit { code: KILLED, notices: Notices::from_iter(notice) })
            }
            Err(error @ Error::Backend(_)) => match self.wait_for_removal().await {
                Err(gone @ Error::Gone(_)) => Err(gone),
                _ => self.abandon_if_full().await.and(Err(error)),
            },
            ended => ended.map(Exit::from),
        }
    }

    /// Fails if the reason why a program did not start is that its container is being removed.
    pub async fn fail_if_gone(&self) -> Result<()> {
        if run_helper(self.container.as_ref(), self.toolbox.no_op(), false).await.is_err()
            && let gone @ Err(Error::Gone(_)) = self.wait_for_removal().await
        {
            return gone;
        }
        Ok(())
    }

    /// Removes a container whose memory is so full that nothing can start in it, not even a killer.
    async fn abandon_if_full(&self) -> Result<()> {
        let Some(limit) = self.memory_mb.filter(|_| self.is_owned()) else { return Ok(()) };
        for _ in 0..FULL_CHECKS {
            let probe = Exec { argv: self.toolbox.no_op(), ..Exec::default() };
            let Ok(mut streams) = self.container.exec(probe).await else { return Ok(()) };
            match Streams::copy(&mut streams.events, &mut Output::capped(0)).await {
                Ok(KILLED) => {}
                // The runtime was killed as it started the process, and only its words say so.
                Err(Error::Backend(cause)) if cause.message.contains("OOM-killed") => {}
                _ => return Ok(()),
            }
        }
        match self.container.abandon().await {
            false => Ok(()),
            true => Err(ErrorCode::Gone.error(format!("background processes, or files in memory, had used up the sandbox's memory limit of {limit} MB (policy.memory_mb), so that nothing could start in it, and it was removed")).with_hint("the next call makes a new one")),
        }
    }

    /// After a call with no runner that may have been starved, kills the background processes that starve it.
    pub async fn kill_background_if_exhausted(&self, ended: &Result<i32>) -> Option<Starved> {
        // With no shell it is Python that fails to fork, which gives 1.
        let is_suspect = |code: &i32| {
            CODES_OF_STARVATION.contains(code)
                || (*code == 1 && !self.settings().shell.is_present())
        };
        if !self.is_owned() || !ended.as_ref().is_ok_and(is_suspect) {
            return None;
        }
        let kill = async {
            let mut streams = self
                .container
                .exec(Exec { argv: self.toolbox.kill_background(), ..Exec::default() })
                .await?;
            Streams::copy(&mut streams.events, &mut Output::capped(0)).await
        };
        let starved = match kill.await.ok()? {
            0 => return None,
            code => match u8::try_from(code).ok().and_then(Starved::from_code) {
                Some(starved) => starved,
                None if self.container.kill_everything().await => Starved::Unknown,
                None => return None,
            },
        };
        // A runner may start now.
        self.pool().forget(self.container.id());
        Some(starved)
    }

    /// Adds to `exit` that background processes were killed, and why.
    pub fn note_starvation(&self, exit: Exit, starved: Option<Starved>) -> Exit {
        let memory = self.memory_mb.map_or("memory".into(), |limit| {
            format!("memory limit of {limit} MB (policy.memory_mb)")
        });
        let limit = match starved {
            None => return exit,
            Some(Starved::Memory) => memory,
            Some(Starved::Processes) => "limit on processes (pids_limit)".into(),
            Some(Starved::Unknown) => format!("limit on processes (pids_limit) or its {memory}"),
        };
        let notice = format!(
            "background processes had used up the sandbox's {limit}, so they were all killed; its files are kept, so start fewer and try again"
        );
        Exit { notices: Code::ProcessesLost.saying(notice).into(), ..exit }
    }

    /// What to add to the reason why a killer could not do its work.
    pub(super) fn memory_as_cause(&self) -> String {
        String::from_iter(self.memory_mb.map(|limit| {
            format!(", perhaps since its processes have used up its memory limit of {limit} MB (policy.memory_mb)")
        }))
    }

    /// Adds the likely cause to the error of a call whose runner was killed.
    pub fn blame_memory(&self, error: Error) -> Error {
        match (error, self.memory_mb) {
            (error @ Error::Backend(_), Some(limit)) => error.with_hint("start fewer and try again").changed(|problem| {
                problem.message += &format!(
                    ", most likely since the sandbox's processes used up its memory limit of {limit} MB (policy.memory_mb)"
                );
            }),
            (error, _) => error,
        }
    }

    /// Waits a little for a container that seems to be going down to be reported so.
    async fn wait_for_removal(&self) -> Result<()> {
        let Some(state) = self.watch(REMOVAL_CHECKS, REMOVAL_TIMEOUT).await else { return Ok(()) };
        state?;
        let no_op = self.toolbox.no_op();
        let has_exited = tokio::time::timeout(REMOVAL_TIMEOUT, self.container.has_exited(&no_op));
        if has_exited.await != Ok(true) {
            return Ok(());
        }
        // The report is worth a wait, since only that says why it ended.
        if let Some(gone @ Err(Error::Gone(_))) = self.watch(usize::MAX, REMOVAL_TIMEOUT).await {
            return gone;
        }
        if self.is_owned() {
            // Otherwise the next call would be told that it still runs.
            self.container.abandon().await;
        }
        Err(ErrorCode::Gone.error(format!("the container of sandbox '{}' has exited", self.id())))
    }

    /// Checks the container until it is gone, within both bounds. Gives the last answer, if one came.
    async fn watch(&self, checks: usize, timeout: Duration) -> Option<Result<()>> {
        let mut state = None;
        let watch = async {
            for _ in 0..checks {
                if matches!(state.insert(self.container.check().await), Err(Error::Gone(_))) {
                    break;
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(timeout, watch).await;
        state
    }

    fn start(self: Arc<Self>, mut program: Program, limit: &Limit) -> Box<dyn Process> {
        program.is_sealed = self.is_sealed;
        if !program.needs_runner {
            program.env.splice(..0, self.env.iter().cloned());
        }
        if self.is_owned() && self.settings().resident_runner && program.feed.is_none() {
            Box::new(RunnerExec::new(self, program, limit))
        } else {
            Box::new(PlainExec::new(self, program))
        }
    }
}

#[async_trait]
impl Sandbox for ContainerSandbox {
    fn id(&self) -> &str {
        self.container.id()
    }

    fn class_name(&self) -> &'static str {
        self.container.class_name()
    }

    fn locate(&self, path: &str) -> Result<WorkspacePath> {
        WorkspacePath::new(path, WORKSPACE)
    }

    async fn warm_up(&self) {
        if self.is_owned() && self.settings().resident_runner {
            super::resident::start_runner(self).await
        }
    }

    async fn start_resident(
        &self,
        resident: &Resident,
    ) -> Result<Result<Box<Channel>, NotStarted>> {
        open_channel(self, resident).await
    }

    fn with_env(&self, env: Vec<(String, String)>) -> Result<Arc<dyn Sandbox>> {
        Ok(Arc::new(Self { env: [self.env.clone(), env].concat(), ..self.clone() }))
    }

    async fn pack(&self, tree: Tree, archive: &mut tokio::fs::File) -> Result<()> {
        super::workspace::pack(self.container.as_ref(), self.settings(), tree, archive).await
    }

    async fn unpack(&self, tree: Tree, archive: tokio::fs::File) -> Result<()> {
        super::workspace::unpack(self.container.as_ref(), self.settings(), tree, archive).await
    }

    fn process(self: Arc<Self>, task: Task, limit: &Limit) -> Result<Box<dyn Process>> {
        let max_argument = self.container.max_argument_bytes();
        let is_agents = matches!(
            task,
            Task::Code { .. } | Task::Command(_) | Task::Job { is_agents: true, .. }
        );
        let program = match task {
            Task::Code { language, source } => {
                let runtime = self.settings().language_runtimes.get(&language);
                let runtime = runtime.ok_or_else(|| unknown_language(self.as_ref(), &language))?;
                match self.settings().stateful && language == "python" {
                    true => Program {
                        stdin: source.into(),
                        is_for_interpreter: true,
                        ..Program::new(runtime)
                    },
                    false => Program::for_code(runtime, &language, &source, max_argument)?,
                }
            }
            Task::Command(_) | Task::Job { .. } if !self.settings().shell.is_present() => {
                return Err(Error::capability(self.class_name(), "shell"));
            }
            Task::Command(command) => {
                Program::for_source(&self.settings().shell.argv(), "sh", &command, max_argument)?
                    .unbuffered(&self.settings().env)
            }
            // Nothing is ever killed in a target.
            Task::Job { .. } if !self.is_owned() => {
                return Err(crate::providers::no_jobs(self.as_ref()));
            }
            Task::Job { source, .. } => {
                Program::for_source(&self.settings().isolated_python(), "python", &source, 0)?
            }
            Task::Helper { .. } if !self.is_owned() => {
                return Err(ErrorCode::Unenforceable
                    .error("the registry gateway cannot serve an attach_to target"));
            }
            Task::Helper { program, input, loopback } => {
                let argv = self.settings().isolated_python().into_iter().chain([program.source()]);
                Program { stdin: input, loopback, needs_runner: true, ..Program::new(argv) }
            }
            Task::Install(program) => program,
            Task::Write { path, content } => {
                let upload = Marker::fresh();
                let container = Arc::clone(&self.container);
                let program = self.toolbox.write(&path, content, &upload);
                let discard = self.toolbox.discard(&path, &upload);
                return Ok(Box::new(
                    Transfer::new(self.start(program, limit), path, 0)
                        .discarding_with(container, discard),
                ));
            }
            Task::Read { path, max_bytes } => {
                let program = self.toolbox.read(&path, max_bytes);
                return Ok(Box::new(Transfer::new(self.start(program, limit), path, max_bytes)));
            }
        };
        Ok(self.start(Program { is_agents, ..program }, limit))
    }
}
