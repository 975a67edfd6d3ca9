//! `kubernetes`: a pod for each sandbox.

mod api;
mod claims;
mod clients;
mod comply;
mod exec;
mod listing;
mod manifest;
mod network_policy;
mod other_policies;
mod pods;
mod readiness;
mod surroundings;
mod websocket;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::api::{Cluster, PodId};
use self::clients::Clients;
use self::surroundings::Surroundings;
use super::container::{Sandboxes, api_timeout, fresh_name, lifecycle};
use super::{Access, Attached, Backend, Found, Lease, Principal, Provider, Sandbox, Search};
use crate::config::{NetworkPolicies, Policy, Settings};
use crate::error::{ErrorCode, Result};
use crate::policy::Capabilities;

const DESTROY_TIMEOUT: Duration = Duration::from_secs(30);

/// The `kubernetes` backend.
pub static BACKEND: Backend = Backend {
    name: "kubernetes",
    default_settings: || Settings { hardens_in_memory: true, ..Settings::default() },
    declares: |settings| Capabilities {
        attaches_external: true,
        principal_user: true,
        // Only the operator can know whether the cluster enforces NetworkPolicies.
        policy_network: settings.network_policy == Some(NetworkPolicies::Enforced),
        ..Capabilities::of_containers("container", settings)
    },
    can_limit_resources: || true,
    has_own_env: true,
    has_builds: true,
    has_jobs: true,
    has_proxy: true,
    gaps: network_policy::gaps,
    claims: claims::claims,
    build: |parts| {
        Ok(Arc::new(KubernetesProvider::new(parts.config()?, Arc::clone(&parts.settings))))
    },
};

/// The `kubernetes` block, less the keys in [`Settings`]. The host's docs give each key's meaning.
#[derive(Debug, Clone, Deserialize)]
pub struct Config {
    namespace: String,
    image: String,
    kubeconfig: Option<PathBuf>,
    service_account: Option<String>,
    image_pull_secrets: Vec<String>,
    labels: BTreeMap<String, String>,
    node_selector: BTreeMap<String, String>,
    env: indexmap::IndexMap<String, String>,
    security_context: Map<String, Value>,
    container_security_context: Map<String, Value>,
    network_policy: NetworkPolicies,
    create_timeout: f64,
    idle_timeout: i64,
    identity_labels: BTreeMap<String, String>,
}

/// The Kubernetes provider.
pub struct KubernetesProvider {
    config: Config,
    sandboxes: Sandboxes,
    clients: Clients,
    /// When the image was last seen to have nothing to copy into the workspace volume.
    seen_empty: Mutex<Option<Instant>>,
    /// Those of the last new pod, which the next one will most likely have.
    surroundings: Mutex<Option<Surroundings>>,
    /// What the operator has been told of the namespace's other NetworkPolicies.
    warnings: Mutex<HashSet<String>>,
}

impl KubernetesProvider {
    /// A provider that connects when it is first used.
    pub fn new(config: Config, settings: Arc<Settings>) -> Self {
        let clients = Clients::new(config.kubeconfig.clone());
        Self {
            config,
            sandboxes: Sandboxes::new(settings),
            clients,
            seen_empty: Mutex::default(),
            surroundings: Mutex::default(),
            warnings: Mutex::default(),
        }
    }

    async fn cluster(&self, principal: &Principal, timeout: Duration) -> Result<Cluster> {
        let client =
            tokio::time::timeout(timeout, self.clients.get(principal)).await.map_err(|_| {
                ErrorCode::NotStarted
                    .error("the kubeconfig's credential plugin did not finish in time")
            })??;
        Ok(Cluster::new(client, timeout))
    }

    fn id_of(&self, name: &str) -> Result<PodId> {
        PodId::parse(name, &self.config.namespace)
            .ok_or_else(|| ErrorCode::BadConfig.error("kubernetes.namespace is not a valid name"))
    }

    fn network_policy(
        &self,
        id: &PodId,
        policy: &Policy,
        surroundings: &Surroundings,
    ) -> Result<Option<NetworkPolicy>> {
        network_policy::wanted(&self.config, &self.sandboxes.settings, id, policy, surroundings)
    }

    fn lease(&self, policy: &Policy) -> Lease {
        self.sandboxes.lease(&self.config.identity_labels, self.config.idle_timeout, policy)
    }
}

#[async_trait]
impl Provider for KubernetesProvider {
    async fn create(
        &self,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Arc<dyn Sandbox>> {
        lifecycle::create(self, access, cancel).await
    }

    async fn attach(
        &self,
        id: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Attached> {
        lifecycle::attach(self, id, access, cancel).await
    }

    fn attach_now(&self, id: &str, access: &Access) -> Option<Arc<dyn Sandbox>> {
        lifecycle::attach_now(self, id, access)
    }

    /// A cluster may give a service account's pods cloud credentials, whether or not its token is mounted.
    fn for_throwaways(&self, settings: Settings) -> Option<Arc<dyn Provider>> {
        let config = Config {
            service_account: None,
            env: settings.env.clone().into_iter().collect(),
            ..self.config.clone()
        };
        Some(Arc::new(Self::new(config, Arc::new(settings))))
    }

    async fn image(&self, id: &str, access: &Access) -> Result<String> {
        let cluster = self.cluster(&access.principal, api_timeout(&access.policy)).await?;
        let id = self.id_of(id)?;
        let pod = cluster
            .find(&id)
            .await
            .map_err(|fault| fault.provisioning("read", &id))?
            .unwrap_or_default();
        let name = comply::our_container(&pod).map(|container| &container.name);
        let mut statuses =
            pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
        let image = statuses
            .find(|status| Some(&status.name) == name)
            .map(|status| status.image_id.clone());
        image.filter(|image| !image.is_empty()).ok_or_else(|| {
            ErrorCode::BackendFailed
                .error(format!("the cluster does not say which image pod '{id}' runs"))
        })
    }

    fn check_policy(&self, policy: &Policy) -> Result<()> {
        let id = self.id_of(&fresh_name())?;
        self.network_policy(&id, policy, &Surroundings::default())?;
        manifest::pod(
            &self.config,
            &self.sandboxes.settings,
            &id,
            policy,
            &self.lease(policy),
            true,
        )
        .map(drop)
    }

    async fn find(&self, search: &Search<'_>) -> Result<Vec<Found>> {
        self.list(search).await
    }

    async fn destroy(&self, id: &str) -> Result<()> {
        lifecycle::destroy(self, id).await
    }
}
