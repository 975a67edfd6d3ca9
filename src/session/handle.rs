//! Calls in one sandbox, written once for every provider.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{Call, Caller, Outcome, Reply, Sessions};
use crate::config::{Egress, Policy};
use crate::error::{Error, Result};
use crate::exec::{Exit, Limit, Output, Stream, supervise};
use crate::notice::Notices;
use crate::policy::paths::{FileFault, WorkspacePath};
use crate::policy::{Checkpoint, Decision, Operation, Reason, Target, Withheld, authorize};
use crate::providers::{Access, Sandbox, Task};
use crate::trace;

/// The most bytes of code, or of a command, in one call.
const MAX_SOURCE_BYTES: usize = 16 * 1024 * 1024;

/// A live sandbox, with the identity and the policy that it was acquired under.
#[derive(Clone)]
pub struct Session {
    pub(super) shared: Arc<Sessions>,
    pub(super) access: Arc<Access>,
    pub(super) sandbox: Arc<dyn Sandbox>,
}

impl Session {
    pub(super) fn new(
        shared: Arc<Sessions>,
        sandbox: Arc<dyn Sandbox>,
        access: Arc<Access>,
    ) -> Self {
        Self { shared, access, sandbox }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &str {
        self.sandbox.id()
    }

    pub(super) fn policy(&self) -> &Policy {
        &self.access.policy
    }

    pub(super) fn decide(&self, operation: &Operation, caller: &Caller) -> Decision {
        let settings = &self.shared.settings;
        let target =
            Target { name: &caller.class_name, capabilities: &caller.capabilities, settings };
        authorize(operation, self.policy(), Checkpoint::Handle(target))
    }

    pub(super) fn locate(&self, path: &str) -> Result<WorkspacePath> {
        self.sandbox.locate(path)
    }

    /// Fails if `path` is absolute and outside the workspace, or starts at the home directory. A file transfer would take
    /// either for another file.
    pub fn require_as_given(&self, path: &str) -> Result<()> {
        if path.split('/').next() == Some("~") {
            return Err(FileFault::Outside.at(path));
        }
        let Some(relative) = path.strip_prefix('/') else { return Ok(()) };
        match (self.locate(path), self.locate(relative.trim_start_matches('/'))) {
            (Ok(meant), Ok(below)) if meant == below => Err(FileFault::Outside.at(path)),
            _ => Ok(()),
        }
    }

    /// What was done to the sandbox that no result has told yet.
    pub fn take_notices(&self) -> Notices {
        let mut activity = self.shared.activity.all();
        activity
            .get_mut(self.id())
            .map(|entry| std::mem::take(&mut entry.notices))
            .unwrap_or_default()
    }

    /// Checks `call` and runs it, for `timeout` seconds or else for as long as the policy allows.
    pub async fn call(
        &self,
        call: Call,
        caller: &Caller,
        timeout: Option<f64>,
        cancel: CancellationToken,
    ) -> Result<Reply> {
        let operation = call.operation();
        match (self.decide(&operation, caller), &call) {
            (Decision::Permit, _)
            | (Decision::AskRule(_), Call::InstallPackages { rule: Some(_), .. }) => {}
            (Decision::AskRule(rule), _) => {
                return Err(Error::Config(format!(
                    "package rule '{rule}' has not accepted the request"
                )));
            }
            (Decision::Refuse(reason), _) => {
                return Err(reason.into_error(&operation, &caller.audit_context.requester));
            }
        }
        if self.has_approver() && matches!(call, Call::InstallPackages { is_approved: false, .. }) {
            let reason = Reason::NotApproved(Withheld::NotAsked);
            return Err(reason.into_error(&operation, &caller.audit_context.requester));
        }
        let limit = Limit::new(
            timeout.unwrap_or_else(|| operation.time_limit(self.policy()).seconds),
            cancel,
        );
        let _in_use = self.shared.activity.start_using(self.id());
        let provider = self.shared.backend.name;
        let operation = operation.name();
        let span = match call {
            Call::InstallPackages { .. } | Call::InstallProject(_) => {
                trace::span!(
                    "sandbox.install",
                    provider,
                    operation,
                    exit_code = trace::Empty,
                    notices = trace::Empty
                )
            }
            _ => trace::span!(
                "sandbox.run",
                provider,
                operation,
                exit_code = trace::Empty,
                notices = trace::Empty
            ),
        };
        let is_transfer = matches!(call, Call::UploadFile { .. } | Call::DownloadFile(_));
        let route = self.route(&caller.audit_context).filter(|_| !is_transfer);
        let failures =
            route.as_ref().map(|route| (&route.proxy.notices, route.proxy.notices.mark()));
        let work = async {
            let (session, no_way_out) = self.through(route.as_deref(), &limit).await?;
            let mut reply = session.dispatch(call, caller, &limit).await?;
            // Under open egress nothing says that the call was meant to connect, unless it failed.
            if let Reply::Ran(outcome) = &mut reply
                && (outcome.exit_code != 0 || self.policy().network_egress != Egress::Allow)
            {
                outcome.notices.prepend(no_way_out);
            }
            Ok(reply)
        };
        let mut reply = trace::within(&span, work, Error::kind).await;
        let take_notices = || {
            let mut notices = self.take_notices();
            notices.extend(failures.into_iter().flat_map(|(failures, mark)| failures.since(mark)));
            notices
        };
        match &mut reply {
            // Its notice waits for the call that follows the approval.
            Ok(Reply::Ran(Outcome { needs_approval: Some(_), .. })) => {}
            Ok(Reply::Ran(outcome)) => {
                span.record("exit_code", outcome.exit_code);
                outcome.notices.prepend(take_notices());
                if !outcome.notices.is_empty() {
                    span.record("notices", outcome.notices.codes());
                }
            }
            // The next call may go to another worker.
            Err(Error::Timeout { message, .. } | Error::FileNotFound(message)) => {
                if let Some(notice) = take_notices().text() {
                    *message = format!("{notice}; {message}");
                }
            }
            // A file transfer has no place for a notice, so that waits for the next program.
            _ => {}
        }
        reply
    }

    async fn dispatch(&self, call: Call, caller: &Caller, limit: &Limit) -> Result<Reply> {
        let max_bytes = self.shared.settings.max_file_bytes;
        match call {
            Call::ExecuteCode { language, source } => {
                check_source("code", &source)?;
                self.run_program(&source, Task::Code { language, source: source.clone() }, limit)
                    .await
                    .map(Reply::Ran)
            }
            Call::ExecuteCommand(command) => {
                check_source("a command", &command)?;
                self.run_program(&command, Task::Command(command.clone()), limit)
                    .await
                    .map(Reply::Ran)
            }
            Call::InstallPackages { ecosystem, specs, rule, .. } => {
                self.install(&ecosystem, &specs?, rule, caller, limit).await.map(Reply::Ran)
            }
            Call::InstallProject(call) => {
                self.install_project(call, caller, limit).await.map(Reply::Ran)
            }
            Call::UploadFile { path, content } => {
                let path = self.sandbox.locate(&path)?;
                if content.len() > max_bytes {
                    return Err(FileFault::TooLarge(max_bytes).at(path.as_str()));
                }
                self.execute(Task::Write { path, content }, limit).await.map(|_| Reply::Written)
            }
            Call::DownloadFile(path) => {
                let mut output = Output::whole(max_bytes, FileFault::TooLarge(max_bytes).at(&path));
                let path = self.sandbox.locate(&path)?;
                self.run(Task::Read { path, max_bytes }, &mut output, limit).await?;
                Ok(Reply::File(output.into_file()))
            }
        }
    }

    pub(super) async fn execute(&self, task: Task, limit: &Limit) -> Result<Outcome> {
        let mut output = Output::capped(self.shared.settings.max_output_bytes);
        let exit = self.run(task, &mut output, limit).await?;
        Ok(Outcome {
            stdout: output.text(Stream::Stdout),
            stderr: output.text(Stream::Stderr),
            exit_code: exit.code,
            notices: exit.notices.into_iter().chain(output.notice()).collect(),
            ..Outcome::default()
        })
    }

    pub(super) async fn run(&self, task: Task, output: &mut Output, limit: &Limit) -> Result<Exit> {
        let mut process = Arc::clone(&self.sandbox).process(task, limit)?;
        supervise(process.as_mut(), output, &limit.with_grace(self.sandbox.grace())).await
    }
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
