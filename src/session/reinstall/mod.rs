//! Gives a sandbox that has another's files that one's packages too, as far as today's rules permit.
//!
//! Packages in the workspace have come with its files, so those that the rules now hide are removed. The others are installed
//! again, at the same releases.

mod carried;
mod verdicts;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::IndexSet;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

pub(super) use self::carried::Carried;
use self::carried::Listing;
use self::work::Reinstall;
use super::install::InstallJob;
use super::stocking::{Missing, Stocking, Wanted};
use super::{Caller, Session};
use crate::audit::AuditContext;
use crate::config::{InstallPolicy, Policy};
use crate::ecosystems::plan::{Plan, Step, Target};
use crate::ecosystems::{self, Ecosystem};
use crate::error::Result;
use crate::exec::Limit;
use crate::providers::Access;
use crate::state::Package;

/// A normalised name and a version.
type Release = (String, String);

/// What is known of the sandbox whose files this one has.
pub(super) struct Earlier {
    /// What the gateway had installed in it.
    pub packages: Vec<Package>,
    /// What it had outside its carried files, if that was looked at.
    pub outside: Option<Vec<Package>>,
    /// The policy that it was last used under, if that is known.
    pub policy: Value,
}

fn release_of(package: &Package) -> Release {
    (package.name.clone(), package.version.clone())
}

/// Those of `listed` that are of `ecosystem`.
fn releases(ecosystem: &dyn Ecosystem, listed: &[Package]) -> IndexSet<Release> {
    let own = listed.iter().filter(|package| package.ecosystem == ecosystem.name());
    own.map(|package| (ecosystem.normalise(&package.name), package.version.clone())).collect()
}

fn exact_plan(ecosystem: &dyn Ecosystem, folder: &str, packages: &[&Package]) -> Plan {
    let pin = |package: &&Package| ecosystem.pin(&package.name, &package.version);
    let argument = |package: &&Package| {
        let exact = ecosystem.system().and_then(|system| system.exact_argument(&package.file));
        exact.unwrap_or_else(|| pin(package))
    };
    let option = ecosystem.tooling().without_dependencies().map(String::from);
    let arguments = BTreeSet::from_iter(packages.iter().map(argument));
    let requested = packages.iter().filter(|package| package.requested);
    Plan {
        is_self_contained: true,
        specs: Vec::from_iter(BTreeSet::from_iter(packages.iter().map(pin))),
        steps: vec![Step::new(option.into_iter().chain(arguments))],
        target: if folder.is_empty() { Target::Sandbox } else { Target::Folder },
        folder: folder.into(),
        first_requested: Some(requested.map(|package| package.name.clone()).collect()),
        ..Plan::default()
    }
}

impl Session {
    /// The jobs that install exactly `wanted`: one, or one for each folder that has system packages. Who may ask for them has
    /// been decided, so of `rules` only those on releases hold.
    pub(super) fn exact_jobs(
        &self,
        ecosystem: &'static dyn Ecosystem,
        wanted: &[&Package],
        rules: InstallPolicy,
        audit_context: &AuditContext,
    ) -> Result<(Self, Vec<InstallJob>)> {
        let package_install = Some(InstallPolicy { allow: None, approver: None, ..rules });
        let policy = Policy { package_install, ..self.policy().clone() };
        let access = Arc::new(Access { policy, principal: self.access.principal.clone() });
        let session = Self { access, ..self.clone() };
        let mut by_folder = BTreeMap::<_, Vec<_>>::new();
        for package in wanted {
            let folder = if ecosystem.system().is_some() { package.folder.as_str() } else { "" };
            by_folder.entry(folder).or_default().push(*package);
        }
        let job = |(folder, packages): (&str, Vec<&Package>)| {
            let caller = Caller { audit_context: audit_context.apart(), ..Caller::default() };
            let plan = Arc::new(exact_plan(ecosystem, folder, &packages));
            Ok(InstallJob { plan, ..session.job(ecosystem, None, &caller)? })
        };
        let jobs = by_folder.into_iter().map(job).collect::<Result<_>>()?;
        Ok((session, jobs))
    }

    /// Has the store rehearse the install that a restore of this sandbox will need, so that nobody waits for the installer then.
    pub(super) async fn prepare_reinstall(
        &self,
        packages: &[Package],
        outside: &[Package],
        audit_context: &AuditContext,
    ) {
        let shared = &self.shared;
        // A rehearsal's sandbox has nothing preinstalled, so it would not be like the new one.
        if !shared.has_store() || !shared.settings.preinstall.is_empty() {
            return;
        }
        let rules = shared
            .own_profile()
            .policy
            .and_then(|policy| policy.package_install)
            .unwrap_or_default();
        for ecosystem in
            ecosystems::ALL.iter().filter_map(|known| shared.gateway.serves(known.name()))
        {
            let outside = releases(ecosystem, outside);
            let wanted = Vec::from_iter(packages.iter().filter(|package| {
                package.ecosystem == ecosystem.name() && outside.contains(&release_of(package))
            }));
            let jobs = self.exact_jobs(ecosystem, &wanted, rules.clone(), audit_context);
            let Ok((session, jobs)) = jobs else { continue };
            for job in jobs {
                if let Ok(image) = self.interpreter(shared.provider.as_ref()).await {
                    let missing = Missing { run: Some(Wanted::InNewSandbox), ..Missing::default() };
                    Stocking::start(&session, &job, image, missing);
                }
            }
        }
    }

    /// For a sandbox that has replaced another. If it fails, the next call on any worker takes it up.
    pub(super) async fn reinstall_after_replacement(
        &self,
        lacks_preinstall: bool,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let packages = self.shared.records().read(self.id()).await.unwrap_or_default().packages;
        let has_any = !packages.is_empty();
        if has_any {
            self.reinstall(
                &Earlier { packages, outside: None, policy: Value::Null },
                false,
                audit_context,
                cancel,
            )
            .await?;
        }
        if lacks_preinstall {
            self.preinstall_again(audit_context, cancel).await;
        }
        if has_any {
            self.resume_project(cancel).await?;
        }
        self.note_use(audit_context, |record| record.lacks_packages = false).await;
        Ok(())
    }

    /// Brings back the packages of `earlier`, and leaves notices of that. A registry that fails is an error if the caller
    /// `can_try_again`. A source of advisories that fails always is, since a flagged package may be among the files.
    pub(super) async fn reinstall(
        &self,
        earlier: &Earlier,
        can_try_again: bool,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let served =
            ecosystems::ALL.iter().filter_map(|known| self.shared.gateway.serves(known.name()));
        let mut served = Vec::from_iter(served);
        // The others may be built with them.
        served.sort_by_key(|ecosystem| ecosystem.system().is_none());
        if served.is_empty() {
            return Ok(());
        }
        // A request's policy may lack rules that its own operation does not need.
        let policy = self.shared.own_profile().policy.unwrap_or_else(|| self.policy().clone());
        let listing: Listing = self.ask_carried(json!({"action": "suspend"}), cancel).await?;
        let mut notices = Vec::new();
        for ecosystem in served {
            let limit = Limit::new(policy.install_limit().seconds, cancel.clone());
            let work = Reinstall {
                session: self,
                ecosystem,
                earlier,
                listing: &listing,
                policy: &policy,
                limit,
            };
            notices.extend(work.run(can_try_again, audit_context, cancel).await?);
        }
        self.note_use(audit_context, move |record| record.add_notices(notices.clone())).await;
        Ok(())
    }
}
