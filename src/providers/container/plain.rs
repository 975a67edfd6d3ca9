//! One call as one exec.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use super::{ContainerSandbox, Exec, POLL_INTERVAL, Streams, run_helper};
use crate::error::{Error, Result};
use crate::exec::{Exit, KILL_TIMEOUT, Kill, Marker, Output, Process, Program};

/// How long after a kill the exec's own stream may take to end.
const EXIT_PATIENCE: Duration = Duration::from_millis(700);
/// A new attempt starts only with this much of the bound left, so that the reason can be told.
const ATTEMPT_ALLOWANCE: Duration = Duration::from_millis(1500);

pub(super) struct PlainExec {
    sandbox: Arc<ContainerSandbox>,
    program: Program,
    marker: Marker,
    /// Kept here so that a kill can wait for a start that the deadline interrupted.
    starting: Option<BoxFuture<'static, Result<Streams>>>,
    streams: Option<Streams>,
}

impl PlainExec {
    pub fn new(sandbox: Arc<ContainerSandbox>, program: Program) -> Self {
        Self { sandbox, program, marker: Marker::fresh(), starting: None, streams: None }
    }

    fn request(&self) -> Exec {
        let (sandbox, argv) = (&self.sandbox, &self.program.argv);
        let is_launched = sandbox.is_owned() && sandbox.settings.shell;
        Exec {
            argv: if is_launched {
                sandbox.toolbox.launch(argv, &self.marker)
            } else {
                argv.clone()
            },
            stdin: !self.program.stdin.is_empty(),
            marker: sandbox.is_owned().then(|| self.marker.clone()),
            // The launcher goes there itself, and makes it again if it has been removed.
            in_workspace: !is_launched,
            as_root: false,
        }
    }

    async fn finish_starting(&mut self) -> Result<()> {
        if let Some(starting) = &mut self.starting {
            let started = starting.await;
            self.starting = None;
            self.streams = Some(started?);
        }
        Ok(())
    }

    async fn run_to_exit(&mut self, output: &mut Output) -> Result<i32> {
        let (sandbox, request) = (Arc::clone(&self.sandbox), self.request());
        self.starting = Some(Box::pin(async move { sandbox.container.exec(request).await }));
        self.finish_starting().await?;
        let Streams { events, stdin } = self.streams.as_mut().ok_or(Error::Cancelled)?;
        let feed = async {
            // A process that stops reading says why with its exit code.
            let _ = stdin.write_all(&self.program.stdin).await;
            let _ = stdin.flush().await;
            std::future::pending().await
        };
        tokio::select! {
            code = Streams::copy(events, output) => code,
            never = feed => never,
        }
    }
}

#[async_trait]
impl Process for PlainExec {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        match self.run_to_exit(output).await {
            Ok(code) => {
                self.streams = None;
                Ok(Exit { code, notice: self.sandbox.explain_exit(code).await? })
            }
            Err(error) => Err(self.sandbox.explain_failure(error).await),
        }
    }

    async fn kill(&mut self) -> Kill {
        let began = Instant::now();
        let _ = self.finish_starting().await;
        let Some(mut streams) = self.streams.take() else { return Kill::Confirmed };
        // An engine accepts an exec before its process exists, so a killer that found nothing
        // proves little. The end of the exec's own stream is the proof. It is read meanwhile,
        // since a full pipe would hold that end up.
        let (ended, has_ended) = tokio::sync::watch::channel(false);
        let drain = async {
            let _ = Streams::copy(&mut streams.events, &mut Output::capped(0)).await;
            ended.send_replace(true);
            std::future::pending().await
        };
        tokio::select! {
            kill = kill_marked(&self.sandbox, std::slice::from_ref(&self.marker), began, has_ended) => kill,
            never = drain => never,
        }
    }
}

/// Runs the killer until it has succeeded and `has_ended` is true, or the bound is nearly spent.
pub(super) async fn kill_marked(
    sandbox: &ContainerSandbox,
    markers: &[Marker],
    began: Instant,
    mut has_ended: tokio::sync::watch::Receiver<bool>,
) -> Kill {
    if !sandbox.is_owned() {
        return Kill::Unconfirmed("processes are never killed in an attach_to target".into());
    }
    // Root can kill any user's processes, but only their own user can read their environment.
    let mut as_root = true;
    loop {
        let reason =
            match run_helper(sandbox.container.as_ref(), sandbox.toolbox.kill(markers), as_root)
                .await
            {
                Err(Error::Gone(_)) => return Kill::Confirmed,
                Err(error) => format!("the killer failed: {error}"),
                Ok(()) => {
                    match tokio::time::timeout(EXIT_PATIENCE, has_ended.wait_for(|ended| *ended))
                        .await
                    {
                        Ok(_) => return Kill::Confirmed,
                        Err(_) => "a process still holds the call's output".into(),
                    }
                }
            };
        if began.elapsed() + ATTEMPT_ALLOWANCE > KILL_TIMEOUT {
            return Kill::Unconfirmed(reason);
        }
        as_root = !as_root;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
