//! What only this worker knows of each sandbox: whether it is in use here, and its connections. The rest is in its record.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::egress::EgressRoute;
use super::recall::Recall;

use crate::config::IdleLimit;
use crate::sync::lock;

/// Past this, entries that hold nothing but old times are forgotten. A search for idle sandboxes drops those of the
/// ones that are gone, but a cloud's are never searched for.
const MAX_SANDBOXES: usize = 20_000;
/// Far above any idle limit that only this worker's memory of a use can keep.
const OLD: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub(super) struct SandboxActivity {
    calls: usize,
    /// When this worker last used it.
    pub used: Option<Instant>,
    /// When anyone is last known to have used it, or it was first found in a state that tells nothing.
    pub active: Option<Instant>,
    /// When this worker last looked at its record.
    pub record_seen: Option<Instant>,
    /// Whether that had anything to tell.
    pub has_notices: bool,
    /// The digest of that record's packages.
    pub packages: Option<u64>,
    /// What is known of its recalled packages.
    pub recall: Arc<tokio::sync::Mutex<Recall>>,
    /// Until when a job that this worker started may be running.
    pub jobs_until: Option<Instant>,
    /// Its egress proxy.
    pub route: Option<Arc<EgressRoute>>,
    /// Whether the operator has been warned that it is looser than its policy.
    pub is_warned_of: bool,
    /// Whether its removal has failed and is being tried again.
    pub removal_pending: bool,
}

impl SandboxActivity {
    /// Whether this worker is using it, or has within `period`.
    pub fn was_used_within(&self, period: Duration) -> bool {
        self.is_busy() || self.used.is_some_and(|since| since.elapsed() < period)
    }

    fn is_busy(&self) -> bool {
        self.calls > 0 || self.jobs_until.is_some_and(|until| Instant::now() < until)
    }

    fn matters(&self) -> bool {
        self.was_used_within(OLD) || self.removal_pending || self.route.is_some()
    }

    /// Whether it may have been idle past `limit`.
    pub fn may_be_idle(&self, limit: IdleLimit) -> bool {
        let idle = self.used.max(self.active).map_or(Duration::MAX, |since| since.elapsed());
        self.calls == 0 && limit.has_passed(idle)
    }
}

#[derive(Default)]
pub(super) struct Activity(Mutex<HashMap<String, SandboxActivity>>);

/// The sandbox is in use until this is dropped.
pub(super) struct InUse(Arc<Activity>, String);

impl Activity {
    pub fn all(&self) -> MutexGuard<'_, HashMap<String, SandboxActivity>> {
        lock(&self.0)
    }

    pub fn with<T>(&self, id: &str, action: impl FnOnce(&mut SandboxActivity) -> T) -> T {
        let mut all = self.all();
        // Only at each multiple, so that every new sandbox does not pay for a pass over a table that stays full.
        if all.len().is_multiple_of(MAX_SANDBOXES) && !all.contains_key(id) {
            all.retain(|_, entry| entry.matters());
        }
        action(all.entry(id.to_owned()).or_default())
    }

    /// Ends the route that has gone longest without a call, of those that carry no connection.
    pub fn close_idle_route(&self) {
        let mut all = self.all();
        let is_idle = |entry: &&mut SandboxActivity| {
            !entry.is_busy() && entry.route.as_ref().is_some_and(|route| route.proxy.is_idle())
        };
        if let Some(entry) = all.values_mut().filter(is_idle).min_by_key(|entry| entry.used) {
            entry.route = None;
        }
    }

    pub fn start_using(self: &Arc<Self>, id: &str) -> InUse {
        self.with(id, |entry| entry.calls += 1);
        InUse(Arc::clone(self), id.to_owned())
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        if let Some(entry) = self.0.all().get_mut(&self.1) {
            (entry.calls, entry.used) = (entry.calls.saturating_sub(1), Some(Instant::now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_keeps_what_is_in_use_or_to_be_removed_and_drops_empty_entries() {
        let activity = Arc::new(Activity::default());
        let _in_use = activity.start_using("used");
        activity.with("refused", |entry| entry.removal_pending = true);

        for number in 0..5 * MAX_SANDBOXES {
            activity.with(&number.to_string(), |_| ());
        }

        assert!(activity.all().len() < 2 * MAX_SANDBOXES);
        assert!(activity.with("used", |entry| entry.calls == 1));
        assert!(activity.with("refused", |entry| entry.removal_pending));
    }
}
