//! Makes, finds and removes containers, so that none runs under less than its policy.
//!
//! A replacement is named after the container that it replaces. So a request that still has the old id
//! finds it, and a worker that dies half-way loses nothing.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::{
    Container, Limits, POLL_INTERVAL, Sandboxes, Shortfall, Toolbox, fresh_name, workspace,
};
use crate::error::{Error, Result};
use crate::policy::Gap;
use crate::providers::{Access, Attached, Sandbox, cancellable, tightened};
use crate::text;

/// How long another worker's replacement of the same container is waited for.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// What Docker and Kubernetes each do in their own way.
#[async_trait]
pub trait Lifecycle: Sync {
    /// How long a container whose runner answers is trusted not to have been loosened.
    const TRUSTED_FOR: Duration;

    fn sandboxes(&self) -> &Sandboxes;

    /// Text that differs between principals who must not share a runner.
    fn identity(&self, access: &Access) -> Result<String>;

    /// Makes a container. One that fails or is cancelled leaves nothing behind.
    async fn make(
        &self,
        name: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Arc<dyn Container>>;

    /// Finds a container by its id or its name, starts it, and tightens what can be tightened in place.
    /// May be dropped at any await.
    async fn inspect(&self, id: &str, access: &Access, limits: &Limits) -> Result<Inspected>;

    /// Removes a container by its id or its name, and says whether it was there.
    async fn remove(&self, id: &str) -> Result<bool>;
}

/// A running container, compared with its limits.
pub struct Inspected {
    pub container: Arc<dyn Container>,
    /// Whether it is a sandbox, and so may be changed or replaced.
    pub is_ours: bool,
    pub tightened: Vec<Shortfall>,
    /// What it still falls short of.
    pub unmet: Vec<Shortfall>,
    /// Whether only a new container can meet that.
    pub needs_replacing: bool,
    /// Whether its workspace was in memory, and was lost when it stopped.
    pub has_lost_files: bool,
}

fn successor(id: &str) -> String {
    format!("ak-sandbox-{}", hex::encode(Sha256::digest(id)).chars().take(16).collect::<String>())
}

pub async fn create<L: Lifecycle>(
    provider: &L,
    access: &Access,
    cancel: &CancellationToken,
) -> Result<Arc<dyn Sandbox>> {
    let (sandboxes, identity) = (provider.sandboxes(), provider.identity(access)?);
    let container = provider.make(&fresh_name(), access, cancel).await?;
    sandboxes.trust(container.id(), Limits::new(&sandboxes.settings, &access.policy));
    Ok(sandboxes.open(container, &identity, &access.policy))
}

pub async fn attach<L: Lifecycle>(
    provider: &L,
    id: &str,
    access: &Access,
    cancel: &CancellationToken,
) -> Result<Attached> {
    let (sandboxes, identity) = (provider.sandboxes(), provider.identity(access)?);
    let limits = Limits::new(&sandboxes.settings, &access.policy);
    if sandboxes.is_trusted(id, &limits, L::TRUSTED_FOR)
        && let Some(sandbox) = cancel
            .run_until_cancelled(sandboxes.resume(id, &identity, &access.policy))
            .await
            .flatten()
    {
        return Ok(sandbox.into());
    }
    let found = cancellable(cancel, find(provider, id, access, &limits)).await?;
    let Inspected { mut container, unmet, .. } = found;
    let mut notices = Vec::from_iter(found.has_lost_files.then(|| {
        "the sandbox had stopped, and was started again; its workspace was in memory, so its files and packages are gone".to_owned()
    }));
    let mut gap = None;
    if found.is_ours && found.needs_replacing {
        container = replace(provider, container, access, cancel).await?;
        notices.push(format!(
            "the sandbox was replaced to meet the profile's policy ({}); its workspace was carried over, but its \
             processes and whatever was installed elsewhere are gone, so install packages again",
            Shortfall::list(&[found.tightened, unmet].concat())
        ));
    } else if !unmet.is_empty() {
        gap = Some(Gap {
            problem: format!(
                "'{}' is looser than the profile's policy ({})",
                text::name(id),
                Shortfall::list(&unmet)
            ),
            remedy: if found.is_ours {
                "use an engine that supports those limits"
            } else {
                "it is not ours to change, so give it those limits or relax the policy"
            },
        });
    } else if !found.tightened.is_empty() {
        notices.push(tightened(&Shortfall::list(&found.tightened)));
    }
    if gap.is_none() {
        sandboxes.trust(container.id(), limits);
    }
    let notice = (!notices.is_empty()).then(|| notices.join("; "));
    Ok(Attached { sandbox: sandboxes.open(container, &identity, &access.policy), notice, gap })
}

/// Container `id`, or if that is gone, the one that has replaced it.
async fn find(
    provider: &impl Lifecycle,
    id: &str,
    access: &Access,
    limits: &Limits,
) -> Result<Inspected> {
    match provider.inspect(id, access, limits).await {
        Err(gone @ Error::Gone(_)) if provider.sandboxes().settings.attach_to().is_none() => {
            match provider.inspect(&successor(id), access, limits).await {
                Err(Error::Gone(_)) => Err(gone),
                found => found,
            }
        }
        found => found,
    }
}

async fn replace(
    provider: &impl Lifecycle,
    old: Arc<dyn Container>,
    access: &Access,
    cancel: &CancellationToken,
) -> Result<Arc<dyn Container>> {
    let (name, toolbox) =
        (successor(old.id()), Toolbox::for_settings(&provider.sandboxes().settings));
    let limits = Limits::new(&provider.sandboxes().settings, &access.policy);
    let by_another = async {
        // Another worker may be making it now. It removes the old container once the copy is whole.
        let Ok(found) = provider.inspect(&name, access, &limits).await else { return Ok(None) };
        let is_replaced = async {
            while !matches!(old.check().await, Err(Error::Gone(_))) {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let is_replaced = tokio::time::timeout(RIVAL_TIMEOUT, is_replaced).await.is_ok();
        match is_replaced {
            true if !found.unmet.is_empty() => Err(Error::Provision(
                "another worker has just replaced the sandbox; try again".into(),
            )),
            _ => Ok(is_replaced.then_some(found.container)),
        }
    };
    if let Some(new) = cancellable(cancel, by_another).await? {
        return Ok(new);
    }
    // An attempt that was cut short may have left one.
    provider.remove(&name).await?;
    let new = provider.make(&name, access, cancel).await?;
    if let Err(error) =
        cancellable(cancel, workspace::copy(old.as_ref(), new.as_ref(), &toolbox)).await
    {
        provider.remove(&name).await?;
        return Err(match error {
            Error::Cancelled | Error::Gone(_) => error,
            error => Error::Policy(format!(
                "the sandbox is looser than the profile's policy, and its workspace could not be carried over to a new one \
                 ({error}); its files are kept, so raise workspace_mb or memory_mb if they do not fit, or destroy the sandbox session"
            )),
        });
    }
    if new.check().await.is_err() {
        return Err(Error::Provision("the sandbox's replacement stopped before it took over; its files are kept, so try again".into()));
    }
    provider.sandboxes().forget(old.id());
    // If this fails, the next attach finds either the old container or the new one whole.
    provider.remove(old.id()).await?;
    Ok(new)
}

pub async fn destroy(provider: &impl Lifecycle, id: &str) -> Result<()> {
    provider.sandboxes().forget(id);
    if provider.sandboxes().settings.attach_to().is_none() && !provider.remove(id).await? {
        provider.remove(&successor(id)).await?;
    }
    Ok(())
}
