//! The connections that failed, for the result of the call that made them.

use std::sync::{Mutex, MutexGuard};

use indexmap::IndexMap;

use crate::notice::{Code, Notices};
use crate::sync::lock;

const MAX_KEPT: usize = 64;
const MAX_SHOWN: usize = 4;

#[derive(Default)]
struct State {
    /// Each text, with the number of the last time that it came up.
    texts: IndexMap<String, u64>,
    count: u64,
    told: u64,
}

/// What a sandbox's agent has yet to be told. What a background process met waits for the next call.
#[derive(Default)]
pub struct FailedConnections(Mutex<State>);

impl FailedConnections {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// Keeps `text` for the next result.
    pub fn add(&self, text: String) {
        let mut state = self.state();
        state.count += 1;
        let number = state.count;
        state.texts.shift_remove(&text);
        state.texts.insert(text, number);
        if state.texts.len() > MAX_KEPT {
            state.texts.shift_remove_index(0);
        }
    }

    /// Where a call that starts now begins, for [`Self::since`]. Calls that overlap are both told.
    pub fn mark(&self) -> u64 {
        self.state().told
    }

    /// The notices of those that came up after `mark`.
    pub fn since(&self, mark: u64) -> Notices {
        let mut state = self.state();
        state.told = state.count;
        let mut new =
            state.texts.iter().filter(|(_, number)| **number > mark).map(|(text, _)| text.as_str());
        let mut shown = Vec::from_iter(new.by_ref().take(MAX_SHOWN));
        shown.extend(new.next().map(|_| "more connections failed"));
        shown.into_iter().map(|text| Code::Egress.saying(text)).collect()
    }
}
