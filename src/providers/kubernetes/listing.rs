//! Lists a deployment's pods, and the NetworkPolicies that have outlasted theirs.

use std::sync::Arc;

use kube::api::{ListParams, ObjectMeta};

use super::api::{Cluster, Fault};
use super::exec::PodContainer;
use super::{DESTROY_TIMEOUT, KubernetesProvider, manifest};
use crate::config::NetworkPolicies;
use crate::error::{ErrorCode, Result};
use crate::providers::container::SANDBOX_LABEL;
use crate::providers::{Found, Principal, Search};

impl KubernetesProvider {
    pub(super) async fn list(&self, search: &Search<'_>) -> Result<Vec<Found>> {
        let cluster = self.cluster(&Principal::default(), DESTROY_TIMEOUT).await?;
        let pods = cluster.pods(&self.id_of("any")?);
        let ours = ListParams::default().labels(&manifest::selector(&self.config));
        // Before the pods, since a pod is made after its NetworkPolicy.
        let policies = self.network_policies(&cluster, &ours).await?;
        let mut is_whole = true;
        let sandboxes = ListParams::default().labels(&format!("{SANDBOX_LABEL}=true"));
        let listed = match cluster.call(|| pods.list(&sandboxes)).await {
            // A role that was written for the host's provider may not grant `list`.
            Err(Fault::Refused(403, _)) if !search.known.is_empty() => {
                is_whole = false;
                let mut listed = Vec::new();
                for id in search.known.iter().filter(|id| (search.is_wanted)(id, None)) {
                    listed.extend(cluster.find(&self.id_of(id)?).await.ok().flatten());
                }
                listed
            }
            listed => {
                listed
                    .map_err(|fault| {
                        ErrorCode::BackendFailed.error(format!("could not list pods: {fault}"))
                    })?
                    .items
            }
        };
        let mut found = Vec::new();
        for policy in policies.into_iter().filter(|_| is_whole) {
            let id = self.id_of(policy.name.as_deref().unwrap_or_default())?;
            if !listed.iter().any(|pod| pod.metadata.name == policy.name)
                && (search.is_wanted)(&id.to_string(), None)
            {
                let names = (id.to_string(), id.name, "Deleted".into());
                let since = self.unchanged_since(&policy, true);
                found.push(self.sandboxes.describe(names, since, None, search.policy, None).await);
            }
        }
        for pod in listed.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            let id = self.id_of(pod.metadata.name.as_deref().unwrap_or_default())?;
            // A pod that this worker has used is its own, whoever made it.
            let is_own = !is_whole
                || pod
                    .metadata
                    .labels
                    .as_ref()
                    .is_some_and(|labels| manifest::is_own(&self.config, labels));
            let stray = search
                .stray(manifest::lease_of(&pod).filter(|_| !is_own), &self.config.identity_labels);
            if !(is_own || stray.is_some()) || !(search.is_wanted)(&id.to_string(), stray.as_ref())
            {
                continue;
            }
            let phase =
                pod.status.as_ref().and_then(|status| status.phase.clone()).unwrap_or_default();
            let since = self.unchanged_since(&pod.metadata, phase == "Pending");
            let running = (phase == "Running")
                .then(|| Arc::new(PodContainer::new(cluster.clone(), id.clone(), &pod)) as _);
            found.push(
                self.sandboxes
                    .describe(
                        (id.to_string(), id.name, phase),
                        since,
                        running,
                        search.policy,
                        stray,
                    )
                    .await,
            );
        }
        Ok(found)
    }

    /// The NetworkPolicies that `ours` selects, if the role may list them. One outlasts a pod that others delete.
    async fn network_policies(
        &self,
        cluster: &Cluster,
        ours: &ListParams,
    ) -> Result<Vec<ObjectMeta>> {
        if self.config.network_policy != NetworkPolicies::Enforced {
            return Ok(Vec::new());
        }
        let policies = cluster.network_policies(&self.id_of("any")?);
        let listed = cluster.call(|| policies.list(ours)).await.into_iter().flatten();
        Ok(listed
            .map(|policy| policy.metadata)
            .filter(|policy| policy.owner_references.is_none())
            .collect())
    }

    /// When an object was made. If it `is_starting`, a worker may wait for it until `create_timeout` after that.
    fn unchanged_since(&self, object: &ObjectMeta, is_starting: bool) -> Option<jiff::Timestamp> {
        let created: jiff::Timestamp =
            object.creation_timestamp.as_ref()?.0.to_string().parse().ok()?;
        let waited = if is_starting { self.config.create_timeout } else { 0.0 };
        created.checked_add(jiff::SignedDuration::try_from_secs_f64(waited).ok()?).ok()
    }
}
