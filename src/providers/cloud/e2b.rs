//! `e2b`: a micro-VM for each sandbox.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::remote::{CodeMode, RemoteSandbox, Service, allowed_domains};
use super::sdk::{Adapter, Failure, Request, Sdk};
use super::whole_seconds;
use crate::config::{Egress, Policy, Settings};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::Capabilities;
use crate::providers::{Access, Attached, Backend, Provider, Sandbox, tightened};
use crate::text::pattern;

/// The host's default template, which has no code server.
const TEMPLATE_WITHOUT_KERNEL: &str = "base";
/// Just over the SDK's own timeout for a request.
const CREATE_TIMEOUT: Duration = Duration::from_secs(65);
const EVERYWHERE: &str = "0.0.0.0/0";
/// Time for the kill, after a call's limit.
const LINGER_SECONDS: u32 = 15;

/// The `e2b` backend.
pub static BACKEND: Backend = Backend {
    name: "e2b",
    default_settings: Settings::default,
    declares: |settings| Capabilities {
        stateful: settings.template.as_deref() != Some(TEMPLATE_WITHOUT_KERNEL),
        policy_network: true,
        ..Capabilities::basic("micro_vm")
    },
    can_limit_resources: || true,
    has_own_env: false,
    has_builds: false,
    has_jobs: false,
    has_proxy: false,
    gaps: |_, _| Vec::new(),
    claims: |_, _| Vec::new(),
    build: |parts| {
        let mut config: Config = parts.config()?;
        if config.idle_timeout <= 0.0 {
            config.idle_timeout = LONGEST_ON_EVERY_PLAN;
        }
        Ok(Arc::new(E2bProvider::new(config, Arc::clone(&parts.adapter))))
    },
};

/// E2B has no sandbox without a time to live, so this stands for an `idle_timeout` of 0.
const LONGEST_ON_EVERY_PLAN: f64 = 3600.0;

/// The `e2b` block, less the shared keys.
#[derive(Debug, Clone, Deserialize)]
pub struct Config {
    api_key_env: String,
    template: String,
    idle_timeout: f64,
}

/// The E2B provider.
pub struct E2bProvider {
    config: Arc<Config>,
    sdk: Sdk,
}

impl E2bProvider {
    /// A provider over `adapter`.
    pub fn new(config: Config, adapter: Arc<dyn Adapter>) -> Self {
        Self { config: Arc::new(config), sdk: Sdk::new(adapter) }
    }

    async fn sdk(&self) -> Result<Sdk> {
        self.sdk.with_key("e2b", &self.config.api_key_env).await
    }
}

fn allowed(policy: &Policy) -> Result<Vec<String>> {
    let networks = policy.allowlist().networks.into_iter().map(|network| network.to_string());
    Ok(networks.chain(allowed_domains(policy)?).collect())
}

/// `allow_out` alone restricts nothing: it only makes exceptions to `deny_out`.
fn egress(policy: &Policy) -> Result<Value> {
    let allowed = allowed(policy)?;
    Ok(match policy.network_egress {
        Egress::Allow => json!({}),
        _ if allowed.is_empty() => json!({"allow_internet_access": false}),
        _ => json!({"network": {"allow_out": allowed, "deny_out": [EVERYWHERE]}}),
    })
}

fn is_absent(failure: &Failure) -> bool {
    failure.is("SandboxNotFoundException")
}

/// The SDK puts ids into URLs.
fn is_id(id: &str) -> bool {
    pattern!(r"^[A-Za-z0-9_-]+$").is_match(id)
}

#[async_trait]
impl Provider for E2bProvider {
    /// A create is waited for even when cancelled, since only its answer has the id to remove.
    async fn create(&self, access: &Access, _: &CancellationToken) -> Result<Arc<dyn Sandbox>> {
        let sdk = self.sdk().await?;
        let config = &self.config;
        let arguments = json!({"template": config.template, "timeout": whole_seconds(config.idle_timeout), "egress": egress(&access.policy)?});
        let created = sdk.start(Request::new("create", arguments)).finish(CREATE_TIMEOUT).await;
        let reply = created.map_err(|failure| failure.provisioning("create an E2B sandbox"))?;
        RemoteSandbox::from_reply(reply, sdk, self.config.clone())
    }

    async fn attach(
        &self,
        id: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Attached> {
        if !is_id(id) {
            return Err(RemoteSandbox::gone(id));
        }
        let sdk = self.sdk().await?;
        let timeout = whole_seconds(self.config.idle_timeout);
        let call = async |method, mut arguments: Value, action| {
            arguments
                .as_object_mut()
                .map(|arguments| arguments.insert("sandbox_id".into(), id.into()));
            match cancel
                .run_until_cancelled(sdk.call(Request::new(method, arguments)))
                .await
                .ok_or(Error::Cancelled)?
            {
                Err(failure) if is_absent(&failure) => Err(RemoteSandbox::gone(id)),
                reply => reply.map_err(|failure| failure.provisioning(action)),
            }
        };
        // Connecting resumes a paused sandbox.
        let reply = call("connect", json!({"timeout": timeout}), "reach the E2B sandbox").await?;
        let mut attached =
            Attached::from(RemoteSandbox::from_reply(reply, sdk.clone(), self.config.clone())?);
        if access.policy.network_egress != Egress::Allow {
            let allowed = allowed(&access.policy)?;
            let found = call("network", json!({}), "read the E2B sandbox's network rules").await?;
            let is_closed = found.value.get("allow_internet_access") == Some(&json!(false))
                || found.list("/deny_out").any(|entry| entry == EVERYWHERE);
            if !is_closed
                || !found.list("/allow_out").all(|entry| allowed.iter().any(|own| own == entry))
            {
                let network = json!({"network": {"allow_out": allowed, "deny_out": [EVERYWHERE]}});
                let action = "tighten the E2B sandbox to its policy";
                match call("update_network", network, action).await {
                    // A service that lacks this request gives the same 404 as for a sandbox that is gone.
                    Err(Error::Gone(_)) => {
                        call("connect", json!({"timeout": timeout}), action).await?;
                        return Err(ErrorCode::NotStarted
                            .error(format!("could not {action}: the service answered 404"))
                            .with_hint("destroy its sandbox session"));
                    }
                    updated => drop(updated?),
                }
                attached.notices = tightened("network_egress").into();
            }
        }
        Ok(attached)
    }

    fn check_policy(&self, policy: &Policy) -> Result<()> {
        egress(policy).map(drop)
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        if !is_id(id) {
            return Ok(());
        }
        match self.sdk().await?.call(Request::new("kill", json!({"sandbox_id": id}))).await {
            Err(failure) if !is_absent(&failure) => Err(failure.during("remove the E2B sandbox")),
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Service for Config {
    fn class_name(&self) -> &'static str {
        "E2BSandbox"
    }

    fn code_mode(&self) -> CodeMode {
        if self.template == TEMPLATE_WITHOUT_KERNEL { CodeMode::Command } else { CodeMode::Kernel }
    }

    /// The SDK also raises its timeout for a 502, a dead sandbox and a cut stream.
    fn is_timeout(&self, failure: &Failure) -> bool {
        let is_something_else = failure.is("SandboxNotRunningException")
            || failure.is("SandboxUnreachableException")
            || ["cancelled by the server", "terminated"]
                .iter()
                .any(|hint| failure.message.contains(hint));
        (failure.is("TimeoutException") && !is_something_else)
            || failure.status == Some(408)
            || failure.message.starts_with("408:")
    }

    fn is_missing_file(&self, failure: &Failure) -> bool {
        failure.is("FileNotFoundException")
    }

    async fn is_gone(&self, sdk: &Sdk, id: &str) -> bool {
        self.keep_alive(sdk, id, 0).await.is_err_and(|failure| is_absent(&failure))
    }

    /// E2B's `timeout` is a time to live, so it is set again around each call.
    async fn keep_alive(&self, sdk: &Sdk, id: &str, seconds: u32) -> Result<(), Failure> {
        let for_call = if seconds == 0 { 0 } else { seconds + LINGER_SECONDS };
        let timeout = whole_seconds(self.idle_timeout).max(for_call);
        sdk.call(Request::new("set_timeout", json!({"sandbox_id": id, "timeout": timeout})))
            .await
            .map(drop)
    }
}
