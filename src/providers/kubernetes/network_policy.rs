//! Maps a policy onto a pod's NetworkPolicy.

use std::collections::BTreeMap;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::Config;
use super::api::PodId;
use super::manifest::{NAME_LABEL, each, identity_labels, managed_labels, typed};
use super::surroundings::Surroundings;
use crate::config::{Egress, NetworkPolicies, Policy, Settings};
use crate::error::Result;
use crate::policy::Gap;
use crate::policy::egress::private_networks;

/// Where distributions run the cluster's DNS. OpenShift's pods listen on 5353.
const DNS_NAMESPACES: [&str; 2] = ["kube-system", "openshift-dns"];
const DNS_PORTS: [i32; 2] = [53, 5353];

/// A NetworkPolicy holds a list of networks by itself.
pub(super) fn gaps(settings: &Settings, policy: &Policy) -> Vec<Gap> {
    if policy.allowlist().domains.is_empty() {
        Vec::new()
    } else {
        Gap::without_proxy(settings, policy)
    }
}

/// Whether a pod's NetworkPolicy opens the internet, and so depends on its [`Surroundings`].
pub(super) fn opens_internet(config: &Config, settings: &Settings, policy: &Policy) -> bool {
    let is_limited = config.network_policy == NetworkPolicies::Enforced
        && policy.network_egress != Egress::Allow;
    !is_limited
        && config.network_policy != NetworkPolicies::Off
        && settings.network.is_none()
        && settings.attach_to().is_none()
}

/// The pod's NetworkPolicy, if it has one. It lets nothing in, since calls arrive through the kubelet.
pub(super) fn wanted(
    config: &Config,
    settings: &Settings,
    id: &PodId,
    policy: &Policy,
    surroundings: &Surroundings,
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
        (true, None) => (vec!["Ingress", "Egress"], Some(internet_rules(surroundings))),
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

/// A rule for every public address that is not the cluster's own, and one for the cluster's DNS.
fn internet_rules(surroundings: &Surroundings) -> Vec<Value> {
    let all_but_closed = |all: &str| {
        let is_inside =
            |network: &&IpNet| all.parse::<IpNet>().is_ok_and(|all| all.contains(*network));
        let closed = private_networks().iter().chain(&surroundings.networks).filter(is_inside);
        json!({"ipBlock": {"cidr": all, "except": Vec::from_iter(closed.map(IpNet::to_string))}})
    };
    // A service's address is swapped for a pod's before a policy sees it.
    let namespaces = json!({"namespaceSelector": {"matchExpressions": [
        {"key": "kubernetes.io/metadata.name", "operator": "In", "values": DNS_NAMESPACES},
    ]}});
    let nameservers = (surroundings.nameservers.iter())
        .map(|address| json!({"ipBlock": {"cidr": IpNet::from(*address).to_string()}}));
    let ports = DNS_PORTS.iter().flat_map(|port| {
        ["UDP", "TCP"].map(|protocol| json!({"protocol": protocol, "port": port}))
    });
    vec![
        json!({"to": [all_but_closed("0.0.0.0/0"), all_but_closed("2000::/3")]}),
        json!({"to": Vec::from_iter([namespaces].into_iter().chain(nameservers)), "ports": Vec::from_iter(ports)}),
    ]
}

/// Whether `rule` opens only DNS, and only at servers that it names.
pub(super) fn is_for_dns(rule: &NetworkPolicyEgressRule) -> bool {
    let is_dns = |port: &NetworkPolicyPort| {
        port.end_port.is_none()
            && matches!(port.port, Some(IntOrString::Int(port)) if DNS_PORTS.contains(&port))
    };
    rule.to.as_ref().is_some_and(|peers| !peers.is_empty())
        && rule.ports.as_ref().is_some_and(|ports| !ports.is_empty() && ports.iter().all(is_dns))
}

/// `policy`, which the cluster will remove once `pod` has gone.
pub(super) fn owned_by(mut policy: NetworkPolicy, pod: &Pod) -> NetworkPolicy {
    policy.metadata.owner_references = kube::Resource::owner_ref(pod, &()).map(|owner| vec![owner]);
    policy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_internet_leaves_out_the_clusters_public_networks() {
        let networks = ["203.0.113.0/24", "2001:db8:7::/48"];
        let surroundings = Surroundings {
            networks: networks.map(|network| network.parse().unwrap()).into(),
            ..Surroundings::default()
        };

        let rules = internet_rules(&surroundings);

        for (family, network) in networks.into_iter().enumerate() {
            let closed = rules[0]["to"][family]["ipBlock"]["except"].as_array().unwrap();
            assert!(closed.contains(&network.into()), "{closed:?}");
        }
    }
}
