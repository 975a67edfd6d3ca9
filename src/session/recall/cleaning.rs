//! Takes recalled releases out of a sandbox, or else removes it. `recall.py` is the other end.

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Recalled, described};
use crate::audit::{self, AuditContext};
use crate::error::{Error, ErrorCode, Result};
use crate::guest::GuestProgram;
use crate::notice::Code;
use crate::session::Session;
use crate::session::reinstall::Carried;
use crate::session::report::{MAX_NAMED, some_of};
use crate::state::{Package, SandboxRecord};
use crate::text;

impl Recalled {
    fn is(&self, ecosystem: &str, name: &str, version: &str) -> bool {
        let key = |version| self.ecosystem.protocol().version_key(version);
        ecosystem == self.package.ecosystem
            && self.ecosystem.normalise(name) == self.ecosystem.normalise(&self.package.name)
            && key(version) == key(&self.package.version)
    }
}

impl Session {
    pub(super) async fn clean(
        &self,
        found: &[Recalled],
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let (shared, id) = (&self.shared, self.id());
        let _in_use = shared.activity.start_using(id);
        // Its link is among the processes that are ended.
        drop(shared.activity.with(id, |entry| entry.route.take()));
        let releases = some_of(described(found), MAX_NAMED);
        // A target is another's, so neither it nor its processes are ended.
        let is_ours = shared.settings.attach_to().is_none();
        let cause = match self.take_out(found, is_ours, cancel).await {
            Ok(()) => None,
            Err(error) if is_ours && is_the_sandboxs_fault(&error) => Some(error),
            Err(error) => return Err(error),
        };
        self.log_recall(found, if cause.is_some() { "replaced" } else { "removed" }, audit_context);
        if let Some(cause) = cause {
            tracing::warn!(target: "ak.sandbox.installs", "Sandbox {} is removed, since it could not be cleaned: {}", text::name(id), text::detail(&cause.to_string()));
            shared.destroy(id, audit_context).await?;
            return Err(ErrorCode::NotCleaned.error(format!(
                "packages that were recalled could not be taken out of it ({releases})"
            )));
        }
        let ended = if is_ours {
            ", and all of the sandbox's background processes, jobs and variables were ended"
        } else {
            ""
        };
        let notice = Code::Recalled.saying(format!(
            "these packages were recalled, so every installed copy was removed{ended}: {releases}. Tell the user, and install another version of any that you need"
        ));
        let found = found.to_vec();
        let note = move |record: &mut SandboxRecord| {
            let is_kept = |package: &Package| {
                !found.iter().any(|one| one.is(&package.ecosystem, &package.name, &package.version))
            };
            record.packages.retain(is_kept);
            record.add_notices([notice.clone()]);
        };
        self.note_use(audit_context, note).await;
        Ok(())
    }

    async fn take_out(
        &self,
        found: &[Recalled],
        ends_processes: bool,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let names = Vec::from_iter(found.iter().map(|one| &one.package.name));
        let files = Vec::from_iter(found.iter().map(|one| &one.package.file));
        let versions = Vec::from_iter(found.iter().map(|one| &one.package.version));
        let remove = async |paths: Vec<String>| {
            let request: Value = json!({"names": names, "versions": versions, "files": files, "paths": paths, "ends_processes": ends_processes});
            let left: Vec<Carried> =
                self.ask_guest(GuestProgram("recall"), request, cancel).await?;
            let is_recalled = |copy: &Carried| {
                found.iter().any(|one| one.is(&copy.ecosystem, &copy.name, &copy.version))
            };
            Result::<_>::Ok(Vec::from_iter(
                left.into_iter().filter(is_recalled).map(|copy| copy.path),
            ))
        };
        let copies = remove(Vec::new()).await?;
        match copies.is_empty() || remove(copies).await?.is_empty() {
            true => Ok(()),
            false => {
                Err(ErrorCode::UnreadableSandbox
                    .error("a recalled package is still in the sandbox"))
            }
        }
    }

    fn log_recall(&self, found: &[Recalled], action: &str, audit_context: &AuditContext) {
        let id = self.id();
        let lines = found.iter().map(|Recalled { package, rule, reason, .. }| {
            (&package.ecosystem, &package.name, &package.version, rule, reason)
        });
        for (ecosystem, name, version, rule, reason) in indexmap::IndexSet::<_>::from_iter(lines) {
            tracing::warn!(target: "ak.sandbox.installs", "Sandbox package recalled: sandbox={} package={} version={} reason={}", text::name(id), text::name(name), text::name(version), text::detail(reason));
            audit_context.write("package_recalled", "succeeded", || {
                json!({
                    "sandbox_id": audit::name(id), "ecosystem": ecosystem, "package": name, "version": version,
                    "rule": rule, "reason": reason, "action": action,
                })
            });
        }
    }
}

/// An engine that is out of reach for a moment is no reason to throw a user's files away. The call fails, and the next tries again.
fn is_the_sandboxs_fault(error: &Error) -> bool {
    let code = error.problem().map(|problem| problem.code);
    matches!(code, Some(ErrorCode::UnreadableSandbox | ErrorCode::TimedOut))
}
