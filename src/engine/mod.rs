//! Runs every call that reaches a worker, on any provider: admit, lock, acquire, run, record, release.

mod bindings;
mod event;
mod quota;
mod request;
mod run;
mod supplier;
mod turns;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio_util::sync::CancellationToken;

pub use self::bindings::{Bindings, MemoryBindings};
pub use self::event::Event;
use self::quota::Quota;
pub use self::request::{Request, SandboxSession};
use self::run::Run;
pub use self::run::destroyed_meanwhile;
pub use self::supplier::{Handle, Need, Order, Supplier};
use self::turns::Turns;
use crate::admission::{Call, Hooks};
use crate::audit;
use crate::config::Profile;
use crate::error::Result;
use crate::policy::{Capabilities, Checkpoint, Decision, Target, authorize};
use crate::providers::Backend;
use crate::session::Reply;
use crate::sync::lock;

/// How long past a call's limit a provider is waited for that was told the limit, and does not stop its work.
pub const BACKSTOP_GRACE_SECONDS: f64 = 10.0;

/// The program that has the engine in it. Every method has a default.
pub trait Application: Hooks {
    /// Fails if its own checks refuse the request. They come before the engine's.
    fn check_request(&self) -> Result<()> {
        Ok(())
    }

    /// Hears that the call has changed its sandbox session. The caller may have stopped waiting for the call's end.
    fn session_changed(&self, _session: &SandboxSession) {}

    /// Hears how the call ended.
    fn call_ended(&self, _outcome: &str, _seconds: f64) {}

    /// [`audit::summary`], which may take a second.
    fn summarise(&self, content: &[u8]) -> serde_json::Value {
        audit::summary(content)
    }
}

/// The profile that a request names, and what serves it on this worker.
pub struct Route<'a> {
    /// The profile, as this worker's config has it. A request brings its own policy.
    pub profile: &'a Profile,
    /// Its backend, unless the provider is another party's.
    pub backend: Option<&'static Backend>,
    /// The class of its provider and of its handles, which an error may blame.
    pub class_names: (&'a str, &'a str),
    /// What its provider declares.
    pub capabilities: &'a Capabilities,
    /// Where its sandboxes come from.
    pub supplier: &'a dyn Supplier,
    /// Where workers share which sandbox a session has. With none, this engine remembers that.
    pub bindings: Option<&'a dyn Bindings>,
    /// The application.
    pub application: &'a dyn Application,
    /// [`BACKSTOP_GRACE_SECONDS`], or another.
    pub grace: f64,
}

impl Route<'_> {
    fn checkpoint(&self) -> Checkpoint<'_> {
        Checkpoint::Worker(Target {
            name: self.class_names.0,
            capabilities: self.capabilities,
            settings: &self.profile.settings,
        })
    }
}

/// What one worker keeps between calls.
#[derive(Default)]
pub struct Engine {
    turns: Turns,
    bindings: MemoryBindings,
    quota: Quota,
    /// The providers and profiles whose missing capabilities the operator has been told of.
    warned: Mutex<HashSet<(String, String)>>,
}

impl Engine {
    /// Carries out `request`, and records how it ended. Its session is up to date afterwards, whatever the outcome.
    pub async fn call(
        &self,
        request: &mut Request,
        route: &Route<'_>,
        cancel: &CancellationToken,
    ) -> Result<Reply> {
        let began = Instant::now();
        let is_destroy = matches!(*request.call, Call::Destroy);
        let ticket = self.turns.enter(&request.session.key, is_destroy);
        let need = Need {
            access: Arc::clone(&request.access),
            audit_context: request.audit_context.clone(),
            cancel: cancel.clone(),
        };
        let bindings = route.bindings.unwrap_or(&self.bindings);
        let held = self.quota.held(request, route.profile.scope);
        let mut run = Run { request, route, bindings, held, ticket, need, sandbox_id: None };
        let ended = match is_destroy {
            true => run.destroy().await,
            false => {
                async {
                    self.check(run.request, route)?;
                    run.execute().await
                }
                .await
            }
        };
        // A job's start and its end are recorded, and not each look at it.
        if matches!(*run.request.call, Call::WatchJob(..)) && ended.is_ok() {
            return ended;
        }
        let event = Event {
            call: &run.request.call,
            about: run.request.clearance.approved.as_ref(),
            sandbox_id: run.sandbox_id.as_deref(),
            ended: ended.as_ref(),
            seconds: began.elapsed().as_secs_f64(),
        };
        route.application.call_ended(event.outcome(), event.seconds);
        event.write(&run.request.audit_context, &|content| route.application.summarise(content));
        ended
    }

    /// Fails unless this worker may carry `request` out, as far as that is known without the operator's rule and approver.
    pub fn check(&self, request: &Request, route: &Route<'_>) -> Result<()> {
        // Nothing runs that could not be recorded.
        request.audit_context.log.iter().try_for_each(|log| log.require())?;
        let policy = &request.access.policy;
        let who = &request.audit_context.requester;
        let operation = request.call.operation();
        let admitted = route.profile.admit(request.access.principal.behind(&who.agent));
        admitted.map_err(|reason| reason.into_error(&operation, who))?;
        route.application.check_request()?;
        let profile = Profile { policy: policy.clone(), ..route.profile.clone() };
        let enforcement =
            Backend::enforcement(route.backend, profile, Some(route.capabilities.clone()));
        enforcement
            .require_declared(route.class_names.0, request.access.principal.mode == "user")?;
        let decision = authorize(&operation, policy, route.checkpoint());
        // A denial writes one record and no other.
        let is_denial = matches!(&decision, Decision::Refuse(reason) if reason.is_denial());
        if let Some(missing) = enforcement.undeclared().filter(|_| !is_denial) {
            let about = (route.class_names.0.to_owned(), who.profile.clone());
            let is_new = lock(&self.warned).insert(about);
            if is_new {
                tracing::warn!(target: "ak.sandbox.broker", "Sandbox provider {} (profile {}) {missing}", route.class_names.0, who.profile);
            }
        }
        match decision {
            Decision::Refuse(reason) => Err(reason.into_error(&operation, who)),
            Decision::Permit | Decision::AskRule(_) => enforcement.require(),
        }
    }
}
