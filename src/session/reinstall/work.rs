//! Removes and installs one ecosystem's packages as the verdicts say, and tells what came of that.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::carried::{Carried, Listing};
use super::verdicts::Verdicts;
use super::{Earlier, Release, release_of, releases};
use crate::audit::{self, AuditContext};
use crate::config::{InstallPolicy, Policy};
use crate::ecosystems::Ecosystem;
use crate::error::{Error, Result};
use crate::exec::Limit;
use crate::notice::{Code, Notice};
use crate::session::report::{MAX_NAMED, some_of};
use crate::session::{Outcome, Session};
use crate::state::{Package, SandboxRecord};
use crate::text;

/// An agent that must install them again needs them all.
const MAX_SPECS_NAMED: usize = 64;

/// The work for one ecosystem.
pub(super) struct Reinstall<'a> {
    pub session: &'a Session,
    pub ecosystem: &'static dyn Ecosystem,
    pub earlier: &'a Earlier,
    pub listing: &'a Listing,
    pub policy: &'a Policy,
    pub limit: Limit,
}

impl Reinstall<'_> {
    pub fn rules(&self) -> InstallPolicy {
        self.policy.package_install.clone().unwrap_or_default()
    }

    pub fn recorded(&self) -> Vec<&Package> {
        Vec::from_iter(
            self.earlier
                .packages
                .iter()
                .filter(|package| package.ecosystem == self.ecosystem.name()),
        )
    }

    pub fn carried(&self) -> impl Iterator<Item = (Release, &Carried)> {
        let own =
            self.listing.carried.iter().filter(|found| found.ecosystem == self.ecosystem.name());
        own.map(|found| ((self.ecosystem.normalise(&found.name), found.version.clone()), found))
    }

    pub fn spec(&self, (name, version): &Release) -> String {
        self.ecosystem.pin(name, version)
    }

    pub async fn run(
        &self,
        can_try_again: bool,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<Vec<Notice>> {
        let mut verdicts = self.judge_without_registry().await?;
        let mut failure = match self.judge_by_registry(&mut verdicts).await {
            Err(error) if can_try_again || matches!(error, Error::Cancelled) => return Err(error),
            judged => judged.err().map(|error| error.to_string()),
        };
        let Verdicts { left_out, mut wanted } = verdicts;
        wanted.retain(|release| !left_out.contains_key(release));
        let recorded = HashSet::<_>::from_iter(self.recorded().into_iter().map(release_of));
        let (removed, kept): (Vec<_>, Vec<_>) = self.carried().partition(|(release, found)| {
            left_out.contains_key(release) && (found.is_installed || recorded.contains(release))
        });
        if !removed.is_empty() {
            let paths = Vec::from_iter(removed.iter().map(|(_, found)| &found.path));
            self.session
                .ask_carried::<()>(json!({"action": "remove", "paths": paths}), cancel)
                .await?;
        }
        if failure.is_none() && !wanted.is_empty() {
            failure = match self.install(&wanted, audit_context).await {
                Ok(Outcome { exit_code: 0, .. }) => None,
                Ok(failed) => Some(failed.cause()),
                Err(error @ (Error::Cancelled | Error::Gone(_))) => return Err(error),
                Err(error) => Some(error.to_string()),
            };
        }
        let mut present = releases(self.ecosystem, &self.listing.outside);
        let strangers = self.strangers(&present, &recorded);
        // An overlay's packages are both outside the workspace and among the carried files.
        present.retain(|release| !left_out.contains_key(release));
        present.extend(kept.into_iter().map(|(release, _)| release));
        present.extend(wanted.iter().filter(|_| failure.is_none()).cloned());
        self.record(present, &left_out, audit_context).await;
        Ok(self.notices(&left_out, &wanted, failure, &strangers))
    }

    async fn install(
        &self,
        wanted: &IndexSet<Release>,
        audit_context: &AuditContext,
    ) -> Result<Outcome> {
        let mut packages = self.recorded();
        packages.retain(|package| wanted.contains(&release_of(package)));
        let (session, jobs) =
            self.session.exact_jobs(self.ecosystem, &packages, self.rules(), audit_context)?;
        let mut worst = Outcome::default();
        for job in jobs {
            let install = async || session.carry_out_unasked(&job, "restored", &self.limit).await;
            let outcome = match install().await {
                ended @ (Ok(_) | Err(Error::Cancelled | Error::Gone(_) | Error::Timeout(_))) => {
                    ended?
                }
                // A connection to the sandbox that was cut must not cost it its packages.
                Err(_) => install().await?,
            };
            if worst.exit_code == 0 {
                worst = outcome;
            }
        }
        Ok(worst)
    }

    /// What the earlier sandbox had outside its carried files, and not from the gateway or its image, as the agent is told it.
    fn strangers(&self, present: &IndexSet<Release>, recorded: &HashSet<Release>) -> Vec<String> {
        let names = HashSet::<_>::from_iter(present.iter().map(|(name, _)| name));
        let outside = self
            .earlier
            .outside
            .iter()
            .flatten()
            .filter(|package| package.ecosystem == self.ecosystem.name());
        let describe = |package: &Package| {
            let release = (self.ecosystem.normalise(&package.name), package.version.clone());
            match package.folder.as_str() {
                _ if names.contains(&release.0) => None,
                "" => (!recorded.contains(&release)).then(|| text::name(&self.spec(&release))),
                folder => Some(format!(
                    "{} (from the folder {})",
                    text::name(&release.0),
                    text::name(folder)
                )),
            }
        };
        outside.filter_map(describe).collect()
    }

    /// Makes the record, and the audit log, say what the sandbox has now.
    async fn record(
        &self,
        present: IndexSet<Release>,
        left_out: &IndexMap<Release, String>,
        audit_context: &AuditContext,
    ) {
        let packages =
            self.recorded().into_iter().filter(|package| present.contains(&release_of(package)));
        let (packages, name) = (Vec::from_iter(packages.cloned()), self.ecosystem.name());
        if !left_out.is_empty() {
            audit_context.write("packages_left_out", "succeeded", || {
                let specs = Vec::from_iter(left_out.keys().map(|release| text::name(&self.spec(release))));
                json!({"sandbox_id": audit::name(self.session.id()), "ecosystem": name, "packages": specs})
            });
        }
        let update = move |record: &mut SandboxRecord| {
            record.add_carried(packages.clone(), |package| {
                package.ecosystem == name && !present.contains(&release_of(package))
            });
        };
        self.session.shared.records().update(self.session.id(), update).await;
    }

    fn notices(
        &self,
        left_out: &IndexMap<Release, String>,
        wanted: &IndexSet<Release>,
        failure: Option<String>,
        strangers: &[String],
    ) -> Vec<Notice> {
        let name = self.ecosystem.name();
        let shown = |release: &Release| text::name(&self.spec(release));
        let reasons = left_out
            .iter()
            .map(|(release, why)| format!("{} ({})", shown(release), text::detail(why)));
        let messages = [
            (!wanted.is_empty()).then(|| match failure {
                None => format!("its {name} packages from the registry were installed again at the same versions"),
                Some(cause) => format!(
                    "its {name} packages could not be installed again ({}), so install them: {}",
                    text::detail(&cause),
                    some_of(wanted.iter().map(shown), MAX_SPECS_NAMED)
                ),
            }),
            (!left_out.is_empty()).then(|| {
                format!("these {name} packages were not brought back, and what needs them will fail until another version is installed: {}", some_of(reasons, MAX_NAMED))
            }),
            (!strangers.is_empty()).then(|| {
                format!("these {name} packages had not come from the gateway, so they are gone until you install them again: {}", some_of(strangers, MAX_NAMED))
            }),
        ];
        messages
            .into_iter()
            .flatten()
            .map(|message| Code::PackagesRestored.saying(message))
            .collect()
    }
}
