//! Gives the gateway to installers that an agent's commands and code start, by way of the sandbox's proxy.

mod fetching;
mod locks;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use http_body_util::{BodyExt, Full};
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};
use url::Url;

use self::fetching::Fetching;
use super::proxy_setup::Setup;
use super::{Caller, Session, Sessions};
use crate::ecosystems::Ecosystem;
use crate::egress::{Authority, Body, Registries};
use crate::error::{ErrorCode, Result};
use crate::gateway::Addresses;
use crate::notice::{Code, Notice, Notices};
use crate::policy::egress::Endpoint;
use crate::providers::{Access, Sandbox};
use crate::sync::lock;

const MAX_UNTOLD: usize = 8;

/// The latest call on a sandbox, which a background process's requests are put down to as well.
#[derive(Clone)]
struct LatestCall {
    /// Weak, since that holds the proxy which holds this.
    shared: Weak<Sessions>,
    sandbox: Arc<dyn Sandbox>,
    access: Arc<Access>,
    caller: Caller,
}

/// The gateway of one sandbox, under one policy.
pub(super) struct CommandGateway {
    authority: Arc<Authority>,
    addresses: Addresses,
    pub setup: Setup,
    latest: Mutex<LatestCall>,
    /// By ecosystem.
    fetching: Mutex<HashMap<&'static str, Arc<Fetching>>>,
    /// Held while one is opened, so that requests which come together share it.
    opening: tokio::sync::Mutex<()>,
    untold: Mutex<Vec<Notice>>,
}

impl LatestCall {
    fn new(session: &Session, caller: &Caller) -> Self {
        Self {
            shared: Arc::downgrade(&session.shared),
            sandbox: Arc::clone(&session.sandbox),
            access: Arc::clone(&session.access),
            caller: caller.clone(),
        }
    }
}

impl CommandGateway {
    pub fn new(session: &Session, caller: &Caller, authority: Arc<Authority>) -> Self {
        let policy = session.policy().package_install.clone().unwrap_or_default();
        let addresses = Addresses::for_commands(&session.shared.settings, &policy.ecosystems);
        Self {
            setup: Setup::new(Some(&addresses), &authority, policy.install_scripts == Some(true)),
            authority,
            addresses,
            latest: Mutex::new(LatestCall::new(session, caller)),
            fetching: Mutex::default(),
            opening: tokio::sync::Mutex::default(),
            untold: Mutex::default(),
        }
    }

    pub fn act_for(&self, session: &Session, caller: &Caller) {
        *lock(&self.latest) = LatestCall::new(session, caller);
    }

    /// Records what has been served, and gives what the agent should know. The next call reads every page afresh.
    pub async fn call_ended(&self, has_failed: bool) -> Notices {
        let all = {
            let mut fetching = lock(&self.fetching);
            let all = Vec::from_iter(fetching.values().cloned());
            // A background process may be in the middle of an install.
            fetching.retain(|_, one| one.is_busy());
            all
        };
        for fetching in all {
            self.tell(fetching.report(has_failed).await);
        }
        lock(&self.untold).drain(..).collect()
    }

    fn tell(&self, notice: Option<Notice>) {
        let mut untold = lock(&self.untold);
        if let Some(notice) =
            notice.filter(|notice| untold.len() < MAX_UNTOLD && !untold.contains(notice))
        {
            untold.push(notice);
        }
    }

    async fn fetching(
        self: &Arc<Self>,
        ecosystem: &'static dyn Ecosystem,
    ) -> Result<Arc<Fetching>> {
        let _turn = self.opening.lock().await;
        if let Some(fetching) = lock(&self.fetching).get(ecosystem.name()) {
            return Ok(Arc::clone(fetching));
        }
        let LatestCall { shared, sandbox, access, caller } = lock(&self.latest).clone();
        let shared =
            shared.upgrade().ok_or_else(|| ErrorCode::Gone.error("the provider has shut down"))?;
        let fetching = Arc::new(
            Fetching::open(Session::new(shared, sandbox, access), ecosystem, &caller).await?,
        );
        lock(&self.fetching).insert(ecosystem.name(), Arc::clone(&fetching));
        // No call may end for a long time, and until then nothing would be recorded or read again.
        let (gateway, opened, life) =
            (Arc::downgrade(self), Arc::downgrade(&fetching), fetching.life);
        fetching.until_dropped(async move {
            tokio::time::sleep(life).await;
            if let Some((gateway, opened)) = gateway.upgrade().zip(opened.upgrade()) {
                lock(&gateway.fetching).retain(|_, one| !Arc::ptr_eq(one, &opened));
                opened.wait_until_idle().await;
                gateway.tell(opened.report(false).await);
            }
        });
        Ok(fetching)
    }
}

#[async_trait]
impl Registries for CommandGateway {
    fn authority(&self) -> &Authority {
        &self.authority
    }

    fn answers_at(&self, endpoint: &Endpoint) -> bool {
        self.addresses.all().any(|url| Endpoint::of(url).as_ref() == Some(endpoint))
    }

    async fn answer(self: Arc<Self>, url: Url, request: Parts) -> Option<Response<Body>> {
        let located = self.addresses.locate(&url)?;
        let answer =
            async { self.fetching(located.ecosystem).await?.answer(&located, &request).await };
        answer.await.unwrap_or_else(|error| {
            let text = format!("the registry gateway could not serve an installer: {error}");
            self.tell(Some(Code::Gateway.saying(&text)));
            let body = Full::from(text).map_err(|never| match never {}).boxed_unsync();
            Response::builder().status(StatusCode::FORBIDDEN).body(body).ok()
        })
    }
}
