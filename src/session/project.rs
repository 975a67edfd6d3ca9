//! Installs a project: chooses its ecosystem, provides its runtime and its tool, and builds it.

use std::sync::Arc;

use super::install::InstallJob;
use super::{Caller, Outcome, Session};
use crate::admission::{Admitted, ApprovalRequest, ProjectCall};
use crate::ecosystems::plan::Plan;
use crate::ecosystems::project::{self, Project, Query, Stop, Workspace, shown};
use crate::ecosystems::{self, Ecosystem};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::Limit;
use crate::gateway::Addresses;
use crate::notice::{Code, Notice};
use crate::policy::{Decision, Operation};
use crate::text;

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
        let path = self.folder_at(&call.path)?;
        let located = path.clone();
        let locate = move |workspace: &Workspace| project::locate(&located, workspace);
        let mut workspace = Workspace::default();
        let (query, found) = self.read(&mut workspace, None, locate, limit).await?;
        let ecosystem = self.choose(&path, call.ecosystem.as_deref(), found, caller)?;
        let mut job = self.job(ecosystem, admitted.rule(ecosystem.name()), caller)?;
        let approved = admitted.clearance().approved.as_ref();
        let query = Query {
            groups: call.groups.clone(),
            installer: job.installer.clone(),
            indexes: Addresses::for_install(&self.shared.settings, ecosystem, None)
                .all()
                .cloned()
                .collect(),
            temporary: job.temporary.clone(),
            ..query
        };
        let runtime = self.provide_runtime(&mut workspace, &query, &mut job, caller, limit).await?;
        let mut outcome =
            Box::pin(self.install_read(workspace, &query, job, approved, caller, limit))
                .await
                .map_err(|error| error.with_notices(runtime.clone()))?;
        outcome.notices.prepend(runtime);
        Ok(outcome)
    }

    /// Gives `job` another Python or node than the sandbox's, if its project asks for one that can be had.
    async fn provide_runtime(
        &self,
        workspace: &mut Workspace,
        query: &Query,
        job: &mut InstallJob,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Option<Notice>> {
        let manifests = job.ecosystem.manifests().filter(|_| self.has_system_packages());
        let Some(manifests) = manifests else { return Ok(None) };
        let query = Arc::new(query.clone());
        let read = move |workspace: &Workspace| match manifests.runtime(&query, workspace) {
            // What is wrong with a manifest is told when the project itself is read.
            Err(Stop::Refused(_)) => Ok(None),
            read => read,
        };
        let Some(runtime) = self.read(workspace, Some(job), read, limit).await? else {
            return Ok(None);
        };
        workspace.survey = None;
        self.fetch_runtime(job, &runtime, caller, limit).await
    }

    /// Reads the project, builds what must be built for it to be known, and installs it.
    async fn install_read(
        &self,
        mut workspace: Workspace,
        query: &Query,
        mut job: InstallJob,
        approved: Option<&ApprovalRequest>,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Outcome> {
        let ecosystem = job.ecosystem;
        loop {
            let Project {
                mut plan,
                tool,
                direct,
                notices,
                notices_on_success,
                left_out,
                is_partial,
            } = self.read_permitted(&mut workspace, query, &job, caller, limit).await?;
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
            let as_notices = |messages: Vec<String>| {
                messages.into_iter().map(|message| Code::Project.saying(message))
            };
            if !is_partial {
                drop(workspace);
                let mut outcome = self.carry_out_with(tool, &job, limit).await?;
                outcome.requested = Some(job.names().take(MAX_REQUESTED).collect());
                if outcome.exit_code == 0 {
                    outcome.notices.extend(as_notices(
                        left_out.into_iter().chain(notices_on_success).collect(),
                    ));
                }
                outcome.notices.prepend(as_notices(notices));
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
                outcome.notices.prepend(as_notices(notices));
                return Ok(outcome);
            }
            (workspace.is_built, workspace.survey) = (true, None);
        }
    }

    /// How the tool of the project in `folder` adds `specs`, if that must.
    pub(super) async fn addition(
        &self,
        job: &InstallJob,
        folder: &str,
        specs: &[String],
        limit: &Limit,
    ) -> Result<Option<Project>> {
        let Some(manifests) = job.ecosystem.manifests() else { return Ok(None) };
        let query =
            Query { folder: folder.into(), installer: job.installer.clone(), ..Query::default() };
        let asked = Arc::new((query, specs.to_vec()));
        let read = move |workspace: &Workspace| manifests.addition(&asked.0, &asked.1, workspace);
        self.read(&mut Workspace::default(), Some(job), read, limit).await
    }

    /// The workspace's path for the `path` that the agent has written.
    pub(super) fn folder_at(&self, path: &str) -> Result<String> {
        match self.locate(path) {
            Err(Error::IsADirectory(_)) => Ok(String::new()),
            located => project::join("", located?.as_str()).ok_or_else(|| {
                ErrorCode::BadProject.error("a project's path has at most 1,024 bytes and 64 parts, and no control character")
            }),
        }
    }

    /// Fetches the project's `tool`, if that is needed, and then carries out `job`.
    pub(super) async fn carry_out_with(
        &self,
        tool: Option<Plan>,
        job: &InstallJob,
        limit: &Limit,
    ) -> Result<Outcome> {
        if let Some(plan) = tool {
            let name = text::name(&plan.specs.join(" "));
            let mut fetched =
                self.carry_out(&InstallJob { plan: Arc::new(plan), ..job.clone() }, limit).await?;
            if fetched.exit_code != 0 {
                let message = format!(
                    "the project is installed by {name}, which the image lacks and which could not be fetched"
                );
                fetched.notices.prepend([Code::Project.saying(message)]);
                return Ok(fetched);
            }
        }
        self.carry_out(job, limit).await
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
            (several, _) => Err(ErrorCode::BadProject
                .error(format!(
                    "'{}' has a project for both {}",
                    shown(path),
                    text::list(several.iter().map(|one| one.name()))
                ))
                .with_hint("give ecosystem, in one call for each")),
        }
    }
}
