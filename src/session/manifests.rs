//! Fetches and reads a project's manifests, and holds its direct dependencies to the guard and the rules.

use std::sync::Arc;

use super::install::InstallJob;
use super::{Caller, Session};
use crate::ecosystems;
use crate::ecosystems::baseline::MAX_SPECS;
use crate::ecosystems::project::{self, Needs, Place, Project, Query, Reading, Stop, Workspace};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Output, Stream};
use crate::policy::{Decision, Operation, Reason, SpecRule};
use crate::providers::Task;
use crate::text;

/// The most times that a reader may stop for more files.
const MAX_ROUNDS: usize = 300;

/// Why a project cannot be installed with the groups that it was read with.
enum Obstacle {
    Invalid(Error),
    /// The guard refuses the spec that is written at that place.
    Denied {
        reason: Reason,
        spec: String,
        place: String,
    },
}

impl std::fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Invalid(error) => write!(formatter, "{error}"),
            Self::Denied { reason, spec, place } => {
                write!(formatter, "{} at {place}: {reason}", text::name(spec))
            }
        }
    }
}

impl Session {
    /// The project, once its direct dependencies have passed. Default groups that do not pass are left out, since nobody
    /// has asked for them.
    pub(super) async fn read_permitted(
        &self,
        workspace: &mut Workspace,
        query: &Query,
        job: &InstallJob,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Project> {
        let obstacle = match self.read_checked(workspace, query.clone(), job, caller, limit).await?
        {
            Ok(project) => return Ok(project),
            Err(obstacle) => obstacle,
        };
        let groups = [&query.groups[..], &[project::MAIN.into()]].concat();
        match self
            .read_checked(workspace, Query { groups, ..query.clone() }, job, caller, limit)
            .await?
        {
            Ok(mut project) => {
                project.notices.push(format!("the default groups were left out ({obstacle})"));
                Ok(Project { left_out: None, ..project })
            }
            Err(Obstacle::Invalid(error)) => Err(error),
            Err(Obstacle::Denied { reason, place, .. }) => {
                let ecosystem = Some(job.ecosystem.name().into());
                let operation = Operation::InstallProject { ecosystem, malformed: None };
                Err(reason.into_error_at(Some(&place), &operation, &caller.audit_context.requester))
            }
        }
    }

    async fn read_checked(
        &self,
        workspace: &mut Workspace,
        query: Query,
        job: &InstallJob,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Result<Project, Obstacle>> {
        let manifests = (job.ecosystem.manifests())
            .ok_or_else(|| project::not_a_project(&query.folder, ecosystems::ALL))?;
        let query = Arc::new(query);
        let read = move |workspace: &Workspace| match manifests.read(&query, workspace) {
            Err(Stop::Refused(error)) => Ok(Err(Obstacle::Invalid(error))),
            read => read.map(Ok),
        };
        Ok(match self.read(workspace, Some(job), read, limit).await? {
            Ok(project) => {
                self.check_direct(job, &project.direct, caller, limit).await?.map(|()| project)
            }
            refused => refused,
        })
    }

    /// Runs `reader` off the async threads, and fetches what it lacks until it has all.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        kept: &mut Workspace,
        job: Option<&InstallJob>,
        reader: impl Fn(&Workspace) -> Reading<T> + Clone + Send + 'static,
        limit: &Limit,
    ) -> Result<T> {
        let mut workspace = std::mem::take(kept);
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
                (Ok(value), _) => {
                    *kept = workspace;
                    return Ok(value);
                }
                (Err(Stop::Refused(error)), _) => return Err(error),
                (Err(Stop::Needs(needs)), Some(job)) if needs.is_survey => {
                    workspace.survey = Some(self.read_survey(job, limit).await?)
                }
                (Err(Stop::Needs(needs)), _) => {
                    let ((room, too_large), input) = (workspace.room(), needs.request().into());
                    let mut output = Output::whole(room, too_large);
                    if self
                        .run(
                            Task::Helper { program: Needs::PROGRAM, input, loopback: None },
                            &mut output,
                            limit,
                        )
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

    /// Gives an obstacle unless the agent could have named each of them.
    async fn check_direct(
        &self,
        job: &InstallJob,
        direct: &[(String, Place)],
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Result<(), Obstacle>> {
        let ecosystem = job.ecosystem.name();
        for (spec, place) in direct {
            let named = Operation::InstallPackages {
                ecosystem: ecosystem.into(),
                specs: Ok(vec![spec.clone()]),
            };
            match self.decide(&named, caller) {
                Decision::Refuse(reason) => {
                    return Ok(Err(Obstacle::Denied {
                        reason,
                        spec: spec.clone(),
                        place: place.to_string(),
                    }));
                }
                Decision::AskRule(rule) if job.rule.is_none() => {
                    return Err(ErrorCode::RuleNotAsked
                        .error(format!("package rule '{rule}' has not accepted the request")));
                }
                Decision::AskRule(_) | Decision::Permit => {}
            }
        }
        let Some(rule) = &job.rule else { return Ok(Ok(())) };
        let asked = async { Ok(ask(rule.as_ref(), direct).await.map_err(Obstacle::Invalid)) };
        limit.bound("the operator's package rule", asked).await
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
