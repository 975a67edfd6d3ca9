//! Which sandbox a sandbox session has. A request can carry a stale id, or none, since its caller may not have seen the
//! previous call end.

use std::sync::{Mutex, MutexGuard};

use async_trait::async_trait;
use indexmap::IndexMap;

use super::SandboxSession;
use crate::error::Result;
use crate::sync::lock;

const MAX_REMEMBERED: usize = 10_000;

/// Remembers sandboxes by their sessions' keys.
#[async_trait]
pub trait Bindings: Send + Sync {
    /// The sandbox of session `key`, given that the request says it is `claimed`.
    async fn find(&self, key: &str, claimed: Option<&str>) -> Result<Option<String>>;

    /// Notes the session's sandbox, which has taken the place of `replaced`, or that it has none.
    /// It is not idle for the next `busy_for` seconds.
    async fn record(
        &self,
        session: &SandboxSession,
        replaced: Option<&str>,
        busy_for: f64,
    ) -> Result<()>;
}

/// For a worker in the agent's process. Only recent sessions matter, so old ones are dropped.
#[derive(Default)]
pub struct MemoryBindings(Mutex<IndexMap<String, Binding>>);

struct Binding {
    current: String,
    replaced: Option<String>,
}

impl MemoryBindings {
    fn all(&self) -> MutexGuard<'_, IndexMap<String, Binding>> {
        lock(&self.0)
    }
}

#[async_trait]
impl Bindings for MemoryBindings {
    /// The request is trusted unless it is known to be behind, since another process may have moved on.
    async fn find(&self, key: &str, claimed: Option<&str>) -> Result<Option<String>> {
        let all = self.all();
        let known =
            all.get(key).filter(|known| claimed.is_none() || claimed == known.replaced.as_deref());
        Ok(known.map(|known| known.current.as_str()).or(claimed).map(String::from))
    }

    async fn record(&self, session: &SandboxSession, replaced: Option<&str>, _: f64) -> Result<()> {
        let mut all = self.all();
        let earlier = all.shift_remove(&session.key).and_then(|earlier| earlier.replaced);
        if let Some(current) = session.sandbox_id.clone() {
            all.insert(
                session.key.clone(),
                Binding { current, replaced: replaced.map(String::from).or(earlier) },
            );
        }
        if all.len() > MAX_REMEMBERED {
            all.drain(..MAX_REMEMBERED / 10);
        }
        Ok(())
    }
}
