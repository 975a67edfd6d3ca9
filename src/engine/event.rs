//! A call's own event in the audit log, which is written however the call ends.

use serde_json::Value;

use crate::admission::{ApprovalRequest, Call};
use crate::audit::{self, AuditContext};
use crate::ecosystems;
use crate::error::{Error, ErrorCode};
use crate::policy::Operation;
use crate::session::Reply;

/// Above what a project may name.
const MAX_SPECS: usize = 20_000;

/// A call that has ended.
pub struct Event<'a> {
    /// What was asked for.
    pub call: &'a Call,
    /// What the approver was asked of a project, or has approved.
    pub about: Option<&'a ApprovalRequest>,
    /// The sandbox that it got, if it got one.
    pub sandbox_id: Option<&'a str>,
    /// How it ended.
    pub ended: Result<&'a Reply, &'a Error>,
    /// How long it took.
    pub seconds: f64,
}

impl Event<'_> {
    fn reply(&self) -> Option<&Reply> {
        match self.ended.ok()? {
            Reply::Other { summary, .. } => Some(summary),
            reply => Some(reply),
        }
    }

    /// How it ended, in the audit log's word.
    pub fn outcome(&self) -> &'static str {
        match (self.ended, self.reply()) {
            (Err(Error::Denied(_)), _) => "denied",
            (Err(Error::Timeout(_)), _) => "timed_out",
            (Err(Error::Cancelled), _) => "cancelled",
            (Err(Error::Invalid(_)), _) => "rejected",
            (Err(_), _) => "failed",
            (_, Some(Reply::Ran(outcome))) if outcome.needs_approval.is_some() => "needs_approval",
            (_, Some(Reply::Ran(outcome))) if outcome.exit_code != 0 => "failed",
            (Ok(_), _) => "succeeded",
        }
    }

    /// Writes it. `summarise` is [`audit::summary`], which a caller may wish to run without a lock of its own.
    pub fn write(&self, context: &AuditContext, summarise: &dyn Fn(&[u8]) -> Value) {
        if context.log.is_none() {
            return;
        }
        let operation = self.call.operation();
        self.note_ending(context);
        if let Operation::ExecuteCode { language } = &operation {
            context.note("language", audit::name(language));
        }
        let note_path = |path: &str| {
            context.note("path", audit::name(path).filter(|_| !audit::may_hold_a_login(path)))
        };
        match self.call {
            Call::ExecuteCode { source, .. } => context.note("code", summarise(source.as_bytes())),
            Call::ExecuteCommand(command) => context.note("command", summarise(command.as_bytes())),
            Call::StartJob(id, command) => {
                context.note("command", summarise(command.as_bytes()));
                context.note("task_id", id.as_str());
                context.note("background", true);
            }
            Call::WatchJob(id, _) => context.note("task_id", id.as_str()),
            Call::EditFile { path, old, new } => {
                note_path(path);
                context.note("old", summarise(old.as_bytes()));
                context.note("new", summarise(new.as_bytes()));
            }
            Call::InstallPackages { ecosystem, specs, path } => {
                note_install(context, Some(ecosystem), specs.as_deref().ok());
                path.iter().for_each(|path| note_path(path));
            }
            Call::InstallProject(project) => {
                let needed = self.reply().and_then(Reply::needs_approval);
                match needed.as_ref().or(self.about) {
                    Some(about) => {
                        note_install(context, Some(&about.ecosystem), Some(&about.packages))
                    }
                    None => note_install(context, project.ecosystem.as_deref(), None),
                }
                note_path(&project.path);
            }
            Call::UploadFile { path, content } | Call::UploadFolder { path, archive: content } => {
                note_path(path);
                context.note("content", summarise(content));
            }
            Call::DownloadFile(path) | Call::DownloadFolder { path, .. } => {
                note_path(path);
                if let Some(Reply::File(content)) = self.reply() {
                    context.note("content", summarise(content));
                }
            }
            Call::Destroy | Call::Unreadable(..) => {}
        }
        context.note("seconds", (self.seconds * 1000.0).round() / 1000.0);
        context.finish(operation.name(), self.outcome());
    }

    fn note_ending(&self, context: &AuditContext) {
        if let Some(id) = self.sandbox_id {
            context.note("sandbox_id", audit::name(id));
        }
        if let Some(Reply::Ran(outcome)) = self.reply()
            && !matches!(self.call, Call::StartJob(..))
        {
            context.note("exit_code", outcome.exit_code);
        }
        let Err(error) = self.ended else { return };
        context.note("error", audit::name(error.class()));
        // Only the message of a denial or an interruption is sure to hold no code and no output.
        if error.problem().is_some_and(|problem| {
            matches!(problem.code, ErrorCode::NotPermitted | ErrorCode::Interrupted)
        }) {
            context.note("reason", audit::name(&error.to_string()));
        }
    }
}

fn note_install(context: &AuditContext, ecosystem: Option<&str>, specs: Option<&[String]>) {
    let is_plain = |spec: &String| {
        ecosystems::validate(&[spec], ecosystem.unwrap_or(ecosystems::DEFAULT)).is_ok()
            && !audit::may_hold_a_login(spec)
    };
    context.note(
        "packages",
        specs.filter(|specs| specs.len() <= MAX_SPECS && specs.iter().all(is_plain)),
    );
    context.note("ecosystem", ecosystem.and_then(audit::name));
    context.note("installed", ());
}
