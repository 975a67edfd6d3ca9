//! The channels between calls. Each belongs to one sandbox and one identity.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::channel::{Channel, Health};
use crate::config::Settings;
use crate::descriptors;
use crate::exec::Marker;
use crate::sync::lock;

const EXPIRY_INTERVAL: Duration = Duration::from_millis(500);

/// A sandbox's id, and who is reaching it.
pub type Key = (String, String);

/// What is known of the runner in one sandbox, which is reached through a `C`.
pub enum Slot<C> {
    /// It is waiting for a command.
    Idle(Box<Channel>, C),
    /// A runner with this mark must be killed before the next starts.
    Stuck(Marker),
    /// The container cannot run one, so it is not tried again for a while.
    Unavailable,
}

type Slots<C> = Mutex<HashMap<Key, (Slot<C>, Instant)>>;

/// Keeps channels open between calls.
pub struct ChannelPool<C> {
    slots: Arc<Slots<C>>,
    idle_timeout: Duration,
    max_age: Duration,
}

impl<C: Clone + Send + 'static> ChannelPool<C> {
    /// An empty pool with the time limits of `settings`.
    pub fn new(settings: &Settings) -> Self {
        let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        Self {
            slots: Arc::default(),
            idle_timeout: seconds(settings.runner_idle_timeout),
            max_age: seconds(settings.runner_max_age),
        }
    }

    /// Takes what is known of `key`. A channel has just been checked, and is the caller's alone.
    pub async fn take(&self, key: &Key) -> Option<Slot<C>> {
        let (slot, _) = {
            let mut slots = lock(&self.slots);
            match slots.get(key).filter(|(_, expiry)| Instant::now() < *expiry)? {
                (Slot::Unavailable, _) => return Some(Slot::Unavailable),
                _ => slots.remove(key)?,
            }
        };
        let Slot::Idle(mut channel, container) = slot else { return Some(slot) };
        match channel.health().await {
            Health::Alive => Some(Slot::Idle(channel, container)),
            Health::Closed => None,
            Health::Stuck => Some(Slot::Stuck(channel.marker.clone())),
        }
    }

    /// Whether anything is kept for `key`.
    pub fn has(&self, key: &Key) -> bool {
        lock(&self.slots).contains_key(key)
    }

    /// Keeps `slot` until it expires.
    pub fn put(&self, key: Key, slot: Slot<C>) {
        let expiry = match &slot {
            // The age bounds how long access that was revoked goes on.
            Slot::Idle(channel, _) => {
                (Instant::now() + self.idle_timeout).min(channel.opened + self.max_age)
            }
            _ => Instant::now() + self.max_age,
        };
        let mut slots = lock(&self.slots);
        slots.insert(key, (slot, expiry));
        if descriptors::has_excess_channels() {
            let idle = slots.iter().filter(|(_, (slot, _))| matches!(slot, Slot::Idle(..)));
            let oldest = idle.min_by_key(|(_, (_, expiry))| *expiry).map(|(key, _)| key.clone());
            oldest.and_then(|key| slots.remove(&key));
        }
        // The expiry task's weak reference is also the sign that one is running.
        if Arc::weak_count(&self.slots) == 0 {
            let slots = Arc::downgrade(&self.slots);
            tokio::spawn(async move {
                while slots
                    .upgrade()
                    .map(|slots| lock(&slots).retain(|_, (_, expiry)| Instant::now() < *expiry))
                    .is_some()
                {
                    tokio::time::sleep(EXPIRY_INTERVAL).await;
                }
            });
        }
    }

    /// The container of `key` if its runner is alive, which shows more than an API call would.
    pub async fn live_sandbox(&self, key: &Key) -> Option<C> {
        let slot = self.take(key).await?;
        let container =
            if let Slot::Idle(_, container) = &slot { Some(container.clone()) } else { None };
        if !matches!(slot, Slot::Unavailable) {
            self.put(key.clone(), slot);
        }
        container
    }

    /// The container of `key` if its channel is open, and has been heard from within `quiet`. It sends no ping.
    pub fn open_sandbox(&self, key: &Key, quiet: Duration) -> Option<C> {
        let mut slots = lock(&self.slots);
        match slots.get_mut(key).filter(|(_, expiry)| Instant::now() < *expiry)? {
            (Slot::Idle(channel, container), _) => {
                channel.seems_alive(quiet).then(|| container.clone())
            }
            _ => None,
        }
    }

    /// Closes every identity's channel to a sandbox.
    pub fn forget(&self, id: &str) {
        lock(&self.slots).retain(|(sandbox, _), _| sandbox != id);
    }
}
