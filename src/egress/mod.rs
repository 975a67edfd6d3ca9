//! The egress proxy: what a sandbox with no network reaches on its loopback, under an allowlist.
//!
//! [`EgressRules`] give every verdict. Here are the connections: HTTP, tunnels, dialling and their records.

mod authority;
mod decrypted;
mod dial;
mod failure;
mod forgiving;
mod forward;
mod http;
mod notices;
mod record;
mod registries;
mod resolve;
mod secrets;
mod tunnel;
mod upstream;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit, oneshot};
use tokio::time::Instant;

pub use self::authority::Authority;
pub use self::decrypted::Keys;
use self::failure::Failure;
pub use self::http::Body;
pub use self::notices::FailedConnections;
pub use self::registries::Registries;
use self::resolve::Resolver;
pub use self::secrets::{SecretManager, Secrets};
use crate::audit::AuditContext;
use crate::config::{Egress, Policy, Settings};
use crate::exec::{Connection, Service};
use crate::policy::egress::{EgressRules, SecretRule};
use crate::sync::lock;

/// The most connections that one sandbox may have open.
const MAX_CONNECTIONS: usize = 128;
/// A sandbox's requests start at least this far apart, after a burst. It bounds what one adds to the audit log.
const REQUEST_INTERVAL: Duration = Duration::from_millis(4);
const EVICTION_TIMEOUT: Duration = Duration::from_secs(1);
const BURST: Duration = Duration::from_secs(4);
/// How often an open connection asks whether its sandbox is held.
const HOLD_INTERVAL: Duration = Duration::from_secs(1);

/// What can keep a sandbox from all hosts for a time.
#[async_trait]
pub trait Hold: Send + Sync {
    /// Whether it does now.
    async fn is_held(&self) -> bool;
}

/// One sandbox's proxy.
pub struct Proxy {
    sandbox_id: String,
    rules: EgressRules,
    /// Set if installers get the gateway through it.
    registries: Option<Arc<dyn Registries>>,
    /// Set if the sandbox has secrets.
    pub keys: Option<Keys>,
    /// Set if the sandbox's packages can be recalled.
    pub hold: Option<Arc<dyn Hold>>,
    /// The worker's own proxy variables.
    upstreams: Matcher,
    resolver: Resolver,
    /// Finds the machine of a remote engine, which counts as the worker's own.
    find_engine: fn() -> Option<String>,
    engine_addresses: OnceCell<Vec<IpAddr>>,
    /// Of the latest call.
    audit_context: Mutex<AuditContext>,
    /// What the agent has yet to be told.
    pub notices: FailedConnections,
    slots: Semaphore,
    half_closed: Mutex<VecDeque<oneshot::Sender<()>>>,
    /// When the requests so far will have been paid for.
    paid_until: Mutex<Instant>,
}

impl Proxy {
    /// The proxy of a sandbox, or of one install into it.
    pub fn new(
        sandbox_id: &str,
        rules: EgressRules,
        registries: Option<Arc<dyn Registries>>,
        find_engine: fn() -> Option<String>,
    ) -> Self {
        Self {
            sandbox_id: sandbox_id.into(),
            rules,
            registries,
            keys: None,
            hold: None,
            upstreams: Matcher::from_env(),
            resolver: Resolver::default(),
            find_engine,
            engine_addresses: OnceCell::new(),
            audit_context: Mutex::default(),
            notices: FailedConnections::default(),
            slots: Semaphore::new(MAX_CONNECTIONS),
            half_closed: Mutex::default(),
            paid_until: Mutex::new(Instant::now()),
        }
    }

    /// Records connections from now on as those of whoever `audit_context` names.
    pub fn act_for(&self, audit_context: &AuditContext) {
        lock(&self.audit_context).clone_from(audit_context);
    }

    /// Whether it has no connection open.
    pub fn is_idle(&self) -> bool {
        self.slots.available_permits() == MAX_CONNECTIONS
    }

    async fn is_held(&self) -> bool {
        match &self.hold {
            Some(hold) => hold.is_held().await,
            None => false,
        }
    }

    /// Ends once the sandbox is held.
    async fn held(&self) {
        loop {
            tokio::time::sleep(HOLD_INTERVAL).await;
            if self.is_held().await {
                return;
            }
        }
    }

    /// A client that has gone looks like one that has only finished sending, so at the limit the oldest of those is cut.
    async fn slot(&self) -> Option<SemaphorePermit<'_>> {
        if let Ok(slot) = self.slots.try_acquire() {
            return Some(slot);
        }
        std::iter::from_fn(|| self.half_closed().pop_front())
            .find_map(|tunnel| tunnel.send(()).ok())?;
        tokio::time::timeout(EVICTION_TIMEOUT, self.slots.acquire()).await.ok()?.ok()
    }

    /// For a tunnel whose client has finished sending: ends when its place is needed.
    async fn eviction(&self) {
        let (evict, evicted) = oneshot::channel();
        {
            let mut tunnels = self.half_closed();
            tunnels.retain(|tunnel| !tunnel.is_closed());
            tunnels.push_back(evict);
        }
        let _ = evicted.await;
    }

    fn half_closed(&self) -> MutexGuard<'_, VecDeque<oneshot::Sender<()>>> {
        lock(&self.half_closed)
    }

    async fn pace(&self) {
        let ahead = {
            let mut paid_until = lock(&self.paid_until);
            *paid_until = Instant::now().max(*paid_until) + REQUEST_INTERVAL;
            paid_until.duration_since(Instant::now())
        };
        if let Some(pause) = ahead.checked_sub(BURST) {
            tokio::time::sleep(pause).await;
        }
    }
}

impl Service for Proxy {
    fn serve(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, std::io::Result<()>> {
        Box::pin(async move {
            let slot = self.slot().await;
            let mode = if slot.is_some() { http::Mode::Proxy } else { http::Mode::Full };
            tokio::select! {
                // A request that has waited for the same answer is told why.
                biased;
                served = http::serve(Arc::clone(&self), connection, mode) => served,
                () = self.held() => Err(std::io::ErrorKind::ConnectionAborted.into()),
            }
        })
    }
}

/// How a sandbox names itself. Servers print `0.0.0.0` as their address, and `sandbox` is bubblewrap's host name.
const OWN_ADDRESSES: [&str; 5] = ["localhost", "127.0.0.1", "::1", "0.0.0.0", "sandbox"];

/// The variables that point a sandbox's programs to the proxy at `port`.
pub fn variables(port: u16, policy: &Policy, settings: &Settings) -> Vec<(String, String)> {
    let mut direct = Vec::from(OWN_ADDRESSES.map(String::from));
    // An allowlist may name a loopback address of the worker's, which only the proxy reaches.
    if policy.network_egress == Egress::Allow {
        direct.push("127.0.0.0/8".into());
    }
    if settings.network_policy.is_some() {
        // A pod reaches its listed networks itself. httpx fails on an IPv6 CIDR here.
        let mut networks = policy.allowlist().networks;
        networks.retain(|network| !SecretRule::all(settings).any(|rule| rule.is_within(*network)));
        direct.extend(networks.iter().filter_map(|network| {
            match network.prefix_len() == network.max_prefix_len() {
                true => Some(network.addr().to_string()),
                false => network.addr().is_ipv4().then(|| network.to_string()),
            }
        }));
        direct.extend(
            ["no_proxy", "NO_PROXY"].iter().find_map(|name| settings.env.get(*name).cloned()),
        );
    }
    variables_with(port, &direct.join(","))
}

/// The same for programs that reach only the hosts in `direct` by themselves.
pub fn variables_with(port: u16, direct: &str) -> Vec<(String, String)> {
    let url = format!("http://127.0.0.1:{port}");
    [
        ("http_proxy", url.clone()),
        ("https_proxy", url.clone()),
        // aiohttp looks for a variable that is named for the URL's own scheme.
        ("ws_proxy", url.clone()),
        ("wss_proxy", url.clone()),
        ("all_proxy", String::new()),
        ("no_proxy", direct.into()),
    ]
    .into_iter()
    .flat_map(|(name, value)| [(name.to_uppercase(), value.clone()), (name.to_owned(), value)])
    .chain([("NODE_USE_ENV_PROXY".into(), "1".into())])
    // From its second version, Yarn reads only its own.
    .chain(["YARN_HTTP_PROXY", "YARN_HTTPS_PROXY"].map(|name| (name.into(), url.clone())))
    .collect()
}

/// The variables that have clients trust the certificates in the file at `path`.
pub fn trust_variables(path: &str) -> [(String, String); 6] {
    [
        "SSL_CERT_FILE",
        "REQUESTS_CA_BUNDLE",
        "PIP_CERT",
        "CURL_CA_BUNDLE",
        "GIT_SSL_CAINFO",
        "NODE_EXTRA_CA_CERTS",
    ]
    .map(|name| (name.into(), path.into()))
}
