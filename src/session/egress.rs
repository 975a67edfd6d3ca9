//! Keeps a sandbox's egress proxy reachable from inside it, across calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use super::commands::CommandGateway;
use super::proxy_setup::Setup;
use super::{Caller, Session};
use crate::config::{Egress, Policy};
use crate::egress::{self, Authority, Keys, Proxy};
use crate::error::{Error, Result};
use crate::exec::Limit;
use crate::notice::{Code, Notices};
use crate::policy::egress::EgressRules;
use crate::providers::{Sandbox, docker};
use crate::runner::{Link, NotStarted};
use crate::{descriptors, text};

/// How long an image that cannot run the relay is not asked to again.
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// One sandbox's proxy, and the link to it. Dropping it ends every connection.
pub(super) struct EgressRoute {
    pub proxy: Arc<Proxy>,
    gateway: Option<Arc<CommandGateway>>,
    setup: Setup,
    /// What it was made for.
    terms: String,
    state: Mutex<State>,
}

enum State {
    Closed,
    Open(Link),
    Failed(String, Instant),
}

/// All of `policy` that a route depends on.
fn terms_of(policy: &Policy) -> String {
    let hosts = match policy.network_egress {
        Egress::Allow => "*".into(),
        Egress::Allowlist => policy.network_allow.join("\0"),
        Egress::Deny => String::new(),
    };
    match policy.serves_commands() {
        true => format!("{hosts}\0{}", serde_json::json!(policy.package_install)),
        false => hosts,
    }
}

impl EgressRoute {
    /// Gives what the gateway has to say of the call's installers.
    pub async fn call_ended(&self, has_failed: bool) -> Notices {
        if let Ok(State::Open(link)) = self.state.try_lock().as_deref_mut() {
            link.call_ended();
        }
        match &self.gateway {
            Some(gateway) => gateway.call_ended(has_failed).await,
            None => Notices::default(),
        }
    }

    /// The proxy's port in the sandbox, or why it has none.
    async fn port(&self, sandbox: &dyn Sandbox) -> Result<Result<u16, String>> {
        let mut state = self.state.lock().await;
        match &mut *state {
            State::Open(link) => match link.listen().await {
                Some(port) => return Ok(Ok(port)),
                None => *state = State::Closed,
            },
            State::Failed(cause, since) if since.elapsed() < RETRY_PAUSE => {
                return Ok(Err(cause.clone()));
            }
            _ => {}
        }
        let relay =
            Link::resident(&hex::encode(Sha256::digest(&self.terms)), &self.setup.arguments);
        let (started, ()) = tokio::join!(sandbox.start_resident(&relay), sandbox.warm_up());
        let channel = match started? {
            Ok(channel) => channel,
            Err(NotStarted { cause, may_pass: true }) => return Ok(Err(cause)),
            Err(NotStarted { cause, .. }) => {
                let cause =
                    format!("{cause}; the image needs Python 3.8 or later, or the block a network");
                tracing::warn!(target: "ak.sandbox.provider", "Sandbox {} has no egress proxy: {cause}", text::name(sandbox.id()));
                *state = State::Failed(cause.clone(), Instant::now());
                return Ok(Err(cause));
            }
        };
        let mut link = Link::new(channel, Arc::clone(&self.proxy) as _);
        let port = link.listen().await.ok_or_else(|| "it could not listen on the loopback".into());
        *state = State::Open(link);
        Ok(port)
    }
}

impl Session {
    /// The sandbox's route under this call's policy. One of another policy is ended.
    pub(super) async fn route(&self, caller: &Caller) -> Result<Option<Arc<EgressRoute>>> {
        let policy = self.policy();
        let settings = &self.shared.settings;
        let is_needed = self.shared.backend.uses_proxy(settings, policy);
        let (terms, has_secrets) = (terms_of(policy), !settings.secrets.is_empty());
        if is_needed && descriptors::has_excess_channels() {
            self.shared.activity.close_idle_route();
        }
        let authority = match is_needed && (policy.serves_commands() || has_secrets) {
            true => Some(self.authority().await?),
            false => None,
        };
        let route = self.shared.activity.with(self.id(), |entry| {
            entry.route.take_if(|route| !is_needed || route.terms != terms);
            let new = || Arc::new(self.new_route(caller, authority, terms));
            is_needed.then(|| Arc::clone(entry.route.get_or_insert_with(new)))
        });
        Ok(route.inspect(|route| {
            route.proxy.act_for(&caller.audit_context);
            route.gateway.iter().for_each(|gateway| gateway.act_for(self, caller));
        }))
    }

    fn new_route(
        &self,
        caller: &Caller,
        authority: Option<Arc<Authority>>,
        terms: String,
    ) -> EgressRoute {
        let (policy, shared) = (self.policy(), &self.shared);
        let gateway = authority.clone().filter(|_| policy.serves_commands());
        let gateway =
            gateway.map(|authority| Arc::new(CommandGateway::new(self, caller, authority)));
        let mut setup = match (&gateway, &authority) {
            (Some(gateway), _) => gateway.setup.clone(),
            (None, Some(authority)) => Setup::new(None, authority, false),
            (None, None) => Setup::default(),
        };
        setup.variables.extend(shared.secrets.variables());
        let rules = EgressRules::new(policy, &shared.settings);
        let registries = gateway.clone().map(|gateway| gateway as _);
        let mut proxy = Proxy::new(self.id(), rules, registries, docker::remote_machine);
        proxy.keys = authority
            .filter(|_| !shared.settings.secrets.is_empty())
            .map(|authority| Keys { secrets: Arc::clone(&shared.secrets), authority });
        proxy.hold = self.quarantine();
        let state = Mutex::new(State::Closed);
        EgressRoute { proxy: Arc::new(proxy), gateway, setup, terms, state }
    }

    pub(super) async fn authority(&self) -> Result<Arc<Authority>> {
        let load = async || {
            let key = self.shared.records().authority_key(Authority::new_key()?).await;
            Authority::new(&key)
                .map(Arc::new)
                .map_err(|error| error.with_hint("delete ca-key-1.pem in sandbox.state_dir"))
        };
        self.shared.authority.get_or_try_init(load).await.cloned()
    }

    /// This session, with programs that are pointed to the proxy. If that cannot be reached, they have no way out.
    pub(super) async fn through(&self, route: Option<&EgressRoute>, limit: &Limit) -> Result<Self> {
        let Some(route) = route else { return Ok(self.clone()) };
        // Past its limit the call starts nothing, and gives the usual error.
        let Ok(port) = limit.run(route.port(self.sandbox.as_ref())).await else {
            return Ok(self.clone());
        };
        let cause = match port {
            Ok(Ok(port)) => {
                let mut variables = egress::variables(port, self.policy(), &self.shared.settings);
                variables.extend(route.setup.variables.iter().cloned());
                return Ok(Self { sandbox: self.sandbox.with_env(variables)?, ..self.clone() });
            }
            Ok(Err(cause)) => cause,
            // The call itself will tell a sandbox that has gone from one that is full.
            Err(Error::Backend(cause)) => cause.to_string(),
            Err(error) => return Err(error),
        };
        let message =
            format!("no host can be reached, since the sandbox's proxy did not start ({cause})");
        // Under open egress nothing says that a call is meant to connect, so only one that fails to is told.
        if self.policy().network_egress != Egress::Allow {
            route.proxy.notices.add(message.clone());
        }
        Ok(Self { no_way_out: Some(Code::Egress.saying(message)), ..self.clone() })
    }
}
