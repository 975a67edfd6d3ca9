//! Maps a policy onto a pod's NetworkPolicy.

use std::collections::BTreeMap;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::{Value, json};

use super::Config;
use super::api::PodId;
use super::manifest::{NAME_LABEL, each, identity_labels, managed_labels, typed};
use crate::config::{Egress, NetworkPolicies, Policy, Settings};
use crate::error::Result;
use crate::policy::Gap;
use crate::policy::egress::private_networks;

/// A NetworkPolicy holds a list of networks by itself.
pub(super) fn gaps(settings: &Settings, policy: &Policy) -> Vec<Gap> {
    if policy.allowlist().domains.is_empty() {
        Vec::new()
    } else {
        Gap::without_proxy(settings, policy)
    }
}

/// The pod's NetworkPolicy, if it has one. It lets nothing in, since calls arrive through the kubelet.
pub(super) fn wanted(
    config: &Config,
    settings: &Settings,
    id: &PodId,
    policy: &Policy,
) -> Result<Option<NetworkPolicy>> {
    let is_enforced = config.network_policy == NetworkPolicies::Enforced;
    if !is_enforced && policy.network_egress != Egress::Allow && policy.strict {
        // The host's worker says the same first, and has warned if strict is off.
        let gap = Gap {
            problem: "kubernetes cannot enforce network_egress".into(),
            remedy: "set kubernetes.network_policy if the cluster enforces NetworkPolicies",
        };
        return Err(gap.error());
    }
    let is_open = policy.network_egress == Egress::Allow || !is_enforced;
    if config.network_policy == NetworkPolicies::Off || (is_open && settings.attach_to().is_some())
    {
        return Ok(None);
    }
    let peers = each(
        &policy.allowlist().networks,
        |network| json!({"ipBlock": {"cidr": network.to_string()}}),
    );
    let (types, egress) = match (is_open, &settings.network) {
        (true, Some(_)) => (vec!["Ingress"], None),
        (true, None) => (vec!["Ingress", "Egress"], Some(internet_rules())),
        // A rule with no peers would allow everything, so an empty list makes no rule.
        (false, _) => (vec!["Ingress", "Egress"], each(peers, |peers| json!({"to": peers}))),
    };
    let labels: BTreeMap<_, _> =
        managed_labels().into_iter().chain(identity_labels(config)).collect();
    typed(json!({
        "metadata": {"name": id.name, "namespace": id.namespace, "labels": labels},
        "spec": {"podSelector": {"matchLabels": {NAME_LABEL: id.name}}, "policyTypes": types, "egress": egress},
    }))
    .map(Some)
}

/// Rules for every public address, and for DNS wherever the cluster has that.
fn internet_rules() -> Vec<Value> {
    let all_but_private = |all: &str| {
        let is_inside =
            |network: &&IpNet| all.parse::<IpNet>().is_ok_and(|all| all.contains(*network));
        let private =
            Vec::from_iter(private_networks().iter().filter(is_inside).map(IpNet::to_string));
        json!({"ipBlock": {"cidr": all, "except": private}})
    };
    vec![
        json!({"to": [all_but_private("0.0.0.0/0"), all_but_private("2000::/3")]}),
        json!({"ports": [{"protocol": "UDP", "port": 53}, {"protocol": "TCP", "port": 53}]}),
    ]
}

/// `policy`, which the cluster will remove once `pod` has gone.
pub(super) fn owned_by(mut policy: NetworkPolicy, pod: &Pod) -> NetworkPolicy {
    policy.metadata.owner_references = kube::Resource::owner_ref(pod, &()).map(|owner| vec![owner]);
    policy
}
