//! Takes an install's steps, each as often as another run of its installer could do better.

use std::sync::Arc;

use super::install::InstallJob;
use super::install_log::InstallLog;
use super::install_proxy::InstallProxy;
use super::store::Store;
use super::turn::{Turn, Undone};
use super::{Outcome, Session};
use crate::ecosystems::plan::Step;
use crate::ecosystems::tooling::{CERTIFICATE, SCRATCH};
use crate::error::{Error, Result};
use crate::exec::{Limit, Program};
use crate::gateway::{self, Install, Run, StaleRelease};
use crate::notice::Code;
use crate::providers::Task;

/// The most times that a step is run, as releases are found that must be hidden.
const MAX_RUNS: usize = 6;

/// What an install's runs of the installer have left to report.
#[derive(Default)]
pub(super) struct Runs {
    /// The last run of each step, and whether it failed.
    pub last_of_steps: Vec<(Arc<Run>, bool)>,
    /// The installed releases that they were satisfied with, and that the rules now hide.
    pub stale: indexmap::IndexSet<StaleRelease>,
    /// The specs of the locked releases that have been installed from their builds.
    built: indexmap::IndexSet<String>,
}

/// Notes the hidden releases that `run` was satisfied with. Says whether `argv` now keeps another run off them.
async fn exclude_stale(
    job: &InstallJob,
    step: &Step,
    run: &Run,
    runs: &mut Runs,
    argv: &mut Vec<String>,
    limit: &Limit,
) -> Result<bool> {
    let find = async { Ok(run.stale_releases().await) };
    let length = argv.len();
    for release in limit.bound("checking the packages that were already installed", find).await? {
        let exclusion = job.ecosystem.tooling().exclusion(&release.name, &release.version);
        // A project's own tool takes no specs.
        if runs.stale.insert(release) && step.program.is_none() {
            argv.extend(exclusion);
        }
    }
    Ok(argv.len() > length)
}

impl Session {
    pub(super) async fn run_steps(
        &self,
        job: &InstallJob,
        install: &Arc<Install>,
        turn: Option<&Turn>,
        mut store: Option<Store>,
        limit: &Limit,
    ) -> Result<Outcome> {
        let mut log = InstallLog::new(Arc::clone(install), job);
        let mut outcome = Outcome::default();
        let mut runs = Runs::default();
        for step in &job.plan.steps {
            let mut taken =
                self.take_step_with_builds(job, step, &log, &mut runs, &mut store, limit).await?;
            let is_shown = |sign| {
                taken.exit_code != 0
                    && [&taken.stdout, &taken.stderr].iter().any(|said| said.contains(sign))
            };
            if let Some(fallback) =
                step.fallback.as_ref().filter(|fallback| is_shown(fallback.sign))
            {
                runs.last_of_steps.pop();
                taken = self
                    .take_step_with_builds(job, &fallback.step, &log, &mut runs, &mut store, limit)
                    .await?;
                taken.notices.prepend([Code::Project.saying(&fallback.notice)]);
            }
            outcome.append(taken);
            if outcome.exit_code != 0 {
                outcome.stderr.extend(install.failed_build_output());
                break;
            }
        }
        if let Some(store) = store.filter(|_| outcome.exit_code == 0) {
            outcome.append(store.finish(install, limit).await?);
        }
        if let Some(turn) = turn.filter(|_| outcome.exit_code != 0) {
            // With nothing served, all that has gone is an empty environment.
            let matters =
                |undone: &Undone| *undone == Undone::Partly || !install.served().is_empty();
            let undone = turn.undo().await.filter(matters);
            outcome.notices.extend(undone.and_then(|undone| undone.notice("the install")));
        }
        Box::pin(self.report(job, &runs, &mut outcome, &mut log, limit)).await?;
        Ok(outcome)
    }

    /// What is built from a locked archive does not have the lock's hash, so a tool refuses it. The gateway has checked the
    /// archive, so the operator's installer is given the build, and the tool then finds it installed.
    async fn take_step_with_builds(
        &self,
        job: &InstallJob,
        step: &Step,
        log: &InstallLog,
        runs: &mut Runs,
        store: &mut Option<Store>,
        limit: &Limit,
    ) -> Result<Outcome> {
        loop {
            let outcome = self.take_step(job, step, log, runs, store, limit).await?;
            let mut builds = log.install.locked_builds();
            builds.retain(|spec| runs.built.insert(spec.clone()));
            if outcome.exit_code == 0 || builds.is_empty() {
                return Ok(outcome);
            }
            runs.last_of_steps.pop();
            let alone = Step::new(["--no-deps".into()].into_iter().chain(builds));
            let built = self.take_step(job, &alone, log, runs, store, limit).await?;
            if built.exit_code != 0 {
                return Ok(built);
            }
        }
    }

    /// Runs the installer until another run could do no better. Adds the last run to `runs`.
    async fn take_step(
        &self,
        job: &InstallJob,
        step: &Step,
        log: &InstallLog,
        runs: &mut Runs,
        store: &mut Option<Store>,
        limit: &Limit,
    ) -> Result<Outcome> {
        let mut argv = job.command_line(step, &log.install, store.is_some());
        let mut runs_left = MAX_RUNS;
        loop {
            let start = async { Ok(log.install.start().await) };
            let run =
                limit.bound("reading the install's dependencies and advisories", start).await?;
            let recalled = match store {
                Some(store) => Box::pin(store.recall(&log.install, &run, &argv, limit)).await?,
                None => None,
            };
            let mut outcome = match recalled {
                Some(outcome) => outcome,
                None => {
                    let ran = self.run_installer(job, step, &log.install, &run, &argv, limit);
                    let ran = match store {
                        Some(store) => Box::pin(store.beside(&log.install, ran)).await,
                        None => ran.await,
                    };
                    ran.inspect_err(|_| log.warn(&run.refusals(true)))?
                }
            };
            runs_left -= 1;
            let is_steered = outcome.exit_code == 0
                && exclude_stale(job, step, &run, runs, &mut argv, limit).await?;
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

    /// Runs `argv` once, with `run` as its gateway.
    pub(super) async fn run_installer(
        &self,
        job: &InstallJob,
        step: &Step,
        install: &Install,
        run: &Arc<Run>,
        argv: &[String],
        limit: &Limit,
    ) -> Result<Outcome> {
        if run.is_stopped() {
            return Ok(Outcome {
                exit_code: 1,
                stderr: "the installer was not started".into(),
                ..Outcome::default()
            });
        }
        let survey = install.vetting.survey();
        let trust = (self.authority().await?, survey.temporary(CERTIFICATE));
        let proxy = Arc::new(InstallProxy::new(run, step, trust, self.id(), &job.audit_context));
        let program = Program {
            env: vec![("TMPDIR".into(), survey.temporary(SCRATCH))],
            folder: step.folder.clone(),
            loopback: Some(Arc::clone(&proxy) as _),
            needs_runner: true,
            ..Program::new(argv)
        };
        let mut outcome = self.execute_shown(Task::Install(program), limit).await.map_err(
            |error| match error {
                Error::Timeout(_) => error.with_notices(gateway::notice(&run.refusals(true))),
                error => error,
            },
        )?;
        outcome.notices.prepend(proxy.refused());
        Ok(outcome)
    }
}

impl InstallJob {
    /// The command line of `step`. The installer leaves the compiling to the store, if the install `has_store`.
    pub(super) fn command_line(
        &self,
        step: &Step,
        install: &Install,
        has_store: bool,
    ) -> Vec<String> {
        let (vetting, tooling) = (&install.vetting, self.ecosystem.tooling());
        let mut argv =
            step.program.clone().map_or_else(|| self.installer.clone(), |program| vec![program]);
        tooling.adapt(&mut argv, vetting.survey());
        let unpacking =
            tooling.unpacking().filter(|_| has_store && vetting.takes_stored_bytecode());
        argv.extend(unpacking.map(|unpacking| unpacking.without_bytecode().into()));
        argv.extend(step.arguments.iter().cloned());
        argv.extend(step.without_scripts.filter(|_| !vetting.permits_scripts()).map(String::from));
        argv
    }
}
