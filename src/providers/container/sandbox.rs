//! A sandbox in a container.

use std::sync::Arc;

use async_trait::async_trait;

use super::plain::PlainExec;
use super::resident::{RunnerExec, open_channel};
use super::transfer::Transfer;
use super::{Container, Exec, Sandboxes, Toolbox, WORKSPACE};
use crate::config::Settings;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Marker, Process, Program};
use crate::policy::paths::WorkspacePath;
use crate::providers::{Sandbox, Task, Tree, unknown_language};
use crate::runner::{Channel, ChannelPool, Key, NotStarted, Resident};

#[derive(Clone)]
pub(super) struct ContainerSandbox {
    pub container: Arc<dyn Container>,
    pub key: Key,
    pub toolbox: Toolbox,
    pub shared: Sandboxes,
    pub memory_mb: Option<i64>,
    /// Whether its egress is limited, and no proxy serves it.
    pub is_sealed: bool,
    /// Variables for every program but those of an install through the gateway.
    pub env: Vec<(String, String)>,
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
