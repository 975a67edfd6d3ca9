//! What `check` says of a Kubernetes profile.

use crate::config::{Egress, NetworkPolicies, Policy, Settings};
use crate::policy::{Claim, Standing};
use crate::providers::container::{Limits, WORKSPACE};

pub(super) fn claims(settings: &Settings, policy: &Policy) -> Vec<Claim> {
    let has_token = settings.automount_service_account_token != Some(false);
    let open = Vec::from_iter(
        has_token.then_some("the token of a service_account that the block names is mounted"),
    );
    let limits = Limits::new(settings, policy);
    let mut claims = limits.claims(settings, &open);
    let runtime = settings.runtime_class.iter().map(|name| format!("runtime_class: {name}"));
    claims.extend(runtime.map(|text| Claim::new(Standing::Enforced, text)));
    if limits.workspace_mb.is_none() && settings.attach_to().is_none() {
        let problem = format!(
            "{WORKSPACE} is on the node's disk, with no limit on its size; set workspace_mb"
        );
        claims.push(Claim::new(Standing::Open, problem));
    }
    if settings.attach_to().is_none() {
        claims.extend(network_claims(settings, policy));
    }
    claims.push(Claim::new(Standing::Open, "only the kubelet's podPidsLimit limits processes"));
    claims
}

fn network_claims(settings: &Settings, policy: &Policy) -> Vec<Claim> {
    let open = match settings.network_policy {
        Some(NetworkPolicies::Enforced) => None,
        Some(NetworkPolicies::Off) => {
            Some("with network_policy: false, sandboxes can reach each other and every other pod")
        }
        _ => Some(
            "each pod gets a NetworkPolicy that keeps it apart, which holds only if the cluster enforces those; \
             if it does, set kubernetes.network_policy: true",
        ),
    };
    let cluster = "network: cluster lets sandboxes reach other pods and private addresses";
    if let Some(text) = open {
        let texts = [Some(text), settings.network.as_ref().map(|_| cluster)];
        return texts.into_iter().flatten().map(|text| Claim::new(Standing::Open, text)).collect();
    }
    let egress = match (policy.network_egress, &settings.network, policy.strict) {
        (Egress::Allow, Some(_), _) => Claim::new(Standing::Open, cluster),
        (Egress::Allow, None, _) => Claim::new(
            Standing::Enforced,
            "a pod's own NetworkPolicy opens only the cluster's DNS, and public addresses outside the cluster",
        ),
        (_, _, true) => Claim::new(
            Standing::Enforced,
            "a pod is refused if another NetworkPolicy opens more egress to it, which check --live tries",
        ),
        (_, _, false) => Claim::new(
            Standing::Open,
            "NetworkPolicies add up, and with strict: false one that opens more egress is only a warning",
        ),
    };
    vec![Claim::new(Standing::Enforced, "a pod's own NetworkPolicy lets nothing in"), egress]
}
