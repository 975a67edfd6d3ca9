//! One call through the resident runner, or through plain exec where no runner can start.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::plain::PlainExec;
use super::{ContainerSandbox, SCRATCH, USED_STAMP, WORKSPACE, kill};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Exit, Kill, Limit, Marker, Output, Process, Program, python};
use crate::notice::Code;
use crate::runner::frame::Interpreter;
use crate::runner::{Channel, NotStarted, Paths, Resident, Slot};

const PATHS: Paths<'static> = Paths {
    workspace: WORKSPACE,
    scratch: SCRATCH,
    stamp: USED_STAMP,
    // The number is the version of what a runner and the interpreter say to each other.
    interpreter: [
        "/dev/shm/.ak-interpreter-1",
        "/dev/shm/.ak-interpreter-1-state",
        "~/.ak-sandbox/has-variables",
    ],
};
const VARIABLES_GONE: &str = "its variables and imports are gone, and files and packages are kept";
const REPLACED_FATE: &str = "it could not be interrupted, so the interpreter was killed, and its variables and imports are gone";
const NEW_FATE: &str = "it was interrupted; the interpreter had ended before this call, so earlier calls' variables are gone";

/// Just over the time that the runner gives its own kill.
const RUNNER_KILL_TIMEOUT: Duration = Duration::from_millis(1500);
/// The same, for an interrupt.
const INTERRUPT_TIMEOUT: Duration = Duration::from_millis(3000);

/// Starts `resident` in the sandbox, and once more if its connection may have been lost.
pub(super) async fn open_channel(
    sandbox: &ContainerSandbox,
    resident: &Resident,
) -> Result<Result<Box<Channel>, NotStarted>> {
    let resident = &resident.clone().compiled(sandbox.container.bytecode(resident.program()));
    let open = async || -> Result<_> {
        let marker = Marker::fresh();
        let streams = match sandbox.container.fork_python(&resident.arguments(), &marker).await {
            Some(forked) => forked?,
            None => {
                let argv = [sandbox.settings().isolated_python(), resident.arguments()].concat();
                sandbox.container.exec(sandbox.launch(&argv, &marker, true, false)).await?
            }
        };
        Ok(Channel::open(resident, streams, marker).await.map(Box::new))
    };
    match open().await? {
        Err(failure) if failure.may_pass => open().await,
        opened => Ok(opened),
    }
}

/// Has a runner ready for the next call, unless the pool knows of one.
pub(super) async fn start_runner(sandbox: &ContainerSandbox) {
    if !sandbox.pool().has(&sandbox.key)
        && let Ok(Ok(channel)) =
            open_channel(sandbox, &Resident::runner(sandbox.settings(), &PATHS)).await
    {
        sandbox
            .pool()
            .put(sandbox.key.clone(), Slot::Idle(channel, Arc::clone(&sandbox.container)));
    }
}

pub(super) struct RunnerExec {
    sandbox: Arc<ContainerSandbox>,
    program: Program,
    marker: Marker,
    limit: Limit,
    /// Set from when the command may have been sent until it is known to have ended.
    channel: Option<Box<Channel>>,
    is_broken: bool,
    is_for_interpreter: bool,
    /// Set if this call found that an earlier interpreter had gone.
    is_interpreter_new: bool,
    fallback: Option<PlainExec>,
}

impl RunnerExec {
    pub fn new(sandbox: Arc<ContainerSandbox>, program: Program, limit: &Limit) -> Self {
        let marker = Marker::fresh();
        let limit = limit.clone();
        let is_for_interpreter = program.is_for_interpreter;
        Self {
            sandbox,
            program,
            marker,
            limit,
            channel: None,
            is_broken: false,
            is_for_interpreter,
            is_interpreter_new: false,
            fallback: None,
        }
    }

    /// A working channel, found or opened before anything of the command is sent, or why there is none.
    async fn acquire(&mut self) -> Result<Result<Box<Channel>, NotStarted>> {
        let sandbox = &self.sandbox;
        match sandbox.pool().take(&sandbox.key).await {
            Some(Slot::Idle(channel, _)) => return Ok(Ok(channel)),
            Some(Slot::Unavailable) if !self.program.needs_runner && !self.is_for_interpreter => {
                return Ok(Err(NotStarted { cause: String::new(), may_pass: false }));
            }
            Some(Slot::Stuck(runner)) => {
                drop(kill::once(sandbox, &[runner], !sandbox.settings().hardened).await)
            }
            _ => {}
        }
        let runner = Resident::runner(sandbox.settings(), &PATHS);
        let opened = open_channel(sandbox, &runner).await?;
        if let Err(failure) = &opened {
            tracing::info!(
                target: "ak.sandbox.provider",
                "Sandbox {} is served by plain exec, since its runner did not start: {}",
                sandbox.container.id(),
                failure.cause,
            );
            sandbox.pool().put(sandbox.key.clone(), Slot::Unavailable);
        }
        Ok(opened)
    }

    /// Has the interpreter run the code, and first starts one if there is none.
    async fn evaluate(&mut self, channel: Box<Channel>, output: &mut Output) -> Result<i32> {
        let channel = self.channel.insert(channel);
        let mut code = std::mem::take(&mut self.program);
        let ((loader, source), runtime) = (python::interpreter(), std::mem::take(&mut code.argv));
        let mut exit = channel.run_command(code.clone(), &self.marker, &self.limit, output).await?;
        if channel.interpreter.take_if(|found| *found == Interpreter::Absent).is_some() {
            let argv = runtime
                .into_iter()
                .chain([loader].into_iter().chain(PATHS.interpreter).map(String::from));
            let mut start = Program {
                argv: argv.collect(),
                stdin: source.into(),
                is_agents: false,
                ..code.clone()
            };
            let has_conda = self.sandbox.settings().system_ecosystem().is_some();
            start.env.push((python::STARTS_INTERPRETER.into(), has_conda.to_string()));
            match channel.run_command(start, &self.marker, &self.limit, output).await? {
                0 => {}
                python::REPLACED => self.is_interpreter_new = true,
                failed => return Ok(failed),
            }
            exit = channel.run_command(code, &self.marker, &self.limit, output).await?;
        }
        match channel.interpreter.take_if(|found| *found != Interpreter::Ended) {
            None => Ok(exit),
            Some(Interpreter::Busy) => Err(ErrorCode::NoRunner
                .error("the sandbox's interpreter is running another call")
                .with_hint("wait for that, and try again")),
            Some(_) => Err(ErrorCode::NoRunner
                .error("the sandbox's interpreter ended as it started")
                .with_hint("try again")),
        }
    }

    /// Whether the interpreter ended during the call. It is told once.
    fn has_interpreter_ended(&mut self) -> bool {
        self.channel.as_mut().and_then(|channel| channel.interpreter.take()).is_some()
    }

    fn release(&mut self) {
        if let Some(channel) = self.channel.take() {
            let sandbox = &self.sandbox;
            sandbox
                .pool()
                .put(sandbox.key.clone(), Slot::Idle(channel, Arc::clone(&sandbox.container)));
        }
    }
}

#[async_trait]
impl Process for RunnerExec {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        let ended = match self.acquire().await {
            Ok(Ok(channel)) if self.is_for_interpreter => self.evaluate(channel, output).await,
            Ok(Ok(channel)) => {
                let program = std::mem::take(&mut self.program);
                self.channel
                    .insert(channel)
                    .run_command(program, &self.marker, &self.limit, output)
                    .await
            }
            Ok(Err(NotStarted { cause, may_pass }))
                if self.program.needs_runner || self.is_for_interpreter =>
            {
                self.sandbox.fail_if_gone().await?;
                let remedy = if may_pass {
                    "its connection may have been lost, so try again"
                } else {
                    "the image needs Python 3.8 or later"
                };
                let user =
                    if self.is_for_interpreter { "stateful" } else { "the registry gateway" };
                Err(ErrorCode::NoRunner
                    .error(format!("{user} needs the runner, which did not start ({cause})"))
                    .with_hint(remedy))
            }
            Ok(Err(_)) => {
                let plain =
                    PlainExec::new(Arc::clone(&self.sandbox), std::mem::take(&mut self.program));
                return self.fallback.insert(plain).run(output).await;
            }
            Err(error) => Err(error),
        };
        let starved = self.channel.as_mut().and_then(|channel| channel.starved.take());
        let losses = self.channel.as_mut().map(|channel| std::mem::take(&mut channel.losses));
        let was_killed = self.channel.as_ref().is_some_and(|channel| channel.was_killed);
        let ended = ended
            .map_err(|error| if was_killed { self.sandbox.blame_memory(error) } else { error });
        let variables_lost = match self.has_interpreter_ended() {
            true => Some(format!("the interpreter ended during this call, so {VARIABLES_GONE}")),
            false => self.is_interpreter_new.then(|| {
                format!("the interpreter had ended before this call, so {VARIABLES_GONE}")
            }),
        };
        match &ended {
            Ok(_) | Err(Error::Provision(_)) => self.release(),
            Err(error) => self.is_broken = matches!(error, Error::Backend(_)),
        }
        let mut exit =
            self.sandbox.note_starvation(self.sandbox.explain_exit(ended).await?, starved);
        exit.notices.extend(variables_lost.map(|message| Code::VariablesLost.saying(message)));
        exit.notices.extend(losses.into_iter().flatten().map(|loss| loss.notice()));
        Ok(exit)
    }

    async fn kill(&mut self) -> Kill {
        let began = Instant::now();
        if let Some(plain) = &mut self.fallback {
            return plain.kill().await;
        }
        let Some(channel) = &mut self.channel else { return Kill::Confirmed };
        let timeout = if self.is_for_interpreter { INTERRUPT_TIMEOUT } else { RUNNER_KILL_TIMEOUT };
        let answer = match self.is_broken {
            true => None,
            false => tokio::time::timeout(timeout, channel.kill_command())
                .await
                .ok()
                .and_then(Result::ok),
        };
        let markers = match answer {
            Some(true) => {
                let fate = match self.has_interpreter_ended() {
                    true => Kill::Interrupted(REPLACED_FATE),
                    false if self.is_interpreter_new => Kill::Interrupted(NEW_FATE),
                    false if self.is_for_interpreter => {
                        Kill::Interrupted("it was interrupted, and the variables are kept")
                    }
                    false => Kill::Confirmed,
                };
                self.release();
                return fate;
            }
            // A runner that still answers is spared, since it holds earlier calls' pipes.
            Some(false) => vec![self.marker.clone()],
            None => vec![self.marker.clone(), channel.marker.clone()],
        };
        match kill::until_confirmed(&self.sandbox, &markers, began, None).await {
            Kill::Confirmed if self.is_for_interpreter => Kill::Interrupted(REPLACED_FATE),
            kill => kill,
        }
    }
}
