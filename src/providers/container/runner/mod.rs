//! One call through the resident runner, or through plain exec where no runner can start.

mod channel;
mod pool;
mod tunnel;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use self::channel::{Channel, RUNNER_MARGIN_SECONDS};
use self::pool::Slot;
pub(super) use self::pool::{Key, Pool};
use self::tunnel::Tunnel;
use super::plain::PlainExec;
use super::{ContainerSandbox, kill};
use crate::error::{Error, Result};
use crate::exec::frame::{MAX_CHUNK_BYTES, Order, Report, garbled};
use crate::exec::{Exit, Kill, Limit, MARKER_ENV, Marker, Output, Process, Program};

/// Just over the time that the runner gives its own kill.
const KILL_PATIENCE: Duration = Duration::from_millis(1500);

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

    /// A working channel, found or opened before anything of the command is sent.
    async fn acquire(&mut self) -> Result<Option<Box<Channel>>> {
        let sandbox = &self.sandbox;
        match sandbox.pool().take(&sandbox.key).await {
            Some(Slot::Idle(channel, _)) => return Ok(Some(channel)),
            Some(Slot::Unavailable) => return Ok(None),
            Some(Slot::Stuck(runner)) => drop(kill::once(sandbox, &[runner], true).await),
            None => {}
        }
        let opened = Channel::open(sandbox).await?;
        if opened.is_none() {
            sandbox.pool().put(sandbox.key.clone(), Slot::Unavailable);
        }
        Ok(opened.map(Box::new))
    }

    fn release(&mut self) {
        if let Some(channel) = self.channel.take() {
            let sandbox = &self.sandbox;
            sandbox
                .pool()
                .put(sandbox.key.clone(), Slot::Idle(channel, Arc::clone(&sandbox.container)));
        }
    }

    /// Sends the command, once, and copies its output until it exits.
    async fn converse(&mut self, channel: Box<Channel>, output: &mut Output) -> Result<i32> {
        let channel = self.channel.insert(channel);
        let mut tunnel = None;
        if let Some(service) = self.program.loopback.take() {
            Channel::send(&channel.orders, Order::Listen).await;
            let Report::Listening(port @ 1..) = channel.next().await? else {
                return Err(Error::Backend(
                    "the runner could not listen on the sandbox's loopback".into(),
                ));
            };
            self.program.env.extend(service.environment(port));
            tunnel = Some(Tunnel::new(service, channel.orders.clone()));
        }
        let description = describe(&self.program, &self.marker, &self.limit);
        let (orders, stdin) = (channel.orders.clone(), &self.program.stdin);
        let feed = async {
            Channel::send(&orders, Order::Run(&description)).await;
            for chunk in stdin.chunks(MAX_CHUNK_BYTES) {
                Channel::send(&orders, Order::Input(chunk)).await;
            }
            std::future::pending().await
        };
        let follow = async {
            loop {
                match channel.next().await? {
                    Report::Output(stream, bytes) => output.write(stream, &bytes)?,
                    Report::Exit(code) => return Ok(code),
                    Report::Connection(id, traffic) => {
                        tunnel.as_mut().ok_or_else(garbled)?.handle(id, traffic)?
                    }
                    _ => return Err(garbled()),
                }
            }
        };
        tokio::select! {
            code = follow => code,
            never = feed => never,
        }
    }
}

/// The fields of the runner's `run` order.
fn describe(program: &Program, marker: &Marker, limit: &Limit) -> Vec<String> {
    // The deadline is ours. The runner's only ends a command whose worker has died; 0 is none.
    let seconds = limit.remaining().map(|left| left.as_secs() + RUNNER_MARGIN_SECONDS);
    let seconds = seconds.and_then(|seconds| i32::try_from(seconds).ok()).unwrap_or(0);
    let variables = program.env.iter().map(|(name, value)| format!("{name}={value}"));
    [
        marker.lock_limit().to_string(),
        seconds.to_string(),
        program.stdin.len().to_string(),
        (program.env.len() + 1).to_string(),
    ]
    .into_iter()
    .chain([format!("{MARKER_ENV}={}", marker.as_str())])
    .chain(variables)
    .chain(program.argv.iter().cloned())
    .collect()
}

/// Asks the runner to kill the command, and gives its answer.
async fn ask_to_kill(channel: &mut Channel) -> Result<bool> {
    let orders = channel.orders.clone();
    let answer = async {
        loop {
            if let Report::Killed(is_confirmed) = channel.next().await? {
                return Ok(is_confirmed);
            }
        }
    };
    tokio::join!(Channel::send(&orders, Order::Kill), answer).1
}

#[async_trait]
impl Process for RunnerExec {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        let ended = match self.acquire().await {
            Ok(Some(channel)) => self.converse(channel, output).await,
            Ok(None) if self.program.loopback.is_some() => Err(Error::Provision(
                "the registry gateway needs the runner, which did not start; the image needs Python 3.8 or later".into(),
            )),
            Ok(None) => {
                let plain =
                    PlainExec::new(Arc::clone(&self.sandbox), std::mem::take(&mut self.program));
                return self.fallback.insert(plain).run(output).await;
            }
            Err(error) => Err(error),
        };
        match &ended {
            Ok(_) => self.release(),
            Err(error) => self.is_broken = matches!(error, Error::Backend(_)),
        }
        self.sandbox.conclude(ended).await
    }

    async fn kill(&mut self) -> Kill {
        let began = Instant::now();
        if let Some(plain) = &mut self.fallback {
            return plain.kill().await;
        }
        let Some(channel) = &mut self.channel else { return Kill::Confirmed };
        let answer = match self.is_broken {
            true => None,
            false => tokio::time::timeout(KILL_PATIENCE, ask_to_kill(channel))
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
