//! One call as one exec.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{ContainerSandbox, Streams, feeding, kill};
use crate::error::{Error, Result};
use crate::exec::{Exit, Kill, Marker, Output, Process, Program};

pub(super) struct PlainExec {
    sandbox: Arc<ContainerSandbox>,
    program: Program,
    marker: Marker,
    /// Kept here so that a kill can wait for a start that the deadline interrupted.
    starting: Option<BoxFuture<'static, Result<Streams>>>,
    streams: Option<Streams>,
}

impl PlainExec {
    pub fn new(sandbox: Arc<ContainerSandbox>, mut program: Program) -> Self {
        if sandbox.settings().shell.is_present() && !program.env.is_empty() {
            let variables = program.env.iter().map(|(name, value)| format!("{name}={value}"));
            program.argv.splice(..0, ["env".to_owned()].into_iter().chain(variables));
        }
        Self { sandbox, program, marker: Marker::fresh(), starting: None, streams: None }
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
        let request = self.sandbox.launch(
            &self.program.argv,
            &self.marker,
            !self.program.stdin.is_empty() || self.program.feed.is_some(),
            true,
        );
        let has_much_input =
            self.program.stdin.len() > feeding::PIPE_BYTES || self.program.feed.is_some();
        // An agent's code is read whole before it runs, and must lead its session, which the killer goes by.
        let is_fed = has_much_input && !self.program.is_agents;
        let sandbox = Arc::clone(&self.sandbox);
        self.starting = Some(Box::pin(async move {
            match is_fed {
                true => feeding::exec(sandbox.container.as_ref(), &sandbox.toolbox, request).await,
                false => sandbox.container.exec(request).await,
            }
        }));
        self.finish_starting().await?;
        let Streams { events, stdin } = self.streams.as_mut().ok_or(Error::Cancelled)?;
        let feed = async {
            // A process that stops reading says why with its exit code.
            let _ = stdin.write_all(&self.program.stdin).await;
            if let Some(mut chunks) = self.program.feed.as_ref().map(|feed| feed.chunks()) {
                while let Some(chunk) = chunks.try_next().await? {
                    if stdin.write_all(&chunk).await.is_err() {
                        break;
                    }
                }
            }
            let _ = stdin.flush().await;
            std::future::pending().await
        };
        let code = tokio::select! {
            code = Streams::copy(events, output) => code?,
            failure = feed => return failure,
        };
        self.streams = None;
        Ok(code)
    }
}

#[async_trait]
impl Process for PlainExec {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        let ended = self.run_to_exit(output).await;
        let starved = self.sandbox.kill_background_if_exhausted(&ended).await;
        Ok(self.sandbox.note_starvation(self.sandbox.explain_exit(ended).await?, starved))
    }

    async fn kill(&mut self) -> Kill {
        let began = Instant::now();
        let _ = self.finish_starting().await;
        let Some(mut streams) = self.streams.take() else { return Kill::Confirmed };
        // An engine accepts an exec before its process exists, so a killer that found nothing
        // proves little. The end of the exec's own stream is the proof. It is read meanwhile,
        // since a full pipe would hold that end up.
        let stream_end = CancellationToken::new();
        let drain = async {
            let _ = Streams::copy(&mut streams.events, &mut Output::capped(0)).await;
            stream_end.cancel();
            std::future::pending().await
        };
        let markers = std::slice::from_ref(&self.marker);
        tokio::select! {
            kill = kill::until_confirmed(&self.sandbox, markers, began, Some(&stream_end)) => kill,
            never = drain => never,
        }
    }
}
