//! Runs an installer, through the gateway if its ecosystem has a registry, and records the result.

use std::sync::Arc;
use std::time::Duration;

use super::record::Record;
use super::{Caller, Outcome, Session};
use crate::ecosystems::Ecosystem;
use crate::ecosystems::tooling::SurveyRequest;
use crate::error::{Error, Result};
use crate::exec::{Limit, Output, Program, Stream};
use crate::gateway::{self, InstallRequest, Run, SpecRule};
use crate::providers::Task;
use crate::text;

/// The most times that the installer is run, as releases are found that must be hidden.
const MAX_RUNS: usize = 6;
const MAX_SURVEY_BYTES: usize = 8 * 1024 * 1024;
/// How long past the limit an install that has ended may take to be reported.
const REPORT_GRACE: Duration = Duration::from_secs(4);
const MAX_NAMED: usize = 8;

/// An install that goes through the gateway.
struct Plan<'a> {
    ecosystem: &'static dyn Ecosystem,
    installer: &'a [String],
    names: Vec<String>,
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
        let installers = &self.shared.settings.package_installers;
        let mut argv = installers.argv(specs, ecosystem, &caller.class_name)?;
        let (Some(ecosystem), Some(installer)) =
            (self.shared.gateway.serves(ecosystem), installers.get(ecosystem))
        else {
            return self.execute(Task::Install(Program::new(argv)), limit).await;
        };
        let names = specs
            .iter()
            .filter_map(|spec| Some(ecosystem.normalise(ecosystem.parse_spec(spec).ok()?.name)));
        let plan = Plan { ecosystem, installer, names: names.collect() };
        let requester =
            Record::requester(&caller.requester, &self.access.principal, ecosystem.name());
        let policy = self.policy().package_install.clone().unwrap_or_default();
        let request =
            InstallRequest { ecosystem, specs, policy, rule, requester: requester.clone() };
        let install =
            self.shared.gateway.open(request, limit, self.survey(&plan, true, limit)).await?;
        ecosystem.tooling().adapt(&mut argv, install.survey());
        let mut record = Record::new(Arc::clone(&install), requester);
        let mut runs_left = MAX_RUNS;
        loop {
            let run = install.start().await;
            let mut outcome = self
                .run_installer(&argv, &run, limit)
                .await
                .inspect_err(|_| record.warn(&run.refusals(true)))?;
            runs_left -= 1;
            let may_do_better =
                limit.run(run.deserves_another(outcome.exit_code != 0)).await == Ok(true);
            if runs_left == 0 || !may_do_better {
                outcome.add_notice(may_do_better.then(|| {
                    format!("the installer was run {MAX_RUNS} times, which is the limit, and each run met another release that is not served; pin an older version")
                }));
                self.report(
                    &plan,
                    &run,
                    &mut outcome,
                    &mut record,
                    &limit.with_grace(REPORT_GRACE),
                )
                .await?;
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
        self.execute(Task::Install(program), limit).await.map_err(|mut error| {
            if let (Error::Timeout { message, .. }, Some(notice)) =
                (&mut error, gateway::notice(&run.refusals(true)))
            {
                *message += &format!("; {notice}");
            }
            error
        })
    }

    /// Adds the receipt and the notice to `outcome`.
    async fn report(
        &self,
        plan: &Plan<'_>,
        run: &Run,
        outcome: &mut Outcome,
        record: &mut Record,
        limit: &Limit,
    ) -> Result<()> {
        let has_failed = outcome.exit_code != 0;
        let receipt = match self.survey(plan, false, limit).await {
            Ok(survey) => record.install.receipt(survey).await,
            Err(error @ (Error::Cancelled | Error::Gone(_))) => return Err(error),
            Err(error) => Err(error),
        };
        let findings = limit.run(run.findings(receipt.as_ref().ok(), has_failed)).await;
        let findings = findings.unwrap_or_else(|_| run.refusals(has_failed));
        record.warn(&findings);
        outcome.add_notice(gateway::notice(&findings));
        let doubt = match &receipt {
            Err(error) => Some(format!("the receipt is empty, since the sandbox could not be read after the install: {}", text::detail(&error.to_string()))),
            Ok(receipt) if !receipt.unserved.is_empty() => Some(format!(
                "{} came into the sandbox without the gateway, so no rule or hash was checked; tell the operator to check package_installers",
                some_of(&receipt.unserved)
            )),
            Ok(receipt) => Some(run.missing(receipt)).filter(|missing| !has_failed && !missing.is_empty()).map(|missing| {
                format!(
                    "the installer succeeded, but {} cannot be found in the sandbox, so it may have been installed without the gateway or in another place; tell the operator to check package_installers",
                    some_of(&missing)
                )
            }),
        };
        let installed = receipt.map(|receipt| receipt.installed).unwrap_or_default();
        record.finish(outcome.exit_code, &installed, doubt.as_deref());
        outcome.installed = Some(installed);
        outcome.add_notice(doubt);
        Ok(())
    }

    /// Runs the ecosystem's survey in the sandbox, and returns what it prints.
    async fn survey(&self, plan: &Plan<'_>, is_before: bool, limit: &Limit) -> Result<Vec<u8>> {
        let request = SurveyRequest { is_before, installer: plan.installer, names: &plan.names };
        let task = Task::Helper {
            source: plan.ecosystem.tooling().survey_source(),
            input: serde_json::to_vec(&request).unwrap_or_default().into(),
        };
        let too_large = Error::Provision(
            "the sandbox's list of its packages is over 8 MiB; start a new sandbox session".into(),
        );
        let mut output = Output::whole(MAX_SURVEY_BYTES, too_large);
        match self.run(task, &mut output, limit).await?.code {
            0 => Ok(output.into_file()),
            code => Err(Error::Provision(format!(
                "could not list the sandbox's packages or prepare it for an install (exit code {code}): {}",
                text::detail(
                    output.text(Stream::Stderr).trim_end().lines().last().unwrap_or_default()
                )
            ))),
        }
    }
}

fn some_of(names: &[String]) -> String {
    let more = names
        .len()
        .checked_sub(MAX_NAMED)
        .filter(|more| *more > 0)
        .map(|more| format!(" and {more} more"));
    format!(
        "{}{}",
        Vec::from_iter(names.iter().take(MAX_NAMED).map(String::as_str)).join(", "),
        more.unwrap_or_default()
    )
}
