//! Replaces a container that cannot be tightened in place, one worker at a time.
//!
//! A replacement is named after the container that it replaces. So a request that still has the old id
//! finds it, and only one worker can make it. That worker keeps the old container's stamp fresh, which tells
//! the others that it is alive. The old container goes last, so a worker that dies half-way loses nothing.

use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::lifecycle::Lifecycle;
use super::{Container, Limits, workspace};
use crate::error::{Error, ErrorCode, Result};
use crate::providers::{Access, cancellable};

const HEARTBEAT: Duration = Duration::from_secs(2);
/// A worker that has left no sign of life for this long is taken to have died.
const RIVAL_SILENCE: Duration = Duration::from_secs(10);
/// Above the time that a start and a copy may take.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(600);
const RIVAL_POLL: Duration = Duration::from_millis(250);

/// The name of the container that replaces container `id`.
pub(super) fn successor(id: &str) -> String {
    format!("ak-sandbox-{}", hex::encode(Sha256::digest(id)).chars().take(16).collect::<String>())
}

/// Gives the container that has taken the place of `old`, whichever worker made it.
pub(super) async fn replace(
    provider: &impl Lifecycle,
    old: &dyn Container,
    access: &Access,
    cancel: &CancellationToken,
) -> Result<Arc<dyn Container>> {
    let name = successor(old.id());
    let sandboxes = provider.sandboxes();
    let deadline = Instant::now() + RIVAL_TIMEOUT;
    while Instant::now() < deadline {
        let heartbeat = async {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                sandboxes.touch_stamp(old).await;
            }
        };
        let made = tokio::select! {
            made = make_from(provider, old, &name, access, cancel) => made?,
            never = heartbeat => never,
        };
        if let Some(new) = made {
            return Ok(new);
        } else if cancellable(cancel, wait_for_rival(provider, old, deadline)).await? {
            let limits = Limits::new(&sandboxes.settings, &access.policy);
            let found = cancellable(cancel, provider.inspect(&name, access, &limits)).await?;
            return if found.unmet.is_empty() { Ok(found.container) } else { Err(busy()) };
        }
        provider.remove(&name).await?;
    }
    Err(busy())
}

fn busy() -> Error {
    ErrorCode::Replacing.error("another worker is replacing the sandbox").with_hint("try again")
}

async fn is_gone(container: &dyn Container) -> bool {
    matches!(container.check().await, Err(Error::Gone(_)))
}

/// Says whether the worker that holds the name has finished. If not, it has given up or died.
async fn wait_for_rival(
    provider: &impl Lifecycle,
    old: &dyn Container,
    deadline: Instant,
) -> Result<bool> {
    let mut next_look = Instant::now() + RIVAL_SILENCE;
    while !is_gone(old).await {
        if Instant::now() > deadline {
            return Err(busy());
        } else if Instant::now() > next_look {
            let stamp = provider.sandboxes().read_stamp(old).await.unwrap_or_default();
            if stamp.first().is_none_or(|age| *age > (RIVAL_SILENCE - HEARTBEAT).as_secs_f64()) {
                return Ok(is_gone(old).await);
            }
            next_look = Instant::now() + HEARTBEAT;
        }
        tokio::time::sleep(RIVAL_POLL).await;
    }
    Ok(true)
}

/// Makes container `name` with the workspace of `old`, and removes `old`. Gives `None` if the name is taken.
async fn make_from(
    provider: &impl Lifecycle,
    old: &dyn Container,
    name: &str,
    access: &Access,
    cancel: &CancellationToken,
) -> Result<Option<Arc<dyn Container>>> {
    // Only the old container's end may be `Gone`, since the host then starts afresh.
    let stopped = || {
        ErrorCode::Replacing
            .error("the sandbox's replacement stopped before it took over")
            .with_hint("its files are kept, so try again")
    };
    let new = match provider.make(name, access, cancel).await {
        Ok(Some(new)) => new,
        Err(Error::Gone(_)) => return Err(stopped()),
        other => return other,
    };
    let copy = workspace::copy(old, new.as_ref(), &provider.sandboxes().settings);
    let copied = cancellable(cancel, copy).await;
    let state = new.check().await;
    if copied.is_ok() && state.is_ok() {
        provider.sandboxes().forget(old.id());
        // If this fails, the next attach finds either the old container or the new one whole.
        provider.remove(old.id()).await?;
        return Ok(Some(new));
    }
    provider.remove(name).await?;
    Err(match copied {
        Err(Error::Cancelled) => Error::Cancelled,
        _ if is_gone(old).await => ErrorCode::Gone.error("the sandbox was removed"),
        Ok(()) | Err(Error::Gone(_)) => stopped(),
        Err(error) => ErrorCode::NotReplaced.error(format!("the sandbox is looser than the profile's policy, and its workspace could not be carried over to a new one ({error})")).with_hint("its files are kept, so raise workspace_mb or memory_mb if they do not fit, or destroy the sandbox session"),
    })
}
