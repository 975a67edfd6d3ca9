//! Calls in an E2B or a Daytona sandbox, whose adapters have the same methods for them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::json;

use super::sdk::{Answer, Failure, Pending, Reply, Request, Sdk};
use super::whole_seconds;
use crate::config::Policy;
use crate::ecosystems::shell_command;
use crate::error::{Error, ErrorCode, Opaque, Result};
use crate::exec::killer::{self, KillScope};
use crate::exec::{
    Exit, KILL_TIMEOUT, Kill, Limit, MARKER_ENV, MAX_ARGUMENT_BYTES, Marker, Output, Process,
    Program, Stream,
};
use crate::policy::paths::{FileFault, WorkspacePath};
use crate::providers::{Sandbox, Task, unknown_language};
use crate::text::{self, pattern};

/// The service keeps the limit, and ours follows in case it does not.
const SERVICE_GRACE: Duration = Duration::from_secs(3);
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
/// E2B's SDK keeps all that a kernel prints, so the code is stopped at this much.
const MAX_KERNEL_OUTPUT_BYTES: usize = 64 * 1024 * 1024;

/// How a service runs Python source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CodeMode {
    /// In a lasting kernel, which only a restart stops.
    Kernel,
    /// In a process, by a request for that.
    Request,
    /// In a process, as a command.
    Command,
}

/// What differs between the services.
#[async_trait]
pub(super) trait Service: Send + Sync {
    fn class_name(&self) -> &'static str;

    fn code_mode(&self) -> CodeMode;

    /// Whether `failure` means that the call ran out of time.
    fn is_timeout(&self, failure: &Failure) -> bool;

    /// Whether `failure` of a download means that there is no such file.
    fn is_missing_file(&self, failure: &Failure) -> bool;

    /// Whether the service itself says that the sandbox no longer exists.
    async fn is_gone(&self, sdk: &Sdk, id: &str) -> bool;

    /// Keeps the sandbox for a call of `seconds`, or for its idle time if that is longer.
    async fn keep_alive(&self, _sdk: &Sdk, _id: &str, _seconds: u32) -> Result<(), Failure> {
        Ok(())
    }
}

/// The allowlist's domains, refused if one could be read as more than one name.
pub(super) fn allowed_domains(policy: &Policy) -> Result<Vec<String>> {
    let domains = policy.allowlist().domains;
    let is_domain = |entry: &&String| pattern!(r"^[A-Za-z0-9.*-]+$").is_match(entry);
    match domains.iter().find(|entry| !is_domain(entry)) {
        Some(entry) => Err(ErrorCode::Unenforceable
            .error(format!(
                "network_allow entry '{}' is neither a domain nor a CIDR",
                text::name(entry)
            ))
            .with_hint("give one of those in each entry")),
        None => Ok(domains),
    }
}

pub(super) struct RemoteSandbox {
    id: String,
    object: Opaque,
    sdk: Sdk,
    service: Arc<dyn Service>,
}

impl RemoteSandbox {
    pub fn from_reply(
        reply: Reply,
        sdk: Sdk,
        service: Arc<dyn Service>,
    ) -> Result<Arc<dyn Sandbox>> {
        let id = reply.text("/id").to_owned();
        let object =
            reply.sandbox.ok_or_else(|| ErrorCode::NotStarted.error("the SDK gave no sandbox"))?;
        Ok(Arc::new(Self { id, object, sdk, service }))
    }

    pub fn gone(id: &str) -> Error {
        ErrorCode::Gone.error(format!("sandbox '{}' no longer exists", text::name(id)))
    }
}

impl Sandbox for RemoteSandbox {
    fn id(&self) -> &str {
        &self.id
    }

    fn class_name(&self) -> &'static str {
        self.service.class_name()
    }

    fn locate(&self, path: &str) -> Result<WorkspacePath> {
        WorkspacePath::as_given(path)
    }

    fn grace(&self) -> Duration {
        SERVICE_GRACE
    }

    fn process(self: Arc<Self>, task: Task, limit: &Limit) -> Result<Box<dyn Process>> {
        let marker = Marker::fresh();
        let timeout = whole_seconds(limit.seconds());
        let env = json!({MARKER_ENV: marker.as_str()});
        let command = |command: String| match command.len() {
            ..=MAX_ARGUMENT_BYTES => Ok(Request::new(
                "run_command",
                json!({"command": command, "env": env, "timeout": timeout}),
            )),
            _ => Err(ErrorCode::SourceTooLong
                .error(format!("this provider runs at most {MAX_ARGUMENT_BYTES} bytes at once"))
                .with_hint("upload a file and run that")),
        };
        let (request, work) = match (task, self.service.code_mode()) {
            (Task::Job { .. }, _) => return Err(crate::providers::no_jobs(self.as_ref())),
            (Task::Helper { .. }, _) => {
                return Err(Error::capability(self.class_name(), "package_registries"));
            }
            (Task::Code { language, .. }, _) if language != "python" => {
                return Err(unknown_language(self.as_ref(), &language));
            }
            (Task::Code { source, .. }, CodeMode::Command) => (
                command(shell_command(&Program::new(["python3", "-c", &source]).argv)?)?,
                Work::Processes(marker),
            ),
            (Task::Code { source, .. }, CodeMode::Kernel) => (
                Request::new("run_code", json!({"code": source, "timeout": timeout})),
                Work::Kernel,
            ),
            (Task::Code { source, .. }, CodeMode::Request) => (
                Request::new("run_code", json!({"code": source, "env": env, "timeout": timeout})),
                Work::Processes(marker),
            ),
            (Task::Command(line), _) => (command(line)?, Work::Processes(marker)),
            (Task::Install(Program { argv, .. }), _) => {
                (command(shell_command(&argv)?)?, Work::Processes(marker))
            }
            (Task::Write { path, content }, _) => {
                let request =
                    Request::new("write_file", json!({"path": path.as_str(), "timeout": timeout}));
                (Request { content: Some(content), ..request }, Work::Upload)
            }
            (Task::Read { path, .. }, _) => (
                Request::new("read_file", json!({"path": path.as_str(), "timeout": timeout})),
                Work::Download(path),
            ),
        };
        let request = Some(request.on(&self.object));
        Ok(Box::new(RemoteProcess {
            sandbox: self,
            request,
            work,
            timeout,
            pending: None,
            has_started: false,
        }))
    }
}

enum Work {
    Processes(Marker),
    Kernel,
    Upload,
    Download(WorkspacePath),
}

struct RemoteProcess {
    sandbox: Arc<RemoteSandbox>,
    request: Option<Request>,
    work: Work,
    timeout: u32,
    pending: Option<Pending>,
    has_started: bool,
}

impl RemoteProcess {
    async fn keep_alive(&self, seconds: u32) -> Result<(), Failure> {
        self.sandbox.service.keep_alive(&self.sandbox.sdk, &self.sandbox.id, seconds).await
    }

    async fn follow(&mut self, output: &mut Output) -> Result<Result<Reply, Failure>> {
        let request = self.request.take().ok_or(Error::Cancelled)?;
        self.has_started = true;
        let pending = self.pending.insert(self.sandbox.sdk.start(request));
        let mut total = 0;
        loop {
            match pending.next().await {
                Answer::Output(stream, bytes) => {
                    output.write(stream, &bytes)?;
                    total += bytes.len();
                    if matches!(self.work, Work::Kernel) && total > MAX_KERNEL_OUTPUT_BYTES {
                        return Err(ErrorCode::TooLarge
                            .error("the code printed over 64 MiB and was stopped")
                            .with_hint("write to a file"));
                    }
                }
                Answer::Done(outcome) => {
                    self.pending = None;
                    return Ok(outcome);
                }
            }
        }
    }

    async fn classify(&self, failure: Failure) -> Error {
        let RemoteSandbox { service, sdk, id, .. } = self.sandbox.as_ref();
        if self.has_started && service.is_timeout(&failure) {
            return Error::timeout(failure.cause);
        } else if service.is_gone(sdk, id).await {
            return RemoteSandbox::gone(id);
        }
        match &self.work {
            Work::Download(path) if service.is_missing_file(&failure) => {
                FileFault::Missing.at(path.as_str())
            }
            _ => failure.during("finish the call"),
        }
    }

    async fn stop(&self) -> Result<(), String> {
        let request = match &self.work {
            Work::Upload | Work::Download(_) => return Ok(()),
            Work::Kernel => Request::new("restart_kernel", json!({})),
            // Neither service kills a command's children, or anything when its caller leaves.
            Work::Processes(marker) => {
                let killer = killer::kill(std::slice::from_ref(marker), KillScope::Marked);
                let command = shell_command(&killer).map_err(|error| error.to_string())?;
                Request::new(
                    "run_command",
                    json!({"command": command, "env": {}, "timeout": KILL_TIMEOUT.as_secs()}),
                )
            }
        };
        let reply = self
            .sandbox
            .sdk
            .call(request.on(&self.sandbox.object))
            .await
            .map_err(|failure| failure.to_string())?;
        match reply.exit_code("/exit_code") {
            Some(0) => Ok(()),
            _ => Err("the killer failed".into()),
        }
    }
}

#[async_trait]
impl Process for RemoteProcess {
    async fn run(&mut self, output: &mut Output) -> Result<Exit> {
        let outcome = match self.keep_alive(self.timeout).await {
            Ok(()) => self.follow(output).await?,
            Err(failure) => Err(failure),
        };
        let reply = match outcome {
            Ok(reply) => reply,
            Err(failure) => return Err(self.classify(failure).await),
        };
        // The idle clock starts now. If this fails, the sandbox only lives to the earlier deadline.
        let _ = tokio::time::timeout(EXIT_TIMEOUT, self.keep_alive(0)).await;
        let code = reply.exit_code("/exit_code").unwrap_or(-1);
        // Daytona merges the streams. As in the host, they count as stderr if the program failed.
        output.write(
            if code == 0 { Stream::Stdout } else { Stream::Stderr },
            reply.text("/merged_output").as_bytes(),
        )?;
        Ok(code.into())
    }

    async fn kill(&mut self) -> Kill {
        if !matches!(self.work, Work::Processes(_)) {
            self.pending = None;
        }
        while self.has_started {
            if let Err(reason) = self.stop().await {
                return Kill::Unconfirmed(reason);
            }
            // A request still in flight may not have started its process yet.
            match &mut self.pending {
                Some(pending) => {
                    self.has_started = pending.ends_within(EXIT_TIMEOUT).await.is_none()
                }
                None => break,
            }
        }
        let _ = tokio::time::timeout(EXIT_TIMEOUT, self.keep_alive(0)).await;
        Kill::Confirmed
    }
}
