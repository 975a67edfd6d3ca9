//! Lets the calls of one sandbox session take turns, and lets a destroy void those that wait.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::OwnedMutexGuard;

use crate::sync::lock;

#[derive(Default)]
struct Line {
    lock: Arc<tokio::sync::Mutex<()>>,
    tickets: usize,
    destroys_begun: u64,
    destroys_ended: u64,
}

/// First come, first served. A session with no call takes no memory.
#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<String, Line>>);

/// One call's place in its session's line.
pub(super) struct Ticket<'a> {
    turns: &'a Turns,
    key: String,
    is_destroy: bool,
    lock: Arc<tokio::sync::Mutex<()>>,
    /// The destroys that were over when it was taken.
    destroys_before: u64,
}

impl Turns {
    fn lines(&self) -> MutexGuard<'_, HashMap<String, Line>> {
        lock(&self.0)
    }

    pub fn enter(&self, key: &str, is_destroy: bool) -> Ticket<'_> {
        let mut lines = self.lines();
        let line = lines.entry(key.to_owned()).or_default();
        line.tickets += 1;
        line.destroys_begun += u64::from(is_destroy);
        Ticket {
            turns: self,
            key: key.to_owned(),
            is_destroy,
            lock: Arc::clone(&line.lock),
            destroys_before: line.destroys_ended,
        }
    }
}

impl Ticket<'_> {
    /// Waits for the calls ahead of it. The turn lasts until the guard is dropped.
    pub async fn turn(&self) -> OwnedMutexGuard<()> {
        Arc::clone(&self.lock).lock_owned().await
    }

    /// Whether a destroy of its session has run at any time since it was taken.
    pub fn is_void(&self) -> bool {
        self.turns
            .lines()
            .get(&self.key)
            .is_some_and(|line| line.destroys_begun > self.destroys_before)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut lines = self.turns.lines();
        if let Some(line) = lines.get_mut(&self.key) {
            line.destroys_ended += u64::from(self.is_destroy);
            line.tickets -= 1;
            if line.tickets == 0 {
                lines.remove(&self.key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destroy_voids_only_the_calls_of_its_session_that_overlap_it() {
        let turns = Turns::default();
        let before = turns.enter("a", false);
        let other = turns.enter("b", false);

        let destroy = turns.enter("a", true);
        let during = turns.enter("a", false);
        drop(destroy);
        let after = turns.enter("a", false);

        assert_eq!(
            [&before, &during, &after, &other].map(Ticket::is_void),
            [true, true, false, false]
        );
        drop((before, during, after, other));
        assert!(turns.lines().is_empty());
    }
}
