//! Keeps each sandbox's record true as the sandbox is made, used, replaced and removed.

use std::path::PathBuf;
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

use super::{OwnProfile, Session, Sessions};
use crate::audit::{self, AuditContext};
use crate::notice::Notices;
use crate::state::{Owner, Records, Retirement, SandboxRecord};

/// How long what another worker has left in a record may go unseen, while calls follow one another.
pub(super) const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// How old `used_at` may be, so that a call seldom writes.
const USE_PRECISION: SignedDuration = SignedDuration::from_mins(10);

/// What a record says that some worker has begun in a sandbox, and not finished.
#[derive(Default, PartialEq, Eq)]
pub(super) struct Unfinished {
    pub has_install: bool,
    pub lacks_preinstall: bool,
    pub lacks_packages: bool,
    /// Whether its work has been saved for its removal.
    pub is_retired: bool,
}

pub(super) fn state_dir(own: &RwLock<OwnProfile>) -> Option<PathBuf> {
    let named = own.read().unwrap_or_else(PoisonError::into_inner).state_dir.clone();
    named.or_else(crate::state::default_dir)
}

impl Sessions {
    /// The records of this provider's sandboxes.
    pub fn records(&self) -> &Records {
        self.records.get_or_init(|| Records::new(self.state_dir().as_deref(), self.backend.name))
    }

    pub(super) fn state_dir(&self) -> Option<PathBuf> {
        state_dir(&self.own)
    }

    /// Gives sandbox `new` what holds of `old`, whose place it has taken.
    pub(super) async fn move_record(&self, old: &str, new: &str) {
        if let Some(earlier) = self.records().read(old).await {
            let image = self.image();
            let inherit = move |record: &mut SandboxRecord| {
                record.owner.clone_from(&earlier.owner);
                record.approvals.extend(earlier.approvals.clone());
                record.add_notices(earlier.notices.clone());
                record.add_packages(earlier.packages_before_install(), |_| false);
                record.image.clone_from(&image);
            };
            self.records().update(new, inherit).await;
            self.records().remove(old).await;
        }
    }

    pub(super) fn image(&self) -> Option<String> {
        self.settings.image.clone().or_else(|| self.settings.template.clone())
    }
}

impl Session {
    /// Whether this worker has looked at the record too lately for another look to be worth its time.
    pub(super) fn has_fresh_record(&self) -> bool {
        self.shared.activity.with(self.id(), |entry| {
            entry.record_seen.is_some_and(|then| then.elapsed() < LOOK_INTERVAL)
        })
    }

    /// Records that the sandbox is in use, and makes `change` too.
    pub(super) async fn note_use(
        &self,
        audit_context: &AuditContext,
        change: impl Fn(&mut SandboxRecord) + Send + Sync + 'static,
    ) -> Unfinished {
        let own = self.shared.own_profile();
        let who = &audit_context.requester;
        let bounded = |text: &str| audit::name(text).unwrap_or_default();
        // Work that nobody asked for, such as filling a pool, has no agent.
        let owner = (!who.agent.is_empty()).then(|| Owner {
            agent: bounded(&who.agent),
            subject: bounded(&self.access.principal.subject),
            acting_user: bounded(&who.acting_user),
            ak_session_id: bounded(&who.ak_session_id),
            sandbox_session_id: bounded(&who.sandbox_session_id),
        });
        let profile = bounded(&who.profile);
        let policy = serde_json::json!(self.policy());
        // A save begins only if the record says that the sandbox is idle.
        let half_idle =
            own.retain.and(own.idle_limit.length()).and_then(|limit| (limit / 2).try_into().ok());
        let precision = half_idle.map_or(USE_PRECISION, |half| USE_PRECISION.min(half));
        let note = move |record: &mut SandboxRecord| {
            record.owner = record.owner.take().or_else(|| owner.clone());
            record.deployment.clone_from(&own.deployment);
            record.profile.clone_from(&profile);
            record.policy.clone_from(&policy);
            record.idle_timeout = own.idle_limit.seconds();
            if Timestamp::now().duration_since(record.used_at) > precision {
                record.used_at = Timestamp::now();
            }
            record.retain = own.retain.map(|length| length.as_secs());
            record.retirement.take_if(|state| matches!(state, Retirement::Saving { .. }));
            change(record);
            let left = Unfinished {
                has_install: record.before_install.is_some(),
                lacks_preinstall: record.lacks_preinstall,
                lacks_packages: record.lacks_packages,
                is_retired: record.retirement == Some(Retirement::Saved),
            };
            (!record.notices.is_empty(), record.digest_of_packages(), left)
        };
        let (has_notices, packages, left) = self.shared.records().update(self.id(), note).await;
        self.shared.activity.with(self.id(), |entry| {
            entry.has_notices = has_notices;
            entry.packages = packages;
            entry.record_seen = (left == Unfinished::default()).then(Instant::now);
        });
        left
    }

    /// Whether the record may have something to tell.
    pub fn has_notices(&self) -> bool {
        self.shared.activity.all().get(self.id()).is_some_and(|entry| entry.has_notices)
    }

    /// What was done to the sandbox that no result has told yet. Only one worker gets it.
    pub async fn take_notices(&self) -> Notices {
        if !self.has_notices() {
            return Notices::default();
        }
        self.shared.activity.with(self.id(), |entry| entry.has_notices = false);
        let take = |record: &mut SandboxRecord| Notices::from_iter(record.notices.drain(..));
        self.shared.records().update(self.id(), take).await
    }
}
