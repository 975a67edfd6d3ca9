//! `daytona`: a container in Daytona's cloud for each sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::remote::{CodeMode, RemoteSandbox, Service, allowed_domains};
use super::sdk::{Adapter, Failure, Reply, Request, Sdk};
use super::whole_seconds;
use crate::config::{Egress, Policy, Settings};
use crate::error::{Error, ErrorCode, Result};
use crate::notice::{Notice, Notices};
use crate::policy::Capabilities;
use crate::policy::{Claim, Gap, Standing};
use crate::providers::container::fresh_name;
use crate::providers::{Access, Attached, Backend, Provider, Sandbox, cancellable, tightened};
use crate::text;

/// Resources can only be set on a sandbox that is built from an image.
const DEFAULT_IMAGE: &str = "python:3.12-slim";
const MAX_NETWORKS: usize = 10;
/// This includes building an image, or restoring an archived sandbox.
const START_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a cancelled create may take to reach the service, so that it can be removed.
const LANDING_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The `daytona` backend.
pub static BACKEND: Backend = Backend {
    name: "daytona",
    default_settings: Settings::default,
    declares: |_| Capabilities {
        policy_network: true,
        policy_resources: true,
        ..Capabilities::basic("container")
    },
    can_limit_resources: || true,
    has_own_env: false,
    has_builds: false,
    has_jobs: false,
    has_proxy: false,
    gaps,
    claims,
    build: |parts| Ok(Arc::new(DaytonaProvider::new(parts.config()?, Arc::clone(&parts.adapter)))),
};

/// The `daytona` block, less the shared keys.
#[derive(Debug, Clone, Deserialize)]
pub struct Config {
    api_key_env: String,
    image: Option<String>,
    snapshot: Option<String>,
    env_vars: BTreeMap<String, String>,
    idle_timeout: f64,
}

/// The Daytona provider.
pub struct DaytonaProvider {
    config: Config,
    sdk: Sdk,
}

impl DaytonaProvider {
    /// A provider over `adapter`.
    pub fn new(config: Config, adapter: Arc<dyn Adapter>) -> Self {
        Self { config, sdk: Sdk::new(adapter) }
    }

    async fn sdk(&self) -> Result<Sdk> {
        self.sdk.with_key("daytona", &self.config.api_key_env).await
    }

    fn parameters(&self, name: &str, policy: &Policy) -> Result<Value> {
        let config = &self.config;
        let given = |key: &Option<String>| key.clone().filter(|value| !value.is_empty());
        let resources = (policy.cpu.is_some() || policy.memory_mb.is_some())
            .then(|| Value::from_iter(resources(policy)));
        if resources.is_some() && given(&config.snapshot).is_some() {
            return Err(ErrorCode::BadConfig
                .error("daytona cannot limit the cpu or memory of a snapshot")
                .with_hint("use daytona.image, or drop the limits"));
        }
        // A call in progress is no activity to Daytona, so the interval must outlast one.
        let minutes =
            whole_seconds(config.idle_timeout.max(policy.longest_call().seconds)).div_ceil(60);
        // To Daytona, 0 is never stopping and -1 never deleting.
        let expires = config.idle_timeout > 0.0;
        let networks = possible_networks(policy);
        let domains = allowed_domains(policy)?;
        let joined = |entries: &[String]| Some(entries.join(",")).filter(|list| !list.is_empty());
        Ok(json!({
            "name": name,
            "language": "python",
            "image": given(&config.image).or(resources.is_some().then(|| DEFAULT_IMAGE.into())),
            "snapshot": given(&config.snapshot),
            "resources": resources,
            "env_vars": config.env_vars,
            "auto_stop_interval": if expires { i64::from(minutes) } else { 0 },
            // By then the host would discard it on its next use, and otherwise it stays for ever.
            "auto_delete_interval": if expires { i64::from(minutes) } else { -1 },
            // An empty allowlist would apply no rule at all.
            "network_block_all": (policy.network_egress != Egress::Allow && networks.is_empty() && domains.is_empty()).then_some(true),
            "network_allow_list": joined(&networks),
            "domain_allow_list": joined(&domains),
        }))
    }
}

/// The allowlist's networks that Daytona can take.
fn possible_networks(policy: &Policy) -> Vec<String> {
    let networks = policy.allowlist().networks.into_iter();
    networks
        .filter(|network| network.addr().is_ipv4())
        .take(MAX_NETWORKS)
        .map(|network| network.to_string())
        .collect()
}

fn gaps(_: &Settings, policy: &Policy) -> Vec<Gap> {
    Vec::from_iter((possible_networks(policy).len() < policy.allowlist().networks.len()).then(
        || Gap {
            problem: "daytona allows at most 10 networks, all IPv4".into(),
            remedy: "shorten network_allow",
        },
    ))
}

fn claims(_: &Settings, policy: &Policy) -> Vec<Claim> {
    let text = "cpu and memory_mb are rounded up to whole cores and GiB; a sandbox that was made with more cannot be changed, so it is refused under strict";
    Vec::from_iter(
        (policy.cpu.is_some() || policy.memory_mb.is_some())
            .then(|| Claim::new(Standing::Open, text)),
    )
}

/// The policy's cores and GiB, in the whole units that Daytona takes.
fn resources(policy: &Policy) -> [(&'static str, Option<u32>); 2] {
    let at_least_one = |amount: f64| amount.ceil().max(1.0) as u32;
    [
        ("cpu", policy.cpu.map(at_least_one)),
        ("memory", policy.memory_mb.map(|mebibytes| at_least_one(mebibytes as f64 / 1024.0))),
    ]
}

fn excess(found: &Reply, policy: &Policy) -> Option<Gap> {
    let (name, _) = resources(policy).into_iter().find(|(name, limit)| {
        limit
            .zip(found.value.get(name).and_then(Value::as_f64))
            .is_some_and(|(limit, has)| has > f64::from(limit))
    })?;
    Some(Gap {
        problem: format!("the Daytona sandbox has more {name} than the profile's policy allows"),
        remedy: "destroy its sandbox session",
    })
}

/// Tightens a sandbox that can reach more than `policy` allows. Returns the notice if it did.
async fn hold_egress(sdk: &Sdk, found: &Reply, policy: &Policy) -> Result<Option<Notice>> {
    let Some(sandbox) = found.sandbox.as_ref().filter(|_| policy.network_egress != Egress::Allow)
    else {
        return Ok(None);
    };
    let networks = possible_networks(policy);
    let domains = allowed_domains(policy)?;
    let listed: Vec<&str> = ["/network_allow_list", "/domain_allow_list"]
        .into_iter()
        .flat_map(|list| found.text(list).split(','))
        .map(str::trim)
        .filter(|entry| !entry.is_empty())
        .collect();
    let is_within = !listed.is_empty()
        && listed.iter().all(|entry| networks.iter().chain(&domains).any(|own| own == entry));
    if is_within || found.value.get("network_block_all") == Some(&json!(true)) {
        return Ok(None);
    }
    let rules = match networks.is_empty() && domains.is_empty() {
        true => json!({"network_block_all": true}),
        false => {
            json!({"network_allow_list": networks.join(","), "domain_allow_list": domains.join(",")})
        }
    };
    let updated =
        sdk.call(Request::new("update_network", json!({"rules": rules})).on(sandbox)).await;
    updated.map_err(|failure| failure.provisioning("tighten the Daytona sandbox to its policy"))?;
    Ok(Some(tightened("network_egress")))
}

/// The sandbox, or `None` if Daytona says that it no longer exists.
async fn find(sdk: &Sdk, id: &str) -> Result<Option<Reply>, Failure> {
    match sdk.call(Request::new("get", json!({"sandbox_id": id}))).await {
        Ok(reply) => {
            Ok(Some(reply)
                .filter(|reply| !matches!(reply.text("/state"), "destroyed" | "destroying")))
        }
        Err(failure) if failure.is("DaytonaNotFoundError") => Ok(None),
        Err(failure) => Err(failure),
    }
}

async fn remove(sdk: &Sdk, id: &str) -> Result<(), Failure> {
    let Some(sandbox) = find(sdk, id).await?.and_then(|reply| reply.sandbox) else { return Ok(()) };
    match sdk.call(Request::new("delete", json!({})).on(&sandbox)).await {
        Err(failure) if !failure.is("DaytonaNotFoundError") => Err(failure),
        _ => Ok(()),
    }
}

async fn find_started(sdk: &Sdk, id: &str) -> Result<Reply> {
    loop {
        let found = find(sdk, id)
            .await
            .map_err(|failure| failure.provisioning("reach the Daytona sandbox"))?;
        let found = found.ok_or_else(|| RemoteSandbox::gone(id))?;
        match (found.text("/state"), &found.sandbox) {
            ("started", _) => return Ok(found),
            ("stopped" | "archived" | "paused", Some(sandbox)) => {
                let start =
                    Request::new("start", json!({"timeout": START_TIMEOUT.as_secs()})).on(sandbox);
                let started = sdk.start(start).finish(START_TIMEOUT).await;
                return started
                    .map(|_| found)
                    .map_err(|failure| failure.provisioning("start the Daytona sandbox"));
            }
            (state @ ("error" | "build_failed"), _) => {
                return Err(ErrorCode::NotStarted
                    .error(format!("Daytona sandbox '{}' is in state {state}", text::name(id)))
                    .with_hint("destroy its sandbox session"));
            }
            _ => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

#[async_trait]
impl Provider for DaytonaProvider {
    async fn create(
        &self,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Arc<dyn Sandbox>> {
        // Named here, so that it can be removed even if the answer never comes.
        let sdk = self.sdk().await?;
        let name = fresh_name();
        let arguments = json!({"parameters": self.parameters(&name, &access.policy)?, "timeout": START_TIMEOUT.as_secs()});
        let mut pending = sdk.start(Request::new("create", arguments));
        let error = match cancel.run_until_cancelled(pending.finish(START_TIMEOUT)).await {
            Some(Ok(reply)) => return RemoteSandbox::from_reply(reply, sdk, Arc::new(Daytona)),
            Some(Err(failure)) => failure.provisioning("create a Daytona sandbox"),
            None => {
                pending.ends_within(LANDING_TIMEOUT).await;
                Error::Cancelled
            }
        };
        drop(pending);
        if let Err(failure) = remove(&sdk, &name).await {
            tracing::warn!(target: "ak.sandbox.provider", "Daytona sandbox {name} may be left until it deletes itself: {failure}");
        }
        Err(error)
    }

    async fn attach(
        &self,
        id: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Attached> {
        let sdk = self.sdk().await?;
        let policy = &access.policy;
        let attach = async {
            let started = tokio::time::timeout(START_TIMEOUT, find_started(&sdk, id)).await;
            let reply = started.map_err(|_| {
                ErrorCode::NotStarted.error("the Daytona sandbox did not start within 10 minutes")
            })??;
            let notice = hold_egress(&sdk, &reply, policy).await?;
            let gap = excess(&reply, policy);
            Ok(Attached {
                has_lost_packages: false,
                sandbox: RemoteSandbox::from_reply(reply, sdk.clone(), Arc::new(Daytona))?,
                notices: Notices::from_iter(notice),
                gap,
            })
        };
        cancellable(cancel, attach).await
    }

    fn check_policy(&self, policy: &Policy) -> Result<()> {
        self.parameters("", policy).map(drop)
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        remove(&self.sdk().await?, id)
            .await
            .map_err(|failure| failure.during("remove the Daytona sandbox"))
    }
}

struct Daytona;

#[async_trait]
impl Service for Daytona {
    fn class_name(&self) -> &'static str {
        "DaytonaSandbox"
    }

    fn code_mode(&self) -> CodeMode {
        CodeMode::Request
    }

    /// The daemon's 408 arrives as a plain error, and `code_run` does not wrap its errors at all.
    fn is_timeout(&self, failure: &Failure) -> bool {
        failure.status == Some(408)
            || failure.is("DaytonaTimeoutError")
            || failure.is("TimeoutError")
    }

    fn is_missing_file(&self, failure: &Failure) -> bool {
        failure.status == Some(404)
    }

    async fn is_gone(&self, sdk: &Sdk, id: &str) -> bool {
        matches!(find(sdk, id).await, Ok(None))
    }
}
