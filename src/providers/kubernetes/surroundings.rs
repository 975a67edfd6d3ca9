//! What only a running pod shows of its cluster's network.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;

use crate::config::Settings;
use crate::error::Result;
use crate::policy::egress::is_private;
use crate::providers::container::{Container, Toolbox, helper_output};

/// A site's prefix (RFC 6177), which holds a cluster's pods and nodes, and the rest of its VPC.
const SITE_PREFIX: u8 = 48;
/// The usual size of a cluster's IPv4 range for pods.
const PODS_PREFIX: u8 = 16;
/// A node's public IPv4 address is often among those of a hosting company's other customers.
const NODES_PREFIX: u8 = 24;
/// The C library asks no more than these.
const MAX_NAMESERVERS: usize = 3;

/// What the rules for open egress must close or open, beside what holds for every cluster.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Surroundings {
    /// Networks of the cluster's own that look like a part of the internet.
    pub networks: Vec<IpNet>,
    pub nameservers: Vec<IpAddr>,
}

/// The networks round the public addresses of `pod` and of its node. A pod cannot be told the cluster's exact ranges.
pub(super) fn public_networks(pod: &Pod) -> Vec<IpNet> {
    let Some(status) = &pod.status else { return Vec::new() };
    let pods = status.pod_ips.iter().flatten().map(|pod| &pod.ip).chain(&status.pod_ip);
    let nodes = status.host_ips.iter().flatten().map(|node| &node.ip).chain(&status.host_ip);
    let addresses = pods.map(|ip| (ip, PODS_PREFIX)).chain(nodes.map(|ip| (ip, NODES_PREFIX)));
    let networks = addresses.filter_map(|(address, prefix)| {
        let address = address.parse().ok().filter(|address| !is_private(*address))?;
        IpNet::new(address, if address.is_ipv4() { prefix } else { SITE_PREFIX }).ok()
    });
    IpNet::aggregate(&networks.collect())
}

/// The servers that `container` asks for names. A cache on the node has no labels to select it by.
pub(super) async fn nameservers(
    container: &dyn Container,
    settings: &Settings,
) -> Result<Vec<IpAddr>> {
    let read = Toolbox::for_settings(settings).resolver_config();
    Ok(parse_nameservers(&helper_output(container, read, false).await?))
}

fn parse_nameservers(config: &str) -> Vec<IpAddr> {
    let address = |line: &str| line.strip_prefix("nameserver")?.trim().parse().ok();
    config.lines().filter_map(address).take(MAX_NAMESERVERS).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn networks(pods: &[&str], node: &str) -> Vec<String> {
        let pods = Vec::from_iter(pods.iter().map(|ip| json!({"ip": ip})));
        let pod = serde_json::from_value(json!({"status": {"podIPs": pods, "hostIP": node}}));
        public_networks(&pod.unwrap()).iter().map(IpNet::to_string).collect()
    }

    #[test]
    fn a_clusters_public_ranges_are_told_from_its_pod() {
        assert_eq!(networks(&["10.1.2.3", "fd00::5"], "192.168.0.4"), [""; 0]);
        assert_eq!(networks(&["2001:db8:7:1::9"], "2001:db8:7:2::1"), ["2001:db8:7::/48"]);
        assert_eq!(networks(&["198.18.4.5"], "203.0.113.9"), ["198.18.0.0/16", "203.0.113.0/24"]);
    }

    #[test]
    fn nameservers_are_read_as_the_kubelet_writes_them() {
        let config = "search a.svc.cluster.local\nnameserver 169.254.20.10\n#nameserver 10.0.0.1\nnameserver fd00::a\noptions ndots:5\n";

        assert_eq!(
            parse_nameservers(config),
            ["169.254.20.10", "fd00::a"].map(|address| address.parse::<IpAddr>().unwrap())
        );
    }
}
