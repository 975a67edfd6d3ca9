//! Refuses, or warns of, the namespace's other NetworkPolicies, which add to a pod's own.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::api::{Fault, PodId};
use super::{KubernetesProvider, comply};
use crate::config::{Egress, Policy};
use crate::error::Result;
use crate::policy::Gap;
use crate::providers::Principal;
use crate::providers::container::{Limits, api_timeout};
use crate::sync::lock;

impl KubernetesProvider {
    fn warn_once(&self, warning: String) {
        if lock(&self.warnings).insert(warning.clone()) {
            tracing::warn!(target: "ak.sandbox.provider", "In namespace {}, {warning}", self.config.namespace);
        }
    }

    /// Fails under `strict` if another NetworkPolicy undoes the `network_egress` that `wanted` holds `pod` to.
    pub(super) async fn check_other_policies(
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
}
