//! Makes, finds and removes containers, so that none runs under less than its policy.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::replace::{replace, successor};
use super::{Container, Limits, Sandboxes, Shortfall, fresh_name};
use crate::error::{Error, ErrorCode, Result};
use crate::notice::{Code, Notice, Notices};
use crate::policy::Gap;
use crate::providers::{Access, Attached, Sandbox, cancellable, tightened};
use crate::text;

/// How long after its runner was last heard a container counts as there, where a stream can die in silence.
const SURE_TO_EXIST: Duration = Duration::from_millis(500);

/// What each backend does in its own way.
#[async_trait]
pub trait Lifecycle: Sync {
    /// Whether its streams stay on this machine, so that a container's end is sure to close them.
    fn is_local(&self) -> bool {
        false
    }

    /// How long a container whose runner answers is trusted not to have been loosened.
    fn trusted_for(&self, id: &str) -> Duration;

    fn sandboxes(&self) -> &Sandboxes;

    /// Text that differs between principals who must not share a runner.
    fn identity(&self, access: &Access) -> Result<String>;

    /// Makes a container, unless its name is taken. One that fails or is cancelled leaves nothing behind.
    async fn make(
        &self,
        name: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Option<Arc<dyn Container>>>;

    /// Finds a container by its id or its name, starts it, and tightens what can be tightened in place.
    /// May be dropped at any await.
    async fn inspect(&self, id: &str, access: &Access, limits: &Limits) -> Result<Inspected>;

    /// Removes a container by its id or its name, and says whether it was there.
    async fn remove(&self, id: &str) -> Result<bool>;
}

/// A container, compared with its limits. It is running, unless it is about to be refused.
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
    /// What else the agent should know of it.
    pub notice: Option<Notice>,
}

pub async fn create<L: Lifecycle>(
    provider: &L,
    access: &Access,
    cancel: &CancellationToken,
) -> Result<Arc<dyn Sandbox>> {
    let sandboxes = provider.sandboxes();
    let identity = provider.identity(access)?;
    let container = provider.make(&fresh_name(), access, cancel).await?.ok_or_else(|| {
        ErrorCode::NotStarted.error("the new sandbox's name was taken").with_hint("try again")
    })?;
    sandboxes.trust(container.id(), Limits::new(&sandboxes.settings, &access.policy));
    Ok(sandboxes.open(container, &identity, &access.policy))
}

pub fn attach_now<L: Lifecycle>(
    provider: &L,
    id: &str,
    access: &Access,
) -> Option<Arc<dyn Sandbox>> {
    let sandboxes = provider.sandboxes();
    let identity = provider.identity(access).ok()?;
    let limits = Limits::new(&sandboxes.settings, &access.policy);
    let quiet = if provider.is_local() { Duration::MAX } else { SURE_TO_EXIST };
    sandboxes
        .is_trusted(id, &limits, provider.trusted_for(id))
        .then(|| sandboxes.resume_now(id, &identity, &access.policy, quiet))?
}

pub async fn attach<L: Lifecycle>(
    provider: &L,
    id: &str,
    access: &Access,
    cancel: &CancellationToken,
) -> Result<Attached> {
    let sandboxes = provider.sandboxes();
    let identity = provider.identity(access)?;
    let limits = Limits::new(&sandboxes.settings, &access.policy);
    if sandboxes.is_trusted(id, &limits, provider.trusted_for(id))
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
        Code::FilesLost.saying("the sandbox had stopped, and was started again; its workspace was in memory, so its files and packages are gone")
    }));
    let mut gap = None;
    let has_lost_packages = found.has_lost_files || (found.is_ours && found.needs_replacing);
    if found.is_ours && found.needs_replacing {
        container = replace(provider, container.as_ref(), access, cancel).await?;
        notices.push(Code::Replaced.saying(format!(
            "the sandbox was replaced to meet the profile's policy ({}); its workspace was carried over, but its {}",
            Shortfall::list(&[found.tightened, unmet].concat()),
            match sandboxes.settings.package_registries.is_empty() {
                true => "processes and whatever was installed elsewhere are gone, so install packages again",
                false => "processes and its other files are gone",
            }
        )));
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
    notices.extend(found.notice);
    if gap.is_none() {
        sandboxes.trust(container.id(), limits);
    }
    Ok(Attached {
        sandbox: sandboxes.open(container, &identity, &access.policy),
        notices: Notices::from_iter(notices),
        gap,
        has_lost_packages,
    })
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

pub async fn destroy(provider: &impl Lifecycle, id: &str) -> Result<()> {
    provider.sandboxes().forget(id);
    if provider.sandboxes().settings.attach_to().is_none() && !provider.remove(id).await? {
        provider.remove(&successor(id)).await?;
    }
    Ok(())
}
