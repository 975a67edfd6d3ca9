//! The audit log's events: who did what, and what came of it. `docs/audit.md` has the format.

mod log;

use std::sync::{Arc, Mutex, Weak};

use serde::Serialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

pub use self::log::Log;
use crate::policy::Requester;
use crate::sync::lock;
use crate::text;

const FORMAT_VERSION: u8 = 1;
const MAX_NAME_CHARS: usize = 512;

/// Writes the events of one call, or of work that nobody asked for. With no log it does nothing.
#[derive(Debug, Clone, Default)]
pub struct AuditContext {
    /// Where events go.
    pub log: Option<Arc<Log>>,
    /// Who asked.
    pub requester: Requester,
    /// The agent's name, or the user's, that the call runs as.
    pub subject: Option<String>,
    /// How far the call has got, for an agent that polls.
    pub progress: Arc<Mutex<Option<String>>>,
    /// Where the call's output goes as it comes. A proxy keeps its last call's context, and must not keep that.
    pub output: Weak<crate::exec::LiveOutput>,
    /// Fields for the call's own event, which is written last.
    pub notes: Arc<Mutex<Map<String, Value>>>,
}

#[derive(Serialize)]
struct Line<'a> {
    v: u8,
    time: String,
    event: &'a str,
    profile: Option<String>,
    agent: Option<String>,
    subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    acting_user: Option<String>,
    ak_session_id: Option<String>,
    sandbox_session_id: Option<String>,
    outcome: &'a str,
    #[serde(flatten)]
    fields: Value,
}

/// A name from a request, bounded.
pub fn name(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text::clip(text, MAX_NAME_CHARS).into_owned())
}

/// Whether `text`, which should be a path or a spec, may be an address with a password in it.
pub fn may_hold_a_login(text: &str) -> bool {
    text::pattern!(r"://|:[^/]*@").is_match(text)
}

/// All that the log has of code, a command or a file's contents.
pub fn summary(content: &[u8]) -> Value {
    json!({"bytes": content.len(), "sha256": hex::encode(Sha256::digest(content))})
}

impl AuditContext {
    /// Writes one event. `fields` gives a JSON object.
    pub fn write(&self, event: &str, outcome: &str, fields: impl FnOnce() -> Value) {
        let Some(log) = &self.log else { return };
        let Requester { profile, agent, ak_session_id, sandbox_session_id, acting_user } =
            &self.requester;
        let line = Line {
            v: FORMAT_VERSION,
            time: format!("{:.6}", jiff::Timestamp::now()),
            event: &text::clip(event, MAX_NAME_CHARS),
            profile: name(profile),
            agent: name(agent),
            subject: self.subject.as_deref().and_then(name),
            acting_user: name(acting_user),
            ak_session_id: name(ak_session_id),
            sandbox_session_id: name(sandbox_session_id),
            outcome,
            fields: fields(),
        };
        let json = serde_json::to_string(&line).unwrap_or_default();
        // JSON lets these stand, but some readers take them for the end of a line.
        let escape = |found: &regex::Captures<'_>| {
            let code = found.get_match().as_str().chars().next().map_or(0, u32::from);
            format!("\\u{code:04x}")
        };
        log.append(
            text::pattern!(r"[\x7f-\x{9f}\x{2028}\x{2029}]")
                .replace_all(&json, escape)
                .into_owned(),
        );
    }

    /// Writes that a sandbox has been made.
    pub fn created(&self, id: &str) {
        self.write("sandbox_created", "succeeded", || json!({"sandbox_id": name(id)}));
    }

    /// Writes that a sandbox has been removed.
    pub fn removed(&self, id: &str) {
        // An agent that comes back to an idle sandbox destroys it, though it has gone.
        if self.log.as_ref().is_some_and(|log| log.is_first_removal(id)) {
            self.write("sandbox_removed", "succeeded", || json!({"sandbox_id": name(id)}));
        }
    }

    /// Writes that sandbox `new` has taken the place, and the workspace, of `old`.
    pub fn replaced(&self, old: &str, new: &str) {
        self.created(new);
        self.write(
            "sandbox_removed",
            "succeeded",
            || json!({"sandbox_id": name(old), "replaced_by": name(new)}),
        );
    }

    /// Sets a field of the call's own event. A list is added to the one that is there, and null replaces nothing.
    pub fn note(&self, key: &str, value: impl Serialize) {
        if self.log.is_some() {
            let mut notes = lock(&self.notes);
            match (notes.entry(key).or_insert(Value::Null), json!(value)) {
                (Value::Array(earlier), Value::Array(more)) => earlier.extend(more),
                (_, Value::Null) => {}
                (field, value) => *field = value,
            }
        }
    }

    /// A context of the same requester, with notes of its own.
    pub fn apart(&self) -> Self {
        Self { notes: Arc::default(), ..self.clone() }
    }

    /// Writes an event that has the notes of `other`, and leaves those as they are.
    pub fn repeat(&self, other: &Self, event: &str, outcome: &str) {
        let notes = lock(&other.notes).clone();
        self.write(event, outcome, || notes.into());
    }

    /// Writes the call's own event, with its notes.
    pub fn finish(&self, operation: &str, outcome: &str) {
        let notes = std::mem::take(&mut *lock(&self.notes));
        self.write(operation, outcome, || notes.into());
    }
}
