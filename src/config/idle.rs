//! When a sandbox has been idle for too long. Everything that removes or resets one asks here.

use std::time::Duration;

/// Added for whoever searches for idle sandboxes, so that the agent's side, which says why a sandbox was reset, knows first.
const SEARCH_MARGIN: Duration = Duration::from_secs(2);
const SEARCH_INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// A profile's `idle_timeout`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct IdleLimit(Option<Duration>);

impl IdleLimit {
    /// With 0 or less, nothing expires.
    pub fn new(seconds: i64) -> Self {
        Self(u64::try_from(seconds).ok().filter(|seconds| *seconds > 0).map(Duration::from_secs))
    }

    /// Its length, unless nothing expires.
    pub fn length(self) -> Option<Duration> {
        self.0
    }

    /// Its seconds as they are stored, where 0 is none.
    pub fn seconds(self) -> u64 {
        self.0.map_or(0, |length| length.as_secs())
    }

    /// Whether a sandbox that has had no call for `idle` has expired.
    pub fn has_passed(self, idle: Duration) -> bool {
        self.0.is_some_and(|length| idle > length)
    }

    /// The limit that a search for idle sandboxes goes by.
    pub fn for_search(self) -> Self {
        Self(self.0.map(|length| length + SEARCH_MARGIN))
    }

    /// The time between those searches. With no limit they go on, for strays.
    pub fn search_interval(self) -> Duration {
        let (shortest, longest) = SEARCH_INTERVALS;
        self.0.map_or(longest, |length| (length / 4).clamp(shortest, longest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_removes_only_what_the_agents_side_already_takes_for_idle() {
        let limit = IdleLimit::new(60);
        let idle = Duration::from_secs;

        assert!(!limit.has_passed(idle(60)) && limit.has_passed(idle(61)));
        assert!(
            !limit.for_search().has_passed(idle(61)) && limit.for_search().has_passed(idle(63))
        );
    }

    #[test]
    fn with_no_limit_nothing_expires() {
        for seconds in [0, -1] {
            assert!(!IdleLimit::new(seconds).for_search().has_passed(Duration::MAX));
        }
    }
}
