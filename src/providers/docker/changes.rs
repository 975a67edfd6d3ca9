//! Follows the engine's events, so that a container which nobody has changed need not be looked at again.
//!
//! Anyone with the engine can loosen a running container, and looking costs about as much as a call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bollard::query_parameters::EventsOptions;
use futures_util::StreamExt;
use tokio_util::task::AbortOnDropHandle;

use super::engine::Engine;

use crate::sync::lock;

/// With no events to go by.
const SHORTEST_TRUST: Duration = Duration::from_secs(1);
/// In case the stream has died in silence.
const LONGEST_TRUST: Duration = Duration::from_secs(30);
/// A look that ended this soon after a change may have begun before it.
const MARGIN: Duration = Duration::from_secs(2);
/// How long an engine that gives no events is not asked again.
const RETRY_PAUSE: Duration = Duration::from_secs(60);
const EVENTS: [&str; 6] = ["connect", "destroy", "die", "pause", "start", "update"];

#[derive(Default)]
struct Seen {
    /// When the open stream gave its first event, which shows that it works.
    since: Option<Instant>,
    changed: HashMap<String, Instant>,
}

#[derive(Default)]
pub(super) struct Changes {
    seen: Arc<Mutex<Seen>>,
    watcher: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Changes {
    /// For how long a look at container `id` holds.
    pub fn trusted_for(&self, id: &str) -> Duration {
        let seen = lock(&self.seen);
        let quiet_since = seen
            .since
            .map(|since| seen.changed.get(id).map_or(since, |changed| since.max(*changed)));
        let quiet =
            quiet_since.map(|since| since.elapsed().saturating_sub(MARGIN)).unwrap_or_default();
        quiet.clamp(SHORTEST_TRUST, LONGEST_TRUST)
    }

    /// Starts to follow the events, unless that has been done.
    pub fn watch(&self, engine: &Engine) {
        let mut watcher = lock(&self.watcher);
        if watcher.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            *watcher = Some(AbortOnDropHandle::new(tokio::spawn(follow(
                engine.clone(),
                Arc::clone(&self.seen),
            ))));
        }
    }
}

async fn follow(engine: Engine, seen: Arc<Mutex<Seen>>) {
    let options = EventsOptions {
        // Earlier events are asked for only so that there is a first one.
        since: Some((jiff::Timestamp::now().as_second() - 600).to_string()),
        until: None,
        filters: Some([("event".into(), EVENTS.map(String::from).into())].into()),
    };
    let mut events = engine.api().events(Some(options));
    while let Some(Ok(event)) = events.next().await {
        let actor = event.actor.unwrap_or_default();
        // A network's event has the container among its attributes.
        let id = actor.attributes.and_then(|mut attributes| {
            attributes.remove("container").filter(|_| event.action.as_deref() == Some("connect"))
        });
        let mut seen = lock(&seen);
        seen.since.get_or_insert_with(Instant::now);
        seen.changed.retain(|_, changed| changed.elapsed() < LONGEST_TRUST + MARGIN);
        seen.changed.extend(id.or(actor.id).map(|id| (id, Instant::now())));
    }
    *lock(&seen) = Seen::default();
    tokio::time::sleep(RETRY_PAUSE).await;
}
