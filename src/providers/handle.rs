//! The operations on a sandbox, written once for every provider.

use std::sync::Arc;

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::{Sandbox, Task};
use crate::error::{Error, Result};
use crate::exec::{Exit, Limit, Output, Program, Stream, supervise};
use crate::gateway::{Gateway, Installed};
use crate::policy::Policy;
use crate::policy::paths::FileFault;
use crate::profile::Settings;

/// The most bytes of code, or of a command, in one call.
const MAX_SOURCE_BYTES: usize = 16 * 1024 * 1024;

/// What a finished program left.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outcome {
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// Its exit code.
    pub exit_code: i32,
    /// Something that the agent should know, such as that output was cut.
    pub notice: Option<String>,
    /// The receipt of an install through the gateway.
    pub installed: Option<Vec<Installed>>,
}

/// A sandbox with its provider's settings and the policy that it was reached under.
#[derive(Clone)]
pub struct Handle {
    sandbox: Arc<dyn Sandbox>,
    settings: Arc<Settings>,
    gateway: Arc<Gateway>,
    policy: Arc<Policy>,
}

impl Handle {
    /// Wraps a provider's sandbox.
    pub fn new(
        sandbox: Arc<dyn Sandbox>,
        settings: Arc<Settings>,
        gateway: Arc<Gateway>,
        policy: Policy,
    ) -> Self {
        Self { sandbox, settings, gateway, policy: Arc::new(policy) }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &str {
        self.sandbox.id()
    }

    /// The limit of one `operation`: `timeout` if the caller gave one, otherwise the policy's.
    pub fn limit(&self, operation: &str, timeout: Option<f64>, cancel: CancellationToken) -> Limit {
        Limit::new(timeout.unwrap_or_else(|| self.policy.effective_timeout(operation)), cancel)
    }

    /// Runs `source` in `language`.
    pub async fn execute_code(
        &self,
        source: String,
        language: String,
        limit: &Limit,
    ) -> Result<Outcome> {
        check_source("code", &source)?;
        self.execute(Task::Code { language, source }, limit).await
    }

    /// Runs a shell command.
    pub async fn execute_command(&self, command: String, limit: &Limit) -> Result<Outcome> {
        check_source("a command", &command)?;
        self.execute(Task::Command(command), limit).await
    }

    /// Installs `specs`. An installer that fails is an outcome, not an error.
    pub async fn install(
        &self,
        specs: Vec<String>,
        ecosystem: String,
        limit: &Limit,
    ) -> Result<Outcome> {
        let installer = &self.settings.package_installers;
        let argv = installer.argv(&specs, &ecosystem, self.sandbox.class_name())?;
        let policy = self.policy.package_install.clone().unwrap_or_default();
        self.settings.check_install(&policy, &specs, &ecosystem)?;
        let Some(proxy) = self.gateway.open(&ecosystem, &specs, policy, limit).await? else {
            return self.execute(Task::Install(Program::new(argv)), limit).await;
        };
        let program = Program { loopback: Some(Arc::clone(&proxy) as _), ..Program::new(argv) };
        let mut outcome =
            self.execute(Task::Install(program), limit).await.map_err(|mut error| {
                if let (Error::Timeout { message, .. }, Some(notice)) =
                    (&mut error, proxy.notice(true))
                {
                    *message += &format!("; {notice}");
                }
                error
            })?;
        let has_failed = outcome.exit_code != 0;
        outcome.notice = join(proxy.notice(has_failed), outcome.notice);
        outcome.installed = Some(match has_failed {
            true => Vec::new(),
            false => proxy.receipt(&format!("{}\n{}", outcome.stdout, outcome.stderr)),
        });
        Ok(outcome)
    }

    /// Writes a file in the workspace.
    pub async fn upload(&self, path: &str, content: Bytes, limit: &Limit) -> Result<()> {
        let (path, max_bytes) = (self.sandbox.locate(path)?, self.settings.max_file_bytes);
        if content.len() > max_bytes {
            return Err(FileFault::TooLarge(max_bytes).at(path.as_str()));
        }
        self.execute(Task::Write { path, content }, limit).await.map(drop)
    }

    /// Reads a file from the workspace.
    pub async fn download(&self, path: &str, limit: &Limit) -> Result<Vec<u8>> {
        let max_bytes = self.settings.max_file_bytes;
        let mut output = Output::whole(max_bytes, FileFault::TooLarge(max_bytes).at(path));
        let path = self.sandbox.locate(path)?;
        self.run(Task::Read { path, max_bytes }, &mut output, limit).await?;
        Ok(output.into_file())
    }

    async fn execute(&self, task: Task, limit: &Limit) -> Result<Outcome> {
        let mut output = Output::capped(self.settings.max_output_bytes);
        let exit = self.run(task, &mut output, limit).await?;
        Ok(Outcome {
            stdout: output.text(Stream::Stdout),
            stderr: output.text(Stream::Stderr),
            exit_code: exit.code,
            notice: join(exit.notice, output.notice()),
            installed: None,
        })
    }

    async fn run(&self, task: Task, output: &mut Output, limit: &Limit) -> Result<Exit> {
        let mut process = Arc::clone(&self.sandbox).process(task, limit)?;
        supervise(process.as_mut(), output, &limit.with_grace(self.sandbox.grace())).await
    }
}

fn join(first: Option<String>, second: Option<String>) -> Option<String> {
    first.into_iter().chain(second).reduce(|first, second| format!("{first}; {second}"))
}

fn check_source(what: &str, source: &str) -> Result<()> {
    if source.len() > MAX_SOURCE_BYTES {
        Err(Error::Invalid(format!(
            "{what} is limited to {MAX_SOURCE_BYTES} bytes; upload large data as a file"
        )))
    } else if source.contains('\0') {
        Err(Error::Invalid(format!(
            "{what} cannot hold a NUL character; write it as an escape, such as \\0"
        )))
    } else {
        Ok(())
    }
}
