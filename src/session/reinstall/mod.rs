//! Gives a sandbox that has another's files that one's packages too, as far as today's rules permit.
//!
//! Packages in the workspace have come with its files, so those that the rules now hide are removed. The others are installed
//! again, at the same releases. `carried.py` is the sandbox's side.

mod verdicts;

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use self::verdicts::Verdicts;
use super::install::InstallJob;
use super::stocking::{Missing, Stocking, Wanted};
use super::survey::not_prepared;
use super::{Caller, Outcome, Session};
use crate::audit::{self, AuditContext};
use crate::config::{InstallPolicy, Policy};
use crate::ecosystems::plan::{Plan, Step};
use crate::ecosystems::{self, Ecosystem};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::{Limit, Output, Stream};
use crate::guest::GuestProgram;
use crate::notice::{Code, Notice};
use crate::providers::{Access, Task};
use crate::state::{Package, SandboxRecord};
use crate::text;

const MAX_LISTING_BYTES: usize = 16 * 1024 * 1024;
const LISTING_SECONDS: f64 = 300.0;
const MAX_NAMED: usize = 8;
/// An agent that must install them again needs them all.
const MAX_SPECS_NAMED: usize = 64;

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

/// The packages that a sandbox says it has.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listing {
    carried: Vec<Carried>,
    outside: Vec<Package>,
}

/// A package among the files that were carried over.
#[derive(Deserialize)]
struct Carried {
    ecosystem: String,
    name: String,
    version: String,
    path: String,
    /// Whether an installer has put it there. Any other may be a copy that the user keeps.
    is_installed: bool,
}

fn release_of(package: &Package) -> Release {
    (package.name.clone(), package.version.clone())
}

/// Those of `listed` that are of `ecosystem`.
fn releases(ecosystem: &dyn Ecosystem, listed: &[Package]) -> IndexSet<Release> {
    let own = listed.iter().filter(|package| package.ecosystem == ecosystem.name());
    own.map(|package| (ecosystem.normalise(&package.name), package.version.clone())).collect()
}

fn some_of(names: impl ExactSizeIterator<Item = String>, most: usize) -> String {
    let more =
        names.len().checked_sub(most).filter(|more| *more > 0).map(|more| format!("{more} more"));
    Vec::from_iter(names.take(most).chain(more)).join(", ")
}

impl Session {
    async fn ask_carried<T: DeserializeOwned>(
        &self,
        request: Value,
        cancel: &CancellationToken,
    ) -> Result<T> {
        let task = Task::Helper {
            program: GuestProgram("carried"),
            input: request.to_string().into(),
            loopback: None,
        };
        let unreadable = || {
            ErrorCode::UnreadableSandbox
                .error("the sandbox's list of its packages cannot be read, or is over 16 MiB")
        };
        let mut output = Output::whole(MAX_LISTING_BYTES, unreadable());
        match self.run(task, &mut output, &Limit::new(LISTING_SECONDS, cancel.clone())).await?.code
        {
            0 => serde_json::from_slice(&output.into_file()).map_err(|_| unreadable()),
            code => Err(not_prepared(code, &output.text(Stream::Stderr))),
        }
    }

    /// The packages outside the files that are carried over, by their names and versions, if the sandbox can say.
    pub(super) async fn packages_outside(
        &self,
        cancel: &CancellationToken,
    ) -> Option<Vec<Package>> {
        self.ask_carried(json!({"action": "list_outside"}), cancel).await.ok()
    }

    /// Has the agent's programs use the last project's environment again, which [`Self::reinstall`] had put aside.
    pub(super) async fn resume_project(&self, cancel: &CancellationToken) -> Result<()> {
        match self.shared.settings.package_registries.is_empty() {
            true => Ok(()),
            false => self.ask_carried(json!({"action": "resume"}), cancel).await,
        }
    }

    /// The job that installs exactly `wanted`. Who may ask for them has been decided, so of `rules` only those on releases hold.
    fn exact_job(
        &self,
        ecosystem: &'static dyn Ecosystem,
        wanted: &IndexSet<Release>,
        rules: InstallPolicy,
        caller: &Caller,
    ) -> Result<(Self, InstallJob)> {
        let mut specs =
            Vec::from_iter(wanted.iter().map(|(name, version)| ecosystem.pin(name, version)));
        specs.sort_unstable();
        let package_install = Some(InstallPolicy { allow: None, approver: None, ..rules });
        let policy = Policy { package_install, ..self.policy().clone() };
        let access = Arc::new(Access { policy, principal: self.access.principal.clone() });
        let session = Self { access, ..self.clone() };
        let option = ecosystem.tooling().without_dependencies().map(String::from);
        let steps = vec![Step::new(option.into_iter().chain(specs.clone()))];
        let plan = Arc::new(Plan { is_self_contained: true, specs, steps, ..Plan::default() });
        let job = InstallJob { plan, ..session.job(ecosystem, None, caller)? };
        Ok((session, job))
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
        let caller = Caller { audit_context: audit_context.apart(), ..Caller::default() };
        for ecosystem in
            ecosystems::ALL.iter().filter_map(|known| shared.gateway.serves(known.name()))
        {
            let outside = releases(ecosystem, outside);
            let mut wanted = releases(ecosystem, packages);
            wanted.retain(|release| outside.contains(release));
            if !wanted.is_empty()
                && let Ok((session, job)) =
                    self.exact_job(ecosystem, &wanted, rules.clone(), &caller)
                && let Ok(image) = self.interpreter(shared.provider.as_ref()).await
            {
                Stocking::start(
                    &session,
                    &job,
                    image,
                    Missing { run: Some(Wanted::InNewSandbox), ..Missing::default() },
                );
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
        let served = Vec::from_iter(served);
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

/// The work for one ecosystem.
struct Reinstall<'a> {
    session: &'a Session,
    ecosystem: &'static dyn Ecosystem,
    earlier: &'a Earlier,
    listing: &'a Listing,
    policy: &'a Policy,
    limit: Limit,
}

impl Reinstall<'_> {
    fn rules(&self) -> InstallPolicy {
        self.policy.package_install.clone().unwrap_or_default()
    }

    fn recorded(&self) -> Vec<&Package> {
        Vec::from_iter(
            self.earlier
                .packages
                .iter()
                .filter(|package| package.ecosystem == self.ecosystem.name()),
        )
    }

    fn carried(&self) -> impl Iterator<Item = (Release, &Carried)> {
        let own =
            self.listing.carried.iter().filter(|found| found.ecosystem == self.ecosystem.name());
        own.map(|found| ((self.ecosystem.normalise(&found.name), found.version.clone()), found))
    }

    fn spec(&self, (name, version): &Release) -> String {
        self.ecosystem.pin(name, version)
    }

    async fn run(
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
                Ok(Outcome { notices, stderr, .. }) => Some(notices.text().unwrap_or_else(|| {
                    stderr.trim_end().lines().last().unwrap_or_default().into()
                })),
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
        let caller = Caller { audit_context: audit_context.apart(), ..Caller::default() };
        let (session, job) =
            self.session.exact_job(self.ecosystem, wanted, self.rules(), &caller)?;
        let installed = session.carry_out(&job, &self.limit).await;
        let log = caller.audit_context;
        log.note("restored", true);
        log.note("ecosystem", self.ecosystem.name());
        log.note("packages", &job.plan.specs);
        log.note("sandbox_id", audit::name(session.id()));
        let has_succeeded = matches!(installed, Ok(Outcome { exit_code: 0, .. }));
        log.repeat(&log, "install_packages", if has_succeeded { "succeeded" } else { "failed" });
        installed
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
            record.add_packages(packages.clone(), |package| {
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
                format!("these {name} packages had not come from the gateway, so they are gone until you install them again: {}", some_of(strangers.iter().cloned(), MAX_NAMED))
            }),
        ];
        messages
            .into_iter()
            .flatten()
            .map(|message| Code::PackagesRestored.saying(message))
            .collect()
    }
}
