//! The addresses that a listed name does not open by itself.

use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;

/// From IANA's registries of special-purpose addresses, with multicast and Azure's metadata address.
const SPECIAL: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
    192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
    ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";

/// Whether `address` is anything but an ordinary one of the internet.
pub(super) fn is_special(address: IpAddr) -> bool {
    static NETWORKS: LazyLock<Vec<IpNet>> =
        LazyLock::new(|| SPECIAL.split_whitespace().flat_map(str::parse).collect());
    NETWORKS.iter().any(|network| network.contains(&address))
}

/// Where an application, its neighbours and a cloud's metadata service can be. The other special ranges stay open under
/// `network_egress: allow`, since proxies and VPNs hand those out as stand-ins for public addresses.
const PRIVATE: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
    192.0.0.0/24 192.168.0.0/16 224.0.0.0/3 ::/3 4000::/2 8000::/1 2001::/32 2002::/16";

/// The networks that open egress does not reach.
pub fn private_networks() -> &'static [IpNet] {
    static NETWORKS: LazyLock<Vec<IpNet>> =
        LazyLock::new(|| PRIVATE.split_whitespace().flat_map(str::parse).collect());
    &NETWORKS
}

/// Whether `address` is in one of those.
pub fn is_private(address: IpAddr) -> bool {
    private_networks().iter().any(|network| network.contains(&address))
}
