//! Removes sandboxes: those that are destroyed, however often that fails, and those that nobody came back to.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::Sessions;
use crate::audit::AuditContext;
use crate::config::{IdleLimit, Policy};
use crate::error::{Error, Result};
use crate::providers::{Lease, Search, cancellable};
use crate::sync::lock;
use crate::text;

/// A refusal that comes this soon is tried again before the caller is answered.
const QUICK_REFUSAL: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The longest that a sandbox is remembered which the provider no longer lists.
const UNLISTED_MEMORY_SECONDS: i64 = 24 * 3600;

/// One search for idle sandboxes.
pub struct Sweep {
    /// The profile's limit.
    pub idle_limit: IdleLimit,
    /// All the deployment's profiles.
    pub profiles: Vec<String>,
    /// Sandboxes whose ids or names start with one of these are left alone.
    pub spared: Vec<String>,
}

impl Sessions {
    /// Removes a sandbox with its saved work, and any sandbox that has taken that over. It cannot be cancelled, since half of
    /// it would be a leak.
    pub async fn destroy(self: &Arc<Self>, id: &str, audit_context: &AuditContext) -> Result<()> {
        let (mut next, mut destroyed) = (Some(id.to_owned()), Ok(()));
        while let Some(id) = next {
            destroyed = destroyed.and(self.remove_sandbox(&id, audit_context).await);
            next = self.discard_saved(&id).await?;
        }
        destroyed
    }

    /// After a failure it goes on trying in the background, for as long as the worker lives.
    pub(super) async fn remove_sandbox(
        self: &Arc<Self>,
        id: &str,
        audit_context: &AuditContext,
    ) -> Result<()> {
        let began = Instant::now();
        let mut removed = self.remove(id, audit_context).await;
        if removed.is_err() && began.elapsed() < QUICK_REFUSAL {
            tokio::time::sleep(FIRST_PAUSE).await;
            removed = self.remove(id, audit_context).await;
        }
        if removed.is_err()
            && !self.activity.with(id, |entry| std::mem::replace(&mut entry.removal_pending, true))
        {
            let sessions = Arc::clone(self);
            let id = id.to_owned();
            let audit_context = audit_context.clone();
            tokio::spawn(async move {
                let mut pause = FIRST_PAUSE;
                loop {
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                    if let Ok(()) | Err(Error::Config(_)) =
                        sessions.remove(&id, &audit_context).await
                    {
                        return;
                    }
                }
            });
        }
        removed
    }

    async fn remove(&self, id: &str, audit_context: &AuditContext) -> Result<()> {
        self.provider.destroy(id).await?;
        self.note_removed(id, audit_context).await;
        Ok(())
    }

    pub(super) async fn note_removed(&self, id: &str, audit_context: &AuditContext) {
        self.activity.all().remove(id);
        self.records().remove(id).await;
        // A target is never removed.
        if self.settings.attach_to().is_none() {
            audit_context.removed(id);
        }
    }

    /// Removes this profile's sandboxes that are idle past `idle_timeout`, whichever worker made them, and the strays
    /// that are past their own.
    pub async fn remove_idle(
        self: &Arc<Self>,
        policy: &Policy,
        sweep: &Sweep,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let Sweep { idle_limit, profiles, spared } = sweep;
        let limit_of =
            |stray: Option<&Lease>| stray.map_or(*idle_limit, Lease::idle_limit).for_search();
        let limit = limit_of(None);
        let is_spared = |id: &str| {
            spared.iter().any(|spared| {
                id.starts_with(spared.as_str()) || id.ends_with(&format!("/{spared}"))
            })
        };
        let may_be_idle = |id: &str, limit: IdleLimit| {
            self.activity
                .all()
                .get(id)
                .map_or(limit.length().is_some(), |entry| entry.may_be_idle(limit))
        };
        self.prune_saved();
        let known = Vec::from_iter(self.activity.all().keys().cloned());
        let listed = Mutex::new(HashSet::new());
        let is_wanted = |id: &str, stray: Option<&Lease>| {
            lock(&listed).insert(id.to_owned());
            !is_spared(id) && may_be_idle(id, limit_of(stray))
        };
        let found = cancellable(
            cancel,
            self.provider.find(&Search {
                policy,
                known: &known,
                profiles: Some(profiles),
                is_wanted: &is_wanted,
            }),
        )
        .await?;
        let listed = listed.into_inner().unwrap_or_else(PoisonError::into_inner);
        self.activity.all().retain(|id, entry| {
            // If it is still in use, another worker serves it, perhaps under a newer policy.
            entry.route = entry
                .route
                .take()
                .filter(|_| entry.was_used_within(limit.length().unwrap_or(Duration::MAX)));
            listed.contains(id)
                || entry.removal_pending
                || !(entry.may_be_idle(limit)
                    || entry.may_be_idle(IdleLimit::new(UNLISTED_MEMORY_SECONDS)))
        });
        for sandbox in
            found.into_iter().filter(|sandbox| !is_spared(&sandbox.name) && !cancel.is_cancelled())
        {
            let is_idle = self.activity.with(&sandbox.id, |entry| {
                match sandbox
                    .idle_seconds
                    .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
                {
                    Some(idle) => entry.active = Instant::now().checked_sub(idle),
                    // It leaves no stamp, so only its own worker can tell.
                    None if entry.used.is_some() => {}
                    None if sandbox.state == "paused" => {
                        entry.active.get_or_insert_with(Instant::now);
                    }
                    None => return false,
                }
                entry.may_be_idle(limit_of(sandbox.stray.as_ref()))
            });
            let retire = self.retire(&sandbox.id, sandbox.stray.is_some(), audit_context, cancel);
            if is_idle && retire.await.unwrap_or(false) {
                tracing::info!(target: "ak.sandbox.provider", "Removed sandbox {}, which was idle past its profile's idle_timeout", text::name(&sandbox.name));
            }
        }
        Ok(())
    }
}
