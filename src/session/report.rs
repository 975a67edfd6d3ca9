//! What follows an installer: the permitted install scripts, the receipt and the notice.

use std::sync::Arc;
use std::time::Duration;

use super::install::InstallJob;
use super::install_log::InstallLog;
use super::steps::Runs;
use super::survey::Moment;
use super::{Outcome, Session};
use crate::ecosystems::plan::Target;
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Program};
use crate::gateway::{self, Install, Installed, Origin, Receipt};
use crate::notice::Code;
use crate::providers::Task;
use crate::state::{Package, SandboxRecord};
use crate::text;

/// How long past the limit an install that has ended may take to be reported.
const REPORT_GRACE: Duration = Duration::from_secs(4);
pub(super) const MAX_NAMED: usize = 8;

impl Session {
    /// Completes `outcome`.
    pub(super) async fn report(
        &self,
        job: &InstallJob,
        runs: &Runs,
        outcome: &mut Outcome,
        log: &mut InstallLog,
        limit: &Limit,
    ) -> Result<()> {
        let install = Arc::clone(&log.install);
        let extended = limit.with_grace(REPORT_GRACE);
        let has_succeeded = outcome.exit_code == 0;
        let after = |discard| Moment::After { has_succeeded, discard };
        let mut receipt = self.receipt(job, &install, after(&[]), &extended).await?;
        let folders = receipt
            .as_ref()
            .map(|receipt| install.vetting.permitted_scripts(receipt))
            .unwrap_or_default();
        let commands = job.ecosystem.tooling().script_commands(&job.installer, &folders);
        if let Some(commands) = commands.filter(|_| !folders.is_empty()) {
            let ran = self.run_scripts(job, &install, commands, limit).await;
            let has_passed = ran.as_ref().is_ok_and(|ran| ran.exit_code == 0);
            let names =
                receipt.as_mut().map(|receipt| receipt.take_scripts(&folders)).unwrap_or_default();
            // This also takes away the cache that the scripts' runner made.
            let discard = if has_passed { &[][..] } else { &folders };
            let again = self.receipt(job, &install, after(discard), &extended).await;
            outcome.append(ran?);
            if !has_passed {
                receipt = again?;
                outcome.notices.prepend([Code::ScriptFailed.saying(format!(
                    "an install script failed, so {} was removed again; a script that downloads fails where there is no network",
                    some_of(&names, MAX_NAMED)
                ))]);
            }
        }
        let mut findings = Vec::new();
        for release in &runs.stale {
            let (finding, is_present) =
                install.vetting.stale_finding(release, receipt.as_ref().ok());
            findings.push(finding);
            if is_present && outcome.exit_code == 0 {
                outcome.exit_code = 1;
            }
        }
        let stale = findings.clone();
        for (run, has_failed) in &runs.last_of_steps {
            let found = extended.run(run.findings(receipt.as_ref().ok(), *has_failed)).await;
            findings.extend(found.unwrap_or_else(|_| run.refusals(*has_failed)));
        }
        findings
            .extend(receipt.iter().flat_map(|receipt| install.vetting.skipped_scripts(receipt)));
        let findings = Vec::from_iter(indexmap::IndexSet::<_>::from_iter(findings));
        log.warn(&findings);
        let findings = match receipt.as_ref().ok().filter(|_| outcome.exit_code == 0) {
            // A release that was in use has been replaced, which is never routine.
            Some(receipt) => {
                let others = findings.into_iter().filter(|one| !stale.contains(one)).collect();
                [stale, install.vetting.worth_telling(others, receipt)].concat()
            }
            None => findings,
        };
        outcome.notices.prepend(gateway::notice(&findings));
        let doubt = doubt(job, &receipt, outcome.exit_code != 0);
        if let Some(receipt) = receipt.as_ref().ok().filter(|_| job.building.is_empty()) {
            self.record_packages(job, &install, receipt).await;
        }
        let Receipt { installed, notes, .. } = receipt.unwrap_or_default();
        outcome.notices.extend(notes.into_iter().map(|note| Code::Project.saying(note)));
        if outcome.exit_code != 0 && job.building.is_empty() {
            outcome.notices.extend(self.what_is_missing("", outcome));
            let is_full = job.ecosystem.system().is_some()
                && outcome.stderr.contains("No space left on device");
            outcome.notices.prepend(is_full.then(|| {
                Code::DiskFull.saying("the packages do not fit in /tmp; install fewer, or ask the operator to raise memory_mb, which sets its size where it is in memory")
            }));
        }
        log.note_advisories(
            &extended.run(install.lesser_advisories(&installed)).await.unwrap_or_default(),
        );
        log.finish(outcome.exit_code, &installed, doubt.as_deref());
        outcome.installed = Some(installed);
        let survey = install.vetting.survey();
        let is_apart = job.plan.target == Target::Folder && outcome.exit_code == 0;
        let apart = survey.environment().filter(|own| {
            is_apart && survey.platform.get("active").is_none_or(|active| active != own)
        });
        outcome.notices.prepend(apart.map(|environment| {
            let environment = text::name(environment);
            Code::Project.saying(format!("the packages are in {environment}, which run_code does not use; run its programs from {environment}/bin"))
        }));
        outcome.notices.prepend(doubt.map(|message| Code::IncompleteReceipt.saying(message)));
        Ok(())
    }

    /// Scripts get no gateway, so one cannot fetch packages of its own.
    async fn run_scripts(
        &self,
        job: &InstallJob,
        install: &Install,
        commands: Vec<Vec<String>>,
        limit: &Limit,
    ) -> Result<Outcome> {
        let nowhere = url::Url::parse("http://127.0.0.1:1/")
            .map_err(|error| ErrorCode::Internal.error(error.to_string()))?;
        let env = job.ecosystem.tooling().environment(&nowhere, true, install.vetting.survey());
        let mut outcome = Outcome::default();
        for mut argv in commands {
            job.ecosystem.tooling().adapt(&mut argv, install.vetting.survey());
            let program = Program { env: env.clone(), needs_runner: true, ..Program::new(argv) };
            outcome.append(self.execute(Task::Install(program), limit).await?);
        }
        Ok(outcome)
    }

    /// Adds what was served to the sandbox's record, where no survey has seen what became of it.
    pub(super) async fn record_served(
        &self,
        job: &InstallJob,
        install: &Install,
        served: &Receipt,
    ) {
        let added = job.packages_of(served, install.vetting.folder());
        if !added.is_empty() {
            self.record_added(job, added, |_| false).await;
        }
    }

    async fn record_added(
        &self,
        job: &InstallJob,
        added: Vec<Package>,
        is_gone: impl Fn(&Package) -> bool + Send + Sync + 'static,
    ) {
        let add = move |record: &mut SandboxRecord| {
            let known = std::collections::HashSet::<_>::from_iter(&record.packages);
            let new =
                Vec::from_iter(added.iter().filter(|package| !known.contains(package)).cloned());
            record.add_packages(added.clone(), &is_gone);
            (new, record.digest_of_packages())
        };
        let (new, digest) = self.shared.records().update(self.id(), add).await;
        self.shared.activity.with(self.id(), |entry| entry.packages = digest);
        self.try_rules(job, &new).await;
    }

    /// Makes the sandbox's record say what `receipt` does.
    async fn record_packages(&self, job: &InstallJob, install: &Install, receipt: &Receipt) {
        let ecosystem = job.ecosystem;
        let folder = install.vetting.folder().to_owned();
        let added = job.packages_of(receipt, &folder);
        let receipt = receipt.clone();
        // The receipt says nothing of other folders.
        let is_gone = move |package: &Package| {
            package.ecosystem == ecosystem.name()
                && !package.by_command
                && package.folder == folder
                && !receipt.has_release(ecosystem, &package.name, &package.version)
        };
        self.record_added(job, added, is_gone).await;
    }

    /// The outer error ends the call. The inner one only leaves the receipt empty.
    async fn receipt(
        &self,
        job: &InstallJob,
        install: &Install,
        moment: Moment<'_>,
        limit: &Limit,
    ) -> Result<Result<Receipt>> {
        match self.survey(job, moment, limit).await {
            Ok(survey) => Ok(install.receipt(survey).await),
            Err(error @ (Error::Cancelled | Error::Gone(_))) => Err(error),
            Err(error) => Ok(Err(error)),
        }
    }
}

impl InstallJob {
    /// The lines of `receipt`, as a sandbox's record has them.
    fn packages_of(&self, receipt: &Receipt, folder: &str) -> Vec<Package> {
        let requested = std::collections::HashSet::<_>::from_iter(self.names());
        let package = |line: &Installed| {
            let Origin { index, file, dependencies } =
                receipt.origin(line).cloned().unwrap_or_default();
            Package {
                ecosystem: self.ecosystem.name().into(),
                name: line.name.clone(),
                version: line.version.clone(),
                folder: folder.into(),
                index,
                file,
                hash: line.hash.clone(),
                dependencies,
                by_command: self.plan.is_command,
                requested: requested.contains(&line.name),
            }
        };
        receipt.installed.iter().map(package).collect()
    }
}

/// Why the receipt may not be all that was installed.
fn doubt(job: &InstallJob, receipt: &Result<Receipt>, has_failed: bool) -> Option<String> {
    match receipt {
        Err(error) => Some(format!(
            "the receipt is empty, since the sandbox could not be read after the install: {}",
            text::detail(&error.to_string())
        )),
        Ok(receipt) if !receipt.unserved.is_empty() => Some(format!(
            "{} came into the sandbox without the gateway, so no rule or hash was checked; tell the operator to check package_installers",
            some_of(&receipt.unserved, MAX_NAMED)
        )),
        Ok(receipt) => {
            let missing =
                Vec::from_iter(job.plan.expected.iter().filter(|name| !receipt.has(name)).cloned());
            (!has_failed && !missing.is_empty()).then(|| {
                format!(
                    "the installer succeeded, but {} cannot be found in the sandbox, so it may have been installed without the gateway or in another place; tell the operator to check package_installers",
                    some_of(&missing, MAX_NAMED)
                )
            })
        }
    }
}

/// The first `most` of `names`, and how many more there are.
pub(super) fn some_of(names: impl IntoIterator<Item = impl ToString>, most: usize) -> String {
    let mut names = names.into_iter();
    let shown = Vec::from_iter(names.by_ref().take(most).map(|name| name.to_string())).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
