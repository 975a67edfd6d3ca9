//! Gives a conversation that comes back a new sandbox with its saved work.
//!
//! The saved work stays as it is until the new sandbox has all of it, so a restore that fails or is killed loses nothing.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::reinstall::Earlier;
use super::retire::in_locker;
use super::{Session, Sessions};
use crate::audit::{self, AuditContext};
use crate::error::{Error, ErrorCode, Result};
use crate::exec::Limit;
use crate::notice::Code;
use crate::providers::{Access, Tree, cancellable};
use crate::state::{Content, Locker, LockerTurn, Retirement, SandboxRecord, SavedWork};
use crate::text;

/// Above the time that a start, two archives and an install take by default.
const RIVAL_SECONDS: f64 = 1200.0;
const RIVAL_POLL: Duration = Duration::from_millis(50);

/// What became of a sandbox that has gone.
pub(super) enum Restored {
    /// Nothing is kept of it.
    Nothing,
    /// This one has just got its work.
    Here(Session),
    /// The one with this id has had its work.
    Earlier(String),
}

fn not_restored(error: Error) -> Error {
    match error {
        Error::Cancelled => error,
        error => ErrorCode::NotRestored
            .error(format!("the sandbox was removed as idle, and its saved work could not be brought back ({})", text::detail(&error.to_string())))
            .with_hint("nothing is lost, so try again; or destroy the sandbox session to start empty"),
    }
}

async fn wait_for_turn(locker: &Locker, cancel: &CancellationToken) -> Result<LockerTurn> {
    let wait = async {
        loop {
            match in_locker(locker, Locker::try_turn).await? {
                Some(turn) => return Ok(turn),
                None => tokio::time::sleep(RIVAL_POLL).await,
            }
        }
    };
    Limit::new(RIVAL_SECONDS, cancel.clone()).bound("another worker's restore", wait).await
}

impl Sessions {
    /// Brings back what is kept of sandbox `id`, which has gone.
    pub(super) async fn restore(
        self: &Arc<Self>,
        id: &str,
        access: &Arc<Access>,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<Restored> {
        let (Some(retain), Ok(locker)) = (self.own_profile().retain, self.locker(id)) else {
            return Ok(Restored::Nothing);
        };
        let restore = async {
            if in_locker(&locker, Locker::read).await?.is_none() {
                return Ok(Restored::Nothing);
            }
            let _turn = wait_for_turn(&locker, cancel).await?;
            let work = match in_locker(&locker, Locker::read).await? {
                None => return Ok(Restored::Nothing),
                Some(SavedWork { content: Content::Restored { successor }, .. }) => {
                    return Ok(Restored::Earlier(successor));
                }
                Some(work) => work,
            };
            // The worker that saved it may have been killed before it had removed it.
            drop(self.remove_sandbox(id, audit_context).await);
            let session =
                Arc::clone(self).create(Arc::clone(access), audit_context, cancel).await?;
            let fill = async {
                session.fill(&locker, work, audit_context, cancel).await?;
                // From here on it has work of its own. If the worker is killed now, that is only saved twice.
                session.note_use(audit_context, |record| record.retirement = None).await;
                let moved =
                    SavedWork::new(Content::Restored { successor: session.id().into() }, retain);
                in_locker(&locker, move |locker| locker.keep(&moved)).await
            };
            if let Err(error) = fill.await {
                // The manifest may have been replaced, and only its tidying have failed.
                let now =
                    in_locker(&locker, Locker::read).await.ok().flatten().map(|work| work.content);
                if !matches!(now, Some(Content::Restored { .. })) {
                    drop(self.remove_sandbox(session.id(), audit_context).await);
                    return Err(error);
                }
            }
            audit_context.write("sandbox_restored", "succeeded", || {
                json!({"sandbox_id": audit::name(session.id()), "restored_from": audit::name(id)})
            });
            Ok(Restored::Here(session))
        };
        restore.await.map_err(not_restored)
    }
}

impl Session {
    /// Puts `work` into this sandbox, which is new.
    async fn fill(
        &self,
        locker: &Locker,
        work: SavedWork,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let _in_use = self.shared.activity.start_using(self.id());
        let (workspace, tools, earlier, outside) = match work.content {
            Content::Saved { workspace, tools, record, outside } => {
                (workspace, tools, record, outside)
            }
            Content::Lost { cause } => {
                let notice = Code::FilesLost.saying(format!(
                    "the sandbox was removed as idle, and its work could not be saved ({cause}), so this one is empty; its files and packages are gone"
                ));
                self.note_use(audit_context, move |record| record.add_notices([notice.clone()]))
                    .await;
                return Ok(());
            }
            Content::Restored { .. } => return Ok(()),
        };
        let notice = Code::Restored.saying(format!(
            "the sandbox was idle, so this is a new one with its workspace as of {:.0}; its variables, its processes and its other files{} are gone",
            work.saved_at,
            if tools.is_some() { "" } else { " and packages" },
        ));
        let (approvals, untold) = (earlier.approvals.clone(), earlier.notices.clone());
        let inherit = move |record: &mut SandboxRecord| {
            record.retirement = Some(Retirement::Restoring);
            record.approvals.extend(approvals.clone());
            record.add_notices(untold.iter().cloned().chain([notice.clone()]));
        };
        self.note_use(audit_context, inherit).await;
        for (tree, name) in
            [(Tree::Workspace, workspace)].into_iter().chain(tools.map(|name| (Tree::Tools, name)))
        {
            let archive = in_locker(locker, move |locker| locker.archive(&name)).await?;
            cancellable(cancel, self.sandbox.unpack(tree, archive.into())).await?;
        }
        let earlier = Earlier {
            packages: earlier.packages_before_install(),
            outside,
            policy: earlier.policy,
        };
        self.reinstall(&earlier, true, audit_context, cancel).await?;
        self.resume_project(cancel).await
    }
}
