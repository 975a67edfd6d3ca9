//! What a provider remembers of its containers between calls, and how it opens a sandbox in one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::{Container, ContainerSandbox, Limits, Toolbox};
use crate::config::{Egress, Policy, Settings};
use crate::providers::Sandbox;
use crate::runner::ChannelPool;
use crate::sync::lock;

/// Far longer than a killer is waited for.
const KILLING_MEMORY: Duration = Duration::from_secs(600);
const MAX_TRUSTED: usize = 10_000;

/// What one provider's sandboxes have in common.
#[derive(Clone)]
pub struct Sandboxes {
    pub settings: Arc<Settings>,
    pub(super) pool: Arc<ChannelPool<Arc<dyn Container>>>,
    /// The limits that each container was last seen to meet, and when.
    trusted: Arc<Mutex<HashMap<String, (Limits, Instant)>>>,
    /// The containers whose calls leave no stamp, and that were given one lately.
    pub(super) stamped: moka::sync::Cache<String, Instant>,
    /// The lock of each container in which a killer has run lately.
    pub(super) killing: moka::sync::Cache<String, Arc<tokio::sync::Mutex<()>>>,
}

impl Sandboxes {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            pool: Arc::new(ChannelPool::new(&settings)),
            settings,
            trusted: Arc::default(),
            stamped: moka::sync::Cache::new(MAX_TRUSTED as u64),
            killing: moka::sync::Cache::builder().time_to_idle(KILLING_MEMORY).build(),
        }
    }

    fn trusted(&self) -> MutexGuard<'_, HashMap<String, (Limits, Instant)>> {
        lock(&self.trusted)
    }

    /// Notes that container `id` has just been seen to meet `limits`.
    pub fn trust(&self, id: &str, limits: Limits) {
        let mut trusted = self.trusted();
        if trusted.len() >= MAX_TRUSTED {
            trusted.clear();
        }
        trusted.insert(id.to_owned(), (limits, Instant::now()));
    }

    /// Whether container `id` was seen to meet `limits` within the last `period`.
    pub fn is_trusted(&self, id: &str, limits: &Limits, period: Duration) -> bool {
        self.trusted().get(id).is_some_and(|(met, since)| met == limits && since.elapsed() < period)
    }

    /// The sandbox in `container`, which `identity` is reaching.
    pub fn open(
        &self,
        container: Arc<dyn Container>,
        identity: &str,
        policy: &Policy,
    ) -> Arc<dyn Sandbox> {
        Arc::new(ContainerSandbox {
            key: (container.id().to_owned(), identity.to_owned()),
            container,
            toolbox: Toolbox::for_settings(&self.settings),
            shared: self.clone(),
            memory_mb: policy.memory_mb,
            is_sealed: policy.network_egress != Egress::Allow && !policy.uses_proxy(&self.settings),
            env: Vec::new(),
        })
    }

    /// Sandbox `id`, if `identity` has a runner in it that answers.
    pub async fn resume(
        &self,
        id: &str,
        identity: &str,
        policy: &Policy,
    ) -> Option<Arc<dyn Sandbox>> {
        let container = self.pool.live_sandbox(&(id.to_owned(), identity.to_owned())).await?;
        Some(self.open(container, identity, policy))
    }

    /// Sandbox `id`, if `identity` has a runner in it that has been heard from within `quiet`.
    pub fn resume_now(
        &self,
        id: &str,
        identity: &str,
        policy: &Policy,
        quiet: Duration,
    ) -> Option<Arc<dyn Sandbox>> {
        let container = self.pool.open_sandbox(&(id.to_owned(), identity.to_owned()), quiet)?;
        Some(self.open(container, identity, policy))
    }

    pub fn forget(&self, id: &str) {
        self.pool.forget(id);
        self.trusted().remove(id);
    }
}
