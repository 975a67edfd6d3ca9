//! Calls in one sandbox, written once for every provider.

use std::sync::{Arc, Weak};

use tokio_util::sync::CancellationToken;

use super::{Caller, Outcome, Reply, Sessions};
use crate::admission::{Admitted, Call};
use crate::audit::AuditContext;
use crate::config::Policy;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Exit, Limit, LiveOutput, Output, Stream, supervise};
use crate::notice::{Notice, Notices};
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
    /// Set for a call whose programs should have had the egress proxy, and do not.
    pub(super) no_way_out: Option<Notice>,
    /// Where the output of the call's own programs goes as it comes.
    pub(super) live: Weak<LiveOutput>,
}

impl Session {
    pub(super) fn new(
        shared: Arc<Sessions>,
        sandbox: Arc<dyn Sandbox>,
        access: Arc<Access>,
    ) -> Self {
        Self { shared, access, sandbox, no_way_out: None, live: Weak::new() }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &str {
        self.sandbox.id()
    }

    /// The same sandbox, once it has been seen to answer and to meet the policy.
    pub async fn attach_again(
        &self,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        Arc::clone(&self.shared)
            .attach(self.id(), Arc::clone(&self.access), audit_context, cancel)
            .await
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

    /// Runs a call that has been admitted.
    pub async fn call(
        &self,
        admitted: &Admitted,
        caller: &Caller,
        cancel: CancellationToken,
    ) -> Result<Reply> {
        let call = admitted.call();
        let operation = call.operation();
        self.require_own_terms(admitted, &operation, caller)?;
        // A handle may be kept for many calls, and a pool's sandbox has waited.
        self.recall(&caller.audit_context, &cancel).await?;
        let limit = Limit::new(admitted.seconds(), cancel);
        let _in_use = self.shared.activity.start_using(self.id());
        if let Call::WatchJob(id, watch) = call {
            return self.watch_job(id, watch, caller, &limit).await.map(Reply::Job);
        }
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
        let route = self.route(caller).await?.filter(|_| !call.is_transfer());
        let failures =
            route.as_ref().map(|route| (&route.proxy.notices, route.proxy.notices.mark()));
        let work = async {
            let live = caller.audit_context.output.clone();
            let session = Self { live, ..self.through(route.as_deref(), &limit).await? };
            session.dispatch(admitted, caller, &limit).await
        };
        let mut reply = trace::within(&span, work, Error::kind).await;
        let has_failed = !matches!(reply, Ok(Reply::Ran(Outcome { exit_code: 0, .. })));
        let of_installers = match &route {
            Some(route) => route.call_ended(has_failed).await,
            None => Notices::default(),
        };
        let take_notices = async {
            let mut notices = self.take_notices().await;
            notices.extend(of_installers);
            notices.extend(failures.into_iter().flat_map(|(failures, mark)| failures.since(mark)));
            notices
        };
        match &mut reply {
            // Its notice waits for the call that follows the approval.
            Ok(Reply::Ran(Outcome { needs_approval: Some(_), .. })) => {}
            Ok(Reply::Ran(outcome)) => {
                span.record("exit_code", outcome.exit_code);
                outcome.notices.prepend(take_notices.await);
                if !outcome.notices.is_empty() {
                    span.record("notices", outcome.notices.codes());
                }
            }
            // The next call may go to another worker.
            Err(Error::Timeout(problem) | Error::FileNotFound(problem)) => {
                problem.notices.prepend(take_notices.await)
            }
            // A file transfer has no place for a notice, so that waits for the next program.
            _ => {}
        }
        reply
    }

    /// The call may have been admitted before this sandbox was known, so what only its provider can tell is checked now.
    fn require_own_terms(
        &self,
        admitted: &Admitted,
        operation: &Operation,
        caller: &Caller,
    ) -> Result<()> {
        let lacks_approval = self.has_approver() && admitted.clearance().approved.is_none();
        let reason = match (self.decide(operation, caller), operation) {
            (Decision::Refuse(reason), _) => reason,
            (Decision::AskRule(rule), Operation::InstallPackages { ecosystem, .. })
                if admitted.rule(ecosystem).is_none() =>
            {
                return Err(ErrorCode::RuleNotAsked
                    .error(format!("package rule '{rule}' has not accepted the request")));
            }
            (_, Operation::InstallPackages { .. }) if lacks_approval => {
                Reason::NotApproved(Withheld::NotAsked)
            }
            _ => return Ok(()),
        };
        Err(reason.into_error(operation, &caller.audit_context.requester))
    }

    async fn dispatch(&self, admitted: &Admitted, caller: &Caller, limit: &Limit) -> Result<Reply> {
        let max_bytes = self.shared.settings.max_file_bytes;
        match admitted.call() {
            Call::ExecuteCode { language, source } => {
                check_source("code", source)?;
                let task = Task::Code { language: language.clone(), source: source.clone() };
                self.run_program(task, limit).await.map(Reply::Ran)
            }
            Call::ExecuteCommand(command) => {
                check_source("a command", command)?;
                self.run_program(Task::Command(command.clone()), limit).await.map(Reply::Ran)
            }
            Call::StartJob(id, command) => {
                check_source("a command", command)?;
                self.start_job(id, command, limit).await.map(Reply::Ran)
            }
            Call::InstallPackages { ecosystem, specs, path } => {
                let rule = admitted.rule(ecosystem);
                self.install(ecosystem, &specs.clone()?, path.as_deref(), rule, caller, limit)
                    .await
                    .map(Reply::Ran)
            }
            Call::InstallProject(call) => {
                self.install_project(call, admitted, caller, limit).await.map(Reply::Ran)
            }
            Call::UploadFile { path, content } => {
                let path = self.sandbox.locate(path)?;
                if content.len() > max_bytes {
                    return Err(FileFault::TooLarge(max_bytes).at(path.as_str()));
                }
                self.execute(Task::Write { path, content: content.clone() }, limit)
                    .await
                    .map(|_| Reply::Written)
            }
            Call::DownloadFile(path) => {
                let mut output = Output::whole(max_bytes, FileFault::TooLarge(max_bytes).at(path));
                let path = self.sandbox.locate(path)?;
                self.run(Task::Read { path, max_bytes }, &mut output, limit).await?;
                Ok(Reply::File(output.into_file()))
            }
            Call::UploadFolder { path, archive } => {
                self.transfer_folder(path, Some(archive), &[], limit).await.map(|_| Reply::Written)
            }
            Call::DownloadFolder { path, exclude } => {
                self.transfer_folder(path, None, exclude, limit).await.map(Reply::File)
            }
            Call::Destroy | Call::EditFile { .. } | Call::WatchJob(..) => {
                Err(ErrorCode::BadRequest.error("a sandbox's handle does not take this call"))
            }
            Call::Unreadable(_, error) => Err(error.clone()),
        }
    }

    pub(super) async fn execute(&self, task: Task, limit: &Limit) -> Result<Outcome> {
        self.execute_in(Weak::new(), task, limit).await
    }

    /// The same, for a program whose output the caller gets, and so can follow.
    pub(super) async fn execute_shown(&self, task: Task, limit: &Limit) -> Result<Outcome> {
        self.execute_in(self.live.clone(), task, limit).await
    }

    async fn execute_in(
        &self,
        live: Weak<LiveOutput>,
        task: Task,
        limit: &Limit,
    ) -> Result<Outcome> {
        let mut output = Output::capped(self.shared.settings.max_output_bytes).shown_in(live);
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
        Err(ErrorCode::SourceTooLong
            .error(format!("{what} is limited to {MAX_SOURCE_BYTES} bytes"))
            .with_hint("upload large data as a file"))
    } else if source.contains('\0') {
        Err(ErrorCode::BadRequest
            .error(format!("{what} cannot hold a NUL character"))
            .with_hint("write it as an escape, such as \\0"))
    } else {
        Ok(())
    }
}
