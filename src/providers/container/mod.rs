//! What Docker and Kubernetes share: everything above "start this argv and give me its streams".

mod plain;
mod toolbox;
mod transfer;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::io::AsyncWrite;

use self::plain::PlainExec;
pub(super) use self::toolbox::{SEED_MOUNT, SEED_WAS_EMPTY, Toolbox};
use self::transfer::Transfer;
use super::{Sandbox, Task, unknown_language};
use crate::error::{Error, Result};
use crate::exec::killer::SHELL;
use crate::exec::{Limit, Marker, Output, Process, Program, Stream};
use crate::policy::Policy;
use crate::policy::paths::WorkspacePath;
use crate::profile::Settings;
use crate::text;

/// Where every container keeps the agent's files.
pub const WORKSPACE: &str = "/workspace";
/// Writable, and the home directory, where the root is read-only.
pub(super) const SCRATCH: &str = "/tmp";

/// The label that every sandbox has, with the value `true`.
pub const SANDBOX_LABEL: &str = "agentkernel.io/sandbox";

/// How long a container that is going down may take to say so.
const DEATH_PATIENCE: Duration = Duration::from_secs(3);
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A name for a new container or pod.
pub(super) fn fresh_name() -> String {
    let random: String = uuid::Uuid::new_v4().simple().to_string().chars().take(12).collect();
    format!("ak-sandbox-{random}")
}

/// How long an engine or an API server may be silent: the call's own limit, within reason.
pub(super) fn patience(policy: &Policy) -> Duration {
    Duration::from_secs_f64(policy.timeout.unwrap_or(f64::INFINITY).clamp(3.0, 30.0))
}

/// A request to start a process in a container.
#[derive(Debug, Clone, Default)]
pub(super) struct Exec {
    pub argv: Vec<String>,
    pub stdin: bool,
    /// The rest are wishes, which Kubernetes has no way to grant.
    pub marker: Option<Marker>,
    pub in_workspace: bool,
    pub as_root: bool,
}

/// Something that a process did.
#[derive(Debug)]
pub(super) enum Event {
    Output(Stream, Bytes),
    Exit(i32),
}

/// The streams of a process. Dropping them closes the connection, and kills nothing.
pub(super) struct Streams {
    pub events: BoxStream<'static, Result<Event>>,
    pub stdin: Pin<Box<dyn AsyncWrite + Send>>,
}

impl Streams {
    /// Copies output until the process exits, and gives its exit code.
    pub async fn copy(
        events: &mut BoxStream<'static, Result<Event>>,
        output: &mut Output,
    ) -> Result<i32> {
        loop {
            match events.next().await.transpose()? {
                Some(Event::Output(stream, bytes)) => output.write(stream, &bytes)?,
                Some(Event::Exit(code)) => return Ok(code),
                None => {
                    return Err(Error::Backend(
                        "the sandbox's stream ended with no exit code".into(),
                    ));
                }
            }
        }
    }
}

/// A running container, as one identity reaches it. Callers bound the time of each method.
#[async_trait]
pub(super) trait Container: Send + Sync {
    fn id(&self) -> &str;

    fn class_name(&self) -> &'static str;

    /// The longest argument that [`Container::exec`] can carry.
    fn max_argument_bytes(&self) -> usize;

    async fn exec(&self, exec: Exec) -> Result<Streams>;

    /// Fails unless the container is running, and with [`Error::Gone`] only if it really is.
    async fn check(&self) -> Result<()>;
}

/// Runs one of our own helpers, and fails with what it said unless it exits with 0.
pub(super) async fn run_helper(
    container: &dyn Container,
    argv: Vec<String>,
    as_root: bool,
) -> Result<()> {
    let mut streams = container.exec(Exec { argv, as_root, ..Exec::default() }).await?;
    let mut output = Output::capped(1024);
    match Streams::copy(&mut streams.events, &mut output).await? {
        0 => Ok(()),
        code => {
            let said = output.text(Stream::Stderr) + &output.text(Stream::Stdout);
            Err(Error::Backend(text::detail(&format!("exit code {code} {said}"))))
        }
    }
}

/// A sandbox in a container.
pub(super) struct ContainerSandbox {
    container: Box<dyn Container>,
    settings: Arc<Settings>,
    toolbox: Toolbox,
    memory_mb: Option<i64>,
}

impl ContainerSandbox {
    pub fn new(
        container: impl Container + 'static,
        settings: &Arc<Settings>,
        policy: &Policy,
    ) -> Arc<Self> {
        Arc::new(Self {
            container: Box::new(container),
            settings: Arc::clone(settings),
            toolbox: Toolbox::for_settings(settings),
            memory_mb: policy.memory_mb,
        })
    }

    /// Whether the container is ours to mark and kill processes in.
    fn is_owned(&self) -> bool {
        self.settings.attach_to().is_none()
    }

    /// Explains a SIGKILL, which is also all that a process shows of its container's removal.
    async fn explain_exit(&self, code: i32) -> Result<Option<String>> {
        if code != 137 {
            return Ok(None);
        }
        if run_helper(self.container.as_ref(), self.toolbox.no_op(), false).await.is_err() {
            self.await_verdict().await?;
        }
        Ok(self.memory_mb.map(|limit| {
            format!(
                "the process was killed (exit code 137), most likely for passing the sandbox's \
                 memory limit of {limit} MB (policy.memory_mb); use less memory"
            )
        }))
    }

    /// Replaces a broken stream's error with its cause, if that is the container's end.
    async fn explain_failure(&self, error: Error) -> Error {
        match error {
            Error::Backend(_) => match self.await_verdict().await {
                Err(gone @ Error::Gone(_)) => gone,
                _ => error,
            },
            _ => error,
        }
    }

    /// Waits a little for a container that seems to be going down to be reported so.
    async fn await_verdict(&self) -> Result<()> {
        let mut verdict = Ok(());
        let watch = async {
            for _ in 0..10 {
                verdict = self.container.check().await;
                if matches!(verdict, Err(Error::Gone(_))) {
                    break;
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(DEATH_PATIENCE, watch).await;
        verdict
    }

    fn start(self: Arc<Self>, program: Program) -> Box<dyn Process> {
        Box::new(PlainExec::new(self, program))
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

    fn process(self: Arc<Self>, task: Task, _: &Limit) -> Result<Box<dyn Process>> {
        let max_argument = self.container.max_argument_bytes();
        let program = match task {
            Task::Code { language, source } => {
                let runtime = self.settings.language_runtimes.get(&language);
                let runtime = runtime.ok_or_else(|| unknown_language(self.as_ref(), &language))?;
                Program::for_source(runtime, &language, &source, max_argument)?
            }
            Task::Command(_) if !self.settings.shell => {
                return Err(Error::capability(self.class_name(), "shell"));
            }
            Task::Command(command) => {
                Program::for_source(&[SHELL.into(), "-c".into()], "sh", &command, max_argument)?
            }
            Task::Install { argv, .. } => Program::new(argv),
            Task::Write { path, content } => {
                let program = self.toolbox.write(&path, content);
                return Ok(Box::new(Transfer::new(self.start(program), path, 0)));
            }
            Task::Read { path, max_bytes } => {
                let program = self.toolbox.read(&path, max_bytes);
                return Ok(Box::new(Transfer::new(self.start(program), path, max_bytes)));
            }
        };
        Ok(self.start(program))
    }
}
