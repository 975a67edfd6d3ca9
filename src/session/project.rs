//! Installs a project: fetches and reads its manifests, and holds its direct dependencies to the guard and the rules.

use std::sync::Arc;

use super::install::InstallJob;
use super::{Caller, Outcome, Session};
use crate::admission::{Admitted, ApprovalRequest, ProjectCall};
use crate::ecosystems::baseline::MAX_SPECS;
use crate::ecosystems::project::{
    self, Needs, Place, Project, Query, Reading, Stop, Workspace, shown,
};
use crate::ecosystems::{self, Ecosystem};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Output, Stream};
use crate::notice::Code;
use crate::policy::{Decision, Operation, SpecRule};
use crate::providers::Task;
use crate::text;

/// The most times that a reader may stop for more files.
const MAX_ROUNDS: usize = 300;
/// How many of the direct dependencies a reply could list first.
const MAX_REQUESTED: usize = 64;
const NOT_YET_APPROVED: &str = "the project's dependencies were not installed, since the approver has yet to be asked; call install_project again";

impl Session {
    pub(super) async fn install_project(
        &self,
        call: &ProjectCall,
        admitted: &Admitted,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Outcome> {
        let path = match self.locate(&call.path) {
            Err(Error::IsADirectory(_)) => String::new(),
            located => project::join("", located?.as_str()).ok_or_else(|| {
                ErrorCode::BadProject.error("a project's path has at most 1,024 bytes and 64 parts, and no control character")
            })?,
        };
        let located = path.clone();
        let locate = move |workspace: &Workspace| project::locate(&located, workspace);
        let (mut workspace, (query, found)) =
            self.read(Workspace::default(), None, locate, limit).await?;
        let ecosystem = self.choose(&path, call.ecosystem.as_deref(), found, caller)?;
        let mut job = self.job(ecosystem, admitted.rule(ecosystem.name()), caller)?;
        let approved = admitted.clearance().approved.as_ref();
        let query = Arc::new(Query {
            groups: call.groups.clone(),
            installer: job.installer.clone(),
            ..query
        });
        let manifests = ecosystem
            .manifests()
            .ok_or_else(|| project::not_a_project(&query.folder, ecosystems::ALL))?;
        loop {
            let query = Arc::clone(&query);
            let read = move |workspace: &Workspace| manifests.read(&query, workspace);
            let project;
            (workspace, project) = self.read(workspace, Some(&job), read, limit).await?;
            let Project { mut plan, direct, notices, is_partial } = project;
            self.check_direct(&job, &direct, caller, limit).await?;
            plan.specs = direct.into_iter().map(|(spec, _)| spec).collect();
            if let Some(request) = self.lacks_approval(ecosystem, &plan, approved) {
                return Ok(Outcome {
                    exit_code: 1,
                    notices: Code::NeedsApproval.saying(NOT_YET_APPROVED).into(),
                    needs_approval: Some(ApprovalRequest { is_partial, ..request }),
                    ..Outcome::default()
                });
            }
            plan.approved_earlier = self.note_approved(ecosystem, &plan.specs, caller).await;
            job.plan = Arc::new(plan);
            let notices = notices.into_iter().map(|message| Code::Project.saying(message));
            if !is_partial {
                drop(workspace);
                let mut outcome = self.carry_out(&job, limit).await?;
                outcome.requested = Some(job.names().take(MAX_REQUESTED).collect());
                outcome.notices.prepend(notices);
                return Ok(outcome);
            }
            let mut outcome = match workspace.is_built {
                true => Outcome {
                    exit_code: 1,
                    stderr: "the build left no record of the project in the sandbox".into(),
                    ..Outcome::default()
                },
                false => self.carry_out(&job, limit).await?,
            };
            if outcome.exit_code != 0 {
                outcome.notices.prepend(notices);
                return Ok(outcome);
            }
            (workspace.is_built, workspace.survey) = (true, None);
        }
    }

    /// The ecosystem to install from, of those that were `found` at `path`.
    fn choose(
        &self,
        path: &str,
        asked: Option<&str>,
        mut found: Vec<&'static dyn Ecosystem>,
        caller: &Caller,
    ) -> Result<&'static dyn Ecosystem> {
        let check = |ecosystem: &dyn Ecosystem| {
            let operation = Operation::InstallProject {
                ecosystem: Some(ecosystem.name().into()),
                malformed: None,
            };
            (self.decide(&operation, caller), operation)
        };
        let asked = asked.and_then(ecosystems::named);
        found.retain(|ecosystem| asked.is_none_or(|asked| asked.name() == ecosystem.name()));
        let usable = Vec::from_iter(
            found.iter().copied().filter(|ecosystem| check(*ecosystem).0 == Decision::Permit),
        );
        match (usable.as_slice(), found.first().map(|first| check(*first))) {
            ([only], _) => Ok(*only),
            ([], Some((Decision::Refuse(reason), operation))) => {
                Err(reason.into_error(&operation, &caller.audit_context.requester))
            }
            ([], _) => Err(project::not_a_project(
                path,
                asked.as_ref().map_or(ecosystems::ALL, std::slice::from_ref),
            )),
            _ => Err(ErrorCode::BadProject
                .error(format!("'{}' has a project for both {}", shown(path), ecosystems::names()))
                .with_hint("give ecosystem, in one call for each")),
        }
    }

    /// Runs `reader` off the async threads, and fetches what it lacks until it has all.
    async fn read<T: Send + 'static>(
        &self,
        mut workspace: Workspace,
        job: Option<&InstallJob>,
        reader: impl Fn(&Workspace) -> Reading<T> + Clone + Send + 'static,
        limit: &Limit,
    ) -> Result<(Workspace, T)> {
        let mut answered: Option<(Needs, Vec<u8>)> = None;
        for _ in 0..MAX_ROUNDS {
            let cost = workspace.cost(answered.as_ref().map_or(0, |(_, answer)| answer.len()));
            let reader = reader.clone();
            let last = answered.take();
            let work = move || {
                let is_understood =
                    last.is_none_or(|(needs, answer)| workspace.add(needs, &answer).is_some());
                workspace.rewind();
                let read = is_understood.then(|| reader(&workspace));
                (workspace, read)
            };
            let read;
            (workspace, read) =
                limit.bound("reading the project", self.shared.gateway.parse(cost, work)).await?;
            match (read.ok_or_else(|| unreadable("its answer cannot be read"))?, job) {
                (Ok(value), _) => return Ok((workspace, value)),
                (Err(Stop::Refused(error)), _) => return Err(error),
                (Err(Stop::Needs(needs)), Some(job)) if needs.is_survey => {
                    workspace.survey = Some(self.read_survey(job, limit).await?)
                }
                (Err(Stop::Needs(needs)), _) => {
                    let ((room, too_large), input) = (workspace.room(), needs.request().into());
                    let mut output = Output::whole(room, too_large);
                    if self
                        .run(Task::Helper { program: Needs::PROGRAM, input }, &mut output, limit)
                        .await?
                        .code
                        != 0
                    {
                        return Err(unreadable(
                            output
                                .text(Stream::Stderr)
                                .trim_end()
                                .lines()
                                .last()
                                .unwrap_or_default(),
                        ));
                    }
                    answered = Some((needs, output.into_file()));
                }
            }
        }
        Err(ErrorCode::BadProject
            .error(format!(
                "the project's files lead to others over {MAX_ROUNDS} times, which is the limit"
            ))
            .with_hint("install its parts one at a time"))
    }

    /// Fails unless the agent could have named each of them.
    async fn check_direct(
        &self,
        job: &InstallJob,
        direct: &[(String, Place)],
        caller: &Caller,
        limit: &Limit,
    ) -> Result<()> {
        let ecosystem = job.ecosystem.name();
        for (spec, place) in direct {
            let named = Operation::InstallPackages {
                ecosystem: ecosystem.into(),
                specs: Ok(vec![spec.clone()]),
            };
            match self.decide(&named, caller) {
                Decision::Refuse(reason) => {
                    let operation = Operation::InstallProject {
                        ecosystem: Some(ecosystem.into()),
                        malformed: None,
                    };
                    return Err(reason.into_error_at(
                        Some(&place.to_string()),
                        &operation,
                        &caller.audit_context.requester,
                    ));
                }
                Decision::AskRule(rule) if job.rule.is_none() => {
                    return Err(ErrorCode::RuleNotAsked
                        .error(format!("package rule '{rule}' has not accepted the request")));
                }
                Decision::AskRule(_) | Decision::Permit => {}
            }
        }
        let Some(rule) = &job.rule else { return Ok(()) };
        limit.bound("the operator's package rule", ask(rule.as_ref(), direct)).await
    }
}

/// Asks in lists as long as a request's. Of one that is rejected, each is asked alone, to find the place.
async fn ask(rule: &dyn SpecRule, direct: &[(String, Place)]) -> Result<()> {
    for list in direct.chunks(MAX_SPECS) {
        let Err(of_all) = rule.check(list.iter().map(|(spec, _)| spec.clone()).collect()).await
        else {
            continue;
        };
        for (spec, place) in list {
            rule.check(vec![spec.clone()])
                .await
                .map_err(|why| ErrorCode::BadSpec.error(format!("{place}: {why}")))?;
        }
        return Err(ErrorCode::BadSpec.error(of_all));
    }
    Ok(())
}

fn unreadable(cause: &str) -> Error {
    ErrorCode::UnreadableSandbox.error(format!(
        "could not read the project's files in the sandbox: {}",
        text::detail(cause)
    ))
}
