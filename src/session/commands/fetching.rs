//! What the installers of one call fetch from one ecosystem. To the gateway it is one install.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::header::USER_AGENT;
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};
use indexmap::IndexSet;
use serde_json::json;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use url::Url;

use crate::ecosystems::Ecosystem;
use crate::ecosystems::plan::Plan;
use crate::egress::Body;
use crate::error::{ErrorCode, Result};
use crate::exec::Limit;
use crate::gateway::{self, Finding, Install, Installed, Located, Run};
use crate::notice::Notice;
use crate::policy::Operation;
use crate::session::build::SandboxBuilder;
use crate::session::install::InstallJob;
use crate::session::install_log::log_blocked;
use crate::session::{Caller, Session};
use crate::sync::lock;
use crate::{audit, descriptors};

/// How long a call's result waits to be told which rules mattered.
const REPORT_SECONDS: f64 = 4.0;
/// How long it waits for the lock files to be put right.
const LOCK_SECONDS: f64 = 10.0;
const MAX_LIFE_SECONDS: f64 = 600.0;
/// A run stops once it has met a release that needs a URL, and another takes its place.
const MAX_RUNS: usize = 16;
const MAX_NOT_FOUND: usize = 32;

/// The names that a registry was asked for and lacks. They may be data on its way out, so the audit log has them.
#[derive(Default)]
struct NotFound {
    /// The first of them.
    names: IndexSet<String>,
    requests: u64,
}

pub(super) struct Fetching {
    session: Session,
    job: InstallJob,
    install: Arc<Install>,
    /// How long it takes new requests. Each of those has at least an install's time.
    pub life: Duration,
    /// By the address of the index, which pages have in them. The last of each is in use.
    runs: tokio::sync::Mutex<HashMap<Url, Vec<Arc<Run>>>>,
    requests: TaskTracker,
    has_served_a_file: AtomicBool,
    /// Whether a tool may have locked a built file that it has not fetched. pip, and the tools that have it inside, always fetch it.
    may_have_locked: AtomicBool,
    told: Mutex<HashSet<Finding>>,
    /// The hashes of the files that are in the audit log.
    logged: Mutex<HashSet<String>>,
    not_found: Mutex<NotFound>,
    ended: CancellationToken,
    _ends_builds: DropGuard,
}

impl Fetching {
    pub async fn open(
        session: Session,
        ecosystem: &'static dyn Ecosystem,
        caller: &Caller,
    ) -> Result<Self> {
        descriptors::require_room()?;
        let name = ecosystem.name();
        let rule = session.shared.own.read().ok().and_then(|own| own.rules.get(name).cloned());
        if rule.is_none() && session.shared.settings.package_rules.contains_key(name) {
            return Err(ErrorCode::RuleNotAsked
                .error("the profile's package rule cannot be asked about a command")
                .with_hint("use install_packages"));
        }
        let approved_earlier = session.note_approved(ecosystem, &[], caller).await;
        let plan =
            Plan { is_command: true, lacks_extras: true, approved_earlier, ..Plan::default() };
        let job = InstallJob { plan: Arc::new(plan), ..session.job(ecosystem, rule, caller)? };
        let install = Operation::InstallPackages { ecosystem: name.into(), specs: Ok(Vec::new()) };
        let seconds = install.time_limit(session.policy()).seconds;
        let (life, ended) = (seconds.clamp(0.0, MAX_LIFE_SECONDS), CancellationToken::new());
        let (limit, guard) =
            (Limit::new(life + seconds, ended.clone()), ended.clone().drop_guard());
        let builder =
            SandboxBuilder::new(&session, &job, &limit)?.map(|builder| Arc::new(builder) as _);
        let install = session.open_install(&job, builder, &limit).await?;
        let (runs, has_served_a_file, may_have_locked, told, logged, not_found) =
            Default::default();
        let requests = TaskTracker::new();
        requests.close();
        let life = Duration::from_secs_f64(life);
        Ok(Self {
            session,
            job,
            install,
            life,
            runs,
            requests,
            has_served_a_file,
            may_have_locked,
            told,
            logged,
            not_found,
            ended,
            _ends_builds: guard,
        })
    }

    pub fn until_dropped(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(work));
    }

    pub fn is_busy(&self) -> bool {
        !self.requests.is_empty()
    }

    pub async fn wait_until_idle(&self) {
        self.requests.wait().await;
    }

    /// `None` if the request is not for a file of the registry's.
    pub async fn answer(
        self: Arc<Self>,
        located: &Located,
        request: &Parts,
    ) -> Result<Option<Response<Body>>> {
        let in_flight = self.requests.token();
        self.job.audit_context.log.iter().try_for_each(|log| log.require())?;
        let agent = request.headers.get(USER_AGENT);
        if !agent.is_some_and(|agent| agent.as_bytes().starts_with(b"pip/"))
            && self.session.policy().package_install.iter().any(|rules| rules.has_builds())
        {
            self.may_have_locked.store(true, Ordering::Relaxed);
        }
        let response = self.run_at(&located.index).await.respond_to(located, request).await;
        if located.is_file()
            && response.as_ref().is_some_and(|response| response.status().is_success())
        {
            self.has_served_a_file.store(true, Ordering::Relaxed);
        }
        if !located.is_file()
            && response.as_ref().is_some_and(|response| response.status() == StatusCode::NOT_FOUND)
        {
            let mut not_found = lock(&self.not_found);
            let name = located.package().filter(|_| not_found.names.len() < MAX_NOT_FOUND);
            not_found.names.extend(name.and_then(audit::name));
            not_found.requests += 1;
        }
        // A body can be read only while its install lasts.
        let hold = move |frame| {
            let _ = (&self, &in_flight);
            frame
        };
        Ok(response.map(|response| response.map(|body| body.map_frame(hold).boxed_unsync())))
    }

    async fn run_at(&self, index: &Url) -> Arc<Run> {
        let mut runs = self.runs.lock().await;
        let runs = runs.entry(index.clone()).or_default();
        if let Some(run) = runs.last().filter(|run| !run.is_stopped() || runs.len() >= MAX_RUNS) {
            return Arc::clone(run);
        }
        let run = self.install.start().await;
        runs.push(Arc::clone(&run));
        run
    }

    /// Records what has been served and blocked since it last did, and gives the notice of that.
    pub async fn report(&self, has_failed: bool) -> Option<Notice> {
        let receipt = self.install.receipt_of_served();
        self.log_served();
        self.session.record_served(&self.job, &self.install, &receipt).await;
        // A pipe hides an installer's exit code.
        let has_failed = has_failed || !self.has_served_a_file.load(Ordering::Relaxed);
        let limit = Limit::new(REPORT_SECONDS, CancellationToken::new());
        let runs = limit
            .run(self.runs.lock())
            .await
            .map(|runs| Vec::from_iter(runs.values().flatten().cloned()));
        let mut findings = Vec::new();
        let runs = runs.unwrap_or_default();
        for run in &runs {
            let found = limit.run(run.findings(Some(&receipt), has_failed)).await;
            findings.extend(found.unwrap_or_else(|_| run.refusals(has_failed)));
        }
        let built = self.install.built_for_command();
        if let Some(recipe) = self.job.ecosystem.recipe()
            && (self.may_have_locked.load(Ordering::Relaxed) || !built.is_empty())
        {
            let limit = Limit::new(LOCK_SECONDS, CancellationToken::new());
            let restore = self.session.restore_sources(recipe, &self.install, &runs, &limit);
            findings.extend(limit.run(restore).await.into_iter().flatten().flatten());
        }
        findings.extend(self.install.vetting.skipped_scripts(&receipt));
        findings.extend(built);
        findings.retain(|finding| lock(&self.told).insert(finding.clone()));
        log_blocked(
            &findings,
            self.job.ecosystem.name(),
            &self.job.requester,
            &self.job.audit_context,
        );
        if !has_failed {
            findings = findings.into_iter().map(gateway::Finding::without_remedy).collect();
        }
        gateway::notice(&findings)
    }

    fn log_served(&self) {
        let mut served: Vec<Installed> = self.install.served();
        served.retain(|line| lock(&self.logged).insert(line.hash.clone()));
        let (sandbox, ecosystem) = (audit::name(self.session.id()), self.job.ecosystem.name());
        if !served.is_empty() {
            self.job.audit_context.write("install_by_command", "succeeded", || {
                json!({"sandbox_id": sandbox, "ecosystem": ecosystem, "installed": [], "served": served})
            });
        }
        let NotFound { names, requests } = std::mem::take(&mut *lock(&self.not_found));
        if requests > 0 {
            self.job.audit_context.write("packages_not_found", "failed", || {
                json!({"sandbox_id": sandbox, "ecosystem": ecosystem, "packages": names, "requests": requests})
            });
        }
    }
}

impl Drop for Fetching {
    /// So that the log is whole however the sandbox or its proxy ends.
    fn drop(&mut self) {
        self.log_served();
    }
}
