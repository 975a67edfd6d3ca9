//! Removes an idle sandbox, and under `retain` saves its work first.
//!
//! No call waits for a save. The sandbox's record says that one has begun, a call takes that back, and the sandbox goes only
//! if its record still says so once all is on the disk.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Session, Sessions};
use crate::audit::{self, AuditContext};
use crate::error::{Error, ErrorCode, Result};
use crate::notice::Code;
use crate::providers::{Access, Principal, Tree, blocking, cancellable};
use crate::state::{Content, Locker, Retirement, SandboxRecord, SavedWork, SharedFiles};
use crate::sync::lock;
use crate::text;

/// The longest that a sandbox is kept because its work cannot be saved.
const MAX_UNSAVED: Duration = Duration::from_secs(24 * 3600);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(600);
const MAX_PRUNE_INTERVAL: Duration = Duration::from_secs(600);
/// A folder that takes longer is on a share that hangs.
const DISK_TIMEOUT: Duration = Duration::from_secs(60);

fn since(then: Timestamp) -> Duration {
    Timestamp::now().duration_since(then).try_into().unwrap_or_default()
}

/// Does `work` in `locker`, off the async threads.
pub(super) async fn in_locker<T: Send + 'static>(
    locker: &Locker,
    work: impl FnOnce(&Locker) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let locker = locker.clone();
    let done = tokio::time::timeout(DISK_TIMEOUT, blocking(move || work(&locker))).await;
    done.unwrap_or(Ok(Err(io::ErrorKind::TimedOut.into())))?
        .map_err(|error| ErrorCode::Archive.error(format!("sandbox.state_dir failed: {error}")))
}

impl Sessions {
    pub(super) fn locker(&self, id: &str) -> Result<Locker> {
        let state_dir = self.state_dir().ok_or_else(|| {
            ErrorCode::Archive
                .error("this user has no home folder to keep work in")
                .with_hint("set sandbox.state_dir")
        })?;
        Ok(Locker::new(&state_dir, self.backend.name, id))
    }

    /// Removes a sandbox that is idle, unless its work must be saved and has not been. Says whether it did.
    pub async fn retire(
        self: &Arc<Self>,
        id: &str,
        is_stray: bool,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<bool> {
        let record = self.records().read(id).await;
        // No call says that a job is at work, so the last moment at which one may be counts as a use.
        let may_have_job = record.as_ref().is_some_and(|record| {
            let idle_timeout = Duration::from_secs(record.idle_timeout.max(1));
            record.jobs_until.is_some_and(|until| since(until) < idle_timeout)
        });
        if may_have_job {
            return Ok(false);
        }
        let retain = match is_stray {
            true => record.as_ref().and_then(|record| record.retain).map(Duration::from_secs),
            false => self.own_profile().retain,
        };
        // One with no record may be an earlier release's. One with no owner has waited in a pool.
        let has_work = record.as_ref().is_none_or(|record| {
            record.owner.is_some()
                && !record.is_throwaway
                && matches!(record.retirement, None | Some(Retirement::Saving { .. }))
        });
        if let Some(retain) = retain.filter(|_| has_work)
            && !self.save(id, is_stray, retain, audit_context, cancel).await?
        {
            return Ok(false);
        }
        self.remove_sandbox(id, audit_context).await.map(|()| true)
    }

    /// Says whether the sandbox may go now.
    async fn save(
        self: &Arc<Self>,
        id: &str,
        is_stray: bool,
        retain: Duration,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<bool> {
        let locker = self.locker(id);
        let turn = async {
            in_locker(locker.as_ref().map_err(Clone::clone)?, |locker| {
                locker.make().and_then(|()| locker.try_turn())
            })
            .await
        };
        let turn = match turn.await {
            Ok(None) => return Ok(false),
            turn => turn,
        };
        let own_limit = self.own_profile().idle_limit.seconds();
        let begin = move |record: &mut SandboxRecord| {
            let limit = Duration::from_secs(if is_stray { record.idle_timeout } else { own_limit });
            let first = match record.retirement {
                None if since(record.used_at) >= limit => Timestamp::now(),
                // The pause doubles with each failure.
                Some(Retirement::Saving { since: first, tried_at })
                    if since(tried_at) >= (since(first) / 2).min(MAX_RETRY_PAUSE) =>
                {
                    first
                }
                _ => return None,
            };
            record.retirement =
                Some(Retirement::Saving { since: first, tried_at: Timestamp::now() });
            Some((record.clone(), first))
        };
        let begun = self.records().update(id, begin).await;
        let (mut saved, mut is_stale) = (Ok(false), false);
        if let Some((record, first)) = begun {
            let write = async {
                turn.as_ref().map_err(Clone::clone)?;
                let locker = locker.as_ref().map_err(Clone::clone)?;
                let work = SavedWork::new(
                    self.archive(id, &record, locker, audit_context, cancel).await?,
                    retain,
                );
                in_locker(locker, move |locker| locker.keep(&work)).await
            };
            saved = match write.await {
                Ok(()) => {
                    audit_context.write(
                        "sandbox_saved",
                        "succeeded",
                        || json!({"sandbox_id": audit::name(id)}),
                    );
                    // If a call has come, what was saved is already out of date.
                    is_stale = !self.end_save(id, record.retirement).await;
                    Ok(!is_stale)
                }
                Err(Error::Gone(_)) => Ok(true),
                Err(Error::Cancelled) => Err(Error::Cancelled),
                Err(error) => {
                    audit_context.write(
                        "sandbox_saved",
                        "failed",
                        || json!({"sandbox_id": audit::name(id)}),
                    );
                    let left = retain.min(MAX_UNSAVED).checked_sub(since(first));
                    let may_go = left.is_none() && self.end_save(id, record.retirement).await;
                    self.note_unsaved(id, &error, left.filter(|_| !may_go), retain).await;
                    if may_go {
                        Ok(true)
                    } else {
                        Err(ErrorCode::Archive.error(format!("it is kept, since its work could not be saved in sandbox.state_dir: {error}")))
                    }
                }
            };
        }
        if let (Ok(locker), Ok(_)) = (&locker, &turn) {
            drop(
                in_locker(
                    locker,
                    move |locker| if is_stale { locker.remove() } else { locker.tidy() },
                )
                .await,
            );
        }
        saved
    }

    /// Says whether no call has come since the record said `begun`. None is then taken.
    async fn end_save(&self, id: &str, begun: Option<Retirement>) -> bool {
        let end = move |record: &mut SandboxRecord| {
            let is_unused = record.retirement == begun;
            if is_unused {
                record.retirement = Some(Retirement::Saved);
            }
            is_unused
        };
        self.records().update(id, end).await
    }

    /// Logs that a save has failed. With no time `left`, the conversation's next call is told too.
    async fn note_unsaved(
        &self,
        id: &str,
        error: &Error,
        left: Option<Duration>,
        retain: Duration,
    ) {
        let cause = text::detail(&error.to_string());
        let fate = match left {
            Some(left) => {
                format!("it is kept, and tried again, for up to {} s more", left.as_secs())
            }
            None => "it is removed, and its work is lost".into(),
        };
        tracing::warn!(target: "ak.sandbox.provider", "The work of idle sandbox {} could not be saved ({cause}), so {fate}", text::name(id));
        if let (None, Ok(locker)) = (left, self.locker(id)) {
            let work = SavedWork::new(Content::Lost { cause }, retain);
            drop(in_locker(&locker, move |locker| locker.keep(&work)).await);
        }
    }

    /// Writes the sandbox's archives into `locker`.
    async fn archive(
        self: &Arc<Self>,
        id: &str,
        record: &SandboxRecord,
        locker: &Locker,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<Content> {
        // Under the policy that it was last used with, it has nothing to be replaced for.
        let last = serde_json::from_value(record.policy.clone()).ok();
        let policy = last.or(self.own_profile().policy).unwrap_or_default();
        let access = Arc::new(Access { principal: Principal::default(), policy });
        let attached = self.provider.attach(id, &access, cancel).await?;
        if attached.notices.message_of(Code::FilesLost).is_some() {
            return Ok(Content::Lost {
                cause: "it had stopped, and its workspace was in memory".into(),
            });
        }
        let session = Session::new(Arc::clone(self), attached.sandbox, access);
        if record.before_install.is_some() {
            session.recover_install(cancel).await;
        }
        let pack = async |tree| {
            let (file, name) = in_locker(locker, Locker::new_archive).await?;
            let mut file = tokio::fs::File::from_std(file);
            cancellable(cancel, session.sandbox.pack(tree, &mut file)).await?;
            let file = file.into_std().await;
            in_locker(locker, move |_| file.sync_data()).await.map(|()| name)
        };
        let workspace = pack(Tree::Workspace).await?;
        let (mut tools, mut outside) = (None, None);
        if !self.settings.package_registries.is_empty() {
            tools = Some(pack(Tree::Tools).await?);
            outside = session.packages_outside(cancel).await;
        }
        let record = self.records().read(id).await.unwrap_or_else(|| record.clone());
        session
            .prepare_reinstall(
                &record.packages,
                outside.as_deref().unwrap_or_default(),
                audit_context,
            )
            .await;
        Ok(Content::Saved { workspace, tools, record, outside })
    }

    /// Removes the saved work of sandbox `id`. Gives the sandbox that has taken it over, if one has.
    pub(super) async fn discard_saved(&self, id: &str) -> Result<Option<String>> {
        let Some(locker) = self.locker(id).ok().filter(|_| self.backend.has_builds) else {
            return Ok(None);
        };
        let discard = |locker: &Locker| {
            let content = locker.read().ok().flatten().map(|work| work.content);
            locker.remove().map(|()| content)
        };
        match in_locker(&locker, discard).await {
            Ok(Some(Content::Restored { successor })) => Ok(Some(successor)),
            Err(error) if self.own_profile().retain.is_some() => Err(error),
            _ => Ok(None),
        }
    }

    /// Now and then, removes the saved work and the shared files that have expired, whichever profile they are of.
    pub(super) fn prune_saved(&self) {
        let interval = self
            .own_profile()
            .retain
            .map_or(MAX_PRUNE_INTERVAL, |retain| MAX_PRUNE_INTERVAL.min(retain / 10));
        let mut pruned_at = lock(&self.pruned_at);
        if let Some(state_dir) =
            self.state_dir().filter(|_| pruned_at.is_none_or(|then| then.elapsed() > interval))
        {
            *pruned_at = Some(Instant::now());
            tokio::task::spawn_blocking(move || {
                SharedFiles::new(&state_dir).prune();
                Locker::prune(&state_dir)
            });
        }
    }
}
