//! Sandboxes that are made ahead of need. Only the process that made one knows of it, and it is claimed once.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Caller, Session, Sessions};
use crate::audit::AuditContext;
use crate::config::{Policy, Settings};
use crate::error::{Error, Result};
use crate::exec::killer::SHELL;
use crate::exec::{Limit, Program};
use crate::providers::{Access, Attached, Principal, Task};
use crate::sync::lock;
use crate::text;

const CONCURRENT_FILLS: usize = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A refill would slow the first call of the sandbox that it replaces, so it waits: longer if others are left.
const REFILL_DELAYS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
/// A member that takes longer to be found sound is not waited for.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_VISIT_INTERVAL: Duration = Duration::from_secs(20);
const VISIT_SECONDS: f64 = 30.0;

struct Member {
    id: String,
    expiry: Instant,
    /// Of its preinstalls, whose events are written again for whoever claims it.
    installs: Vec<AuditContext>,
    /// Tells its keeper that it has left the pool.
    _waiting: DropGuard,
}

/// A provider's waiting sandboxes, oldest first.
pub(super) struct Pool {
    /// What they are made under.
    access: OnceLock<Arc<Access>>,
    members: Mutex<VecDeque<Member>>,
    fills: Semaphore,
    /// Whether the operator has been told that it cannot be filled, and no fill has worked since.
    is_failing: AtomicBool,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            access: OnceLock::new(),
            members: Mutex::default(),
            fills: Semaphore::new(CONCURRENT_FILLS),
            is_failing: AtomicBool::new(false),
        }
    }
}

impl Pool {
    fn members(&self) -> MutexGuard<'_, VecDeque<Member>> {
        lock(&self.members)
    }

    /// Takes a member out, and says whether it was still there.
    fn withdraw(&self, id: &str) -> bool {
        let mut members = self.members();
        members
            .iter()
            .position(|member| member.id == id)
            .and_then(|at| members.remove(at))
            .is_some()
    }
}

/// Whether sandboxes that one provider makes under these policies are the same.
fn is_same_shape(one: &Policy, other: &Policy) -> bool {
    let shape = |policy: &Policy| {
        (
            policy.network_egress,
            policy.restricts_filesystem(),
            policy.cpu,
            policy.memory_mb,
            policy.strict,
        )
    };
    shape(one) == shape(other) && one.network_allow == other.network_allow
}

impl Sessions {
    /// Keeps `warm_pool` sandboxes ready under `policy`. Any worker removes one that is not visited for `idle_timeout`.
    pub fn warm(
        self: &Arc<Self>,
        policy: Policy,
        idle_timeout: Duration,
        audit_context: &AuditContext,
    ) {
        let access = Arc::new(Access { principal: Principal::default(), policy });
        if self.pool.access.set(Arc::clone(&access)).is_err() {
            return;
        }
        let runners_timeout =
            Duration::try_from_secs_f64(self.settings.runner_idle_timeout).unwrap_or_default();
        let interval = (idle_timeout.min(runners_timeout) / 3)
            .clamp(Duration::from_millis(300), LONGEST_VISIT_INTERVAL);
        for _ in 0..self.settings.warm_pool {
            let keeper = Keeper {
                sessions: Arc::clone(self),
                access: Arc::clone(&access),
                audit_context: audit_context.clone(),
                interval,
            };
            self.background.spawn(keeper.run());
        }
    }

    /// A member that `access` could have had made, if one is ready and sound.
    pub(super) async fn claim(
        self: &Arc<Self>,
        access: &Arc<Access>,
        audit_context: &AuditContext,
    ) -> Option<Session> {
        let made_under = &self.pool.access.get()?.policy;
        if access.principal.mode == "user" || !is_same_shape(made_under, &access.policy) {
            return None;
        }
        let began = Instant::now();
        while began.elapsed() < CLAIM_TIMEOUT {
            let Member { id, expiry, installs, .. } = self.pool.members().pop_front()?;
            let never = CancellationToken::new();
            if Instant::now() < expiry
                && let Ok(Ok(Attached { sandbox, notices, gap: None, .. })) =
                    timeout(CLAIM_TIMEOUT, self.provider.attach(&id, access, &never)).await
                && notices.is_empty()
            {
                drop(self.activity.start_using(&id));
                installs.iter().for_each(|install| {
                    audit_context.repeat(install, "install_packages", "succeeded")
                });
                return Some(Session::new(Arc::clone(self), sandbox, Arc::clone(access)));
            }
            let sessions = Arc::clone(self);
            let audit_context = audit_context.apart();
            self.background.spawn(async move { drop(sessions.destroy(&id, &audit_context).await) });
        }
        None
    }
}

/// Keeps one place in the pool filled.
struct Keeper {
    sessions: Arc<Sessions>,
    access: Arc<Access>,
    audit_context: AuditContext,
    /// Between the visits that keep a member's runner up and its idle stamp fresh.
    interval: Duration,
}

impl Keeper {
    async fn run(self) {
        let sessions = &self.sessions;
        let mut next_pause = FIRST_PAUSE;
        loop {
            let pause = match self.keep_one().await {
                Ok(()) => {
                    next_pause = FIRST_PAUSE;
                    if sessions.pool.members().is_empty() {
                        REFILL_DELAYS.0
                    } else {
                        REFILL_DELAYS.1
                    }
                }
                Err(Error::Cancelled) => return,
                Err(error) => {
                    if !sessions.pool.is_failing.swap(true, Ordering::Relaxed) {
                        tracing::warn!(
                            target: "ak.sandbox.provider",
                            "Sandbox profile {} could not keep a warm sandbox, and will try again: {}",
                            text::name(&self.audit_context.requester.profile),
                            text::detail(&error.to_string()),
                        );
                    }
                    let pause = next_pause;
                    next_pause = LONGEST_PAUSE.min(2 * pause);
                    pause
                }
            };
            if sessions.background.stop.run_until_cancelled(sleep(pause)).await.is_none() {
                return;
            }
        }
    }

    /// Makes a member, and looks after it until it is claimed or removed.
    async fn keep_one(&self) -> Result<()> {
        let sessions = &self.sessions;
        let stop = &self.sessions.background.stop;
        let turn = stop
            .run_until_cancelled(sessions.pool.fills.acquire())
            .await
            .ok_or(Error::Cancelled)?;
        let (session, installs) =
            sessions.prepare(Arc::clone(&self.access), &self.audit_context, true, stop).await?;
        let id = session.id().to_owned();
        let has_left = CancellationToken::new();
        let mut state = self.visit(&session, true).await;
        let expiry = Instant::now() + Settings::MAX_WARM_AGE;
        drop(turn);
        if state.is_ok() {
            let member = Member {
                id: id.clone(),
                expiry,
                installs,
                _waiting: has_left.clone().drop_guard(),
            };
            sessions.pool.members().push_back(member);
            sessions.pool.is_failing.store(false, Ordering::Relaxed);
            tracing::info!(target: "ak.sandbox.provider", "Sandbox is warm: {id}");
            while state.is_ok() && Instant::now() + self.interval < expiry {
                state = tokio::select! {
                    biased;
                    () = has_left.cancelled() => break,
                    () = stop.cancelled() => Err(Error::Cancelled),
                    () = sleep(self.interval) => self.visit(&session, false).await,
                };
            }
            if !sessions.pool.withdraw(&id) {
                return Ok(());
            }
        }
        drop(sessions.destroy(&id, &self.audit_context).await);
        state
    }

    /// The first visit also starts the interpreter. A later one could find that in use.
    async fn visit(&self, session: &Session, is_first: bool) -> Result<()> {
        let sessions = &self.sessions;
        let _in_use = sessions.activity.start_using(session.id());
        let limit = Limit::new(VISIT_SECONDS, sessions.background.stop.clone());
        let no_op =
            match (is_first && sessions.settings.stateful, sessions.settings.shell.is_present()) {
                (true, _) => Task::Code { language: "python".into(), source: String::new() },
                (_, true) => Task::Install(Program::new([SHELL, "-c", ":"])),
                _ => Task::Install(Program::new(
                    [sessions.settings.isolated_python(), vec![String::new()]].concat(),
                )),
            };
        let caller = Caller { audit_context: self.audit_context.clone(), ..Caller::default() };
        let route = session.route(&caller).await?;
        session.through(route.as_deref(), &limit).await?.execute(no_op, &limit).await.map(drop)
    }
}
