//! Exec in one container.

use std::time::Duration;

use async_trait::async_trait;
use bollard::container::LogOutput;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ContainerInspectResponse, ExecConfig};
use bollard::query_parameters::KillContainerOptions;
use futures_util::{StreamExt, stream};

use super::engine::Engine;
use crate::error::{ErrorCode, Result};
use crate::exec::{MARKER_ENV, MAX_ARGUMENT_BYTES, Stream};
use crate::providers::container::{Container, Event, Exec, Streams, WORKSPACE};

const READ_BUFFER_BYTES: usize = 32 * 1024;

pub(super) struct DockerContainer {
    engine: Engine,
    id: String,
}

impl DockerContainer {
    pub fn new(engine: Engine, id: String) -> Self {
        Self { engine, id }
    }
}

#[async_trait]
impl Container for DockerContainer {
    fn id(&self) -> &str {
        &self.id
    }

    fn class_name(&self) -> &'static str {
        "DockerSandbox"
    }

    fn max_argument_bytes(&self) -> usize {
        MAX_ARGUMENT_BYTES
    }

    async fn exec(&self, exec: Exec) -> Result<Streams> {
        let engine = self.engine.clone();
        let config = ExecConfig {
            cmd: Some(exec.argv),
            attach_stdin: Some(exec.stdin),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            env: exec.marker.map(|marker| vec![format!("{MARKER_ENV}={}", marker.as_str())]),
            working_dir: Some(if exec.in_workspace { WORKSPACE } else { "/" }.into()),
            user: exec.as_root.then(|| "0".into()),
            ..ExecConfig::default()
        };
        let id = engine.call(engine.api().create_exec(&self.id, config)).await?.id;
        let options =
            StartExecOptions { output_capacity: Some(READ_BUFFER_BYTES), ..Default::default() };
        let StartExecResults::Attached { output, input } =
            engine.call(engine.api().start_exec(&id, Some(options))).await?
        else {
            return Err(
                ErrorCode::ConnectionLost.error("the Docker engine did not attach to the process")
            );
        };
        let classifier = engine.clone();
        let output = output.map(move |frame| match frame {
            Ok(LogOutput::StdOut { message }) => Ok(Event::Output(Stream::Stdout, message)),
            Ok(other) => Ok(Event::Output(Stream::Stderr, other.into_bytes())),
            Err(error) => Err(classifier.classify(error).into()),
        });
        let exit = stream::once(async move { exit_code(&engine, &id).await.map(Event::Exit) });
        Ok(Streams {
            events: output.chain(stream::iter([Ok(Event::Closed)])).chain(exit).fuse().boxed(),
            stdin: input,
        })
    }

    async fn kill_everything(&self) -> bool {
        let options = KillContainerOptions { signal: "SIGUSR1".into() };
        // Only our own first process takes that signal so. Another might end on it.
        let is_keeper = |found: ContainerInspectResponse| {
            found.args.iter().flatten().any(|argument| argument.contains("USR1"))
        };
        self.engine.inspect(&self.id).await.is_ok_and(is_keeper)
            && self
                .engine
                .call(self.engine.api().kill_container(&self.id, Some(options)))
                .await
                .is_ok()
    }

    async fn check(&self) -> Result<()> {
        let state = self.engine.inspect(&self.id).await?.state.unwrap_or_default();
        let cause = match (state.running, state.oom_killed) {
            (Some(true), _) => return Ok(()),
            (_, Some(true)) => ", since it passed its memory limit (policy.memory_mb)",
            _ => "",
        };
        Err(ErrorCode::ConnectionLost
            .error(format!("the container stopped during the call{cause}"))
            .with_hint("the next call starts it again"))
    }
}

/// The engine can close the stream a moment before it records the exit.
async fn exit_code(engine: &Engine, exec_id: &str) -> Result<i32> {
    for attempt in 0..10 {
        let exec = engine.call(engine.api().inspect_exec(exec_id)).await?;
        if let (Some(false), Some(code)) = (exec.running, exec.exit_code) {
            return Ok(i32::try_from(code).unwrap_or(-1));
        }
        tokio::time::sleep(Duration::from_millis(2 << attempt)).await;
    }
    Err(ErrorCode::ConnectionLost
        .error("the connection to the Docker engine was lost during the call"))
}
