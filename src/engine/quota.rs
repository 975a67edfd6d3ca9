//! Counts the sandboxes that this worker has served to each conversation, for `max_sandboxes`.
//!
//! The agent's side counts a conversation's sessions, and is exact. This holds if a request has not come that way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::{Bindings, Request, Route};
use crate::config::Scope;
use crate::error::Result;
use crate::sync::lock;

/// Not every provider says when a sandbox has expired, so one that has had no call for this long no longer counts.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
const MAX_CONVERSATIONS: u64 = 20_000;

/// When each session of one conversation and one profile was last used, by its key. `None` is one whose sandbox is being made.
#[derive(Clone, Default)]
pub(super) struct Held(Arc<Mutex<HashMap<String, Option<Instant>>>>);

pub(super) struct Quota(moka::sync::Cache<(String, String), Held>);

impl Default for Quota {
    fn default() -> Self {
        let builder = moka::sync::Cache::builder().max_capacity(MAX_CONVERSATIONS);
        Self(builder.time_to_idle(FORGOTTEN_AFTER).build())
    }
}

impl Quota {
    /// What the conversation of `request` has. Calls outside any conversation have nothing in common.
    pub fn held(&self, request: &Request, scope: Scope) -> Held {
        let who = &request.audit_context.requester;
        match who.ak_session_id.is_empty() || scope == Scope::PerRuntime {
            true => Held::default(),
            false => {
                self.0.get_with((who.ak_session_id.clone(), who.profile.clone()), Held::default)
            }
        }
    }
}

impl Held {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Option<Instant>>> {
        lock(&self.0)
    }

    /// Notes whether session `key` has a sandbox.
    pub fn note(&self, key: &str, has_sandbox: bool) {
        match has_sandbox {
            true => self.all().insert(key.into(), Some(Instant::now())),
            false => self.all().remove(key),
        };
    }

    /// Counts a sandbox that is about to be made for `request`, or fails if there is no room for it.
    pub async fn reserve(
        &self,
        request: &Request,
        route: &Route<'_>,
        bindings: &dyn Bindings,
    ) -> Result<()> {
        let take = || {
            let mut all = self.all();
            all.remove(&request.session.key);
            route
                .profile
                .require_room(all.len())
                .map(|()| all.insert(request.session.key.clone(), None))
        };
        if take().is_ok() {
            return Ok(());
        }
        // Another worker, or the search for idle ones, may have removed some.
        let made = Vec::from_iter(
            self.all().iter().filter_map(|(key, used)| Some((key.clone(), (*used)?))),
        );
        for (key, used) in made {
            let is_there = match bindings.find(&key, None).await? {
                Some(id) => used.elapsed() < FORGOTTEN_AFTER && !route.supplier.has_gone(&id).await,
                None => false,
            };
            if !is_there {
                self.all().remove(&key);
            }
        }
        take().map(drop).map_err(|reason| {
            reason.into_error(&request.call.operation(), &request.audit_context.requester)
        })
    }
}
