//! A sandbox in a container.

use std::sync::Arc;
use std::time::Duration;

use super::plain::PlainExec;
use super::resident::RunnerExec;
use super::transfer::Transfer;
use super::{Container, Exec, POLL_INTERVAL, Toolbox, WORKSPACE, run_helper};
use crate::config::Policy;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::exec::killer::SHELL;
use crate::exec::{Exit, Limit, Marker, Process, Program};
use crate::policy::paths::WorkspacePath;
use crate::providers::{Sandbox, Task, unknown_language};
use crate::runner::{ChannelPool, Key};

/// How long a container that is going down may take to say so.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(3);
const REMOVAL_CHECKS: usize = 10;
const KILLED: i32 = 137;

/// What one provider's sandboxes have in common.
#[derive(Clone)]
pub struct Sandboxes {
    pub settings: Arc<Settings>,
    pool: Arc<ChannelPool<Arc<dyn Container>>>,
}

impl Sandboxes {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { pool: Arc::new(ChannelPool::new(&settings)), settings }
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

    pub fn forget(&self, id: &str) {
        self.pool.forget(id);
    }
}

pub(super) struct ContainerSandbox {
    pub container: Arc<dyn Container>,
    pub key: Key,
    pub toolbox: Toolbox,
    shared: Sandboxes,
    memory_mb: Option<i64>,
}

impl ContainerSandbox {
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub fn pool(&self) -> &ChannelPool<Arc<dyn Container>> {
        &self.shared.pool
    }

    /// Whether the container is ours to mark, kill and keep processes in.
    pub fn is_owned(&self) -> bool {
        self.settings().attach_to().is_none()
    }

    /// The exec that runs `argv` in the workspace, with as much of `marker` as can be carried.
    pub fn launch(&self, argv: &[String], marker: &Marker, stdin: bool) -> Exec {
        let has_launcher = self.is_owned() && self.settings().shell;
        Exec {
            argv: if has_launcher { Toolbox::launch(argv, marker) } else { argv.to_vec() },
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
                }
                let notice = self.memory_mb.map(|limit| {
                    format!(
                        "the process was killed (exit code 137), most likely for passing the sandbox's \
                         memory limit of {limit} MB (policy.memory_mb); use less memory"
                    )
                });
                Ok(Exit { code: KILLED, notice })
            }
            Err(error @ Error::Backend(_)) => match self.wait_for_removal().await {
                Err(gone @ Error::Gone(_)) => Err(gone),
                _ => Err(error),
            },
            ended => ended.map(Exit::from),
        }
    }

    /// Waits a little for a container that seems to be going down to be reported so.
    async fn wait_for_removal(&self) -> Result<()> {
        let mut state = Ok(());
        let watch = async {
            for _ in 0..REMOVAL_CHECKS {
                state = self.container.check().await;
                if matches!(state, Err(Error::Gone(_))) {
                    break;
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(REMOVAL_TIMEOUT, watch).await;
        state
    }

    fn start(self: Arc<Self>, program: Program, limit: &Limit) -> Box<dyn Process> {
        if self.is_owned() && self.settings().resident_runner {
            Box::new(RunnerExec::new(self, program, limit))
        } else {
            Box::new(PlainExec::new(self, program))
        }
    }
}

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

    fn process(self: Arc<Self>, task: Task, limit: &Limit) -> Result<Box<dyn Process>> {
        let max_argument = self.container.max_argument_bytes();
        let program = match task {
            Task::Code { language, source } => {
                let runtime = self.settings().language_runtimes.get(&language);
                let runtime = runtime.ok_or_else(|| unknown_language(self.as_ref(), &language))?;
                Program::for_source(runtime, &language, &source, max_argument)?
            }
            Task::Command(_) if !self.settings().shell => {
                return Err(Error::capability(self.class_name(), "shell"));
            }
            Task::Command(command) => {
                Program::for_source(&[SHELL.into(), "-c".into()], "sh", &command, max_argument)?
            }
            Task::Helper { .. } if !self.is_owned() => {
                return Err(Error::Policy(
                    "the registry gateway cannot serve an attach_to target".into(),
                ));
            }
            Task::Helper { source, input } => {
                let argv = self.settings().isolated_python().into_iter().chain([source.to_owned()]);
                Program { stdin: input, needs_runner: true, ..Program::new(argv) }
            }
            Task::Install(program) => program,
            Task::Write { path, content } => {
                let program = self.toolbox.write(&path, content);
                return Ok(Box::new(Transfer::new(self.start(program, limit), path, 0)));
            }
            Task::Read { path, max_bytes } => {
                let program = self.toolbox.read(&path, max_bytes);
                return Ok(Box::new(Transfer::new(self.start(program, limit), path, max_bytes)));
            }
        };
        Ok(self.start(program, limit))
    }
}
