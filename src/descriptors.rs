//! The worker's open files, which all of its sandboxes, its installs and the application draw on.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{ErrorCode, Result};

/// Child processes inherit the limit, and old programs try every number below it as they start another.
const WANTED_LIMIT: u64 = 65_536;
/// A channel takes up to five descriptors, so channels get under a third of the limit.
const LIMIT_A_CHANNEL: u64 = 16;

static OPEN_CHANNELS: AtomicU64 = AtomicU64::new(0);

fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the soft limit, which is 1,024 on most machines, as far as the hard one lets it.
pub fn raise_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = WANTED_LIMIT.min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < wanted) {
        // If this fails, the lower limit is kept to.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

fn exhausted() -> String {
    format!(
        "the worker has nearly used up its limit of {} open files; try again later, or ask the operator to raise \
         the hard limit (ulimit -Hn, or LimitNOFILE under systemd)",
        limit()
    )
}

/// The cause and the remedy, if `error` came of having no descriptor left.
pub fn shortage(error: &io::Error) -> Option<String> {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE)).then(exhausted)
}

/// Fails if new work would take the last fifth of the limit, which is left to work in hand and to the application.
pub fn require_room() -> Result<()> {
    // The lowest free number would be cheaper to learn, but channels that close leave holes below the count.
    let open = match std::fs::read_dir("/dev/fd") {
        Ok(descriptors) => descriptors.count() as u64,
        Err(error) => {
            return shortage(&error)
                .map_or(Ok(()), |cause| Err(ErrorCode::NoDescriptors.error(cause)));
        }
    };
    if open > limit() / 5 * 4 { Err(ErrorCode::NoDescriptors.error(exhausted())) } else { Ok(()) }
}

/// Counts one channel to a sandbox for as long as it is held.
pub struct ChannelCount(());

impl Default for ChannelCount {
    fn default() -> Self {
        OPEN_CHANNELS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for ChannelCount {
    fn drop(&mut self) {
        OPEN_CHANNELS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Whether the worker has more channels than its limit leaves room for, so that an idle one should be closed.
pub fn has_excess_channels() -> bool {
    OPEN_CHANNELS.load(Ordering::Relaxed) > limit() / LIMIT_A_CHANNEL
}
