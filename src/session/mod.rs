//! A sandbox's life, for every provider of ours. The engine decides when each step is taken.
//!
//! [`Sessions`] acquires and removes a provider's sandboxes, and [`Session`] runs calls in one.

mod activity;
mod approval;
mod background;
mod build;
mod call;
mod commands;
mod delivery;
mod early_bytecode;
mod egress;
mod folders;
mod handle;
mod holder;
mod install;
mod install_log;
mod install_proxy;
mod jobs;
mod manifests;
mod pool;
mod preinstall;
mod program;
mod project;
mod proxy_setup;
mod recall;
mod records;
mod reinstall;
mod removal;
mod report;
mod restore;
mod retire;
mod secret_manager;
mod steps;
mod stocking;
mod store;
mod survey;
mod system_packages;
mod throwaway;
mod trial;
mod turn;

pub use background::{Background, Worker};
pub use call::{Caller, Outcome, Reply};
pub use handle::Session;
pub use jobs::{JobReport, JobState};
pub use preinstall::OwnProfile;
pub use recall::RECALL_DELAY;
pub use removal::Sweep;

use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use tokio_util::sync::CancellationToken;

use self::activity::Activity;
use self::restore::Restored;
use crate::audit::AuditContext;
use crate::config::{Policy, Settings};
use crate::egress::Secrets;
use crate::error::{Error, ErrorCode, Result};
use crate::gateway::Gateway;
use crate::notice::Code;
use crate::providers::{
    Access, Attached, Backend, Found, Parts, Provider, Sandbox, Search, cancellable,
};
use crate::state::{Records, Revocations, SandboxRecord};
use crate::{descriptors, text, trace};

/// One provider's sandboxes, and what they share.
pub struct Sessions {
    backend: &'static Backend,
    provider: Arc<dyn Provider>,
    /// What makes the sandboxes that source archives are built in.
    for_builds: Option<Arc<dyn Provider>>,
    /// What makes those that stock the store.
    for_store: Option<Arc<dyn Provider>>,
    settings: Arc<Settings>,
    gateway: Gateway,
    /// Its block's secrets.
    pub secrets: Arc<Secrets>,
    activity: Arc<Activity>,
    own: Arc<RwLock<OwnProfile>>,
    records: OnceLock<Records>,
    authority: tokio::sync::OnceCell<Arc<crate::egress::Authority>>,
    /// When saved work was last looked through for what has expired.
    pruned_at: std::sync::Mutex<Option<std::time::Instant>>,
    /// When the source of advisories last failed to say whether an installed package is malware.
    advisories_failed_at: std::sync::Mutex<Option<std::time::Instant>>,
    pool: pool::Pool,
    stocking: stocking::Queue,
    /// Its pool's and its store's work.
    pub background: Background,
}

impl Sessions {
    /// Builds a provider of `backend`. It reaches nothing until a sandbox is needed.
    pub fn new(
        backend: &'static Backend,
        parts: &Parts,
        own: Arc<RwLock<OwnProfile>>,
        worker: &Worker,
    ) -> Result<Self> {
        descriptors::raise_limit();
        let settings = Arc::clone(&parts.settings);
        let mut gateway = Gateway::new(Arc::clone(&settings), Arc::clone(&worker.budget))?;
        let profile = Arc::clone(&own);
        gateway.revocations = Revocations::new(move || records::state_dir(&profile));
        let provider = (backend.build)(parts)?;
        let manager = Arc::new(secret_manager::HostSecrets(Arc::clone(&parts.adapter)));
        Ok(Self {
            backend,
            secrets: Arc::new(Secrets::new(&settings, &(manager as _))),
            for_builds: provider.for_throwaways(settings.for_builds()),
            for_store: provider.for_throwaways(settings.for_store()),
            provider,
            settings,
            gateway,
            activity: Arc::default(),
            own,
            records: OnceLock::new(),
            authority: tokio::sync::OnceCell::new(),
            pruned_at: Default::default(),
            advisories_failed_at: Default::default(),
            pool: pool::Pool::default(),
            stocking: stocking::Queue::default(),
            background: Background::new(worker),
        })
    }

    fn own_profile(&self) -> OwnProfile {
        self.own.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Fails if [`Self::create`] would refuse `policy`.
    pub fn check_policy(&self, policy: &Policy) -> Result<()> {
        (self.backend.gaps)(&self.settings, policy)
            .iter()
            .try_for_each(|gap| gap.accept(policy))?;
        self.provider.check_policy(policy)
    }

    /// Makes a sandbox. One that fails or is cancelled leaves nothing behind.
    pub async fn create(
        self: Arc<Self>,
        access: Arc<Access>,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<Session> {
        if let Some(target) = self.settings.attach_to().map(String::from) {
            return self.attach_live(&target, access, audit_context, cancel).await;
        }
        match self.claim(&access, audit_context).await {
            Some(session) if !cancel.is_cancelled() => {
                session.note_use(audit_context, |_| ()).await;
                Ok(session)
            }
            Some(session) => {
                self.destroy(session.id(), audit_context).await.and(Err(Error::Cancelled))
            }
            None => Ok(self.prepare(access, audit_context, false, cancel).await?.0),
        }
    }

    /// Makes a sandbox with the operator's packages in it. Gives the audit contexts of those installs too.
    async fn prepare(
        self: &Arc<Self>,
        access: Arc<Access>,
        audit_context: &AuditContext,
        is_prewarm: bool,
        cancel: &CancellationToken,
    ) -> Result<(Session, Vec<AuditContext>)> {
        self.check_policy(&access.policy)?;
        let sandbox = self.make(self.provider.as_ref(), &access, audit_context, cancel).await?;
        let session = Session::new(Arc::clone(self), sandbox, access);
        let image = self.image();
        session.note_use(audit_context, move |record| record.image.clone_from(&image)).await;
        match session.preinstall(audit_context, is_prewarm, cancel).await {
            Ok(installs) if !cancel.is_cancelled() => Ok((session, installs)),
            // Nobody will learn its id.
            ended => self
                .destroy(session.id(), audit_context)
                .await
                .and(ended)
                .and(Err(Error::Cancelled)),
        }
    }

    async fn make(
        &self,
        provider: &dyn Provider,
        access: &Access,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<Arc<dyn Sandbox>> {
        descriptors::require_room()?;
        let span = trace::span!("sandbox.create", provider = self.backend.name);
        let sandbox = trace::within(&span, provider.create(access, cancel), Error::kind).await?;
        drop(self.activity.start_using(sandbox.id()));
        audit_context.created(sandbox.id());
        Ok(sandbox)
    }

    /// Finds a sandbox again, or its saved work, and sees that it is no looser than the policy. Its id may then be another.
    pub async fn attach(
        self: Arc<Self>,
        id: &str,
        access: Arc<Access>,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<Session> {
        let mut id = id.to_owned();
        let mut tried = Vec::new();
        loop {
            let gone = match Arc::clone(&self)
                .attach_live(&id, Arc::clone(&access), audit_context, cancel)
                .await
            {
                Err(gone @ Error::Gone(_)) => gone,
                attached => return attached,
            };
            match self.restore(&id, &access, audit_context, cancel).await? {
                Restored::Here(session) => return Ok(session),
                Restored::Earlier(successor) if !tried.contains(&successor) => {
                    tried.push(std::mem::replace(&mut id, successor));
                }
                _ => return Err(gone),
            }
        }
    }

    async fn attach_live(
        self: Arc<Self>,
        id: &str,
        access: Arc<Access>,
        audit_context: &AuditContext,
        cancel: &CancellationToken,
    ) -> Result<Session> {
        let _in_use = self.activity.start_using(id);
        let span = trace::span!("sandbox.attach", provider = self.backend.name);
        let attached =
            trace::within(&span, self.provider.attach(id, &access, cancel), Error::kind).await;
        let forget = || drop(self.activity.all().remove(id));
        if matches!(attached, Err(Error::Gone(_))) {
            forget();
            self.records().remove(id).await;
        }
        let Attached { sandbox, notices, gap, has_lost_packages } = attached?;
        if sandbox.id() != id && self.settings.attach_to().is_none() {
            forget();
            self.move_record(id, sandbox.id()).await;
            // Only the worker that replaced it has a notice.
            if !notices.is_empty() {
                audit_context.replaced(id, sandbox.id());
            }
        }
        if let Some(gap) = gap
            && (access.policy.strict
                || !self
                    .activity
                    .with(id, |entry| std::mem::replace(&mut entry.is_warned_of, true)))
        {
            gap.accept(&access.policy)?;
        }
        let session = Session::new(Arc::clone(&self), Arc::clone(&sandbox), access);
        if notices.is_empty() && !has_lost_packages && session.has_fresh_record() {
            return session.recall(audit_context, cancel).await.map(|()| session);
        }
        if let Some(notice) = notices.text() {
            tracing::info!(target: "ak.sandbox.provider", "Sandbox {}: {notice}", text::name(id));
        }
        let has_preinstall = !self.settings.preinstall.is_empty();
        let is_replaced = has_lost_packages && notices.message_of(Code::FilesLost).is_none();
        let note_changes = move |record: &mut SandboxRecord| {
            record.add_notices(notices.clone());
            if has_lost_packages {
                record.packages.retain(|_| is_replaced);
                record.lacks_packages |= is_replaced;
                record.before_install.iter_mut().for_each(Vec::clear);
                record.lacks_preinstall = true;
            }
            record.lacks_preinstall &= has_preinstall;
        };
        let left = session.note_use(audit_context, note_changes).await;
        if left.is_retired {
            return Err(ErrorCode::Gone.error("the sandbox was removed as idle"));
        }
        if left.has_install {
            session.recover_install(cancel).await;
        }
        if left.lacks_packages {
            session
                .reinstall_after_replacement(left.lacks_preinstall, audit_context, cancel)
                .await?;
        } else if left.lacks_preinstall {
            session.preinstall_again(audit_context, cancel).await;
        }
        session.recall(audit_context, cancel).await.map(|()| session)
    }

    /// The sandbox, if it is known without waiting to exist as it was. Only [`Self::attach`] sees that it answers.
    pub fn attach_now(self: Arc<Self>, id: &str, access: Arc<Access>) -> Option<Session> {
        let _in_use = self.activity.start_using(id);
        let sandbox = self.provider.attach_now(id, &access)?;
        Some(Session::new(self, sandbox, access))
            .filter(|session| session.has_fresh_record() && session.is_known_clean())
    }

    /// The sandboxes that carry this provider's labels, and if the deployment's `profiles` are given, the strays.
    pub async fn list(
        &self,
        policy: &Policy,
        profiles: Option<&[String]>,
        cancel: &CancellationToken,
    ) -> Result<Vec<Found>> {
        let search = Search { policy, known: &[], profiles, is_wanted: &|_, _| true };
        cancellable(cancel, self.provider.find(&search)).await
    }

    /// How many sandboxes this worker has used and has not seen removed. One idle for `expiry` counts as removed.
    pub fn count_live(&self, expiry: std::time::Duration) -> usize {
        self.activity.all().values().filter(|entry| entry.was_used_within(expiry)).count()
    }

    /// The provider's gateway, for what needs no sandbox.
    pub fn gateway(&self) -> &Gateway {
        &self.gateway
    }
}
