//! The steps of one call, from its admission to the release of its sandbox.

use std::sync::Arc;

use super::quota::Held;
use super::turns::Ticket;
use super::{Bindings, Handle, Need, Order, Request, Route, SandboxSession};
use crate::admission::{Admission, Admitted, Call};
use crate::config::Scope;
use crate::error::{Error, ErrorCode, Problem, Result};
use crate::notice::{Code, Notice, Notices};
use crate::providers::cancellable;
use crate::session::{Caller, JobReport, Reply};
use crate::text;

/// The error of a call whose sandbox session, called `name`, was destroyed while it waited.
pub fn destroyed_meanwhile(name: &str) -> Error {
    ErrorCode::Destroyed
        .error(format!("sandbox session '{}' was destroyed before this call ran", text::name(name)))
        .with_hint("make the call again for a new sandbox")
}

/// One call on its way through the engine.
pub(super) struct Run<'a> {
    pub request: &'a mut Request,
    pub route: &'a Route<'a>,
    pub bindings: &'a dyn Bindings,
    pub held: Held,
    pub ticket: Ticket<'a>,
    pub need: Need,
    /// The sandbox that the call got, which its session may no longer have.
    pub sandbox_id: Option<String>,
}

impl Run<'_> {
    pub async fn execute(&mut self) -> Result<Reply> {
        let Need { access, audit_context, cancel } = self.need.clone();
        let route = self.route;
        let admission = Admission {
            policy: &access.policy,
            checkpoint: route.checkpoint(),
            requester: &audit_context.requester,
            hooks: route.application,
        };
        let admitted = admission
            .admit(Arc::clone(&self.request.call), None, self.request.clearance.clone())
            .await?;
        if matches!(admitted.call(), Call::WatchJob(..)) {
            return self.watch(admitted).await;
        }
        let _turn = cancellable(&cancel, async { Ok(self.ticket.turn().await) }).await?;
        let handle = self.acquire(admitted.seconds().max(0.0) + route.grace).await?;
        let this = &*self;
        let attempt = |admitted, _| this.run(handle.as_ref(), admitted);
        let reply = admission.carry_out(admitted, attempt, Reply::needs_approval).await;
        self.release().await;
        reply.map_err(|error| match error {
            // These have no result to carry a notice, and are what a lost file or package can cause.
            Error::Timeout(_) | Error::FileNotFound(_) => {
                error.with_notices(self.request.session.changes.clone())
            }
            error => error,
        })
    }

    /// A look at a job takes no turn, so it neither waits for a call nor holds one up. It makes no empty sandbox.
    async fn watch(&mut self, admitted: Admitted) -> Result<Reply> {
        let look = async {
            let id = self.find().await?.ok_or_else(|| ErrorCode::Gone.error("no sandbox"))?;
            let handle = match self.route.supplier.attach_now(&id, &self.need) {
                Some(handle) => handle,
                None => self.route.supplier.attach(id.clone(), self.need.clone()).await?,
            };
            if handle.id() != id {
                self.request.session.sandbox_id = Some(handle.id().to_owned());
                self.record(Some(&id), 0.0).await?;
            }
            self.run(handle.as_ref(), admitted).await
        };
        match look.await {
            Err(Error::Gone(_)) => Ok(Reply::Job(JobReport::lost())),
            reply => reply,
        }
    }

    fn name(&self) -> &str {
        SandboxSession::name(&self.request.session.key)
    }

    /// Gives the session its sandbox, or a new one, and notes that it is not idle for `busy_for` seconds.
    async fn acquire(&mut self, busy_for: f64) -> Result<Arc<dyn Handle>> {
        if self.ticket.is_void() {
            return Err(destroyed_meanwhile(self.name()));
        }
        let previous = self.find().await?;
        let (handle, loss) = match &previous {
            Some(id) => self.attach(id).await?,
            None => (self.create().await?, None),
        };
        self.sandbox_id = Some(handle.id().to_owned());
        self.request.session.sandbox_id.clone_from(&self.sandbox_id);
        if self.ticket.is_void() {
            self.dispose().await?;
            return Err(destroyed_meanwhile(self.name()));
        }
        let mut changes =
            if handle.has_notices() { handle.take_notices().await } else { Notices::default() };
        changes.extend(loss);
        self.request.session.changes = changes;
        self.record(previous.as_deref().filter(|id| *id != handle.id()), busy_for).await?;
        Ok(handle)
    }

    async fn create(&self) -> Result<Arc<dyn Handle>> {
        self.held.reserve(self.request, self.route, self.bindings).await?;
        let made = self.route.supplier.create(self.need.clone()).await;
        made.inspect_err(|_| self.held.note(&self.request.session.key, false))
    }

    /// What the agent is told of a sandbox that is `gone`.
    fn loss(&self, gone: &Problem) -> Notice {
        let retain = self.route.profile.retain.iter();
        let unsaved = String::from_iter(retain.map(|age| {
            format!(", and its work had expired (retain: {}) or had not been saved", age.written)
        }));
        let cause = match gone.code {
            ErrorCode::NotCleaned => format!("was removed, since {gone}"),
            _ => format!("no longer existed{unsaved}"),
        };
        Code::FilesLost.saying(format!(
            "the sandbox behind session '{}' {cause}, so it was recreated empty; its files and packages are gone",
            self.name()
        ))
    }

    /// Sandbox `id`, or if that has gone, a new one and the notice of that.
    async fn attach(&self, id: &str) -> Result<(Arc<dyn Handle>, Option<Notice>)> {
        let supplier = self.route.supplier;
        if let Some(handle) = supplier.attach_now(id, &self.need) {
            return Ok((handle, None));
        }
        match supplier.attach(id.to_owned(), self.need.clone()).await {
            Err(Error::Gone(_)) if self.route.profile.is_attached => Err(ErrorCode::Gone
                .error(format!(
                    "attached environment '{}' (profile '{}') is unreachable",
                    text::name(id),
                    text::name(&self.need.audit_context.requester.profile)
                ))
                .with_hint("an attached environment is never made again, so start it")),
            Err(Error::Gone(gone)) => {
                tracing::info!(target: "ak.sandbox.broker", "Sandbox {} for session {} is gone; recreating (self-heal)", text::name(id), text::name(self.name()));
                Ok((self.create().await?, Some(self.loss(&gone))))
            }
            handle => Ok((handle?, None)),
        }
    }

    async fn run(&self, handle: &dyn Handle, admitted: Admitted) -> Result<Reply> {
        let seconds = admitted.seconds();
        let caller = Caller {
            audit_context: self.need.audit_context.clone(),
            class_name: self.route.class_names.1.to_owned(),
            capabilities: self.route.capabilities.clone(),
            ..Caller::default()
        };
        let order = Order {
            admitted,
            caller,
            takes_path_as_given: self.request.takes_path_as_given,
            grace: self.route.grace,
            cancel: self.need.cancel.clone(),
        };
        handle.run(order).await?.ok_or_else(|| {
            ErrorCode::TimedOut
                .error(format!(
                    "sandbox operation '{}' exceeded timeout {seconds:?}s, and the provider did not stop it",
                    self.request.call.operation().name()
                ))
                .with_hint("it may still be running")
        })
    }

    /// Starts the idle clock. A `per_call` sandbox goes here, since its caller may have left.
    async fn release(&mut self) {
        let released = match self.route.profile.scope {
            Scope::PerCall => self.dispose().await,
            // A session that has no sandbox by now was destroyed meanwhile.
            Scope::PerSession | Scope::PerRuntime => {
                match self.bindings.find(&self.request.session.key, None).await {
                    Ok(Some(_)) => self.record(None, 0.0).await,
                    found => found.map(drop),
                }
            }
        };
        if let Err(error) = released {
            let id = text::name(self.sandbox_id.as_deref().unwrap_or_default());
            tracing::warn!(target: "ak.sandbox.broker", "Could not release sandbox {id}: {}", text::detail(&error.to_string()));
        }
    }

    /// A destroy does not wait for a call that is running, and is not held back by a log that cannot be written.
    pub async fn destroy(&mut self) -> Result<Reply> {
        if self.find().await?.is_none() {
            // A call in flight may be about to make one.
            let _turn =
                cancellable(&self.need.cancel, async { Ok(self.ticket.turn().await) }).await?;
            self.find().await?;
        }
        self.sandbox_id.clone_from(&self.request.session.sandbox_id);
        self.dispose().await.map(|()| Reply::Written)
    }

    async fn dispose(&mut self) -> Result<()> {
        if let Some(id) =
            self.request.session.sandbox_id.clone().filter(|_| !self.route.profile.is_attached)
        {
            self.route.supplier.destroy(id, self.need.clone()).await?;
        }
        self.request.session.sandbox_id = None;
        self.record(None, 0.0).await
    }

    async fn find(&mut self) -> Result<Option<String>> {
        let session = &mut self.request.session;
        session.sandbox_id =
            self.bindings.find(&session.key, session.sandbox_id.as_deref()).await?;
        Ok(session.sandbox_id.clone())
    }

    async fn record(&mut self, replaced: Option<&str>, busy_for: f64) -> Result<()> {
        self.request.session.touch();
        self.held.note(&self.request.session.key, self.request.session.sandbox_id.is_some());
        self.route.application.session_changed(&self.request.session);
        self.bindings.record(&self.request.session, replaced, busy_for).await
    }
}
