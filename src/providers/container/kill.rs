//! Runs the killer in a container, by an exec of its own.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{ContainerSandbox, POLL_INTERVAL, run_helper};
use crate::error::{Error, Result};
use crate::exec::{KILL_TIMEOUT, Kill, Marker};

/// How long after a kill the call's own stream may take to end.
const EXIT_TIMEOUT: Duration = Duration::from_millis(700);
/// A new attempt starts only with this much of the bound left, so that the reason can be told.
const ATTEMPT_ALLOWANCE: Duration = Duration::from_millis(1500);

pub(super) async fn once(
    sandbox: &ContainerSandbox,
    markers: &[Marker],
    as_root: bool,
) -> Result<()> {
    let _turn = sandbox.turn_to_kill().await;
    run_helper(sandbox.container.as_ref(), sandbox.toolbox.kill(markers), as_root).await
}

/// Tries until the killer succeeds and any `stream_end` has come, or the bound is nearly spent.
pub(super) async fn until_confirmed(
    sandbox: &ContainerSandbox,
    markers: &[Marker],
    began: Instant,
    stream_end: Option<&CancellationToken>,
) -> Kill {
    if !sandbox.is_owned() {
        return Kill::Unconfirmed("processes are never killed in an attach_to target".into());
    }
    // Root can kill any user's processes, but only their own user can read their environment.
    // A hardened container leaves root no such power.
    let mut as_root = !sandbox.settings().hardened;
    loop {
        let reason = match (once(sandbox, markers, as_root).await, stream_end) {
            (Err(Error::Gone(_)), _) | (Ok(()), None) => return Kill::Confirmed,
            (Err(error), _) => format!("the killer failed: {error}"),
            (Ok(()), Some(end)) => {
                match tokio::time::timeout(EXIT_TIMEOUT, end.cancelled()).await {
                    Ok(()) => return Kill::Confirmed,
                    Err(_) => "a process still holds the call's output".into(),
                }
            }
        };
        if began.elapsed() + ATTEMPT_ALLOWANCE > KILL_TIMEOUT {
            return Kill::Unconfirmed(reason + &sandbox.memory_as_cause());
        }
        as_root = !as_root;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
