//! A secret's value, which only the worker has.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::Instant;

use crate::config::Secret;
use crate::sync::lock;

/// How long the answer of a command or of the host's manager is used, and how long its failure is.
const MAX_AGE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(1);
/// Values that were replaced may still be valid, so replies are searched for this many.
const MAX_REMEMBERED: usize = 4;
const MAX_BYTES: usize = 16 * 1024;

/// The host's `SecretManager`.
#[async_trait]
pub trait SecretManager: Send + Sync {
    /// The value at `key`, which is empty if there is none. The error says what failed, and has no value in it.
    async fn get(&self, key: &str) -> Result<String, String>;
}

/// Where one secret's value comes from, and what that has given.
pub(super) struct Source {
    config: Secret,
    manager: Arc<dyn SecretManager>,
    /// The lock makes requests that come together share one reading.
    last: tokio::sync::Mutex<Option<(Result<Bytes, String>, Instant)>>,
    /// The newest first.
    seen: Mutex<VecDeque<Bytes>>,
}

impl Source {
    pub fn new(config: Secret, manager: Arc<dyn SecretManager>) -> Self {
        Self { config, manager, last: Default::default(), seen: Mutex::default() }
    }

    /// The value as it is now. The error does not name the variable or the key, which may be the value by mistake.
    pub async fn get(&self) -> Result<Bytes, String> {
        let mut last = self.last.lock().await;
        last.take_if(|(read, since)| {
            self.config.from_env.is_some()
                || since.elapsed() > if read.is_ok() { MAX_AGE } else { PAUSE }
        });
        if let Some((read, _)) = last.as_ref() {
            return read.clone();
        }
        let read = self.read().await;
        let mut seen = lock(&self.seen);
        if let Some(value) = read.as_ref().ok().filter(|value| seen.front() != Some(value)) {
            seen.retain(|earlier| earlier != value);
            seen.push_front(value.clone());
            seen.truncate(MAX_REMEMBERED);
        }
        last.insert((read, Instant::now())).0.clone()
    }

    /// Has the next request read it again, since a host has refused it.
    pub fn doubt(&self) {
        drop(self.last.try_lock().map(|mut last| last.take()));
    }

    /// The values that it has had of late.
    pub fn seen(&self) -> VecDeque<Bytes> {
        lock(&self.seen).clone()
    }

    async fn read(&self) -> Result<Bytes, String> {
        let Secret { from_env, from_secret, from_command, .. } = &self.config;
        let (key, value) = match (from_env, from_secret) {
            (Some(name), _) => ("from_env", Ok(std::env::var(name).unwrap_or_default().into())),
            (_, Some(key)) => ("from_secret", self.manager.get(key).await.map(Vec::from)),
            _ => {
                let argv = from_command.as_deref().unwrap_or_default();
                ("from_command", crate::credential_command::run(argv).await)
            }
        };
        match value.map_err(|how| format!("its {key} {how}"))?.trim_ascii() {
            [] => Err(format!("its {key} names nothing that is set in the worker")),
            value if value.len() > MAX_BYTES || value.iter().any(u8::is_ascii_control) => {
                Err("it is not one line of up to 16 KiB, so no header can hold it".into())
            }
            value => Ok(Bytes::copy_from_slice(value)),
        }
    }
}
