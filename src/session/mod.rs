//! A sandbox's life, for every provider of ours: check, acquire, run, record.
//!
//! [`Sessions`] acquires and removes a provider's sandboxes, and [`Session`] runs calls in one.

mod call;
mod handle;
mod install;
mod record;

pub use call::{Call, Caller, Outcome, Reply};
pub use handle::Session;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::config::{InstallPolicy, Policy, Settings};
use crate::error::{Error, Result};
use crate::gateway::{Budget, Gateway};
use crate::providers::{Access, Backend, Found, Parts, Provider};

/// One provider's sandboxes, and what they share.
pub struct Sessions {
    backend: &'static Backend,
    provider: Arc<dyn Provider>,
    settings: Arc<Settings>,
    gateway: Gateway,
}

impl Sessions {
    /// Builds a provider of `backend`. It reaches nothing until a sandbox is needed.
    pub fn new(backend: &'static Backend, parts: &Parts, budget: Arc<Budget>) -> Result<Self> {
        let settings = Arc::clone(&parts.settings);
        let gateway = Gateway::new(Arc::clone(&settings), budget)?;
        Ok(Self { backend, provider: (backend.build)(parts)?, settings, gateway })
    }

    /// Fails if [`Self::create`] would refuse `policy`.
    pub fn check_policy(&self, policy: &Policy) -> Result<()> {
        (self.backend.gaps)(policy).iter().try_for_each(|gap| gap.accept(policy))?;
        self.provider.check_policy(policy)
    }

    /// Makes a sandbox. One that fails or is cancelled leaves nothing behind.
    pub async fn create(
        self: Arc<Self>,
        access: Arc<Access>,
        cancel: &CancellationToken,
    ) -> Result<Session> {
        let sandbox = match self.settings.attach_to() {
            Some(target) => cancellable(cancel, self.provider.attach(target, &access)).await?,
            None => {
                self.check_policy(&access.policy)?;
                self.provider.create(&access, cancel).await?
            }
        };
        if cancel.is_cancelled() {
            // Nobody will learn its id.
            self.destroy(sandbox.id()).await?;
            return Err(Error::Cancelled);
        }
        Ok(Session::new(self, sandbox, access))
    }

    /// Finds a sandbox again.
    pub async fn attach(
        self: Arc<Self>,
        id: &str,
        access: Arc<Access>,
        cancel: &CancellationToken,
    ) -> Result<Session> {
        let sandbox = cancellable(cancel, self.provider.attach(id, &access)).await?;
        Ok(Session::new(self, sandbox, access))
    }

    /// Removes a sandbox. It cannot be cancelled, since half of it would be a leak.
    pub async fn destroy(&self, id: &str) -> Result<()> {
        self.provider.destroy(id).await
    }

    /// The sandboxes that carry this provider's labels.
    pub async fn list(&self, policy: &Policy, cancel: &CancellationToken) -> Result<Vec<Found>> {
        cancellable(cancel, self.provider.find(policy)).await
    }

    /// Fails unless the indexes of `ecosystem` can serve installs under `policy`. Returns what could not be checked.
    pub async fn probe_registry(
        &self,
        ecosystem: &str,
        policy: InstallPolicy,
        cancel: &CancellationToken,
    ) -> Result<Vec<String>> {
        cancellable(cancel, self.gateway.probe(ecosystem, policy)).await
    }
}

async fn cancellable<T>(
    cancel: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    cancel.run_until_cancelled(work).await.ok_or(Error::Cancelled)?
}
