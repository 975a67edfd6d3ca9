//! Runs an installer, through the gateway if its ecosystem has a registry.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::build::SandboxBuilder;
use super::install_log::InstallLog;
use super::{Caller, Outcome, Session};
use crate::audit::AuditContext;
use crate::config::Egress;
use crate::ecosystems::Ecosystem;
use crate::ecosystems::plan::{Plan, Step};
use crate::ecosystems::tooling::{SandboxInventory, SurveyRequest};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Output, Program, Stream};
use crate::gateway::{self, Builder, Install, InstallRequest, Run, SourceFailure, StaleRelease};
use crate::notice::Code;
use crate::policy::SpecRule;
use crate::providers::Task;
use crate::text;

/// The most times that a step is run, as releases are found that must be hidden.
const MAX_RUNS: usize = 6;
const MAX_SURVEY_BYTES: usize = 8 * 1024 * 1024;
/// The time for putting the workspace back after an install that was cut short.
const RESTORE_SECONDS: f64 = 2.0;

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
    /// Whether nobody waits for it, so that it should leave nothing for a first import to do.
    pub is_prewarm: bool,
}

impl InstallJob {
    /// The normalised names that are asked for.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.plan.specs.iter().filter_map(|spec| {
            Some(self.ecosystem.normalise(self.ecosystem.parse_spec(spec).ok()?.name))
        })
    }
}

/// What an install's runs of the installer have left to report.
#[derive(Default)]
pub(super) struct Runs {
    /// The last run of each step, and whether it failed.
    pub last_of_steps: Vec<(Arc<Run>, bool)>,
    /// The installed releases that they were satisfied with, and that the rules now hide.
    pub stale: indexmap::IndexSet<StaleRelease>,
}

/// Notes the hidden releases that `run` was satisfied with. Says whether `argv` now keeps another run off them.
async fn exclude_stale(
    job: &InstallJob,
    run: &Run,
    runs: &mut Runs,
    argv: &mut Vec<String>,
    limit: &Limit,
) -> Result<bool> {
    let find = async { Ok(run.stale_releases().await) };
    let length = argv.len();
    for release in limit.bound("checking the packages that were already installed", find).await? {
        let exclusion = job.ecosystem.tooling().exclusion(&release.name, &release.version);
        if runs.stale.insert(release) {
            argv.extend(exclusion);
        }
    }
    Ok(argv.len() > length)
}

impl Session {
    /// An installer that fails is an outcome, not an error.
    pub(super) async fn install(
        &self,
        ecosystem: &str,
        specs: &[String],
        rule: Option<Arc<dyn SpecRule>>,
        caller: &Caller,
        limit: &Limit,
    ) -> Result<Outcome> {
        crate::descriptors::require_room()?;
        let argv =
            self.shared.settings.package_installers.argv(specs, ecosystem, &caller.class_name)?;
        let Some(ecosystem) = self.shared.gateway.serves(ecosystem) else {
            let mut outcome = self.execute(Task::Install(Program::new(argv)), limit).await?;
            let is_untold = outcome.exit_code != 0 && self.policy().network_egress == Egress::Allow;
            outcome.notices.prepend(self.no_way_out.clone().filter(|_| is_untold));
            return Ok(outcome);
        };
        let upgrades = ecosystem.tooling().upgrades_requested();
        let plan = Plan {
            specs: specs.to_vec(),
            steps: vec![Step::new(specs)],
            upgrades,
            approved_earlier: self.note_approved(ecosystem, specs, caller).await,
            ..Plan::default()
        };
        let mut job = InstallJob { plan: Arc::new(plan), ..self.job(ecosystem, rule, caller)? };
        let expected = job.names().collect();
        Arc::make_mut(&mut job.plan).expected = expected;
        self.carry_out(&job, limit).await
    }

    /// A job with nothing in its plan yet.
    pub(super) fn job(
        &self,
        ecosystem: &'static dyn Ecosystem,
        rule: Option<Arc<dyn SpecRule>>,
        caller: &Caller,
    ) -> Result<InstallJob> {
        let installer = self
            .shared
            .settings
            .package_installers
            .prefix(ecosystem.name(), &caller.class_name)?
            .to_vec();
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
            is_prewarm: caller.is_prewarm,
        })
    }

    /// Takes the job's steps, and reports.
    pub(super) async fn carry_out(&self, job: &InstallJob, limit: &Limit) -> Result<Outcome> {
        let builder = SandboxBuilder::new(self, job, limit)?;
        let outcome = self
            .take_steps(job, builder.clone().map(|builder| Arc::new(builder) as _), limit)
            .await;
        if let Some(builder) = builder {
            builder.finish().await;
        }
        let was_cut_short = matches!(outcome, Err(Error::Timeout(_) | Error::Cancelled));
        let tooling = job.ecosystem.tooling();
        let may_have_skeletons = self.shared.has_store() && tooling.unpacking().is_some();
        if was_cut_short && (may_have_skeletons || tooling.survey_edits_workspace()) {
            let limit = Limit::new(RESTORE_SECONDS, CancellationToken::new());
            drop(self.survey(job, false, &[], &limit).await);
        }
        outcome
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
            may_unpack: self.shared.has_store() && job.building.is_empty() && !job.plan.is_command,
            source_failure: job.source_failure.clone(),
            requester: job.requester.clone(),
            progress: Arc::clone(&job.audit_context.progress),
        };
        self.shared.gateway.open(request, limit, self.survey(job, true, &[], limit)).await
    }

    async fn take_steps(
        &self,
        job: &InstallJob,
        builder: Option<Arc<dyn Builder>>,
        limit: &Limit,
    ) -> Result<Outcome> {
        let install = self.open_install(job, builder, limit).await?;
        let outcome = self.run_steps(job, &install, limit).await;
        // With no receipt, any of what was served may be there. The next receipt drops what is not.
        if outcome.is_err() && job.building.is_empty() && !matches!(outcome, Err(Error::Gone(_))) {
            self.record_served(job, &install.receipt_of_served()).await;
        }
        outcome
    }

    async fn run_steps(
        &self,
        job: &InstallJob,
        install: &Arc<Install>,
        limit: &Limit,
    ) -> Result<Outcome> {
        let mut log = InstallLog::new(Arc::clone(install), job);
        let mut outcome = Outcome::default();
        let mut runs = Runs::default();
        for step in &job.plan.steps {
            outcome.append(self.take_step(job, step, &log, &mut runs, limit).await?);
            let is_final = runs.last_of_steps.last().is_some_and(|(run, _)| run.must_fail());
            if let Some((notice, fallback)) =
                step.fallback.as_ref().filter(|_| outcome.exit_code != 0 && !is_final)
            {
                outcome.exit_code = 0;
                outcome.notices.prepend([Code::Project.saying(notice)]);
                outcome.append(self.take_step(job, fallback, &log, &mut runs, limit).await?);
            }
            if outcome.exit_code != 0 {
                outcome.stderr.extend(install.failed_build_output());
                break;
            }
        }
        self.report(job, &runs, &mut outcome, &mut log, limit).await?;
        Ok(outcome)
    }

    /// Runs the installer until another run could do no better. Adds the last run to `runs`.
    async fn take_step(
        &self,
        job: &InstallJob,
        step: &Step,
        log: &InstallLog,
        runs: &mut Runs,
        limit: &Limit,
    ) -> Result<Outcome> {
        let mut argv = [job.installer.as_slice(), &step.arguments].concat();
        job.ecosystem.tooling().adapt(&mut argv, log.install.vetting.survey());
        let mut runs_left = MAX_RUNS;
        loop {
            let start = async { Ok(log.install.start(step.clone()).await) };
            let run =
                limit.bound("reading the install's dependencies and advisories", start).await?;
            let ended = CancellationToken::new();
            let installer = self.run_installer(&argv, &run, limit).inspect(|_| ended.cancel());
            let (ran, unpacked) =
                tokio::join!(installer, self.unpack(job, &log.install, ended.clone(), limit));
            let mut outcome = ran.inspect_err(|_| log.warn(&run.refusals(true)))?;
            outcome.append(unpacked?);
            runs_left -= 1;
            let is_steered =
                outcome.exit_code == 0 && exclude_stale(job, &run, runs, &mut argv, limit).await?;
            if run.must_fail() && outcome.exit_code == 0 {
                outcome.exit_code = 1;
            }
            let may_do_better =
                is_steered || limit.run(run.should_rerun(outcome.exit_code != 0)).await == Ok(true);
            if runs_left == 0 || !may_do_better {
                outcome.notices.prepend(may_do_better.then(|| {
                    Code::RunLimit.saying(format!("the installer was run {MAX_RUNS} times, which is the limit, and each run met another release that is not served; pin an older version"))
                }));
                runs.last_of_steps.push((run, outcome.exit_code != 0));
                return Ok(outcome);
            }
        }
    }

    async fn run_installer(
        &self,
        argv: &[String],
        run: &Arc<Run>,
        limit: &Limit,
    ) -> Result<Outcome> {
        if run.is_stopped() {
            return Ok(Outcome {
                exit_code: 1,
                stderr: "the installer was not started".into(),
                ..Outcome::default()
            });
        }
        let program = Program {
            loopback: Some(Arc::clone(run) as _),
            needs_runner: true,
            ..Program::new(argv)
        };
        self.execute(Task::Install(program), limit).await.map_err(|error| match error {
            Error::Timeout(_) => error.with_notices(gateway::notice(&run.refusals(true))),
            error => error,
        })
    }

    /// What the sandbox says of itself, ahead of an install.
    pub(super) async fn read_survey(
        &self,
        job: &InstallJob,
        limit: &Limit,
    ) -> Result<SandboxInventory> {
        self.shared
            .gateway
            .read_survey(self.survey(job, true, &[], limit).await?, std::convert::identity)
            .await
    }

    /// Runs the ecosystem's survey in the sandbox, and returns what it prints.
    pub(super) async fn survey(
        &self,
        job: &InstallJob,
        is_before: bool,
        discard: &[String],
        limit: &Limit,
    ) -> Result<Vec<u8>> {
        let names = Vec::from_iter(job.names());
        let request = SurveyRequest {
            is_before,
            only_looks: job.plan.is_command,
            installer: &job.installer,
            names: &names,
            folder: &job.plan.folder,
            own_folders: &job.plan.own_folders,
            discard,
        };
        let task = Task::Helper {
            program: job.ecosystem.tooling().survey_program(),
            input: serde_json::to_vec(&request).unwrap_or_default().into(),
        };
        let too_large = ErrorCode::UnreadableSandbox
            .error("the sandbox's list of its packages is over 8 MiB")
            .with_hint("start a new sandbox session");
        let mut output = Output::whole(MAX_SURVEY_BYTES, too_large);
        match self.run(task, &mut output, limit).await?.code {
            0 => Ok(output.into_file()),
            code => Err(ErrorCode::UnreadableSandbox.error(format!(
                "could not list the sandbox's packages or prepare it for an install (exit code {code}): {}",
                text::detail(
                    output.text(Stream::Stderr).trim_end().lines().last().unwrap_or_default()
                )
            ))),
        }
    }
}
