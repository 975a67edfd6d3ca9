//! What this worker knows of each sandbox: whether it is in use, and what its agent has yet to be told.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::egress::Route;

/// Past this, the idle ones are forgotten. That only makes the next search for idle sandboxes slower.
const MAX_SANDBOXES: usize = 20_000;

#[derive(Default)]
pub(super) struct Entry {
    calls: usize,
    /// When this worker last used it.
    pub used: Option<Instant>,
    /// When anyone is last known to have used it, or it was first found in a state that tells nothing.
    pub active: Option<Instant>,
    pub notice: Option<String>,
    /// The specs that an approver has approved for it, by ecosystem.
    pub approved: HashMap<&'static str, indexmap::IndexSet<String>>,
    /// Its egress proxy, under an allowlist.
    pub route: Option<Arc<Route>>,
    /// Whether it lost its preinstalled packages, and their install was cancelled.
    pub lacks_preinstall: bool,
    /// Whether the operator has been warned that it is looser than its policy.
    pub is_warned_of: bool,
    /// Whether its removal has failed and is being tried again.
    pub is_doomed: bool,
}

impl Entry {
    /// Whether this worker is using it, or has within `period`.
    pub fn was_used_within(&self, period: Duration) -> bool {
        self.calls > 0 || self.used.is_some_and(|since| since.elapsed() < period)
    }

    /// Whether it may have been idle for `period`.
    pub fn may_be_idle(&self, period: Duration) -> bool {
        self.calls == 0 && self.used.max(self.active).is_none_or(|since| since.elapsed() >= period)
    }
}

#[derive(Default)]
pub(super) struct Activity(Mutex<HashMap<String, Entry>>);

/// The sandbox is in use until this is dropped.
pub(super) struct InUse(Arc<Activity>, String);

impl Activity {
    pub fn all(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn with<T>(&self, id: &str, action: impl FnOnce(&mut Entry) -> T) -> T {
        let mut all = self.all();
        if all.len() >= MAX_SANDBOXES {
            all.retain(|_, entry| entry.calls > 0 || entry.is_doomed);
        }
        action(all.entry(id.to_owned()).or_default())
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
