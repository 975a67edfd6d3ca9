//! Asks a sandbox what it has, sets it up for an install, and puts it in order afterwards.

use super::Session;
use super::holder::Ending;
use super::install::InstallJob;
use crate::ecosystems::tooling::{CERTIFICATE, SandboxInventory, SurveyRequest};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{KILLED, Limit, Output, Stream};
use crate::providers::Task;
use crate::text;

const MAX_SURVEY_BYTES: usize = 8 * 1024 * 1024;

/// When a survey is taken.
#[derive(Clone, Copy)]
pub(super) enum Moment<'a> {
    /// While nothing may be changed.
    Looking,
    Before,
    After {
        has_succeeded: bool,
        /// The folders of packages whose scripts did not finish.
        discard: &'a [String],
    },
}

impl Session {
    /// What the sandbox says of itself.
    pub(super) async fn read_survey(
        &self,
        job: &InstallJob,
        limit: &Limit,
    ) -> Result<SandboxInventory> {
        let json = self.survey(job, Moment::Looking, limit).await?;
        self.shared.gateway.read_survey(json, std::convert::identity).await
    }

    /// Runs the ecosystem's survey in the sandbox, and returns what it prints.
    pub(super) async fn survey(
        &self,
        job: &InstallJob,
        moment: Moment<'_>,
        limit: &Limit,
    ) -> Result<Vec<u8>> {
        let plan = &job.plan;
        let mut files = Vec::new();
        if matches!(moment, Moment::Before) {
            files.push((CERTIFICATE.into(), self.authority().await?.certificate()));
            files.extend(plan.files.iter().cloned());
        }
        let (has_succeeded, discard) = match moment {
            Moment::After { has_succeeded, discard } => (has_succeeded, discard),
            _ => (false, &[][..]),
        };
        let request = SurveyRequest {
            is_before: !matches!(moment, Moment::After { .. }),
            only_looks: matches!(moment, Moment::Looking),
            has_journal: job.building.is_empty(),
            installer: &job.installer,
            program: plan.steps.iter().find_map(|step| step.program.as_deref()),
            runtime: job.runtime.as_deref(),
            runtime_of_tool: plan.runtime.as_deref(),
            is_addition: plan.upgrades,
            specs: &plan.specs,
            first_requested: plan.first_requested.as_deref(),
            names: &Vec::from_iter(job.names()),
            target: plan.target,
            folder: &plan.folder,
            has_succeeded,
            temporary: &job.temporary,
            files: &files,
            kept_files: &plan.kept_files,
            own_folders: &plan.own_folders,
            discard,
            rehearses: job.rehearses.as_deref(),
        };
        let program = job.ecosystem.tooling().survey_program();
        let input = serde_json::to_string(&request).unwrap_or_default();
        // A look may be into another sandbox than the one whose turn the job has.
        if let Some(holder) = job.holder.as_ref().filter(|_| !request.only_looks) {
            let forked = async {
                let Some(mut fork) = holder.fork(program, true).await else { return Ok(None) };
                fork.tell(&input).await;
                Ok(Some(fork.ending(MAX_SURVEY_BYTES).await))
            };
            match limit.bound("listing the sandbox's packages", forked).await? {
                None => {}
                Some(Ending::Printed(survey)) => return Ok(survey),
                Some(Ending::PrintedTooMuch) => return Err(too_large()),
                Some(Ending::Failed(cause)) => return Err(not_prepared(1, &cause)),
                Some(Ending::Lost) => {
                    // A new process shows whether the sandbox itself has gone.
                    Box::pin(self.survey(job, Moment::Looking, limit)).await?;
                    return Err(not_prepared(KILLED, "our program for that was killed"));
                }
            }
        }
        let task = Task::Helper { program, input: input.into(), loopback: None };
        let mut output = Output::whole(MAX_SURVEY_BYTES, too_large());
        match self.run(task, &mut output, limit).await?.code {
            0 => Ok(output.into_file()),
            code => Err(not_prepared(code, &output.text(Stream::Stderr))),
        }
    }
}

fn too_large() -> Error {
    ErrorCode::UnreadableSandbox
        .error("the sandbox's list of its packages is over 8 MiB")
        .with_hint("start a new sandbox session")
}

/// The error for a program of ours that was to ready the sandbox for an install, and ended with `exit_code`.
pub(super) fn not_prepared(exit_code: i32, stderr: &str) -> Error {
    ErrorCode::UnreadableSandbox.error(format!(
        "could not list the sandbox's packages or prepare it for an install (exit code {exit_code}): {}",
        text::detail(stderr.trim_end().lines().last().unwrap_or_default())
    ))
}
