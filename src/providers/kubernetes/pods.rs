//! Makes, inspects and removes a sandbox's pod, with its NetworkPolicy.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DeleteParams, PostParams};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::api::{Cluster, Fault, PodId};
use super::exec::PodContainer;
use super::surroundings::{self, Surroundings};
use super::{
    DESTROY_TIMEOUT, KubernetesProvider, clients, comply, manifest, network_policy, readiness,
};
use crate::config::{NetworkPolicies, Policy};
use crate::error::{Error, ErrorCode, Result};
use crate::providers::container::lifecycle::{Inspected, Lifecycle};
use crate::providers::container::{
    Container, Limits, Observed, POLL_INTERVAL, SANDBOX_LABEL, Sandboxes, Shortfall, api_timeout,
};
use crate::providers::{Access, Principal};
use crate::sync::lock;

/// How long an image is trusted to have an empty workspace. Its tag may move.
const EMPTY_WORKSPACE_MEMORY: Duration = Duration::from_secs(3600);

impl KubernetesProvider {
    fn seen_empty(&self) -> std::sync::MutexGuard<'_, Option<Instant>> {
        lock(&self.seen_empty)
    }

    async fn wait_until_running(&self, cluster: &Cluster, id: &PodId, pod: Pod) -> Result<Pod> {
        readiness::wait(cluster, id, pod, self.config.create_timeout).await
    }

    /// Whether a NetworkPolicy holds `network_egress`, so that it must come before its pod and go after it.
    /// One that only keeps the pod apart belongs to the pod, so that a removal need not wait.
    fn holds_egress(&self) -> bool {
        self.config.network_policy == NetworkPolicies::Enforced
    }

    fn last_surroundings(&self) -> std::sync::MutexGuard<'_, Option<Surroundings>> {
        lock(&self.surroundings)
    }

    /// Those of a running pod, if its NetworkPolicy depends on them.
    async fn surroundings(
        &self,
        cluster: &Cluster,
        id: &PodId,
        pod: &Pod,
        policy: &Policy,
    ) -> Option<Surroundings> {
        let settings = &self.sandboxes.settings;
        if !network_policy::opens_internet(&self.config, settings, policy) {
            return None;
        }
        let known = self.last_surroundings().clone();
        let nameservers = match known {
            Some(known) => known.nameservers,
            None => {
                let container = PodContainer::new(cluster.clone(), id.clone(), pod);
                let read = surroundings::nameservers(&container, settings);
                // A pod that can run nothing fails at its call, which says why.
                match tokio::time::timeout(api_timeout(policy), read).await {
                    Ok(Ok(nameservers)) => nameservers,
                    _ => Vec::new(),
                }
            }
        };
        Some(Surroundings { networks: surroundings::public_networks(pod), nameservers })
    }

    /// Fits a new pod's NetworkPolicy, which was made for the surroundings that were `expected`, to its real ones.
    async fn fit_to_surroundings(
        &self,
        cluster: &Cluster,
        id: &PodId,
        pod: &Pod,
        policy: &Policy,
        expected: &Surroundings,
    ) -> Result<()> {
        let Some(found) = self.surroundings(cluster, id, pod, policy).await else { return Ok(()) };
        if found != *expected
            && let Some(mut wanted) = self.network_policy(id, policy, &found)?
        {
            if !self.holds_egress() {
                wanted = network_policy::owned_by(wanted, pod);
            }
            let worker = self.cluster(&Principal::default(), api_timeout(policy)).await?;
            (comply::swap(&worker, id, pod, &wanted, None).await)
                .map_err(|fault| fault.provisioning("create the NetworkPolicy of", id))?;
        }
        // Only a new pod is believed for others, since an agent can write its own resolver's config.
        *self.last_surroundings() = Some(found).filter(|found| !found.nameservers.is_empty());
        Ok(())
    }

    /// Gives `pod` the NetworkPolicy that keeps it apart.
    async fn keep_apart(
        &self,
        cluster: &Cluster,
        id: &PodId,
        pod: &Pod,
        wanted: &NetworkPolicy,
        limits: &Limits,
    ) -> Result<()> {
        let wanted = network_policy::owned_by(wanted.clone(), pod);
        let already_applied = self.sandboxes.is_trusted(&id.to_string(), limits, Duration::MAX);
        match comply::hold_egress(cluster, id, pod, &wanted, limits, already_applied).await {
            Ok(_) => Ok(()),
            Err(fault @ Fault::Refused(403, _)) => Err(ErrorCode::NotStarted.error(format!("could not keep sandbox pod '{id}' apart from other pods: {fault}")).with_hint("grant the worker create, get, list and delete on networkpolicies, or set kubernetes.network_policy: false to let pods reach each other")),
            Err(fault) => Err(fault.provisioning("create the NetworkPolicy of", id)),
        }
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
            while (must_be_gone || self.holds_egress()) && cluster.find(id).await?.is_some() {
                if Instant::now() > deadline {
                    return Err(Fault::Other("it is still terminating".into()));
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            if self.holds_egress() {
                let policies = cluster.network_policies(id);
                Fault::unless_absent(cluster.call(|| policies.delete(&id.name, &options)).await)?;
            }
            Ok(was_there)
        };
        removal.await.map_err(|fault| {
            ErrorCode::NotRemoved.error(format!("could not remove pod '{id}': {fault}"))
        })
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
        let expected = self.last_surroundings().clone().unwrap_or_default();
        let network_policy = self.network_policy(&id, policy, &expected)?;
        let pod = manifest::pod(&self.config, settings, &id, policy, &self.lease(policy), seeds)?;
        let cluster = self.cluster(&access.principal, api_timeout(&access.policy)).await?;
        // Only the wait can be cancelled: a request that was abandoned could land after the clean-up.
        let started = async {
            let pods = cluster.pods(&id);
            let policies = cluster.network_policies(&id);
            let options = PostParams::default();
            if let Some(network_policy) = network_policy.as_ref().filter(|_| self.holds_egress()) {
                match cluster.call(|| policies.create(&options, network_policy)).await {
                    Err(Fault::Exists(_)) => return Ok(None),
                    Err(fault @ Fault::Refused(403, _)) => {
                        return Err(fault
                            .provisioning("create the NetworkPolicy of", &id)
                            .with_hint(
                                "grant the worker create, get, list and delete on networkpolicies",
                            ));
                    }
                    created => created
                        .map_err(|fault| fault.provisioning("create the NetworkPolicy of", &id))?,
                };
            }
            let pod = match cluster.call(|| pods.create(&options, &pod)).await {
                Err(Fault::Exists(_)) => return Ok(None),
                created => created.map_err(|fault| fault.provisioning("create", &id))?,
            };
            if let Some(wanted) = &network_policy {
                if !self.holds_egress() {
                    let worker = self.cluster(&Principal::default(), api_timeout(policy)).await?;
                    self.keep_apart(&worker, &id, &pod, wanted, &Limits::new(settings, policy))
                        .await?;
                }
                // The pod as the cluster has it, since a webhook may have added labels.
                self.check_other_policies(&id, &pod, wanted, policy).await?;
            }
            let pod =
                match cancel.run_until_cancelled(self.wait_until_running(&cluster, &id, pod)).await
                {
                    Some(Err(Error::Gone(cause))) => {
                        return Err(ErrorCode::NotStarted.error(cause.to_string()));
                    }
                    waited => waited.ok_or(Error::Cancelled)??,
                };
            self.fit_to_surroundings(&cluster, &id, &pod, policy, &expected).await?;
            Ok(Some(pod))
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
            ErrorCode::Gone.error(format!("no pod can be called '{}'", crate::text::name(id)))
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
        // Without `network_policy: true`, egress is a gap of the whole provider, and is reported as that.
        let surroundings = self.surroundings(&cluster, &id, &pod, &access.policy).await;
        if let Some(wanted) =
            self.network_policy(&id, &access.policy, &surroundings.unwrap_or_default())?
        {
            let worker = self.cluster(&Principal::default(), api_timeout(&access.policy)).await?;
            let is_held = match is_ours {
                true if !self.holds_egress() => {
                    self.check_other_policies(&id, &pod, &wanted, &access.policy).await?;
                    self.keep_apart(&worker, &id, &pod, &wanted, limits).await?;
                    Ok(true)
                }
                false if !self.holds_egress() => Ok(true),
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
