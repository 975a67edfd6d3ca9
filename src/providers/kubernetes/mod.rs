//! `kubernetes`: a pod for each sandbox.

mod api;
mod clients;
mod comply;
mod exec;
mod listing;
mod manifest;
mod readiness;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, PostParams};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::api::{Cluster, Fault, PodId};
use self::clients::Clients;
use self::exec::PodContainer;
use super::container::lifecycle::{self, Inspected, Lifecycle};
use super::container::{
    Container, Limits, Observed, POLL_INTERVAL, SANDBOX_LABEL, Sandboxes, Shortfall, api_timeout,
    fresh_name,
};
use super::{Access, Attached, Backend, Found, Lease, Principal, Provider, Sandbox, Search};

use crate::config::{Egress, Policy, Settings};
use crate::error::{Error, Result};
use crate::policy::Gap;
use k8s_openapi::api::networking::v1::NetworkPolicy;

const DESTROY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an image is trusted to have an empty workspace. Its tag may move.
const EMPTY_WORKSPACE_MEMORY: Duration = Duration::from_secs(3600);

/// The `kubernetes` backend.
pub static BACKEND: Backend = Backend {
    name: "kubernetes",
    default_settings: || Settings { hardens_in_memory: true, ..Settings::default() },
    has_own_env: true,
    has_builds: true,
    has_proxy: true,
    gaps: manifest::gaps,
    claims: manifest::claims,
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
    network_policy: bool,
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
            warnings: Mutex::default(),
        }
    }

    async fn cluster(&self, principal: &Principal, timeout: Duration) -> Result<Cluster> {
        let client =
            tokio::time::timeout(timeout, self.clients.get(principal)).await.map_err(|_| {
                Error::Provision("the kubeconfig's credential plugin did not finish in time".into())
            })??;
        Ok(Cluster::new(client, timeout))
    }

    fn id_of(&self, name: &str) -> Result<PodId> {
        PodId::parse(name, &self.config.namespace)
            .ok_or_else(|| Error::Config("kubernetes.namespace is not a valid name".into()))
    }

    fn seen_empty(&self) -> std::sync::MutexGuard<'_, Option<Instant>> {
        self.seen_empty.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lease(&self, policy: &Policy) -> Lease {
        self.sandboxes.lease(&self.config.identity_labels, self.config.idle_timeout, policy)
    }

    fn warn_once(&self, warning: String) {
        if self.warnings.lock().unwrap_or_else(PoisonError::into_inner).insert(warning.clone()) {
            tracing::warn!(target: "ak.sandbox.provider", "In namespace {}, {warning}", self.config.namespace);
        }
    }

    /// Fails under `strict` if another NetworkPolicy undoes the `network_egress` that `wanted` holds `pod` to.
    async fn check_other_policies(
        &self,
        id: &PodId,
        pod: &Pod,
        wanted: &NetworkPolicy,
        policy: &Policy,
    ) -> Result<()> {
        const REMEDY: &str = "have it leave out pods with the label agentkernel.io/sandbox, or use another namespace";
        let worker = self.cluster(&Principal::default(), api_timeout(policy)).await?;
        let limits = Limits::new(&self.sandboxes.settings, policy);
        let openings = match comply::openings(&worker, id, pod, wanted, &limits).await {
            // A role that was written for the host's provider does not grant it.
            Err(Fault::Refused(403, _)) => {
                self.warn_once("other NetworkPolicies may open a sandbox's network unseen; let the worker list networkpolicies".into());
                return Ok(());
            }
            found => {
                found.map_err(|fault| fault.provisioning("check the NetworkPolicies of", id))?
            }
        };
        if let Some(name) = openings.ingress.first() {
            self.warn_once(format!(
                "NetworkPolicy '{name}' lets other pods connect to sandboxes; {REMEDY}"
            ));
        }
        let Some(name) = openings.egress.first() else { return Ok(()) };
        let problem = format!(
            "NetworkPolicy '{name}' opens more egress to sandboxes than network_egress does, and policies add up"
        );
        if policy.strict && policy.network_egress != Egress::Allow {
            return Err(Gap { problem, remedy: REMEDY }.error());
        }
        self.warn_once(format!("{problem}; {REMEDY}"));
        Ok(())
    }

    async fn wait_until_running(&self, cluster: &Cluster, id: &PodId, pod: Pod) -> Result<Pod> {
        readiness::wait(cluster, id, pod, self.config.create_timeout).await
    }

    /// Removes a pod, and its NetworkPolicy once the pod can no longer run without it.
    ///
    /// This is the platform's job, so it is done as the worker and never as a user. Says whether the pod was there.
    async fn remove_pod(&self, id: &PodId, timeout: Duration, must_be_gone: bool) -> Result<bool> {
        let cluster = self.cluster(&Principal::default(), timeout).await?;
        let pods = cluster.pods(id);
        let options = DeleteParams::default();
        let removal = async {
            // A pod that is already terminating may have been replaced.
            let found = cluster.find(id).await.ok().flatten();
            let was_there = found.is_some_and(|pod| pod.metadata.deletion_timestamp.is_none());
            Fault::unless_absent(cluster.call(|| pods.delete(&id.name, &options)).await)?;
            let deadline = Instant::now() + DESTROY_TIMEOUT;
            while (must_be_gone || self.config.network_policy) && cluster.find(id).await?.is_some()
            {
                if Instant::now() > deadline {
                    return Err(Fault::Other("it is still terminating".into()));
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            if self.config.network_policy {
                let policies = cluster.network_policies(id);
                Fault::unless_absent(cluster.call(|| policies.delete(&id.name, &options)).await)?;
            }
            Ok(was_there)
        };
        removal
            .await
            .map_err(|fault| Error::Backend(format!("could not remove pod '{id}': {fault}")))
    }

    async fn clean_up(&self, id: &PodId, access: &Access, must_be_gone: bool) {
        if let Err(error) = self.remove_pod(id, api_timeout(&access.policy), must_be_gone).await {
            tracing::warn!(target: "ak.sandbox.provider", "A sandbox may be left: {error}");
        }
    }
}

#[async_trait]
impl Lifecycle for KubernetesProvider {
    /// A pod's limits cannot be loosened, and its NetworkPolicy is looked at whenever a runner's channel opens.
    fn trusted_for(&self, _: &str) -> Duration {
        Duration::MAX
    }

    fn sandboxes(&self) -> &Sandboxes {
        &self.sandboxes
    }

    fn identity(&self, access: &Access) -> Result<String> {
        clients::identity(&access.principal)
    }

    async fn make(
        &self,
        name: &str,
        access: &Access,
        cancel: &CancellationToken,
    ) -> Result<Option<Arc<dyn Container>>> {
        let id = self.id_of(name)?;
        let seeds = self.seen_empty().is_none_or(|seen| seen.elapsed() > EMPTY_WORKSPACE_MEMORY);
        let settings = &self.sandboxes.settings;
        let policy = &access.policy;
        let network_policy = manifest::network_policy(&self.config, settings, &id, policy)?;
        let pod = manifest::pod(&self.config, settings, &id, policy, &self.lease(policy), seeds)?;
        let cluster = self.cluster(&access.principal, api_timeout(&access.policy)).await?;
        // Only the wait can be cancelled: a request that was abandoned could land after the clean-up.
        let started = async {
            let pods = cluster.pods(&id);
            let policies = cluster.network_policies(&id);
            let options = PostParams::default();
            if let Some(network_policy) = &network_policy {
                match cluster.call(|| policies.create(&options, network_policy)).await {
                    Err(Fault::Exists(_)) => return Ok(None),
                    created => created
                        .map_err(|fault| fault.provisioning("create the NetworkPolicy of", &id))?,
                };
            }
            let pod = match cluster.call(|| pods.create(&options, &pod)).await {
                Err(Fault::Exists(_)) => return Ok(None),
                created => created.map_err(|fault| fault.provisioning("create", &id))?,
            };
            if let Some(wanted) = &network_policy {
                // The pod as the cluster has it, since a webhook may have added labels.
                self.check_other_policies(&id, &pod, wanted, policy).await?;
            }
            match cancel.run_until_cancelled(self.wait_until_running(&cluster, &id, pod)).await {
                Some(Err(Error::Gone(cause))) => Err(Error::Provision(cause)),
                waited => waited.ok_or(Error::Cancelled)?.map(Some),
            }
        };
        match started.await {
            Ok(None) => Ok(None),
            Ok(Some(pod)) => {
                if readiness::had_nothing_to_seed(&pod) {
                    *self.seen_empty() = Some(Instant::now());
                }
                Ok(Some(Arc::new(PodContainer::new(cluster, id, &pod))))
            }
            Err(error) => {
                self.clean_up(&id, access, true).await;
                Err(error)
            }
        }
    }

    async fn inspect(&self, id: &str, access: &Access, limits: &Limits) -> Result<Inspected> {
        let id = PodId::parse(id, &self.config.namespace).ok_or_else(|| {
            Error::Gone(format!("no pod can be called '{}'", crate::text::name(id)))
        })?;
        let cluster = self.cluster(&access.principal, api_timeout(&access.policy)).await?;
        let found =
            match cluster.find(&id).await.map_err(|fault| fault.provisioning("read", &id))? {
                Some(pod) => self.wait_until_running(&cluster, &id, pod).await,
                None => Err(id.gone("no longer exists")),
            };
        if matches!(found, Err(Error::Gone(_))) && self.sandboxes.settings.attach_to().is_none() {
            // The host now forgets the id, and with it an ended pod and its NetworkPolicy.
            self.clean_up(&id, access, false).await;
        }
        let pod = found?;
        let has_label = |label: &str| {
            pod.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(label))
        };
        let is_ours = self.sandboxes.settings.attach_to().is_none()
            && has_label(SANDBOX_LABEL)
            && has_label(manifest::NAME_LABEL);
        let mut tightened = Vec::new();
        let mut holds_egress = true;
        // With no `network_policy`, egress is a gap of the whole provider, and is reported as that.
        if let Some(wanted) =
            manifest::network_policy(&self.config, &self.sandboxes.settings, &id, &access.policy)?
        {
            let worker = self.cluster(&Principal::default(), api_timeout(&access.policy)).await?;
            let is_held = match is_ours {
                _ if comply::uses_host_network(&pod) => Ok(false),
                true => {
                    self.check_other_policies(&id, &pod, &wanted, &access.policy).await?;
                    let already_applied =
                        self.sandboxes.is_trusted(&id.to_string(), limits, Duration::MAX);
                    let was_looser =
                        comply::hold_egress(&worker, &id, &pod, &wanted, limits, already_applied)
                            .await;
                    was_looser
                        .map(|was_looser| tightened.extend(was_looser.then_some(Shortfall::Egress)))
                        .map(|()| true)
                }
                false => comply::holds_egress(&worker, &id, &pod, limits).await,
            };
            holds_egress = match is_held {
                Err(Fault::Refused(403, _)) if !is_ours && !access.policy.strict => false,
                is_held => is_held
                    .map_err(|fault| fault.provisioning("check the NetworkPolicy of", &id))?,
            };
        }
        let is_ending = is_ours && comply::is_ending(&pod);
        let unmet =
            limits.shortfalls(&Observed { is_ending, ..comply::observe(&pod, holds_egress) });
        let container = Arc::new(PodContainer::new(cluster, id, &pod));
        if is_ours {
            self.sandboxes
                .renew(container.as_ref(), manifest::lease_of(&pod), &self.lease(&access.policy))
                .await;
        }
        Ok(Inspected {
            container,
            is_ours,
            tightened,
            needs_replacing: !unmet.is_empty(),
            unmet,
            has_lost_files: false,
            notice: None,
        })
    }

    async fn remove(&self, id: &str) -> Result<bool> {
        match PodId::parse(id, &self.config.namespace) {
            // A bare name is about to be used again.
            Some(pod) => self.remove_pod(&pod, DESTROY_TIMEOUT, !id.contains('/')).await,
            None => Ok(false),
        }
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
    fn for_builds(&self) -> Option<Arc<dyn Provider>> {
        let settings = self.sandboxes.settings.for_builds();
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
            Error::Backend(format!("the cluster does not say which image pod '{id}' runs"))
        })
    }

    fn check_policy(&self, policy: &Policy) -> Result<()> {
        let id = self.id_of(&fresh_name())?;
        manifest::network_policy(&self.config, &self.sandboxes.settings, &id, policy)?;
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
