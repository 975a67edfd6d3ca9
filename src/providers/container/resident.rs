//! One call through the resident runner, or through plain exec where no runner can start.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::plain::PlainExec;
use super::{ContainerSandbox, SCRATCH, USED_STAMP, WORKSPACE, kill};
use crate::error::{Error, Result};
use crate::exec::{Exit, Kill, Limit, Marker, Output, Process, Program};
use crate::runner::{Channel, NotStarted, Paths, Resident, Slot};

const PATHS: Paths<'static> = Paths { workspace: WORKSPACE, scratch: SCRATCH, stamp: USED_STAMP };

/// Just over the time that the runner gives its own kill.
const RUNNER_KILL_TIMEOUT: Duration = Duration::from_millis(1500);

/// Starts `resident` in the sandbox, and once more if its connection may have been lost.
pub(super) async fn open_channel(
    sandbox: &ContainerSandbox,
    resident: &Resident,
) -> Result<Result<Box<Channel>, NotStarted>> {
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

pub(super) struct RunnerExec {
    sandbox: Arc<ContainerSandbox>,
    program: Program,
    marker: Marker,
    limit: Limit,
    /// Set from when the command may have been sent until it is known to have ended.
    channel: Option<Box<Channel>>,
    is_broken: bool,
    fallback: Option<PlainExec>,
}

impl RunnerExec {
    pub fn new(sandbox: Arc<ContainerSandbox>, program: Program, limit: &Limit) -> Self {
        let (marker, limit) = (Marker::fresh(), limit.clone());
        Self { sandbox, program, marker, limit, channel: None, is_broken: false, fallback: None }
    }

    /// A working channel, found or opened before anything of the command is sent, or why there is none.
    async fn acquire(&mut self) -> Result<Result<Box<Channel>, NotStarted>> {
        let sandbox = &self.sandbox;
        match sandbox.pool().take(&sandbox.key).await {
            Some(Slot::Idle(channel, _)) => return Ok(Ok(channel)),
            Some(Slot::Unavailable) if !self.program.needs_runner => {
                return Ok(Err(NotStarted { cause: String::new(), may_pass: false }));
            }
            Some(Slot::Stuck(runner)) => {
                drop(kill::once(sandbox, &[runner], !sandbox.settings().hardened).await)
            }
            _ => {}
        }
        let runner = Resident::runner(sandbox.settings(), &PATHS)
            .compiled(sandbox.container.runner_bytecode());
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
            Ok(Ok(channel)) => {
                let program = std::mem::take(&mut self.program);
                self.channel
                    .insert(channel)
                    .run_command(program, &self.marker, &self.limit, output)
                    .await
            }
            Ok(Err(NotStarted { cause, may_pass })) if self.program.needs_runner => {
                let remedy = if may_pass {
                    "its connection may have been lost, so try again"
                } else {
                    "the image needs Python 3.8 or later"
                };
                Err(Error::Provision(format!(
                    "the registry gateway needs the runner, which did not start ({cause}); {remedy}"
                )))
            }
            Ok(Err(_)) => {
                let plain =
                    PlainExec::new(Arc::clone(&self.sandbox), std::mem::take(&mut self.program));
                return self.fallback.insert(plain).run(output).await;
            }
            Err(error) => Err(error),
        };
        let starved = self.channel.as_mut().and_then(|channel| channel.starved.take());
        let was_killed = self.channel.as_ref().is_some_and(|channel| channel.was_killed);
        let ended = ended
            .map_err(|error| if was_killed { self.sandbox.blame_memory(error) } else { error });
        match &ended {
            Ok(_) => self.release(),
            Err(error) => self.is_broken = matches!(error, Error::Backend(_)),
        }
        Ok(self.sandbox.note_starvation(self.sandbox.explain_exit(ended).await?, starved))
    }

    async fn kill(&mut self) -> Kill {
        let began = Instant::now();
        if let Some(plain) = &mut self.fallback {
            return plain.kill().await;
        }
        let Some(channel) = &mut self.channel else { return Kill::Confirmed };
        let answer = match self.is_broken {
            true => None,
            false => tokio::time::timeout(RUNNER_KILL_TIMEOUT, channel.kill_command())
                .await
                .ok()
                .and_then(Result::ok),
        };
        let markers = match answer {
            Some(true) => {
                self.release();
                return Kill::Confirmed;
            }
            // A runner that still answers is spared, since it holds earlier calls' pipes.
            Some(false) => vec![self.marker.clone()],
            None => vec![self.marker.clone(), channel.marker.clone()],
        };
        kill::until_confirmed(&self.sandbox, &markers, began, None).await
    }
}
