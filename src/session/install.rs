//! Runs an installer, through the gateway if its ecosystem has a registry.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::OnceCell;

use super::build::SandboxBuilder;
use super::delivery::Writers;
use super::holder::Holder;
use super::install_log::InstallLog;
use super::store::Store;
use super::survey::Moment;
use super::turn::{Turn, Undone};
use super::{Caller, Outcome, Session};
use crate::audit::{self, AuditContext};
use crate::config::Egress;
use crate::ecosystems::Ecosystem;
use crate::ecosystems::plan::{Plan, Step, Target};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Program};
use crate::gateway::{Builder, Install, InstallRequest, SourceFailure};
use crate::policy::SpecRule;
use crate::providers::Task;
use crate::state::Package;

/// An install that goes through the gateway.
#[derive(Clone)]
pub(super) struct InstallJob {
    pub ecosystem: &'static dyn Ecosystem,
    /// The installer's argv prefix.
    pub installer: Vec<String>,
    pub plan: Arc<Plan>,
    pub rule: Option<Arc<dyn SpecRule>>,
    /// Who asked, as the log says it.
    pub requester: String,
    pub audit_context: AuditContext,
    pub source_failure: SourceFailure,
    /// The packages whose builds it is for, outermost first.
    pub building: Vec<String>,
    /// The name of its temporary folder in the sandbox.
    pub temporary: String,
    /// Whether nobody waits for it, so that it should leave nothing for a first import to do.
    pub is_prewarm: bool,
    /// Whether it is the operator's, without which no conversation can start.
    pub is_preinstall: bool,
    /// What holds the job's turn, once it has one.
    pub holder: Option<Arc<Holder>>,
    /// In a rehearsal, the state of the sandbox that it is for.
    pub rehearses: Option<Arc<str>>,
    /// The folder of the runtime that its project has asked for, in place of the sandbox's own.
    pub runtime: Option<String>,
    /// The system packages of the agent's sandbox, which its builds get too, once they have been looked up.
    pub system_packages: Arc<OnceCell<Vec<Package>>>,
}

impl InstallJob {
    /// The normalised names that are asked for.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.plan.specs.iter().filter_map(|spec| {
            Some(self.ecosystem.normalise(self.ecosystem.parse_spec(spec).ok()?.name))
        })
    }
}

impl Session {
    /// An installer that fails is an outcome, not an error.
    pub(super) async fn install(
        &self,
        ecosystem: &str,
        specs: &[String],
        path: Option<&str>,
        rule: Option<Arc<dyn SpecRule>>,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Outcome> {
        crate::descriptors::require_room()?;
        let argv = self.shared.settings.installers().argv(specs, ecosystem, &caller.class_name)?;
        let Some(ecosystem) = self.shared.gateway.serves(ecosystem) else {
            if path.is_some() {
                return Err(ErrorCode::BadRequest
                    .error(format!(
                        "path needs the gateway, and the profile has no package_registries.{}",
                        crate::text::name(ecosystem)
                    ))
                    .with_hint("leave it out"));
            }
            self.refuse_revoked(ecosystem, specs).await?;
            let mut outcome = self.execute_shown(Task::Install(Program::new(argv)), limit).await?;
            let is_untold = outcome.exit_code != 0 && self.policy().network_egress == Egress::Allow;
            outcome.notices.prepend(self.no_way_out.clone().filter(|_| is_untold));
            return Ok(outcome);
        };
        let mut job = self.job(ecosystem, rule, caller)?;
        let folder = self.folder_at(path.unwrap_or("."))?;
        let target = match (path, ecosystem.system()) {
            (_, Some(_)) if !folder.is_empty() => {
                return Err(ErrorCode::BadRequest
                    .error(format!("{} packages serve the whole sandbox", ecosystem.name()))
                    .with_hint("leave path out"));
            }
            (Some(_), None) => Target::Folder,
            _ => Target::Sandbox,
        };
        let (plan, tool) = match self.addition(&job, &folder, specs, limit).await? {
            Some(project) => (project.plan, project.tool),
            None => {
                let steps = vec![Step { folder: folder.clone(), ..Step::new(specs) }];
                (Plan { is_self_contained: true, target, folder, steps, ..Plan::default() }, None)
            }
        };
        job.plan = Arc::new(Plan {
            specs: specs.to_vec(),
            upgrades: ecosystem.tooling().upgrades_requested(),
            approved_earlier: self.note_approved(ecosystem, specs, caller).await,
            ..plan
        });
        let expected = job.names().collect();
        Arc::make_mut(&mut job.plan).expected = expected;
        self.carry_out_with(tool, &job, limit).await
    }

    /// With no gateway nothing can steer an installer away from a release, so only what is asked for can be refused.
    async fn refuse_revoked(&self, ecosystem: &str, specs: &[String]) -> Result<()> {
        let Some(ecosystem) = crate::ecosystems::named(ecosystem) else { return Ok(()) };
        let revoked = self.shared.gateway.revocations.now().await;
        revoked.failure.map_or(Ok(()), Err)?;
        let entry = |spec: &String| {
            let spec = ecosystem.parse_spec(spec).ok()?;
            match &spec.pin {
                Some(version) => revoked.list.denies(ecosystem, spec.name, Some(version)),
                None => revoked.list.about(ecosystem, spec.name).next(),
            }
        };
        specs.iter().find_map(entry).map_or(Ok(()), |entry| {
            Err(ErrorCode::NotPermitted
                .error(format!(
                    "the install is not permitted, since the operator has revoked {}",
                    entry.written
                ))
                .with_hint("pin a version that is not revoked, or choose another package"))
        })
    }

    /// A job with nothing in its plan yet.
    pub(super) fn job(
        &self,
        ecosystem: &'static dyn Ecosystem,
        rule: Option<Arc<dyn SpecRule>>,
        caller: &Caller,
    ) -> Result<InstallJob> {
        let installers = self.shared.settings.installers();
        let installer = installers.prefix(ecosystem.name(), &caller.class_name)?.to_vec();
        let requester = InstallLog::requester(
            &caller.audit_context.requester,
            &self.access.principal,
            ecosystem.name(),
        );
        Ok(InstallJob {
            ecosystem,
            installer,
            plan: Arc::default(),
            rule,
            requester,
            audit_context: caller.audit_context.clone(),
            source_failure: SourceFailure::default(),
            building: Vec::new(),
            temporary: format!("install-{}", uuid::Uuid::new_v4().simple()),
            is_prewarm: caller.is_prewarm,
            is_preinstall: caller.is_preinstall,
            holder: None,
            rehearses: None,
            runtime: None,
            system_packages: Arc::default(),
        })
    }

    /// Takes the job's steps in the sandbox's turn, and reports. An install that fails or is cut short is undone.
    pub(super) async fn carry_out(&self, job: &InstallJob, limit: &Limit) -> Result<Outcome> {
        // A build's sandbox has one user, and is thrown away.
        if !job.building.is_empty() {
            return self
                .take_steps(&InstallJob { holder: None, ..job.clone() }, None, None, limit)
                .await;
        }
        if !self.shared.stocking.expects(job) {
            return self.carry_out_in_turn(job, None, limit).await;
        }
        // An engine takes about as long to start these as the turn and the survey take.
        let (writers, running) = Writers::start(self, job.ecosystem, limit);
        tokio::join!(Box::pin(self.carry_out_in_turn(job, Some(writers), limit)), Box::pin(running))
            .0
    }

    async fn carry_out_in_turn(
        &self,
        job: &InstallJob,
        writers: Option<Writers>,
        limit: &Limit,
    ) -> Result<Outcome> {
        let turn = Turn::take(self, writers.is_none(), limit).await?;
        let job = InstallJob { holder: Some(Arc::clone(&turn.holder)), ..job.clone() };
        let outcome = self.take_steps(&job, Some(&turn), writers, limit).await;
        if matches!(outcome, Err(Error::Gone(_))) || turn.is_left_open() {
            turn.abandon().await;
            return outcome;
        }
        let kept = turn.keep().await;
        outcome.and_then(|outcome| kept.map(|()| outcome))
    }

    /// Carries out a job that no agent has asked for by name, with an audit event of its own that has `reason` set.
    pub(super) async fn carry_out_unasked(
        &self,
        job: &InstallJob,
        reason: &'static str,
        limit: &Limit,
    ) -> Result<Outcome> {
        let installed = self.carry_out(job, limit).await;
        let has_succeeded = matches!(installed, Ok(Outcome { exit_code: 0, .. }));
        self.audit_unasked(
            &job.audit_context,
            reason,
            job.ecosystem.name(),
            &job.plan.specs,
            has_succeeded,
        );
        installed
    }

    /// Writes the audit event of an install that no agent has asked for by name, with `reason` set.
    pub(super) fn audit_unasked(
        &self,
        log: &AuditContext,
        reason: &'static str,
        ecosystem: &str,
        specs: &[String],
        has_succeeded: bool,
    ) {
        log.note(reason, true);
        log.note("ecosystem", ecosystem);
        log.note("packages", specs);
        log.note("sandbox_id", audit::name(self.id()));
        log.repeat(log, "install_packages", if has_succeeded { "succeeded" } else { "failed" });
    }

    /// Surveys the sandbox, and has the gateway ready for the job.
    pub(super) async fn open_install(
        &self,
        job: &InstallJob,
        builder: Option<Arc<dyn Builder>>,
        limit: &Limit,
    ) -> Result<Arc<Install>> {
        let request = InstallRequest {
            ecosystem: job.ecosystem,
            plan: Arc::clone(&job.plan),
            policy: self.policy().package_install.clone().unwrap_or_default(),
            rule: job.rule.clone(),
            builder,
            saver: job.holder.clone().map(|holder| holder as _),
            keeps_pages: job.is_preinstall,
            source_failure: job.source_failure.clone(),
            requester: job.requester.clone(),
            progress: Arc::clone(&job.audit_context.progress),
        };
        // An installer that the agent has started is at work already.
        let moment = if job.plan.is_command { Moment::Looking } else { Moment::Before };
        self.shared.gateway.open(request, limit, self.survey(job, moment, limit)).await
    }

    /// On the heap, since every caller's own state would otherwise hold all of an install's.
    fn take_steps<'a>(
        &'a self,
        job: &'a InstallJob,
        turn: Option<&'a Turn>,
        writers: Option<Writers>,
        limit: &'a Limit,
    ) -> BoxFuture<'a, Result<Outcome>> {
        Box::pin(self.take_steps_or_undo(job, turn, writers, limit))
    }

    async fn take_steps_or_undo(
        &self,
        job: &InstallJob,
        turn: Option<&Turn>,
        writers: Option<Writers>,
        limit: &Limit,
    ) -> Result<Outcome> {
        let (mut builder, mut install) = (None, None);
        let work = async {
            builder = SandboxBuilder::new(self, job, limit)?;
            let builder = builder.clone().map(|builder| Arc::new(builder) as _);
            let (opened, store) = tokio::join!(
                self.open_install(job, builder, limit),
                Store::open(self, job, writers, limit)
            );
            Box::pin(self.run_steps(job, install.insert(opened?), turn, store, limit)).await
        };
        let outcome = work.await;
        if let Some(builder) = builder {
            builder.finish().await;
        }
        let (error, turn) = match (outcome, turn) {
            (Err(error), Some(turn)) if !matches!(error, Error::Gone(_)) => (error, turn),
            (outcome, _) => return outcome,
        };
        let undone = turn.undo().await;
        // Any of what was served may then be there. The next receipt drops what is not.
        if let (Some(install), None | Some(Undone::Partly)) = (&install, undone) {
            self.record_served(job, install, &install.receipt_of_served()).await;
        }
        // A call that is cancelled has no result to tell it with.
        if matches!(error, Error::Cancelled) {
            turn.leave_notice(
                undone.and_then(|undone| undone.notice("an install that was cancelled")),
            )
            .await;
        }
        Err(error.with_notices(undone.and_then(|undone| undone.notice("the install"))))
    }
}
